"""Cold, evicted runs at the smallest budget plus a tenth of the weights, with each kind of plan.

A CASE is FILE[,batch=N][,weights=fp16][,rate=1.5GB/s][,table]. FILE is an ONNX model or a package.
Every case is timed with its CP-SAT plan; `table` adds the baselines and the changed kernels.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.overlap.cases import Case, prepare
from benchmarks.overlap.study import SOLVED, Study
from flashmem_tvm.errors import Error
from flashmem_tvm.profiling.measure import measure_device
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.support.atomic import atomic_write
from flashmem_tvm.support.units import format_size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--work", type=Path, required=True, help="for packages, which are reused")
    parser.add_argument("--out", type=Path, metavar="OUT.json", help="without it, only compile")
    parser.add_argument("--weights", default="source", help="for the cases that do not say")
    parser.add_argument("--tuning", type=Path, metavar="DIR")
    parser.add_argument("--device")
    parser.add_argument("--repeat", type=int, default=3, help="cold runs of each plan")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="to compile and solve")
    parser.add_argument("--time-limit", type=float, default=5, help="the solver's, in seconds")
    parser.add_argument("--deadline", type=float, default=1e9, help="start no timing after this")
    parser.add_argument("--solver-path", metavar="DIR", help="first on the solver's PYTHONPATH")
    try:
        _run(parser.parse_args())
    except Error as error:
        parser.exit(1, f"error: {error}\n")


def _run(args: argparse.Namespace) -> None:
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - began:6.1f} s  {text}", file=sys.stderr, flush=True)

    cases = [Case.parse(each, args.work, args.weights) for each in args.cases]
    # Cases may share a folder, and one with a table needs more in it.
    by_need = sorted(cases, key=lambda case: case.has_table)
    tasks = {case.package(fusion): (case, fusion) for case in by_need for fusion in case.fusions}
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as workers:
        futures = [workers.submit(prepare, *t, args.tuning, args.device) for t in tasks.values()]
        for future in futures:
            future.result()
    say(f"compiled {len(tasks)} packages")
    if args.out is None:
        return

    hardware = measure_device(cases[0].package("fused"), LocalPool(args.device))
    studies = [Study(case, at, args.device, hardware) for at, case in enumerate(cases)]
    say("profiled")
    jobs = [job for each in studies for job in each.add_rows(args.solver_path, args.time_limit)]
    with ThreadPoolExecutor(args.jobs) as solvers:
        list(solvers.map(lambda job: job(), jobs))
    for study in studies:
        study.simulate_rows()
    say("planned")

    results = {each: each.results() for each in studies}
    for study, name, step in _steps(studies, args.repeat):
        if time.monotonic() - began > args.deadline:
            say("stopped at the deadline")
            break
        step()
        say(f"{study.case.name}: {name}")
        results[study] = study.results()
        document = {"profile": dataclasses.asdict(hardware), "cases": list(results.values())}
        with atomic_write(args.out) as file:
            file.write(json.dumps(document, indent=1).encode())
    print(f"On {hardware.device}:")
    for result in results.values():
        _print_table(result)


def _steps(studies: list[Study], repeat: int) -> list[tuple[Study, str, Callable[[], None]]]:
    """A disk's speed drifts, so a case's plans take turns, and its floor is taken between them."""
    steps: list[tuple[Study, str, Callable[[], None]]] = []
    for study in studies:
        names = sorted(study.rows, key=lambda name: name != SOLVED)
        turn = [(study, name, partial(study.time_row, name)) for name in names]
        steps.append((study, "resident", study.time_resident))
        steps += [(study, "reading", study.time_reading), *turn] * repeat
    return steps


def _print_table(result: dict[str, Any]) -> None:
    if not result["rows"]:
        return
    print(
        f"\n{result['case']}, in {format_size(result['budget_bytes'])}: resident "
        f"{result['resident_ms']:.1f} ms, reading {result['read_ms']:.1f} ms\n"
    )
    print("| Plan | Cold (ms) | Over the floor | Simulated (ms) | Peak | Same bits |")
    print("|---|---|---|---|---|---|")
    for name, row in result["rows"].items():
        print(
            f"| {name} | {row['cold_ms']:.0f} | {row['over_floor']:.2f} "
            f"| {row['simulated_ms']:.0f} ({row['simulator_error']:+.0%}) "
            f"| {format_size(row['peak_bytes'])} | {'yes' if row['same_bits'] else 'no'} |"
        )


if __name__ == "__main__":
    main()
