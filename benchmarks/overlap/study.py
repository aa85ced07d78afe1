"""The plans of one case, and their measured cold runs."""

import dataclasses
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.overlap.baselines import layer_gates, preload_everything
from benchmarks.overlap.cases import Case, write_shell
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Program
from flashmem_tvm.planner.planning import Brief, Subject, choice_at, make_plan
from flashmem_tvm.planner.simulate import simulate
from flashmem_tvm.profiling.capacity import held_out_error
from flashmem_tvm.profiling.measure import add_package
from flashmem_tvm.profiling.profile import Profile
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.tools.bench import fresh_process
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed, used_read_ms

PRELOAD, SOLVED = "preload everything", "CP-SAT"
# Kernels are changed here wherever they can be, whether or not the profile says that it wins.
_SOLVED_ROWS = {
    SOLVED: "fused",
    "CP-SAT, kernels rewritten": "fused-rewritten",
    "CP-SAT, fusions split": "split",
    "CP-SAT, both": "split-rewritten",
}


@dataclass
class Row:
    shell: Path
    fusion: str
    simulated_ms: float = 0
    gated_uploads: int = 0
    peak_bytes: int = 0
    cold_ms: list[float] = field(default_factory=list)
    digests: set[str] = field(default_factory=set)


class Study:
    def __init__(self, case: Case, number: int, device: str | None, hardware: Profile) -> None:
        self.case, self._number, self._device = case, number, device
        self._package, self._plain = case.package("fused"), Subject.read(case.shell("fused"))
        replace_program(self._package, self._plain.program)
        self._inputs, self.budget_bytes = (
            sample_inputs(self._package),
            self._plain.budget_bytes(None),
        )
        profile = add_package(hardware, self._package, LocalPool(device), self._inputs)
        self._profile_path = case.folder / f"profile{number}.json"
        profile.save(self._profile_path)
        self._brief = Brief(profile, self.budget_bytes, read_bytes_per_second=case.read_rate)
        self.rows: dict[str, Row] = {}
        self._unfit: list[str] = []
        self._resident_ms: float | None = None
        self._reads_ms: list[float] = []
        self._used_reads_ms: list[float] = []

    def _add(self, name: str, fusion: str, program: Program) -> Path:
        self.rows[name] = Row(self.case.shell(f"row{self._number}-{len(self.rows)}"), fusion)
        write_shell(self.rows[name].shell, program)
        return self.rows[name].shell

    def add_rows(self, solver_path: str | None, time_limit_s: float) -> list[Callable[[], None]]:
        """Returns the solver's jobs, which may run in parallel."""
        plain, jobs = self._plain.program, []
        if self.case.has_table:
            greedy = make_plan(self._plain, dataclasses.replace(self._brief, time_limit_s=0))[
                0
            ].plan
            self._add(PRELOAD, "fused", preload_everything(plain))
            for name, same_class in (("next layer only", False), ("same operator type", True)):
                gates = (layer_gates(plain.entries[0], same_class),)
                plan = dataclasses.replace(greedy, gates=gates)
                self._add(name, "fused", dataclasses.replace(plain, plan=plan))
            self._add("no profile", "fused", plain)
            self._add("greedy", "fused", dataclasses.replace(plain, plan=greedy))
        for name, shell in list(_SOLVED_ROWS.items())[: len(self.case.fusions) ** 2]:
            subject = Subject.read(self.case.shell(shell))
            if subject.min_budget_bytes > self.budget_bytes:
                self._unfit.append(name)
                continue
            path = self._add(name, shell.partition("-")[0], subject.program)
            jobs.append(partial(self._solve, path, solver_path, time_limit_s))
        return jobs

    def _solve(self, shell: Path, solver_path: str | None, time_limit_s: float) -> None:
        """In a process of its own, since OR-Tools and ONNX may want different protobufs."""
        command = [sys.executable, "-m", "flashmem_tvm", "plan", str(shell)]
        command += ["--profile", str(self._profile_path), "--budget", str(self.budget_bytes)]
        command += ["--time-limit", str(time_limit_s)]
        command += ["--read-rate", str(self.case.read_rate)] * bool(self.case.read_rate)
        paths = os.pathsep.join(filter(None, (solver_path, os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": paths}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise Error(f"planning {self.case.name} failed: {done.stderr.strip()}")

    def simulate_rows(self) -> None:
        for name, row in self.rows.items():
            subject = Subject.read(row.shell)
            problem = subject.problem(self._brief)
            room_bytes = 1 << 60 if name == PRELOAD else self.budget_bytes - subject.fixed_bytes
            choice = choice_at(problem, subject.program.plan, room_bytes)
            row.simulated_ms = simulate(problem, choice).total_ms
            row.gated_uploads = sum(map(bool, choice.gates))

    def time_resident(self) -> None:
        replace_program(self._package, self._plain.program)
        request = fresh_process.Setup(str(self._package), self._device, None, None, 3)
        probe = fresh_process.probe_locally(request, self._inputs, "evicted")
        self._resident_ms = statistics.median(probe.later_ms)

    def time_reading(self) -> None:
        size_bytes, rate = bytes_needed(self._package), self.case.read_rate
        if rate:
            self._reads_ms.append(1e3 * size_bytes / rate)
        else:
            self._reads_ms.append(best_read_ms(self._package, size_bytes))
            self._used_reads_ms.append(used_read_ms(self._package, size_bytes))

    def time_row(self, name: str) -> None:
        row = self.rows[name]
        package, budget = (
            self.case.package(row.fusion),
            None if name == PRELOAD else self.budget_bytes,
        )
        replace_program(package, read_program(row.shell))
        request = fresh_process.Setup(str(package), self._device, budget, self.case.read_rate, 0)
        probe = fresh_process.probe_locally(request, self._inputs, "evicted")
        row.cold_ms.append(probe.cold_ms)
        row.digests.add(probe.digest)
        row.peak_bytes = max(row.peak_bytes, probe.peak_bytes)

    def results(self) -> dict[str, Any]:
        """What has been measured so far."""
        read_ms = min(self._reads_ms, default=None)
        floor_ms = max(self._resident_ms, read_ms) if self._resident_ms and read_ms else None
        error, rows = held_out_error(self._brief.profile), {}
        for name, row in self.rows.items():
            if not row.cold_ms:
                continue
            cold_ms = statistics.median(row.cold_ms)
            rows[name] = {
                "cold_ms": cold_ms,
                "samples_ms": row.cold_ms,
                "over_floor": floor_ms and cold_ms / floor_ms,
                "simulated_ms": row.simulated_ms,
                "simulator_error": row.simulated_ms / cold_ms - 1,
                "peak_bytes": row.peak_bytes,
                "gated_uploads": row.gated_uploads,
                "same_bits": row.digests == self.rows[SOLVED].digests and len(row.digests) == 1,
            }
        return {
            "case": self.case.name,
            "weight_bytes": self._plain.program.weight_bytes,
            "budget_bytes": self.budget_bytes,
            "resident_ms": self._resident_ms,
            "read_ms": read_ms,
            "read_samples_ms": self._reads_ms,
            "used_read_samples_ms": self._used_reads_ms,
            "floor_ms": floor_ms,
            "capacity_model": error and dataclasses.asdict(error),
            "rows": rows,
            "rows_beyond_the_budget": self._unfit,
        }
