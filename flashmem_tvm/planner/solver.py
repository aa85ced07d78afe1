"""One window of visits as a CP-SAT model: which pages stay, and the gate of every other.

Times follow the simulator's rules a page at a time, and are exactly its times where pages have one
chunk. Everything before the window is fixed, and the caller mends what comes after.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from flashmem_tvm.planner.greedy import SLACK_BYTES
from flashmem_tvm.planner.problem import UNGATED, Choice, Problem
from flashmem_tvm.planner.simulate import Timeline
from flashmem_tvm.support.extras import require

cp_model = require("ortools.sat.python.cp_model", "plan", "the solver")

# For each visit, the model offers this many gates, and this many launches that may free its slot.
_GATES = 8
_RELEASES = 8
# Staging is modelled in pages, and beyond this many it hardly binds.
_MAX_STAGED_PAGES = 4


@dataclass(frozen=True)
class Window:
    visits: range
    room_bytes: int
    pinned: frozenset[int]
    loosened: bool  # Uploads may go ungated, and so beyond a launch's capacity.


@dataclass(frozen=True)
class Solution:
    slots: tuple[int, ...]
    kept: frozenset[int]
    gates: tuple[int, ...]  # of the window's visits
    end_ms: float  # of the window's last launch
    stall_ms: float
    is_optimal: bool


@dataclass(frozen=True)
class _Option:
    """The visit has `gate` in the plan, and a slot from launch `start` on."""

    gate: int
    start: int
    chosen: Any


def _us(ms: float) -> int:
    return round(ms * 1e3)


def solve_window(
    problem: Problem, choice: Choice, timeline: Timeline, window: Window, seconds: float
) -> Solution | None:
    """Starts from `choice`, whose simulation is `timeline`. None if it finds nothing in time."""
    return _Model(problem, choice, timeline, window).solve(seconds)


class _Model:
    def __init__(
        self, problem: Problem, choice: Choice, timeline: Timeline, window: Window
    ) -> None:
        self._problem, self._choice, self._before, self._window = problem, choice, timeline, window
        self._model = cp_model.CpModel()
        visits, numbers = problem.visits, window.visits
        self._first = visits[numbers.start].first_launch if numbers.start else 0
        stop = visits[numbers.stop].first_launch if numbers.stop < len(visits) else None
        stop = len(timeline.launch_ends) if stop is None else stop
        self._launches = range(self._first, max(stop, visits[numbers[-1]].first_launch + 1))
        self._horizon = _us(4 * timeline.total_ms) + 1000
        self._free_from = dict(problem.arrivals(choice.allotment))
        self._keeps: dict[int, Any] = {}
        self._slots: list[Any] = list(choice.allotment.slots)
        self._choose_memory()
        self._options = {visit: self._offer(visit) for visit in numbers}
        self._limit_load()
        self._schedule()

    def _kept(self, page: int) -> Any:
        return self._keeps.get(page, int(page in self._choice.allotment.kept))

    def _choose_memory(self) -> None:
        problem, model, window = self._problem, self._model, self._window
        allotment, needs = self._choice.allotment, problem.needs
        for page in dict.fromkeys(problem.visits[visit].page for visit in window.visits):
            is_inside = all(visit in window.visits for visit in problem.visits_of[page])
            if is_inside and page not in window.pinned:
                self._keeps[page] = model.new_bool_var("")
                model.add_hint(self._keeps[page], page in allotment.kept)
        kept_bytes: list[Any] = [0] * len(self._slots)
        for page in allotment.kept.difference(self._keeps):
            kept_bytes[needs.class_of[page]] += needs.page_bytes[page]
        for page, keep in self._keeps.items():
            kept_bytes[needs.class_of[page]] += needs.page_bytes[page] * keep
        total = allotment.staging_chunks * needs.staging_bytes
        for at, class_bytes in enumerate(needs.class_bytes):
            # Slots serve the whole run, so only a window that sees all of it may change them.
            if len(window.visits) == len(problem.visits):
                most = max(needs.min_slots[at], -(-class_bytes // needs.slot_bytes[at]))
                self._slots[at] = model.new_int_var(needs.min_slots[at], most, "")
            streaming = model.new_int_var(0, class_bytes, "")
            sizes = [class_bytes - kept_bytes[at], self._slots[at] * needs.slot_bytes[at]]
            model.add_min_equality(streaming, sizes)
            total += kept_bytes[at] + streaming
        model.add(total <= window.room_bytes)

    def _is_read(self, visit: int) -> Any:
        if self._problem.is_read(visit, True):
            return 1
        return 1 - self._kept(self._problem.visits[visit].page)

    def _offer(self, visit: int) -> list[_Option]:
        problem, model = self._problem, self._model
        own = problem.visits[visit]
        if isinstance(is_read := self._is_read(visit), int) and not is_read:
            return []
        slot_class = problem.needs.class_of[own.page]
        rivals = [
            (other.last_launch, other.page)
            for other in problem.visits[:visit]
            if problem.needs.class_of[other.page] == slot_class
            and (other.page in self._keeps or other.page not in self._choice.allotment.kept)
        ]
        rivals.sort()
        # Beyond these, the slots are taken whatever the window keeps.
        starts = sorted({0, *(last + 1 for last, _ in rivals if last < own.first_launch)})
        now = self._release_now(visit, rivals)
        nearest = sorted(starts, key=lambda start: abs(start - now))[:_RELEASES]
        pairs = [(gate, gate) for gate in self._gates(visit, min(nearest), now)]
        if self._window.loosened or own.first_launch == 0:
            pairs += ((UNGATED, start) for start in dict.fromkeys([0, *nearest, starts[-1]]))
        options = [_Option(gate, start, model.new_bool_var("")) for gate, start in pairs]
        model.add(sum(option.chosen for option in options) == is_read)

        keep = self._kept(own.page)
        if isinstance(keep, int) and keep:
            return options
        is_streamed = [] if isinstance(keep, int) else [~keep]
        for option in options:
            holders = rivals[bisect.bisect_left(rivals, (option.start, 0)) :]
            keeps = [self._keeps[page] for _, page in holders if page in self._keeps]
            rule = model.add(len(holders) - sum(keeps) + 1 <= self._slots[slot_class])
            rule.only_enforce_if([option.chosen, *is_streamed])
        return options

    def _release_now(self, visit: int, rivals: list[tuple[int, int]]) -> int:
        """When the visit has a slot in the present choice, or would have if it were not kept."""
        allotment, page = self._choice.allotment, self._problem.visits[visit].page
        lasts = [last for last, other in rivals if other not in allotment.kept]
        slots = allotment.slots[self._problem.needs.class_of[page]]
        return lasts[-slots] + 1 if len(lasts) >= slots else 0

    def _gates(self, visit: int, earliest: int, now: int) -> list[int]:
        """The present gate, the last, and of those that have capacity the earliest and cheapest."""
        problem, first = self._problem, self._problem.visits[visit].first_launch
        usable = [
            gate
            for gate in range(max(earliest, 1), first + 1)
            if all(
                size <= problem.room_bytes[at] + SLACK_BYTES
                for at, size in problem.shares(visit, gate)
            )
        ]
        present = self._choice.gates[visit]
        soon = sorted(usable, key=lambda gate: (gate < now, abs(gate - max(now, present))))
        cheap = sorted(soon, key=lambda g: sum(ms for _, ms in problem.slowdowns(visit, g)))
        mixed = [gate for pair in zip(soon, cheap, strict=True) for gate in pair]
        return list(dict.fromkeys([*usable[-1:], *mixed]))[:_GATES]

    def _limit_load(self) -> None:
        problem = self._problem
        loads: dict[int, list[Any]] = defaultdict(list)
        for visit, options in self._options.items():
            for option in options:
                for launch, size_bytes in problem.shares(visit, option.gate):
                    loads[launch].append(int(size_bytes) * option.chosen)
        room = list(problem.room_bytes)
        for visit in self._free_from:
            if visit < self._window.visits.start:
                for launch, size_bytes in problem.shares(visit, self._choice.gates[visit]):
                    room[launch] -= size_bytes
        for launch, terms in loads.items():
            self._model.add(sum(terms) <= max(int(room[launch] + SLACK_BYTES), 0))

    def _time(self, at_least: Any) -> Any:
        time = self._model.new_int_var(0, self._horizon, "")
        self._model.add(time >= at_least)
        return time

    def _schedule(self) -> None:
        problem, before, start = self._problem, self._before, self._window.visits.start
        # Slowdowns of launches before the window delay its first one.
        added: dict[int, list[Any]] = defaultdict(list)
        for visit, options in self._options.items():
            for option in options:
                for launch, added_ms in problem.slowdowns(visit, option.gate):
                    added[max(launch, self._first)].append(_us(added_ms) * option.chosen)

        self._ends: list[Any] = [_us(end) for end in before.launch_ends[: self._first]]
        self._reads: list[Any] = [_us(problem.costs.rows_ms), *map(_us, before.read_ends[:start])]
        staged = [_us(before.upload_ends[at]) for at in self._free_from if at < start]
        self._uploads: list[Any] = [*staged[::-1], *[0] * _MAX_STAGED_PAGES][: self._staged_pages()]
        self._firsts = [visit.first_launch for visit in problem.visits]
        self._busy: Any = 0
        self._began = computed = self._ends[-1] if self._ends else _us(problem.begin_ms)
        visit = start
        for launch in self._launches:
            while visit in self._options and self._firsts[visit] == launch:
                computed = self._arrive(visit, computed)
                visit += 1
            duration = _us(problem.costs.launch_ms[launch]) + sum(added[launch])
            self._busy += duration
            computed = self._time(computed + duration) if added[launch] else computed + duration
            self._ends.append(computed)

        # A flash that is further ahead helps the next window. Reading less breaks ties.
        reads = sum(option.chosen for options in self._options.values() for option in options)
        is_last = self._window.visits.stop == len(problem.visits)
        time = computed if is_last else 4 * computed + self._reads[-1]
        self._model.minimize(time * (len(self._options) + 1) + reads)

    def _staged_pages(self) -> int:
        sizes = sorted(self._problem.sizes[visit] for visit in self._window.visits)
        chunks = -(-sizes[len(sizes) // 2] // self._problem.program.chunk_bytes)
        return min(max(self._choice.allotment.staging_chunks // chunks, 1), _MAX_STAGED_PAGES)

    def _arrive(self, visit: int, computed: Any) -> Any:
        """Adds one visit's read and upload. Returns when its first launch may start."""
        problem, model, costs = self._problem, self._model, self._problem.costs
        if not (options := self._options[visit]):
            self._reads.append(self._reads[-1])
            return computed
        staging, handoff = self._choice.allotment.staging_chunks, _us(costs.handoff_ms)
        chunks = problem.chunks(problem.visits[visit].page, min(staging, costs.readers))
        periods = [max(c.period_ms, (c.latency_ms + c.upload_ms) / staging) for c in chunks]
        from_idle = _us(chunks[0].latency_ms + sum(periods[1:]))
        after_previous = _us(chunks[0].period_ms + sum(periods[1:]))
        upload = _us(sum(chunk.upload_ms for chunk in chunks))
        # Chunks beyond the staging are read only once the first ones have been uploaded.
        after_gate = max(upload, _us(sum(periods[staging:]) + chunks[-1].upload_ms))

        read, start = self._time(self._reads[-1]), self._time(computed)
        uploads = [self._time(earlier) for earlier in self._uploads]
        rules = [
            read >= self._reads[-1] + after_previous,
            read >= self._uploads[-1] + _us(chunks[-1].latency_ms),
            uploads[0] >= read + _us(chunks[-1].upload_ms),
            uploads[0] >= self._uploads[0] + upload,
            start >= uploads[0] + handoff,
            *(new >= old for new, old in zip(uploads[1:], self._uploads, strict=False)),
        ]
        is_optional = not isinstance(self._is_read(visit), int)
        when_read = [~self._keeps[problem.visits[visit].page]] if is_optional else []
        for rule in rules:
            model.add(rule).only_enforce_if(when_read)
        for option in options:
            rules = [read >= from_idle]
            if option.start:
                opened = self._ends[option.start - 1] + handoff
                queued = self._reads[bisect.bisect_left(self._firsts, option.start)]
                rules = [read >= queued + from_idle, read >= _us(problem.begin_ms) + from_idle]
                rules.append(uploads[0] >= opened + after_gate)
                rules += [read >= opened + from_idle] * costs.maps_pages
            for rule in rules:
                model.add(rule).only_enforce_if(option.chosen)
        self._reads.append(read)
        self._uploads = uploads
        return start

    def solve(self, seconds: float) -> Solution | None:
        for visit, options in self._options.items():
            gate = self._choice.gates[visit]
            for option in options:
                if (
                    visit in self._free_from
                    and option.gate == gate
                    and (gate or option.start == self._free_from[visit])
                ):
                    self._model.add_hint(option.chosen, True)
        solver = cp_model.CpSolver()
        solver.parameters.max_time_in_seconds = seconds
        solver.parameters.num_workers = 1
        solver.parameters.catch_sigint_signal = False  # Else Ctrl-C would end only this window.
        solver.parameters.cp_model_probing_level = 0
        solver.parameters.max_presolve_iterations = 1
        status = solver.solve(self._model)
        if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return None
        kept = self._choice.allotment.kept.difference(self._keeps)
        return Solution(
            tuple(solver.value(slots) for slots in self._slots),
            kept.union(page for page, keep in self._keeps.items() if solver.value(keep)),
            tuple(
                next((each.gate for each in options if solver.value(each.chosen)), UNGATED)
                for options in self._options.values()
            ),
            solver.value(self._ends[-1]) / 1e3,
            solver.value(self._ends[-1] - self._began - self._busy) / 1e3,
            status == cp_model.OPTIMAL,
        )
