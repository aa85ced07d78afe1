import dataclasses
import random
import shutil

import numpy as np
import pytest

from flashmem_tvm import Engine, inspect, load
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.program import Page, Visit
from flashmem_tvm.planner.costs import Costs, Flash, Goal
from flashmem_tvm.planner.planning import Brief, Subject, choice_at, make_plan
from flashmem_tvm.planner.problem import Choice, Problem
from flashmem_tvm.planner.simulate import simulate
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import ReadRate, Transfer
from flashmem_tvm.runtime.allotment import Needs
from flashmem_tvm.tools.report.stalls import Cause, find_stalls
from tests.planner.cases import random_program
from tests.runtime.packages import write_chain

PAGES = 10
PHONE = ESTIMATES["adreno-750"]


def pipeline(read_ms, upload_ms, launch_ms, staging, slots, kept=(), gates=None, **others):
    """Equal pages with a launch each, whose times can be worked out by hand."""
    program = random_program(random.Random(0), PAGES, PAGES)
    entry = dataclasses.replace(
        program.entries[0], visits=tuple(Visit(at, at, at) for at in range(PAGES))
    )
    program = dataclasses.replace(
        program, pages=(Page(0, 0, 8000, (0,)),) * PAGES, entries=(entry,)
    )
    flash, upload = Flash((ReadRate(8000, 1, 8e6 / read_ms),)), Transfer(0, 8e6 / upload_ms)
    by_launch = ((value,) * PAGES for value in (launch_ms, 8000, 0))
    costs = Costs(
        specialise(program), *by_launch, 8000 / upload_ms, flash, 4, False, upload, upload
    )
    problem = Problem(program, dataclasses.replace(costs, **others), Goal.REPEATED)
    choice = Choice(problem.needs.assign(staging, (slots, 0), kept), gates or (0,) * PAGES)
    timeline = simulate(problem, choice, with_spans=True)
    stalls = find_stalls(entry, timeline.spans, timeline.total_ms)
    idle = {cause: sum(each.ms_by_cause.get(cause, 0) for each in stalls) for cause in Cause}
    return round(timeline.total_ms, 6), {
        cause: round(ms, 3) for cause, ms in idle.items() if ms > 1e-3
    }


def test_times_and_causes_agree_with_pipelines_worked_out_by_hand():
    start, flash, room, upload = Cause.START, Cause.FLASH, Cause.ROOM, Cause.UPLOAD
    # The slowest of the three steps sets the pace, once the pipeline is full.
    assert pipeline(5, 1, 2, staging=2, slots=2) == (
        10 * 5 + 1 + 2,
        {start: 6, flash: 26, upload: 1},
    )
    assert pipeline(2, 1, 5, staging=2, slots=2) == (2 + 1 + 10 * 5, {start: 3})
    # One slot: a page is read during the launch before, and uploaded after it.
    assert pipeline(2, 1, 5, staging=2, slots=1) == (2 + 10 * (1 + 5), {start: 3, upload: 9})
    late = tuple(range(PAGES))
    assert pipeline(2, 1, 5, staging=2, slots=4, gates=late)[0] == 2 + 10 * (1 + 5)
    # Read straight into the one slot, nothing overlaps.
    assert pipeline(2, 1, 5, 2, 1, maps_pages=True) == (80, {start: 3, room: 18, upload: 9})
    # With the first five kept, the flash has a head start of five launches.
    assert pipeline(5, 1, 2, staging=2, slots=2, kept=range(5))[0] == 5 * 5 + 1 + 2
    # Each upload but the first lengthens a launch by half its own time.
    slopes = (0.5 / 8000,) * PAGES
    assert pipeline(2, 1, 5, 2, 2, slowdown_ms_per_byte=slopes)[0] == 53 + 9 * 0.5


@pytest.mark.parametrize("is_planned", [False, True])
def test_the_runtime_spends_a_budget_as_the_simulator_does(tmp_path, chain, is_planned):
    path = shutil.copyfile(chain.path, tmp_path / "m.fmem")
    if is_planned:
        budget_bytes = inspect(path).min_budget_bytes + chain.page_bytes // 2
        make_plan(Subject.read(path), Brief(PHONE, budget_bytes, time_limit_s=0))[0].apply(path)
    subject, info = Subject.read(path), inspect(path)
    needs, kept_counts = Needs(subject.program), set()
    for budget in (
        np.linspace(info.min_budget_bytes, info.resident_budget_bytes, 12).astype(int).tolist()
    ):
        allotment = needs.spend(subject.program.plan, budget - subject.fixed_bytes, readers=4)
        with Engine(budget, readers=4) as engine, engine.load(path) as model:
            for _ in range(2):
                chain.check(model.run(chain.inputs))
            assert model.stats.kept_bytes == sum(needs.page_bytes[page] for page in allotment.kept)
            assert engine.stats.used_bytes == subject.fixed_bytes + allotment.size_bytes
        kept_counts.add(len(allotment.kept))
    assert len(kept_counts) > 5 and max(kept_counts) == info.pages


@pytest.mark.opencl
def test_repeated_runs_in_half_the_weights_read_what_and_as_long_as_simulated(tmp_path):
    sample, rate = write_chain(tmp_path / "m.fmem", layers=120), 10_000_000
    weight_bytes = sample.program.weight_bytes
    brief = Brief(PHONE, weight_bytes // 2, Goal.REPEATED, (), None, rate, time_limit_s=0.5)
    make_plan(Subject.read(sample.path), brief)[0].apply(sample.path)
    subject = Subject.read(sample.path)
    problem = subject.problem(brief)
    choice = choice_at(problem, subject.program.plan, weight_bytes // 2 - subject.fixed_bytes)
    timeline, runs = simulate(problem, choice), []
    with load(sample.path, weight_bytes // 2, read_rate=rate) as model:
        for _ in range(4):
            sample.check(model.run(sample.inputs))
            runs.append(model.stats)
    assert {each.bytes_read for each in runs[1:]} == {timeline.bytes_read}
    assert timeline.bytes_read <= 0.65 * weight_bytes
    assert min(each.last_run_ms for each in runs) >= 0.95 * timeline.total_ms


def test_readers_beyond_those_that_just_keep_up_still_count_for_something():
    rates = tuple(ReadRate(8000, threads, 2e9) for threads in (2, 4, 8))
    times = [Flash(rates, 1e9).read_ms(8000, threads) for threads in (2, 4, 8, 16)]
    assert times[0] > times[1] > times[2] == times[3] == pytest.approx(0.008)
    assert times[0] < 1.05 * times[2]
