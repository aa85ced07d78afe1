"""Tuning a model: its page size and convolutions, its kernels alone, and the best in place."""

import contextlib
import dataclasses
import math
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flashmem_tvm.compiler.options import DEFAULT_PAGE_BYTES, Options
from flashmem_tvm.compiler.packaging import PackageBuilder, Settings
from flashmem_tvm.compiler.stages import Lowered, lower
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import Graph
from flashmem_tvm.ir import sizes
from flashmem_tvm.runtime import Device, Model, inspect
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.schedules import rule_for
from flashmem_tvm.schedules.rule import TEXTURED, Rule, Setting
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.tuning.records import Records, Trial, model_key
from flashmem_tvm.tuning.search import CostModel, Search
from flashmem_tvm.tuning.trial import Subject
from flashmem_tvm.tuning.workers import Workers

Shapes = Mapping[str, Sequence[int]]

_OTHER_PAGE_BYTES = (10 << 20, 2 << 20)
# Another page size changes the smallest budget, so it has to gain more than noise.
_MIN_PAGE_GAIN = 1.03
_MIN_WINOGRAD_GAIN = 1.02
# Streaming needs a page on its way while one is in use.
_SPARE_PAGES = 1
# The workload of every declared kernel, which has no settings.
_DECLARED = ""
_FINALISTS = 2
_BATCH = 8
_LEAST_TEXEL_BYTES = 8
_PROFILES = 5


@dataclass(frozen=True)
class TuningReport:
    """Times are the sum of a run's launches on the device, from the same package and session."""

    device: str
    records: str
    page_bytes: int
    workloads: int
    trials: int
    failed_trials: int
    untuned_ms: float
    tuned_ms: float
    seconds: float


@dataclass(frozen=True)
class _Profile:
    """Milliseconds by workload, for each entry of one package. Only those that ran count."""

    device: Device
    rules: dict[str, Rule]
    subjects: dict[str, Subject]
    entries: list[dict[str, float]]
    run_ms: float
    min_budget_bytes: int
    arena_bytes: int


def tune(
    graphs: Sequence[Graph],
    folder: str | os.PathLike[str],
    options: Options,
    pool: Pool,
    seconds: float,
    budget_bytes: int | None = None,
    timeout_s: float = 120,
    progress: Progress | None = None,
    at: Shapes | None = None,
) -> TuningReport:
    """Adds to the device's records in `folder`, and carries on from those that are there.

    `graphs` are the entries of one package, which share `seconds`. Each is always timed twice,
    first and last, and the search gets what is left. `budget_bytes` rules out page sizes that would
    not stream within it. `at` has the inputs' shapes to time at, where a run chooses them; by
    default those are their bounds.
    """
    if not seconds > 0 or not timeout_s > 0:
        raise Error("the time limit and the timeout must be above 0; give them in seconds")
    options = dataclasses.replace(options, for_any_shape=len(graphs) > 1)
    reports: list[TuningReport] = []
    for graph in graphs:
        share = seconds / len(graphs)
        reports.append(
            _tune(graph, folder, options, pool, share, budget_bytes, timeout_s, progress, at)
        )
        options = dataclasses.replace(options, page_bytes=reports[0].page_bytes)
    totals = ("workloads", "trials", "failed_trials", "untuned_ms", "tuned_ms", "seconds")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in reports) for name in totals}
    return dataclasses.replace(reports[0], **sums)


def _tune(
    graph: Graph,
    folder: str | os.PathLike[str],
    options: Options,
    pool: Pool,
    seconds: float,
    budget_bytes: int | None,
    timeout_s: float,
    progress: Progress | None,
    at: Shapes | None,
) -> TuningReport:
    start = time.monotonic()

    def report(step: str) -> float:
        elapsed = time.monotonic() - start
        if progress is not None:
            progress(step, min(int(elapsed), math.ceil(seconds)), math.ceil(seconds))
        return elapsed

    report("Tuning")
    lowered = lower(graph, options)
    profile = _profile(lowered, [None], pool, timeout_s, at)
    profile_s = report("Tuning")
    records, key = (
        Records.for_device(Path(folder), profile.device.name, profile.device.version),
        model_key(graph, options),
    )
    known = options.page_bytes or records.page_bytes(graph, options)
    page_bytes = options.page_bytes or DEFAULT_PAGE_BYTES
    for other in _OTHER_PAGE_BYTES if known is None else {known} - {page_bytes}:
        if known is None and report("Tuning") + profile_s > seconds / 3:
            break
        candidate = lower(graph, dataclasses.replace(options, page_bytes=other))
        if known is None and _workloads(candidate)[1] == _workloads(lowered)[1]:
            continue
        result = _profile(candidate, [None], pool, timeout_s, at)
        fits = result.min_budget_bytes + _SPARE_PAGES * other <= (budget_bytes or math.inf)
        if known is not None or (fits and result.run_ms * _MIN_PAGE_GAIN < profile.run_ms):
            lowered, profile, page_bytes = candidate, result, other
    if known is None:
        records.add_page_size(key, page_bytes)

    def has_time() -> bool:
        return report("Tuning") + 2 * profile_s < seconds / 2

    def timed(each: Lowered) -> float:
        return _run_ms(each, pool, budget_bytes, timeout_s, at)

    if (chosen := _with_winograd(graph, lowered, records, timed, has_time)) is not lowered:
        lowered, profile = chosen, _profile(chosen, [None], pool, timeout_s, at)

    def deadline(trial_s: float) -> float:
        """The last profile builds each finalist, where the first may have found its kernels."""
        building_s = max(_FINALISTS * len(profile.rules) * trial_s, (_FINALISTS - 0.5) * profile_s)
        return start + seconds - profile_s - building_s

    trials = _search(profile, records, Workers(pool, options.target, timeout_s), deadline, report)
    untuned_ms, tuned_ms = _choose(lowered, profile, records, pool, timeout_s, at)
    if progress is not None:
        progress("Tuning", math.ceil(seconds), math.ceil(seconds))
    failed = sum(not math.isfinite(trial.ms) for trial in trials)
    return TuningReport(
        profile.device.name,
        str(records.path),
        page_bytes,
        len(profile.rules),
        len(trials),
        failed,
        untuned_ms,
        tuned_ms,
        time.monotonic() - start,
    )


def _with_winograd(
    graph: Graph,
    lowered: Lowered,
    records: Records,
    timed: Callable[[Lowered], float],
    has_time: Callable[[], bool],
) -> Lowered:
    """Tries each size of convolution in turn, inside the model, and keeps the changes that win."""
    options, best_ms = lowered.options, None

    def changed(more: Iterable[str]) -> Lowered:
        return lower(
            graph, dataclasses.replace(options, winograd=lowered.options.winograd.union(more))
        )

    if known := records.winograd(options).intersection(lowered.convolutions):
        lowered = changed(known)
    for name in lowered.convolutions:
        if name not in records.convolutions(options) and has_time():
            best_ms, candidate = best_ms or timed(lowered), changed([name])
            wins = (ms := timed(candidate)) * _MIN_WINOGRAD_GAIN < best_ms
            records.add_convolution(options, name, wins)
            if wins:
                lowered, best_ms = candidate, ms
    return lowered


def _run_ms(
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


def _workloads(lowered: Lowered) -> tuple[dict[str, Rule], list[str]]:
    """A rule for each workload, and the workload of each launch."""
    calls = lowered.calls()
    # Functions of different regions may share a name, so launches are told apart by their kernels.
    rules = {call.kernel: rule_for(call.kernel, lowered.options.target) for call in calls if call}
    names = {kernel: rule.workload() for kernel, rule in rules.items()}
    launches = [names[call.kernel] if call else _DECLARED for call in calls]
    return {names[each]: rule for each, rule in rules.items()}, launches


def _profile(
    lowered: Lowered,
    variants: Sequence[Settings | None],
    pool: Pool,
    timeout_s: float,
    at: Shapes | None,
) -> _Profile:
    rules, launches = _workloads(lowered)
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
    return _Profile(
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


def _search(
    profile: _Profile,
    records: Records,
    workers: Workers,
    deadline: Callable[[float], float],
    report: Callable[[str], float],
) -> list[Trial]:
    """Each batch goes to the workload with the most of the model's time for each trial so far.

    `deadline` takes the seconds that building and timing one kernel costs.
    """
    cost_model = CostModel()
    trials: list[Trial] = []
    searches: dict[str, Search] = {}
    earlier = {
        n: records.trials_of(profile.rules[n], each.at) for n, each in profile.subjects.items()
    }
    counts = Counter({name: len(each) for name, each in earlier.items()})
    running: dict[Future[list[Trial]], str] = {}
    began: dict[Future[list[Trial]], float] = {}
    trial_s = math.inf
    with workers:
        while not trials or time.monotonic() < deadline(trial_s):
            left = [n for n in profile.rules if n not in searches or not searches[n].is_exhausted]
            if left and len(running) < workers.count:
                name = max(
                    left, key=lambda name: profile.entries[0][name] / (counts[name] + _BATCH)
                )
                if name not in searches:
                    searches[name] = Search(profile.rules[name], cost_model, earlier[name])
                if settings := searches[name].propose(_BATCH):
                    counts[name] += len(settings)
                    future = workers.submit(profile.subjects[name], settings)
                    running[future], began[future] = name, time.monotonic()
            elif not running:
                break
            is_full = len(running) >= workers.count or not left
            for future in wait(running, 0.5 if is_full else 0, FIRST_COMPLETED).done:
                name, batch = running.pop(future), future.result()
                trial_s = min(trial_s, (time.monotonic() - began.pop(future)) / (len(batch) + 1))
                for trial in batch:
                    records.add_trial(name, trial)
                searches[name].learn(batch)
                trials += batch
            report("Tuning")
    return trials


def _choose(
    lowered: Lowered,
    profile: _Profile,
    records: Records,
    pool: Pool,
    timeout_s: float,
    at: Shapes | None,
) -> tuple[float, float]:
    """Alone, a kernel finds its operands in the cache. So the default and the fastest few run again
    inside the model, where that decides; and a tuned model is never slower than an untuned one.
    """

    def fastest(rule: Rule, at: tuple[int, ...]) -> list[Setting]:
        # A kernel alone has a small arena. The model's may be more than a texture can view.
        can_view = profile.arena_bytes <= _LEAST_TEXEL_BYTES * profile.device.limits.max_view_texels
        return [each for each in records.fastest(rule, at) if can_view or TEXTURED not in each]

    finalists: dict[str, list[Setting]] = {
        name: [rule.default(), *fastest(rule, profile.subjects[name].at)[:_FINALISTS]]
        for name, rule in profile.rules.items()
    }

    def variant(rank: int) -> Settings:
        return lambda rule: finalists.get(rule.workload(), [rule.default()])[: rank + 1][-1]

    variants = [variant(rank) for rank in range(_FINALISTS + 1)]
    entries = _profile(lowered, variants, pool, timeout_s, at).entries
    tuned_ms = entries[0][_DECLARED]
    for name, settings in finalists.items():
        best = min(range(len(settings)), key=lambda rank: entries[rank][name])
        records.add_choice(name, settings[best])
        tuned_ms += entries[best][name]
    return sum(entries[0].values()), tuned_ms
