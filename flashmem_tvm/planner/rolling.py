"""Improves a choice with CP-SAT, a window of visits at a time, within a time limit."""

import time
from collections import Counter
from dataclasses import dataclass

from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.planner.greedy import MIN_GAIN_FROM_GATES, keep_order, place_gates, score
from flashmem_tvm.planner.problem import UNGATED, Choice, Problem
from flashmem_tvm.planner.simulate import Timeline, simulate
from flashmem_tvm.planner.solver import Solution, Window, solve_window
from flashmem_tvm.support.progress import Progress, track

WINDOW_VISITS = 12
# A choice this near to its floor is not worth solving for. A cold run gains only from gates.
_CLOSE_ENOUGH = {Goal.COLD: 1 + MIN_GAIN_FROM_GATES, Goal.REPEATED: 1.001}
_BORROWED_PAGES = 2
_MIN_SOLVE_S = 0.2
_MAX_SOLVE_S = 2.0


@dataclass(frozen=True)
class Windows:
    """How many windows ended at each step of the fallback."""

    within_capacity: int = 0
    loosened: int = 0
    kept_more: int = 0
    greedy: int = 0


def improve(
    problem: Problem,
    choice: Choice,
    room_bytes: int,
    pinned: frozenset[int],
    deadline: float,
    progress: Progress | None = None,
) -> tuple[Choice, Windows]:
    """A window's solution is taken only if the simulator finds the whole run better with it.

    A window that cannot have its pages in time within capacity is solved again with capacities
    loosened, then with room to keep more pages, and failing those it stays as it was.
    """
    first, timeline, count = choice, simulate(problem, choice), len(problem.visits)
    outcomes: Counter[str] = Counter()
    borrowed_bytes = _BORROWED_PAGES * max(problem.needs.page_bytes, default=0)
    steps = [("within_capacity", False, 0), ("loosened", True, 0)]
    steps += [("kept_more", True, borrowed_bytes)] * (count > WINDOW_VISITS)
    starts = range(0, count, WINDOW_VISITS)
    share_s = (deadline - time.monotonic()) / max(len(starts), 1) / len(steps)
    seconds = min(max(share_s, _MIN_SOLVE_S), _MAX_SOLVE_S)
    sweep = max(int((deadline - time.monotonic()) / seconds / len(steps)), 1)
    for visits in track(_windows(problem, timeline, sweep), "Solving", progress):
        outcome = "greedy"
        for name, loosened, extra_bytes in steps:
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            enough_ms = _CLOSE_ENOUGH[problem.goal] * problem.floor_ms(choice.allotment)
            if len(starts) > 1 and timeline.total_ms <= enough_ms:
                deadline = 0
                break
            window = Window(visits, room_bytes + extra_bytes, pinned, loosened)
            solution = solve_window(problem, choice, timeline, window, min(seconds, left_s))
            if solution is None:
                continue
            if (candidate := _merged(problem, choice, window, solution, room_bytes)) is None:
                continue
            if score(trial := simulate(problem, candidate)) < score(timeline):
                choice, timeline, outcome = candidate, trial, name
                if solution.stall_ms == 0:
                    break
        outcomes[outcome] += 1
    ungated = Choice(choice.allotment, (UNGATED,) * count)
    plain = min(first, ungated, key=lambda each: score(simulate(problem, each)))
    enough_ms = (1 - MIN_GAIN_FROM_GATES) * simulate(problem, plain).total_ms
    if any(plain.gates) or timeline.total_ms < enough_ms:
        return choice, Windows(**outcomes)
    if plain is first:
        return first, Windows(greedy=len(starts))
    outcomes["loosened"] += outcomes.pop("within_capacity", 0)
    return ungated, Windows(**outcomes)


def _windows(problem: Problem, timeline: Timeline, sweep: int) -> list[range]:
    """In sweeps from the start of the run to its end. Those that lose most come first."""
    count, ends = len(problem.visits), [problem.begin_ms, *timeline.launch_ends]
    windows = [range(at, min(at + WINDOW_VISITS, count)) for at in range(0, count, WINDOW_VISITS)]

    def lost_ms(window: range) -> float:
        first, last = (problem.visits[at].first_launch for at in (window[0], window[-1]))
        return ends[last + 1] - ends[first] - sum(problem.costs.launch_ms[first : last + 1])

    ranks = {window: at for at, window in enumerate(sorted(windows, key=lost_ms, reverse=True))}
    return sorted(windows, key=lambda window: (ranks[window] // sweep, window.start))


def _merged(
    problem: Problem, choice: Choice, window: Window, solution: Solution, room_bytes: int
) -> Choice | None:
    """Room that the window borrowed comes from the lowest-ranked pages that others keep."""
    needs, kept, visits = problem.needs, set(solution.kept), window.visits
    allotment = needs.assign(choice.allotment.staging_chunks, solution.slots, kept)
    if allotment.size_bytes > room_bytes:
        inside = {problem.visits[visit].page for visit in visits}
        spare = kept - inside - window.pinned
        lenders = [page for page in keep_order(problem) if page in spare]
        while allotment.size_bytes > room_bytes:
            if not lenders:
                return None
            kept.remove(lenders.pop())
            allotment = needs.assign(allotment.staging_chunks, solution.slots, kept)
    wishes = (*choice.gates[: visits.start], *solution.gates, *choice.gates[visits.stop :])
    return Choice(allotment, place_gates(problem, allotment, wishes))
