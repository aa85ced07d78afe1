"""Tuning a model: its page size and convolutions, its kernels alone, and the best in place."""

import dataclasses
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flashmem_tvm.compiler.options import DEFAULT_PAGE_BYTES, Options
from flashmem_tvm.compiler.packaging import Settings
from flashmem_tvm.compiler.stages import Lowered, lower
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import Graph
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.schedules.rule import TEXTURED, Rule, Setting
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.tuning.records import Records, Trial, model_key
from flashmem_tvm.tuning.search import CostModel, Search
from flashmem_tvm.tuning.timing import DECLARED, Profile, Shapes, profile_of, time_run, workloads_of
from flashmem_tvm.tuning.workers import Workers

_PAGE_BYTES = (10 << 20, 5 << 20, DEFAULT_PAGE_BYTES, 2 << 20)
# Another page size changes the smallest budget, so it has to gain more than noise.
_MIN_PAGE_GAIN = 1.03
_MIN_WINOGRAD_GAIN = 1.02
# Streaming needs a chunk of staging for each reader, which also holds the next page's start.
_STAGING_BYTES = 4 << 20
_FINALISTS = 2
_BATCH = 8
_LEAST_TEXEL_BYTES = 8


@dataclass(frozen=True)
class TuningReport:
    """Times are the sum of a run's launches on the device, taken in turns from one package."""

    device: str
    records: str
    page_bytes: int
    workloads: int
    trials: int
    failed_trials: int
    untuned_ms: float
    tuned_ms: float
    seconds: float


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

    def report() -> float:
        elapsed = time.monotonic() - start
        if progress is not None:
            progress("Tuning", min(int(elapsed), math.ceil(seconds)), math.ceil(seconds))
        return elapsed

    def profiled(each: Lowered) -> Profile:
        return profile_of(each, [None], pool, timeout_s, at)

    report()
    lowered = lower(graph, options)
    profile = profiled(lowered)
    profile_s = report()
    records = Records.for_device(Path(folder), profile.device.name, profile.device.version)
    page_bytes = options.page_bytes or DEFAULT_PAGE_BYTES
    known = options.page_bytes or records.page_bytes(graph, options)
    if known not in (None, page_bytes):
        lowered = lower(graph, dataclasses.replace(options, page_bytes=known))
        profile, page_bytes = profiled(lowered), known
    paging = _Paging(page_bytes, lowered, profile)
    if options.page_bytes is None and (known is None or paging.lacking_bytes(budget_bytes)):
        paging = _best_paging(
            graph,
            options,
            paging,
            budget_bytes,
            profiled,
            lambda: report() + profile_s <= seconds / 3,
        )
        records.add_page_size(model_key(graph, options), paging.page_bytes)
    page_bytes, lowered, profile = paging

    def has_time() -> bool:
        return report() + 2 * profile_s < seconds / 2

    def timed(each: Lowered) -> float:
        return time_run(each, pool, budget_bytes, timeout_s, at)

    if (chosen := _with_winograd(graph, lowered, records, timed, has_time)) is not lowered:
        lowered, profile = chosen, profiled(chosen)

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


class _Paging(NamedTuple):
    page_bytes: int
    lowered: Lowered
    profile: Profile

    def lacking_bytes(self, budget_bytes: int | None) -> int:
        """How much more budget the package needs to stream well."""
        needed_bytes = self.profile.min_budget_bytes + min(self.page_bytes, _STAGING_BYTES)
        return 0 if budget_bytes is None else max(needed_bytes - budget_bytes, 0)


def _best_paging(
    graph: Graph,
    options: Options,
    best: _Paging,
    budget_bytes: int | None,
    profiled: Callable[[Lowered], Profile],
    has_time: Callable[[], bool],
) -> _Paging:
    """The fastest page size that streams in the budget. Until one does, time is no limit."""
    for page_bytes in [each for each in _PAGE_BYTES if each != best.page_bytes]:
        lacking_bytes = best.lacking_bytes(budget_bytes)
        if lacking_bytes and page_bytes > best.page_bytes:
            continue
        if not lacking_bytes and not has_time():
            break
        lowered = lower(graph, dataclasses.replace(options, page_bytes=page_bytes))
        if workloads_of(lowered)[1] == workloads_of(best.lowered)[1]:
            continue
        other = _Paging(page_bytes, lowered, profiled(lowered))
        cost = other.lacking_bytes(budget_bytes), other.profile.run_ms * _MIN_PAGE_GAIN
        if cost < (lacking_bytes, best.profile.run_ms):
            best = other
    return best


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


def _search(
    profile: Profile,
    records: Records,
    workers: Workers,
    deadline: Callable[[float], float],
    report: Callable[[], float],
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
            report()
    return trials


def _choose(
    lowered: Lowered,
    profile: Profile,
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
    entries = profile_of(lowered, variants, pool, timeout_s, at).entries
    tuned_ms = entries[0][DECLARED]
    for name, settings in finalists.items():
        best = min(range(len(settings)), key=lambda rank: entries[rank][name])
        records.add_choice(name, settings[best])
        tuned_ms += entries[best][name]
    return sum(entries[0].values()), tuned_ms
