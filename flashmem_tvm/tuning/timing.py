"""Timing a whole model on a device, and each workload's share of it."""

import contextlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.compiler.packaging import PackageBuilder, Settings
from flashmem_tvm.compiler.stages import Lowered
from flashmem_tvm.ir import sizes
from flashmem_tvm.runtime import Device, Model, inspect
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.schedules import rule_for
from flashmem_tvm.schedules.rule import Rule
from flashmem_tvm.tuning.trial import Subject

Shapes = Mapping[str, Sequence[int]]

# The workload of every declared kernel, which has no settings.
DECLARED = ""
_PROFILES = 5


@dataclass(frozen=True)
class Profile:
    """Milliseconds by workload, for each entry of one package. Only those that ran count."""

    device: Device
    rules: dict[str, Rule]
    subjects: dict[str, Subject]
    entries: list[dict[str, float]]
    run_ms: float
    min_budget_bytes: int
    arena_bytes: int


def time_run(
    lowered: Lowered, pool: Pool, budget_bytes: int | None, timeout_s: float, at: Shapes | None
) -> float:
    """Within the budget, so that a larger weight pays for its reads. Infinite if it cannot be."""
    with _packaged(lowered, [None]) as path:
        if inspect(path).min_budget_bytes > (budget_bytes or math.inf):
            return math.inf
        inputs, times = sample_inputs(path, shapes=at), []
        with pool.load(path, budget_bytes, timeout_s=timeout_s, evict=True) as model:
            for _ in range(1 + _PROFILES):
                _afresh(model).run(inputs)
                times.append(model.stats.last_run_ms)
    return min(times[1:])


@contextlib.contextmanager
def _packaged(lowered: Lowered, variants: Sequence[Settings | None]) -> Iterator[Path]:
    """A package with an entry for each variant."""
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        with open(path := Path(folder, "model.fmem"), "wb") as file:
            builder = PackageBuilder(file)
            for number, settings in enumerate(variants):
                builder.add_entry(str(number), lowered, settings)
            builder.finish()
        yield path


def workloads_of(lowered: Lowered) -> tuple[dict[str, Rule], list[str]]:
    """A rule for each workload, and the workload of each launch."""
    calls = lowered.calls()
    # Functions of different regions may share a name, so launches are told apart by their kernels.
    rules = {call.kernel: rule_for(call.kernel, lowered.options.target) for call in calls if call}
    names = {kernel: rule.workload() for kernel, rule in rules.items()}
    launches = [names[call.kernel] if call else DECLARED for call in calls]
    return {names[each]: rule for each, rule in rules.items()}, launches


def profile_of(
    lowered: Lowered,
    variants: Sequence[Settings | None],
    pool: Pool,
    timeout_s: float,
    at: Shapes | None,
) -> Profile:
    rules, launches = workloads_of(lowered)
    with _packaged(lowered, variants) as path:
        inputs, info = sample_inputs(path, shapes=at), inspect(path)
        with pool.load(path, timeout_s=timeout_s * len(variants)) as model:
            model.run(inputs)
            rounds, run_ms, names = [], [], list(map(str, range(len(variants))))
            for _ in range(_PROFILES):
                rounds.append([_launch_ms(model, inputs, name, len(launches)) for name in names])
                _afresh(model).run(inputs)
                run_ms.append(model.stats.last_run_ms)
            device = model.device
    entries: list[dict[str, float]] = []
    for times in np.median(rounds, 0):
        entries.append(defaultdict(float))
        for workload, ms in zip(launches, times, strict=True):
            if not math.isnan(ms):
                entries[-1][workload] += float(ms)
    rules = {name: rule for name, rule in rules.items() if name in entries[0]}
    values = {
        variable: live
        for name, shape in lowered.signature.inputs
        for size, live in zip(shape, inputs[name].shape, strict=True)
        for variable in sizes.variables_of(size)
        if size == sizes.of(variable)
    }
    subjects = {name: Subject.of(rule.kernel, values) for name, rule in rules.items()}
    return Profile(
        device, rules, subjects, entries, min(run_ms), info.min_budget_bytes, info.arena_bytes
    )


def _launch_ms(
    model: Model, inputs: Mapping[str, np.ndarray], entry: str, count: int
) -> list[float]:
    """Each launch's time over a whole run, which a loop adds to; NaN if a branch passed it by."""
    times: dict[int, float] = defaultdict(float)
    for span in _afresh(model).trace(inputs, entry=entry):
        if span.kind == "launch":
            times[span.index] += span.duration_ms
    return [times.get(number, math.nan) for number in range(count)]


def _afresh(model: Model) -> Model:
    """A decoder must not run past its maximum length."""
    model.reset_state()
    return model
