"""One run of a package on one device, with the sums that simulating and planning both need."""

import functools
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flashmem_tvm.package.program import Program
from flashmem_tvm.planner.costs import Costs, Goal
from flashmem_tvm.runtime.allotment import Allotment, Needs

# The gate of a visit whose upload starts as soon as it has a slot, whichever launch then runs.
UNGATED = 0


@dataclass(frozen=True)
class Choice:
    """What a plan decides at one budget. `gates` is by visit of the course."""

    allotment: Allotment
    gates: tuple[int, ...]


@dataclass(frozen=True)
class Chunk:
    size_bytes: int
    latency_ms: float  # of a read that is alone
    period_ms: float  # from the previous read's end, with every reader busy
    upload_ms: float


class Problem:
    def __init__(self, program: Program, costs: Costs, goal: Goal) -> None:
        self.program, self.costs, self.goal, self.needs = program, costs, goal, Needs(program)
        self.course = course = costs.course
        self.visits = course.entry.visits
        self._repeats = Counter(course.visits)
        self.sizes = [program.pages[visit.page].size_bytes for visit in self.visits]
        self.visits_of: dict[int, list[int]] = defaultdict(list)
        for number, visit in enumerate(self.visits):
            self.visits_of[visit.page].append(number)
        self.load_ms = costs.load_ms if goal is Goal.COLD else 0
        self.begin_ms = self.load_ms + costs.input_ms + costs.rows_ms
        self._arrivals = [ms * costs.arrival_bytes_per_ms for ms in costs.launch_ms]
        self._arrivals_before = [0, *itertools.accumulate(self._arrivals)]
        # What gated uploads may put on a launch: its capacity, and no more than can arrive.
        self.room_bytes = list(map(min, costs.capacity_bytes, self._arrivals))
        weighted = zip(costs.slowdown_ms_per_byte, costs.launch_ms, strict=True)
        self._mean_slowdown = sum(a * b for a, b in weighted) / (sum(costs.launch_ms) or 1)
        self.shares = functools.cache(self._shares)
        self.slowdowns = functools.cache(self._slowdowns)
        self.chunks = functools.cache(self._chunks)
        self._read_ms = functools.cache(costs.flash.read_ms)

    def is_read(self, visit: int, is_kept: bool) -> bool:
        is_first = self.visits_of[self.visits[visit].page][0] == visit
        return not is_kept or (self.goal is Goal.COLD and is_first)

    def first_gate(self, visit: int) -> int | None:
        """A gate must mean the same on every path, so it follows a launch of the visit's stretch.

        None if there is no such launch, or if a loop makes the visit again.
        """
        first = self.visits[visit].first_launch
        earliest = self.course.stretch_start(first) + 1
        is_once = self._repeats[self.course.visits[visit]] == 1
        return earliest if is_once and earliest <= first else None

    def stored_gates(self, gates: Sequence[int]) -> tuple[int, ...]:
        """The course's gates in the package's numbers. A visit that it does not make has none."""
        stored = [UNGATED] * len(self.program.entries[self.course.number].visits)
        for visit, gate in zip(self.course.visits, gates, strict=True):
            stored[visit] = gate and self.course.launches[gate]
        return tuple(stored)

    def course_gates(self, stored: Sequence[int]) -> tuple[int, ...]:
        """The reverse. A gate before its stretch is open by the time that the run gets there."""
        gates = []
        for number, visit in zip(self.course.visits, self.visits, strict=True):
            first = visit.first_launch
            gate = first - (self.course.launches[first] - stored[number]) if stored else UNGATED
            gates.append(gate if gate > self.course.stretch_start(first) else UNGATED)
        return tuple(gates)

    def arrivals(self, allotment: Allotment) -> Iterator[tuple[int, int]]:
        """Each visit whose page is read, and the first launch during which it can have a slot.

        A loop's next pass finds a page that no other has displaced from its slot.
        """
        # By class, when each slot is free and which of the package's visits filled it.
        in_use: list[list[tuple[int, int]]] = [[] for _ in allotment.slots]
        for number, (visit, own) in enumerate(zip(self.visits, self.course.visits, strict=True)):
            if visit.page in allotment.kept:
                if self.is_read(number, True):
                    yield number, 0
                continue
            slot_class = self.needs.class_of[visit.page]
            slots = in_use[slot_class]
            if self._repeats[own] > 1 and (same := [each for each in slots if each[1] == own]):
                slots.remove(same[0])
                heapq.heapify(slots)
            elif len(slots) == allotment.slots[slot_class]:
                yield number, heapq.heappop(slots)[0]
            else:
                yield number, 0
            heapq.heappush(slots, (visit.last_launch + 1, own))

    def output_ms(self, allotment: Allotment) -> float:
        """Large outputs leave through every chunk of staging at once."""
        return max(self.costs.output_ms, self.costs.serial_output_ms / allotment.staging_chunks)

    def floor_ms(self, allotment: Allotment) -> float:
        """No gates make an allotment faster than all its reading, or than all its computing."""
        threads = min(allotment.staging_chunks, self.costs.readers)
        pages = (self.visits[visit].page for visit, _ in self.arrivals(allotment))
        read_ms = sum(chunk.period_ms for page in pages for chunk in self.chunks(page, threads))
        compute_ms = self.begin_ms + sum(self.costs.launch_ms)
        return max(read_ms + self.costs.rows_ms, compute_ms) + self.output_ms(allotment)

    def _chunks(self, number: int, threads: int) -> tuple[Chunk, ...]:
        page, step = self.program.pages[number], self.program.chunk_bytes
        kind = self.program.slot_classes[page.slot_class].format
        sizes = [min(step, page.size_bytes - at) for at in range(0, page.size_bytes, step)]
        distinct = {
            size: Chunk(
                size,
                self._read_ms(size, 1),
                self._read_ms(size, threads),
                self.costs.upload_ms(kind, size),
            )
            for size in set(sizes)
        }
        return tuple(distinct[size] for size in sizes)

    def _shares(self, visit: int, gate: int) -> tuple[tuple[int, float], ...]:
        """The bytes of a gated upload that arrive during each launch. The rest is waited for."""
        left, shares = float(self.sizes[visit]), []
        for launch in range(gate, self.visits[visit].first_launch if gate != UNGATED else 0):
            shares.append((launch, min(left, self._arrivals[launch])))
            if (left := left - shares[-1][1]) <= 0:
                break
        return tuple(shares)

    def _slowdowns(self, visit: int, gate: int) -> tuple[tuple[int, float], ...]:
        """The time that an upload adds to launches. An ungated one pays the mean of all.

        This depends on the gate and not on the budget, which is why more budget is never slower.
        """
        if gate != UNGATED:
            slopes = self.costs.slowdown_ms_per_byte
            return tuple((at, size * slopes[at]) for at, size in self.shares(visit, gate))
        first = self.visits[visit].first_launch
        overlapped_bytes = min(self.sizes[visit], self._arrivals_before[first])
        return ((first - 1, overlapped_bytes * self._mean_slowdown),) if first else ()
