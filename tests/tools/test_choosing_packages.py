"""Each tool on a package with a range, a branch and a loop, against its real runs."""

import collections
import dataclasses
import json
import re
import shutil

import numpy as np
import onnx
import pytest

from flashmem_tvm import Error, compile, inspect, load
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.planner.check import check_plan
from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.planner.greedy import greedy, place_gates
from flashmem_tvm.planner.planning import Brief, Subject, as_plan, choice_at, make_plan
from flashmem_tvm.planner.problem import Choice
from flashmem_tvm.planner.simulate import simulate
from flashmem_tvm.profiling import measure
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import Profile
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.rpc_tools import local_tracker
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.tools.check.checking import check
from tests.choosing_model import (
    FIRST,
    HEAVY,
    LAST,
    LIGHT,
    MATRIX_BYTES,
    MOST_TOKENS,
    OPTIONS,
    ROW_BYTES,
    WIDTH,
    choosing_inputs,
    choosing_model,
)
from tests.cli.invoke import flashmem, printed
from tests.frontends.harness import assert_close, floats, run_onnxruntime

LAYER_FLOPS = (2 * WIDTH + 1) * WIDTH  # for each token
RUNS = [(1, True, 0), (7, False, 3), (MOST_TOKENS, True, 2)]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choosing")
    onnx.save(choosing_model(), folder / "m.onnx")
    options = "--shape", f"ids=1x1..{MOST_TOKENS}", "--page-size", "16KiB"
    flashmem("compile", folder / "m.onnx", "-o", folder / "m.fmem", *options)
    return folder / "m.fmem"


def saved(folder, *run):
    np.savez(folder / "in.npz", **choosing_inputs(*run))
    return "--inputs", folder / "in.npz"


def weights_of(program, course):
    return [name for visit in course.entry.visits for name in program.pages[visit.page].weights]


def test_inspect_shows_the_ranges(package):
    text = printed("inspect", package)
    assert "ids: int64 1x1..40\n" in text and "y: float32 1x1..40x64\n" in text


@pytest.mark.parametrize("run", RUNS)
def test_a_traced_course_is_the_run(package, run):
    (tokens, is_light, count), program, inputs = run, read_program(package), choosing_inputs(*run)
    with load(package) as model:
        outputs, spans = model.run_traced(inputs)
    course = follow(program, inputs, spans)[0]
    assert list(course.launches) == [span.index for span in spans if span.kind == "launch"]
    side = LIGHT if is_light else HEAVY
    assert weights_of(program, course) == [*FIRST, *side, *["step"] * count, *LAST]
    assert course.entry.outputs[0].shape == outputs["y"].shape and course.assumptions == ()
    flops = {course.entry.launches[visit.first_launch].flops for visit in course.entry.visits}
    assert flops == {tokens * LAYER_FLOPS}


def test_a_course_says_what_it_assumes(package):
    program = read_program(package)
    course = specialise(program)
    assert weights_of(program, course) == [*FIRST, *HEAVY, "step", *LAST]
    assert course.describe() == "ids=1x40, bias=4, count=scalar"
    assert re.search("its bound.*reads more.*one pass", " ".join(course.assumptions))
    course = specialise(program, {"ids": (1, 5), "count": np.array(3)})
    assert weights_of(program, course).count("step") == 3 and len(course.assumptions) == 1
    course = specialise(program, {"count": np.array(1 << 30)})
    assert weights_of(program, course)[-1] == LAST[-1]
    assert "loops stop after" in course.assumptions[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--shape", "ids=1x41"), r"'ids' cannot be 1x41: the package takes 1x1\.\.40"),
        (("--shape", "ids=7"), "'ids' cannot be 7"),
        (("--shape", "id=1x4"), "no input 'id'"),
        (("--shape", "ids=1x1..4"), "with no range"),
        (("--shape", "ids=1x4", "--inputs", "in.npz"), "either them or --shape"),
    ],
)
@pytest.mark.parametrize("command", ["plan", "bench"])
def test_a_wrong_shape_gets_its_remedy(package, command, options, message):
    with pytest.raises(Error, match=message):
        flashmem(command, package, *options, *("--profile", "mali-g78") * (command == "plan"))


def test_a_plan_and_a_report_follow_the_sizes(package, tmp_path):
    options = package, "--profile", "mali-g78", "-o", tmp_path / "out"
    small, whole = (
        flashmem("plan", *options, "--time-limit", 0, *shape)
        for shape in (("--shape", "ids=1x2"), ())
    )
    assert small["simulated_ms"] < whole["simulated_ms"]
    assert whole["bytes_read"] - small["bytes_read"] == 38 * (ROW_BYTES + 8)
    assert "Assumed" in printed("plan", *options, "--time-limit", 0)
    assert "ids=1x2" in flashmem("report", *options, "--shape", "ids=1x2")["shapes"]
    assert "Assumed: a branch that depends on values" in (tmp_path / "out").read_text()


@pytest.mark.parametrize("goal", Goal)
def test_a_gated_plan_holds_at_every_size_and_on_every_path(package, tmp_path, goal):
    path = shutil.copy(package, tmp_path)
    subject, given = Subject.read(path), choosing_inputs(9, False, 2)
    brief = Brief(ESTIMATES["adreno-750"], subject.min_budget_bytes, goal, time_limit_s=0)
    brief = dataclasses.replace(brief, given=given)
    problem, room_bytes = subject.problem(brief), subject.min_budget_bytes - subject.fixed_bytes
    choice = greedy(problem, room_bytes)
    gates = place_gates(problem, choice.allotment, [None] * len(problem.visits))
    plan = as_plan(problem, Choice(choice.allotment, gates), subject.min_budget_bytes, frozenset())
    assert (
        sum(map(bool, plan.gates[0])) >= 6 and choice_at(problem, plan, room_bytes).gates == gates
    )
    arguments = room_bytes, problem.costs, goal is Goal.COLD
    assert check_plan(subject.program, plan, *arguments) == []
    early = dataclasses.replace(plan, gates=((*plan.gates[0][:-1], 1),))
    assert "across a jump" in " ".join(check_plan(subject.program, early, *arguments))
    replace_program(path, dataclasses.replace(subject.program, plan=plan))
    with load(path, subject.min_budget_bytes) as model:
        for inputs in (choosing_inputs(*run) for run in RUNS):
            assert_close(model.run(inputs), run_onnxruntime(choosing_model(), inputs))


def test_the_simulator_reads_what_the_runtime_reads_and_nothing_ahead_of_a_jump(package, tmp_path):
    path, inputs = shutil.copy(package, tmp_path), choosing_inputs(7, False, 3)
    subject = Subject.read(path)
    budget = subject.min_budget_bytes + 4 * MATRIX_BYTES
    brief = Brief(ESTIMATES["mali-g78"], budget, Goal.REPEATED, time_limit_s=0.3, given=inputs)
    plan, summary = make_plan(subject, brief)
    plan.apply(path)
    with load(path, budget) as model:
        for _ in range(2):
            model.run(inputs)
        assert model.stats.bytes_read == summary.bytes_read
    problem = subject.problem(dataclasses.replace(brief, goal=Goal.COLD))
    spans = simulate(problem, greedy(problem, 1 << 30), with_spans=True).spans
    heavy = next(at for at, page in enumerate(subject.program.pages) if HEAVY[0] in page.weights)
    starts = {(span.kind, span.index): span.start_ns for span in spans}
    assert starts["read", heavy] > starts["launch", min(problem.course.read_backs) - 1]


def test_compiling_for_a_profile_gives_a_plan_and_the_same_answers(tmp_path):
    compile(choosing_model(), tmp_path / "m.fmem", **OPTIONS, profile="mali-g78", budget="1MiB")
    assert read_program(tmp_path / "m.fmem").plan.budget_bytes == 1 << 20
    with load(tmp_path / "m.fmem", "1MiB") as model:
        inputs = choosing_inputs(*RUNS[1])
        assert_close(model.run(inputs), run_onnxruntime(choosing_model(), inputs))


def test_a_profile_has_the_launches_at_the_named_sizes(package, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "measure_device", lambda *_: ESTIMATES["mali-g78"])
    flashmem("profile", package, "--shape", "ids=1x7", "-o", tmp_path / "device.json")
    profile = Profile.read(tmp_path / "device.json")
    matmul = max(profile.launches, key=lambda each: each.traits.flops)
    assert matmul.traits.flops == 7 * LAYER_FLOPS
    subject = Subject.read(package)
    at_7, at_40 = (
        subject.problem(Brief(profile, given={"ids": (1, size)})).costs.launch_ms[0]
        for size in (7, 40)
    )
    assert at_7 == pytest.approx(matmul.alone_ms + profile.launch_gap_ms) and at_40 >= at_7


def test_a_real_report_and_a_trace_show_the_path_that_was_taken(package, tmp_path):
    inputs = saved(tmp_path, 7, True, 3)
    options = "--profile", "mali-g78", "--run", "-o", tmp_path / "r.html"
    assert flashmem("report", package, *inputs, *options)["assumptions"] == []
    page = (tmp_path / "r.html").read_text()
    assert LIGHT[0] in page and HEAVY[0] not in page
    flashmem("run", package, *inputs, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = [each["args"] for each in events if each.get("cat") == "launch"]
    matmuls = [each["launch"] for each in launches if each["flops"] == 7 * LAYER_FLOPS]
    assert sorted(collections.Counter(matmuls).values()) == [1] * 9 + [3]


def test_behind_a_tracker_bench_counts_only_what_the_run_needs_and_check_passes(package, tmp_path):
    with local_tracker("phone") as tracker:
        remote = *saved(tmp_path, 7, True, 3), "--tracker", tracker.address, "--key", tracker.key
        result = flashmem("bench", package, *remote, "--repeat", 1)
        verdict = flashmem("check", package, "--against", package.with_suffix(".onnx"), *remote)
    assert result["bytes_needed"] == pytest.approx(10 * MATRIX_BYTES + 7 * ROW_BYTES, abs=16)
    assert result["same_bits"] and verdict["passed"]


@pytest.mark.parametrize(
    ("weight", "layer"),
    [("first2", "after_first2"), ("last1", "after_last1"), ("step", "after_last0")],
)
def test_check_finds_the_first_wrong_layer_at_live_sizes(package, tmp_path, weight, layer):
    onnx.save(choosing_model(**{weight: floats(WIDTH, WIDTH, seed=99)}), tmp_path / "other.onnx")
    verdict = check(package, tmp_path / "other.onnx", choosing_inputs(7, False, 3), LocalPool())
    assert verdict.first_wrong_layer.name == layer


def test_check_gives_the_reference_the_values_that_are_constants(package, tmp_path):
    source, path = package.with_suffix(".onnx"), tmp_path / "m.fmem"
    options = "--shape", "ids=1x1..40", "--value", "count=2", "--value", "bias=-0.1"
    flashmem("compile", source, "-o", path, *options, "--page-size", "16KiB")
    assert [each.name for each in inspect(path).inputs] == ["ids"]
    assert flashmem("check", path, "--against", source, "--shape", "ids=1x3")["passed"]
    inputs = choosing_inputs(3, False, 2) | {"bias": np.full(4, -0.1)}
    assert check(path, source, inputs, LocalPool()).passed
    with pytest.raises(Error, match="compiled with --value count=2"):
        check(path, source, inputs | {"count": np.array(3)}, LocalPool())
