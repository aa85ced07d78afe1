"""The greedy plan: the best of a grid of allotments, with each upload as early as it may be."""

import itertools
from collections.abc import Iterator, Sequence

from flashmem_tvm.lowering.default_plan import spread_evenly
from flashmem_tvm.package.program import STAGING_STEP, Plan
from flashmem_tvm.planner.problem import UNGATED, Choice, Problem
from flashmem_tvm.planner.simulate import Timeline, simulate
from flashmem_tvm.runtime.allotment import Allotment

# Gates can only lose where the profile is wrong, so they must promise at least this much.
MIN_GAIN_FROM_GATES = 0.01
# Sums of floats must not make a share that fits exactly seem too large.
SLACK_BYTES = 0.5


def score(timeline: Timeline) -> tuple[float, int]:
    """Lower is better: the time, to a microsecond, and then the bytes read."""
    return round(timeline.total_ms, 3), timeline.bytes_read


def keep_order(problem: Problem, *groups: Sequence[int] | frozenset[int]) -> tuple[int, ...]:
    """Every page: each group in turn, then the entry's others, spread evenly through the run."""
    spread = [*spread_evenly(list(problem.visits_of)), *range(len(problem.program.visited_pages))]
    firsts = [page for group in map(frozenset, groups) for page in spread if page in group]
    return tuple(dict.fromkeys(firsts + spread))


def stream_order(problem: Problem, staging_chunks: int, slots: Sequence[int]) -> tuple[int, ...]:
    """The steps to an allotment, the most useful first, for budgets that cannot have them all."""
    wanted = [count - least for count, least in zip(slots, problem.needs.min_slots, strict=True)]
    steps = []
    for slot_class in problem.needs.slot_order():
        steps += [slot_class + 1] * (wanted[slot_class] > 0)
        wanted[slot_class] -= 1
    staging, firsts = [STAGING_STEP] * (staging_chunks - 1), len(set(steps))
    half = problem.costs.readers - 1
    early = min(half, 3)
    return (
        *staging[:early],
        *steps[:firsts],
        *staging[early:half],
        *steps[firsts:],
        *staging[half:],
    )


def place_gates(
    problem: Problem, allotment: Allotment, wishes: Sequence[int | None]
) -> tuple[int, ...]:
    """Each visit's wish if that has a slot and capacity, or else the earliest gate that has."""
    room, gates, previous = list(problem.room_bytes), [UNGATED] * len(wishes), 1

    def fits(visit: int, gate: int) -> bool:
        return all(size <= room[at] + SLACK_BYTES for at, size in problem.shares(visit, gate))

    for visit, free_from in problem.arrivals(allotment):
        gate, first = wishes[visit], problem.visits[visit].first_launch
        if gate == UNGATED or (earliest := problem.first_gate(visit)) is None:
            continue
        free_from = max(free_from, earliest)
        if gate is None or gate < free_from or not fits(visit, gate):
            # At `first` the launch waits for the whole upload, which needs no capacity.
            later = range(max(free_from, min(previous, first)), first + 1)
            gate = next(each for each in later if fits(visit, each))
        for launch, size_bytes in problem.shares(visit, gate):
            room[launch] -= size_bytes
        gates[visit] = previous = gate
    return tuple(gates)


def greedy(problem: Problem, room_bytes: int, pinned: frozenset[int] = frozenset()) -> Choice:
    """The room must hold the pinned pages beside the least that streams.

    Neither the grid nor its gates depend on the room, so more room is never slower.
    """
    ungated = (UNGATED,) * len(problem.visits)
    # Among equals, more staging and then more slots better survive an uneven device.
    allotments = list(_allotments(problem, room_bytes, pinned))[::-1]
    trials: list[tuple[tuple[float, int], bool, int, Choice]] = []
    for floor_ms, rank in sorted(
        (problem.floor_ms(each), at) for at, each in enumerate(allotments)
    ):
        if trials and round(floor_ms, 3) > min(trials)[0][0]:
            break
        for gates in {ungated, _worthwhile_gates(problem, allotments[rank], pinned)}:
            choice = Choice(allotments[rank], gates)
            trials.append((score(simulate(problem, choice)), any(gates), rank, choice))
    return min(trials)[-1]


def _worthwhile_gates(
    problem: Problem, allotment: Allotment, pinned: frozenset[int]
) -> tuple[int, ...]:
    """For the allotment's staging and slots with only the pinned pages kept."""
    count, ungated = len(problem.visits), (UNGATED,) * len(problem.visits)
    # All that gates can save is slowdown.
    slowdown_ms = sum(ms for at in range(count) for _, ms in problem.slowdowns(at, UNGATED))
    bare = problem.needs.assign(allotment.staging_chunks, allotment.slots, pinned)
    if slowdown_ms <= MIN_GAIN_FROM_GATES * sum(problem.costs.launch_ms):
        return ungated
    gates = place_gates(problem, bare, [None] * count)
    gated_ms, ungated_ms = (simulate(problem, Choice(bare, g)).total_ms for g in (gates, ungated))
    return gates if gated_ms < (1 - MIN_GAIN_FROM_GATES) * ungated_ms else ungated


def _allotments(problem: Problem, room_bytes: int, pinned: frozenset[int]) -> Iterator[Allotment]:
    """Each count of staging and of slots that fits, with the rest of the room spent on pages."""
    needs, readers = problem.needs, problem.costs.readers
    order, slot_order = keep_order(problem, pinned), needs.slot_order()
    steps = (base << shift for shift in range(len(slot_order).bit_length()) for base in (2, 3))
    counts = sorted({min(count, len(slot_order)) for count in (0, 1, *steps)})
    stagings = sorted({min(chunks, 2 * readers) for chunks in (1, 2, 4, 8, 16)})
    for staging_chunks, count in itertools.product(stagings, counts):
        slots = list(needs.min_slots)
        for slot_class in slot_order[:count]:
            slots[slot_class] += 1
        if needs.assign(staging_chunks, slots, pinned).size_bytes <= room_bytes:
            streaming = (STAGING_STEP,) * (staging_chunks - 1)
            streaming += tuple(slot_class + 1 for slot_class in slot_order[:count])
            yield needs.spend(Plan(0, order, room_bytes, streaming), room_bytes, readers)
