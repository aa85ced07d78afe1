import ast
import dataclasses
import itertools
import random
import time
from pathlib import Path

import numpy as np
import pytest

from flashmem_tvm import Error
from flashmem_tvm.package.program import STAGING_STEP
from flashmem_tvm.planner import check
from flashmem_tvm.planner.check import check_plan
from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.planner.greedy import greedy
from flashmem_tvm.planner.planning import Brief, as_plan, choice_at, make_plan
from flashmem_tvm.planner.problem import Choice
from flashmem_tvm.planner.simulate import simulate
from flashmem_tvm.planner.solver import Window, solve_window
from tests.planner.cases import random_profile, random_program, small_problem, subject_of

# The solver rounds the slowdown of each ungated upload to a microsecond.
ROUNDING_MS = 2e-3


def faults_of(problem, choice):
    size_bytes, is_cold = choice.allotment.size_bytes, problem.goal is Goal.COLD
    plan = as_plan(problem, choice, size_bytes, frozenset())
    return check_plan(problem.program, plan, size_bytes, problem.costs, is_cold)


def brute_force_ms(problem, staging_chunks, room_bytes, loosened):
    """The simulator's best over every allotment and gate that the checker passes."""
    needs, pages = problem.needs, range(len(problem.program.pages))
    subsets = [kept for count in range(5) for kept in itertools.combinations(pages, count)]
    slots = list(itertools.product(*(range(least, 5) for least in needs.min_slots)))
    allotments = {needs.assign(staging_chunks, each, kept) for each in slots for kept in subsets}
    trials, seen = [], set()
    for allotment in allotments:
        arrivals = tuple(problem.arrivals(allotment))
        if allotment.size_bytes > room_bytes or arrivals in seen:
            continue
        seen.add(arrivals)
        gates = [
            range(0 if loosened else min(visit.first_launch, 1), visit.first_launch + 1)
            if number in dict(arrivals)
            else [0]
            for number, visit in enumerate(problem.visits)
        ]
        choices = (Choice(allotment, each) for each in itertools.product(*gates))
        trials += ((simulate(problem, choice).total_ms, choice) for choice in choices)
    trials.sort(key=lambda trial: trial[0])
    return next(ms for ms, choice in trials if not faults_of(problem, choice))


def solved_ms(problem, start, room_bytes, loosened):
    window = Window(range(len(problem.visits)), room_bytes, frozenset(), loosened)
    solution = solve_window(problem, start, simulate(problem, start), window, 10)
    allotment = problem.needs.assign(start.allotment.staging_chunks, solution.slots, solution.kept)
    choice = Choice(allotment, solution.gates)
    assert solution.is_optimal and allotment.size_bytes <= room_bytes
    assert faults_of(problem, choice) == []
    assert simulate(problem, choice).total_ms == pytest.approx(solution.end_ms, abs=ROUNDING_MS)
    return solution.end_ms


def test_on_small_cases_the_solver_matches_brute_force():
    beats_greedy, pays_for_capacity = 0, 0
    for seed in range(60):
        rng = random.Random(seed)
        problem = small_problem(rng)
        room_bytes = problem.needs.min_room_bytes + rng.randrange(45_000)
        start = greedy(problem, room_bytes)
        strict, loose = (solved_ms(problem, start, room_bytes, each) for each in (False, True))
        chunks = start.allotment.staging_chunks
        best = [brute_force_ms(problem, chunks, room_bytes, each) for each in (False, True)]
        assert [strict, loose] == pytest.approx(best, abs=ROUNDING_MS), seed
        beats_greedy += loose < simulate(problem, start).total_ms - ROUNDING_MS
        pays_for_capacity += loose < strict - ROUNDING_MS
    assert beats_greedy >= 5 and pays_for_capacity >= 5


def random_brief(seed, pages=26):
    rng = random.Random(seed)
    subject = subject_of(random_program(rng, pages, 2 * pages, chunks=rng.choice((1, 8))))
    spare_bytes = int(subject.program.weight_bytes * rng.choice((0, 0.1, 0.3, 0.7, 2)))
    goal, budget_bytes = rng.choice(list(Goal)), subject.min_budget_bytes + spare_bytes
    pins = (
        ["w7", "w1?"][: rng.randrange(3)] if spare_bytes > subject.program.weight_bytes / 2 else []
    )
    return subject, Brief(random_profile(rng), budget_bytes, goal, pins, time_limit_s=0.3)


def test_every_plan_passes_the_checker_and_none_is_worse_than_greedy():
    gains, gated = 0, 0
    for seed in range(12):
        subject, brief = random_brief(seed)
        saved, summary = make_plan(subject, dataclasses.replace(brief, time_limit_s=2))
        problem, room_bytes = subject.problem(brief), brief.budget_bytes
        pinned = [7, *range(10, 20)][: (0, 1, 11)[len(brief.pins)]]
        is_cold = brief.goal is Goal.COLD
        arguments = room_bytes, problem.costs, is_cold, pinned, summary.simulated_ms
        assert check_plan(subject.program, saved.plan, *arguments) == [], seed
        timeline = simulate(problem, choice_at(problem, saved.plan, room_bytes))
        assert timeline.total_ms == summary.simulated_ms <= summary.greedy_ms + 1e-3, seed
        gains += summary.simulated_ms < 0.999 * summary.greedy_ms
        gated += summary.gated_uploads > 0
    assert gains and gated


@pytest.mark.parametrize("seed", range(12))
def test_more_budget_is_never_slower_with_one_plan(seed):
    subject, brief = random_brief(seed)
    plan = make_plan(subject, dataclasses.replace(brief, time_limit_s=0.1))[0].plan
    budgets = subject.min_budget_bytes + np.linspace(0, 2 * subject.program.weight_bytes, 60)
    for goal in Goal:
        problem = subject.problem(dataclasses.replace(brief, goal=goal))
        times = [simulate(problem, choice_at(problem, plan, int(b))).total_ms for b in budgets]
        assert max(np.diff(times)) <= 1e-9
        assert goal is Goal.COLD or times[-1] < times[0]


@pytest.mark.parametrize("seed", [0, 1, 2, 205, 235, 317])
def test_more_budget_is_never_slower_when_each_is_planned(seed):
    subject, brief = random_brief(seed)
    problem = subject.problem(brief)
    budgets = subject.min_budget_bytes + np.linspace(0, 2 * subject.program.weight_bytes, 25)
    times = [simulate(problem, greedy(problem, int(budget))).total_ms for budget in budgets]
    assert max(np.diff(times)) <= 1.1e-3  # Candidates are compared to a microsecond.


def test_the_time_limit_holds_for_a_long_program():
    subject, brief = random_brief(2, pages=600)
    began = time.process_time()
    _, summary = make_plan(subject, dataclasses.replace(brief, time_limit_s=1))
    assert time.process_time() - began < 2 and sum(summary.windows.values()) > 40


def test_pins_that_cannot_be_met_are_refused():
    subject, brief = random_brief(0)
    with pytest.raises(Error, match=r"no page holds a weight named 'v1'.* such as 'w0'"):
        make_plan(subject, dataclasses.replace(brief, pins=["v1"]))
    tight = dataclasses.replace(brief, pins=["w*"], budget_bytes=subject.min_budget_bytes)
    with pytest.raises(Error, match=r"cannot hold the pinned weights: they need \d+") as refusal:
        make_plan(subject, tight)
    needed = int(str(refusal.value).split("they need ")[1].split()[0])
    assert make_plan(subject, dataclasses.replace(tight, budget_bytes=needed))[1].kept_pages == 26
    with pytest.raises(Error, match="cannot hold the pinned"):
        make_plan(subject, dataclasses.replace(tight, budget_bytes=needed - 1))


def test_the_checker_finds_each_kind_of_fault():
    subject, brief = random_brief(1)
    problem, room_bytes = subject.problem(brief), subject.min_budget_bytes
    plan = as_plan(problem, greedy(problem, room_bytes), room_bytes, frozenset())
    firsts = tuple(visit.first_launch for visit in problem.visits)
    no_capacity = dataclasses.replace(problem.costs, capacity_bytes=(0,) * 52)

    def faults(costs=problem.costs, pinned=(), promised_ms=None, **changes):
        changed = dataclasses.replace(plan, **changes)
        found = check_plan(subject.program, changed, room_bytes, costs, True, pinned, promised_ms)
        return " ".join(found)

    assert faults() == faults(no_capacity, gates=(firsts,)) == ""
    assert "every page once" in faults(keep_order=plan.keep_order[1:])
    assert "class that does not exist" in faults(stream_order=(3,))
    assert "beyond the budget" in faults(stream_order=(STAGING_STEP,))
    assert "after its use" in faults(gates=((*firsts[:-1], firsts[-1] + 1),))
    assert "gates for" in faults(gates=(firsts[1:],))
    assert "no free slot" in faults(gates=((*firsts[:-1], 1),))
    assert "has capacity for 0" in faults(
        no_capacity, gates=(tuple(max(f - 1, 0) for f in firsts),)
    )
    assert "pinned and does not stay" in faults(pinned=range(26))
    assert "faster than the flash" in faults(promised_ms=1e-3)


def test_the_checker_imports_nothing_from_the_planners():
    statements = ast.parse(Path(check.__file__).read_text()).body
    modules = {each.module for each in statements if isinstance(each, ast.ImportFrom)}
    assert {name for name in modules if "flashmem" in name} == {"flashmem_tvm.package.program"}
