"""Choosing the chains of tasks that run in bands."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.ir.expr import ceil_div, round_up, shape_of
from flashmem_tvm.passes.bands.reach import Reach
from flashmem_tvm.passes.bands.tasks import Task, Tasks

_COUNTS = (2, 4, 8, 16, 32, 64)
_MAX_TASKS = 40
# Neighbouring bands both compute the rows that a convolution reaches across their border.
_MAX_OVERLAP = 1.25
# Bands cost launches, so the peak is brought only this near to the lowest that they could reach.
_SLACK = 1.1


@dataclass(frozen=True)
class Part:
    """Band i of a task has `rows` along an axis of its kernel, from i * advance + first on.

    `written` is None for the chain's last task, whose result is whole. Any other's is a window
    that holds one band. `reaches` are of the inputs that could be windows, by their position.
    """

    axis: int
    advance: int
    first: int
    rows: int
    written: Reach | None
    reaches: Mapping[int, Reach]

    @property
    def window(self) -> int:
        return 0 if self.written is None else self.written.start(self.rows)

    @property
    def origin(self) -> int:
        """The element of the whole tensor that the first band's window starts at."""
        return 0 if self.written is None else self.written.start(self.first)


@dataclass(frozen=True, eq=False)
class Chain:
    """`parts` go from the last task back. Other tasks among them run first, and whole."""

    count: int
    parts: Mapping[Task, Part]
    peak_bytes: int

    @property
    def last(self) -> Task:
        return next(iter(self.parts))

    @property
    def start(self) -> int:
        return min(task.position for task in self.parts)

    @property
    def added_launches(self) -> int:
        return (self.count - 1) * sum(len(task.calls) for task in self.parts)


def choose_chains(tasks: Tasks, band_bytes: int, page_bytes: int) -> list[Chain]:
    """The fewest launches that bring the peak near its lowest, if that is worth any."""
    usage, large = tasks.usage, [t.position for t in tasks.all if t.size_bytes >= 2 * band_bytes]
    ending: dict[int, list[Chain]] = defaultdict(list)
    for task in tasks.all:
        if task.calls and any(0 < task.position - each <= _MAX_TASKS for each in large):
            ending[task.position] += (
                chain
                for axis in tasks.axes(task)
                for count in _COUNTS
                for chain in _chains(tasks, task, axis, count, band_bytes, page_bytes)
            )
    lowest = [0]
    for at, own in enumerate(usage):
        peaks = (max(lowest[each.start], each.peak_bytes) for each in ending[at])
        lowest.append(min([max(lowest[at], int(own)), *peaks]))
    goal, peak = lowest[-1] * _SLACK, usage.max(initial=0)
    if peak - lowest[-1] < max(band_bytes, peak // 8):
        return []
    best: list[tuple[float, list[Chain]]] = [(0, [])]
    for at, own in enumerate(usage):
        ways = [best[at] if own <= goal else (math.inf, [])]
        for chain in (each for each in ending[at] if each.peak_bytes <= goal):
            launches, before = best[chain.start]
            ways.append((launches + chain.added_launches, [*before, chain]))
        best.append(min(ways, key=lambda way: way[0]))
    return best[-1][1]


def _chains(
    tasks: Tasks, last: Task, axis: int, count: int, band_bytes: int, page_bytes: int
) -> Iterator[Chain]:
    """Ever longer ones. A chain's weights stay on the device for all its bands, so they count."""
    total, reaches = last.calls[0].kernel.axes[axis].extent, _reaches(tasks, last, axis)
    period = math.lcm(*(each.period for each in reaches.values()))
    periods = ceil_div(total, period * count)
    # A round number, since what an earlier task advances by may be a fraction of it.
    advance = period * round_up(periods, 1 << max(periods.bit_length() - 4, 0))
    if not reaches or advance >= total:
        return
    parts = {last: Part(axis, advance, 0, advance, None, reaches)}
    for task in reversed(tasks.all[max(last.position - _MAX_TASKS, 0) : last.position]):
        if not task.calls:
            return
        if task.last_use > last.position or (part := _part(tasks, task, parts)) is None:
            continue
        parts[task] = part
        if max(_window_bytes(*each) for each in parts.items()) >= band_bytes:
            held = max(sum(each.weight_bytes for each in parts) - page_bytes, 0)
            yield Chain(ceil_div(total, advance), dict(parts), _peak_bytes(tasks, parts) + held)


def _reaches(tasks: Tasks, task: Task, axis: int) -> dict[int, Reach]:
    found = {at: tasks.reads(task.calls[0].function, axis, at) for at in task.sources}
    return {at: each for at, each in found.items() if each and task.sources[at].calls}


def _part(tasks: Tasks, task: Task, parts: Mapping[Task, Part]) -> Part | None:
    """The rows that its readers need of `task` in each band, if they all move on in step."""
    advances, ends = set(), []
    for reader in task.readers:
        for at in (at for at, source in reader.sources.items() if source is task):
            if (own := parts.get(reader)) is None or (reach := own.reaches.get(at)) is None:
                return None
            advances.add(reach.start(own.advance))
            ends.append(reach.start(own.first) + reach.low)
            ends.append(reach.start(own.first + own.rows) - reach.step + reach.high)
    if len(advances) != 1:
        return None
    (elements,), call = advances, task.calls[0]
    for axis in tasks.axes(task):
        if (written := tasks.writes(call.function, axis)) is None or elements % written.step:
            continue
        advance, every = elements // written.step * written.period, _reaches(tasks, task, axis)
        reaches = {at: each for at, each in every.items() if advance % each.period == 0}
        period = math.lcm(written.period, *(each.period for each in reaches.values()))
        first = min(ends) // written.step * written.period // period * period
        rows = round_up((max(ends) // written.step + 1) * written.period - first, period)
        if rows <= _MAX_OVERLAP * advance and rows < call.kernel.axes[axis].extent:
            return Part(axis, advance, first, rows, written, reaches)
    return None


def _window_bytes(task: Task, part: Part) -> int:
    return part.window * task.size_bytes // shape_of(task.calls[0].kernel.output)[0]


def _peak_bytes(tasks: Tasks, parts: Mapping[Task, Part]) -> int:
    """From the chain's first task to its last, with all its launches moved to the last."""
    last, *members = parts
    start, end = members[-1].position, last.position
    whole, windows = tasks.usage[start : end + 1].copy(), np.zeros(end + 1 - start, np.int64)
    for task in members:
        alive = slice(task.position - start, task.last_use + 1 - start)
        whole[alive] -= task.size_bytes
        windows[alive] += _window_bytes(task, parts[task])
    for source in _outside(list(parts)):
        whole[source.last_use + 1 - start :] += source.size_bytes
    return int(max(whole.max(), whole[-1] + windows.max()))


def _outside(members: Sequence[Task]) -> set[Task]:
    return {source for task in members for source in task.sources.values()}.difference(members)
