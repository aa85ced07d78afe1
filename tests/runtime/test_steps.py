"""Entries that choose their sizes and their path as they run."""

import os
import signal
import threading
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import (
    Argument,
    ArgumentKind,
    Assign,
    Entry,
    Jump,
    Launch,
    Launches,
    LookUp,
    Operation,
    Origin,
    Require,
    Tensor,
    Variable,
)
from flashmem_tvm.package.terms import evaluate
from flashmem_tvm.runtime import Engine, TensorInfo, inspect, load
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from tests.runtime.packages import (
    ARENA,
    UNLUCKY_MESSAGE,
    WIDTH,
    Terms,
    number,
    path_inputs,
    write_entry,
    write_paths,
)
from tests.runtime.test_damage import changed
from tests.waiting import overtaken

LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1


def check(sample, inputs, outputs):
    expected = sample.reference(inputs)
    assert outputs["y"].shape == expected.shape
    assert outputs["y"].tobytes() == expected.tobytes()


def pages_read(spans):
    """How often each page was read, given that each has two chunks."""
    chunks = Counter(span.index for span in spans if span.kind == "read")
    return {page: count / 2 for page, count in chunks.items()}


def budget_with_slots(sample, slots):
    """Two staging chunks and these slots, and no room for a page beside them."""
    slot_bytes = sample.program.pages[0].size_bytes + 256
    return inspect(sample.path).min_budget_bytes + (24 << 10) + (slots - 1) * slot_bytes


@pytest.mark.parametrize("extra_bytes", [0, 60_000, 200_000, 1 << 20])
def test_every_size_and_path_gives_numpys_bits_at_every_budget(paths, spy, extra_bytes):
    spy.poison, spy.upload_delay_us, spy.launch_delay_us = 1, 300, 300
    budget = inspect(paths.path).min_budget_bytes + extra_bytes
    with load(paths.path, budget, host=spy.host) as model:
        for tokens in (24, 1, 3, 4, 12, 14, 23):
            for is_negative in (False, True):
                inputs = path_inputs(tokens, is_negative)
                check(paths, inputs, model.run(inputs))
        check(paths, inputs, model.submit(inputs).result(30))
        check(paths, inputs, model.run_traced(inputs)[0])
        assert spy.peak_bytes < model.stats.peak_bytes <= budget


def test_a_package_reports_the_range_of_each_axis(paths):
    info = inspect(paths.path)
    ids = TensorInfo("ids", (1, 24), "int64", min_shape=(1, 1))
    assert info.inputs == (TensorInfo("x", (WIDTH,), "float32"), ids)
    assert info.outputs == (TensorInfo("y", (48, WIDTH), "float32", (1, WIDTH)),)


@pytest.mark.parametrize("tokens", [1, 24])
def test_an_output_holds_only_its_live_bytes(tmp_path, tokens):
    sample = write_paths(tmp_path / "m.fmem", copies=200)  # Above 1 MiB, it leaves through staging.
    with load(sample.path, read_rate="5MB/s") as model:
        outputs = model.run(inputs := path_inputs(tokens))
    check(sample, inputs, outputs)
    assert outputs["y"].base is None


@pytest.mark.parametrize(("is_negative", "pages"), [(True, {0, 1, 2}), (False, {3, 4, 5})])
def test_only_the_branch_that_is_taken_is_read(paths, is_negative, pages):
    with load(paths.path) as model:
        model.prefetch()
        time.sleep(0.05)
        assert pages_read(model.trace(path_inputs(3, is_negative))) == dict.fromkeys(pages, 1)
        assert model.stats.bytes_read == 3 * paths.program.pages[0].size_bytes + 3 * (4 * WIDTH + 8)


@pytest.mark.opencl
@pytest.mark.parametrize(("slots", "reads"), [(1, 6), (3, 1)])
def test_a_loop_reads_its_pages_again_only_if_they_lost_their_slots(tmp_path, slots, reads):
    def stream(program):
        plan = replace(program.plan, budget_bytes=1, stream_order=(0, *[1] * (slots - 1)))
        return replace(program, plan=plan)

    sample = write_paths(tmp_path / "m.fmem", edit=stream)
    with load(sample.path, budget_with_slots(sample, slots)) as model:
        outputs, spans = model.run_traced(sample.inputs)
        assert model.stats.kept_bytes == 0
    sample.check(outputs)
    assert pages_read(spans) == {3: 1, 4: 1, 5: 1, 6: reads, 7: reads, 8: reads}


def test_gates_hold_uploads_back_in_every_round_of_a_loop(tmp_path, spy):
    def gate(program):
        gates = tuple(visit.first_launch for visit in program.entries[0].visits)
        plan = replace(program.plan, budget_bytes=1, stream_order=(0, 1), gates=(gates,))
        return replace(program, plan=plan)

    sample = write_paths(tmp_path / "m.fmem", edit=gate)
    spy.launch_delay_us = 3000
    with load(sample.path, budget_with_slots(sample, 2), host=spy.host) as model:
        outputs, spans = model.run_traced(sample.inputs)
    sample.check(outputs)
    uploads = [span for span in spans if (span.kind, span.index) == ("upload", 7)][::2]
    before = [span for span in spans if (span.kind, span.index) == ("launch", 8)]
    assert len(uploads) == len(before) == 6
    for launch, upload in zip(before, uploads, strict=True):
        assert upload.start_ns >= launch.end_ns


def test_a_trace_has_every_launch_of_a_long_loop_and_a_profile_sums_them(tmp_path):
    sample = write_paths(tmp_path / "m.fmem", tokens=600, rows=2)
    with load(sample.path) as model:
        order = [span.index for span in model.trace(sample.inputs) if span.kind == "launch"]
        times_ms = model.profile(sample.inputs)
    assert order == [0, *[1] * 600, 5, 6, 7, *[8, 9, 10] * 150, 11]
    assert [time_ms > 0 for time_ms in times_ms] == [index in order for index in range(12)]


def test_a_run_that_overtakes_another_of_the_same_model_has_its_own_sizes(paths):
    info = inspect(paths.path)
    with Engine(info.min_budget_bytes + info.arena_bytes, read_rate="2MB/s") as engine:
        model = engine.load(paths.path)

        def interrupt():
            check(paths, inputs := path_inputs(2, True), model.run(inputs, priority=1))

        paths.check(overtaken(engine, model, paths.inputs, interrupt, 100_000))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (path_inputs(25), "'ids' has size 25 on axis 1 and the package takes 1 to 24; give"),
        (path_inputs(0), "'ids' has size 0 on axis 1 and the package takes 1 to 24; give"),
        (path_inputs(13), f"^{UNLUCKY_MESSAGE}$"),
        ({"ids": [[1, 2], [3, 4]]}, r"'ids' has shape \[2, 2\] .* compiled for \[1, 1\.\.24\]"),
        ({"ids": [1, 2]}, r"'ids' has shape \[2\] .* compiled for \[1, 1\.\.24\]"),
        ({"ids": [[1, 100]]}, "'ids' holds 100 at position 1"),
    ],
)
def test_bad_sizes_are_refused_before_the_run_begins(paths, spy, change, message):
    with load(paths.path, host=spy.host) as model:
        launches = spy.launches
        with pytest.raises(Error, match=message):
            model.submit(paths.inputs | change)
        assert spy.launches == launches
        paths.check(model.run(paths.inputs))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("variables.1.high", 0, "'is negative' becomes 1 and the package allows 0 to 0"),
        ("variables.2.high", 5, "'round' becomes 6 and the package allows 0 to 5"),
        ("variables.0", Variable("n", 1, 5, Origin.SHAPE, 1, 1, "too long"), "^too long$"),
        ("steps.10", Require(3, "not this branch"), "^not this branch$"),
        ("outputs.0.shape.0", 10, "output 'y' has size 18 on axis 0 .* allows 0 to 10"),
        ("outputs.0.arena_offset", 16_000, "output 'y' takes 4608 bytes .* room for 3136"),
        ("lookups.0.arena_offset", 17_000, "'ids' has 9 indices .* room for 8 rows"),
    ],
)
def test_a_run_that_breaks_a_bound_fails_and_the_next_works(tmp_path, path, value, message):
    sample = write_paths(tmp_path / "m.fmem", edit=lambda p: changed(p, f"entries.0.{path}", value))
    with load(sample.path) as model:
        with pytest.raises(Error, match=message):
            model.run(path_inputs(9, True))
        assert model.run(path_inputs(2))["y"].shape == (2, WIDTH)


def test_a_lookup_in_a_branch_checks_its_indices_only_if_it_is_taken(tmp_path):
    sample = write_paths(
        tmp_path / "m.fmem",
        edit=lambda p: changed(
            changed(p, "entries.0.steps.1", Assign(2, 3)), "entries.0.steps.10", LookUp(0)
        ),
    )
    with load(sample.path) as model:
        assert model.run(path_inputs(1) | {"ids": [[100]]})["y"].shape == (1, WIDTH)
        with pytest.raises(Error, match="'ids' holds 100 at position 0"):
            model.run(path_inputs(1, True) | {"ids": [[100]]})


def echo(name="main", low=0, high=6, steps=lambda t, n, m: ()):
    """Takes a[n, m], b[n] and c[n + m], and returns a."""
    t = Terms()
    n, m = t("VARIABLE", 0), t("VARIABLE", 1)
    a, b = Tensor("a", "int8", (high, high), 0, (n, m)), Tensor("b", "int8", (high,), 8192, (n,))
    c = Tensor("c", "int8", (2 * high,), 8192, (t("ADD", n, m),))
    variables = tuple(Variable(v, low, high, Origin.SHAPE, 0, axis) for axis, v in enumerate("nm"))
    steps = steps(t, n, m)
    outputs = (replace(a, name=name),)
    return Entry(name, 9000, (a, b, c), outputs, (), (), (), (), variables, tuple(t), steps)


def echoed(n, m):
    a = np.arange(n * m).reshape(n, m).astype("int8")
    return {"a": a, "b": np.zeros(n, "int8"), "c": np.zeros(n + m, "int8")}


def test_inputs_must_agree_on_the_sizes_that_they_share(tmp_path):
    with load(write_entry(tmp_path / "m.fmem", echo(high=100))) as model:
        for sizes in ((3, 5), (0, 4), (100, 2)):
            np.testing.assert_array_equal(model.run(echoed(*sizes))["main"], echoed(*sizes)["a"])
        with pytest.raises(Error, match=r"'b' has size 4 .* 'a' has 3 on axis 0, and both are 'n'"):
            model.run(echoed(3, 5) | {"b": np.zeros(4, "int8")})
        with pytest.raises(Error, match=r"'c' has size 4 on axis 0 and the other sizes call for 8"):
            model.run(echoed(3, 5) | {"c": np.zeros(4, "int8")})
        with pytest.raises(Error, match=r"'a' takes 10000 bytes at these sizes .* room for 9000"):
            model.run(echoed(100, 100))


def test_a_run_takes_the_first_entry_whose_ranges_hold_its_shapes(tmp_path):
    with load(write_entry(tmp_path / "m.fmem", echo("small", 1, 3), echo("big", 2, 6))) as model:
        assert [list(model.run(echoed(n, 2))) for n in (1, 3, 4)] == [["small"], ["small"], ["big"]]
        with pytest.raises(Error, match=r"no entry takes .*small: 'a' int8\[1\.\.3, 1\.\.3\]"):
            model.run(echoed(7, 2))


def test_sample_inputs_have_the_named_sizes_or_the_largest_that_the_model_takes(tmp_path):
    def steps(t, n, m):
        step, one = t("CONSTANT", 32), t("CONSTANT", 1)
        rests = [t("SUBTRACT", s, t("MULTIPLY", t("DIVIDE", s, step), step)) for s in (n, m)]
        return (Require(t("LESS", t("ADD", *rests), one), "both must be multiples of 32"),)

    path = write_entry(tmp_path / "m.fmem", echo(low=1, high=70, steps=steps))
    with load(path) as model:
        assert model.run(sample_inputs(path))["main"].shape == (64, 64)
        assert model.run(sample_inputs(path, shapes={"b": (32,)}))["main"].shape == (32, 64)
    with pytest.raises(Error, match="both must be multiples of 32"):
        sample_inputs(path, shapes={"a": (5, 32)})
    with pytest.raises(Error, match=r"no entry takes 'a' \[71, 1\]; .* int8\[1\.\.70, 1\.\.70\]"):
        sample_inputs(path, shapes={"a": (71, 1)})


def scalar_entry(inputs, variables, terms, steps, launches=()):
    tensors = tuple(Tensor(name, dtype, (), 0) for name, dtype in inputs.items())
    return Entry("main", 4 * WIDTH, tensors, (), (), (), (), launches, variables, terms, steps)


@pytest.mark.parametrize("operation", [each.name for each in Operation][2:])
def test_terms_floor_and_saturate_like_exact_integers(tmp_path, operation):
    t = Terms()
    a, b, wanted = (t("VARIABLE", variable) for variable in range(3))
    result, one = t(operation, a, b), t("CONSTANT", 1)
    differs = t("ADD", t("LESS", result, wanted), t("LESS", wanted, result))
    names = ("a", "b", "wanted")
    variables = tuple(Variable(n, LOWEST, HIGHEST, Origin.VALUE, i) for i, n in enumerate(names))
    agree = Require(t("SUBTRACT", one, differs), "differs")
    entry = scalar_entry(dict.fromkeys(names, "int64"), variables, tuple(t), (agree,))
    late = replace(entry, name="late", steps=(Launches(0), agree))  # The executor checks this one.
    values = (LOWEST, LOWEST + 1, -7, -2, -1, 0, 1, 2, 7, 1 << 32, HIGHEST)
    with load(write_entry(tmp_path / "m.fmem", entry, late)) as model:
        for name in ("main", "late"):
            for x in values:
                for y in values:
                    exact = {"ADD": x + y, "SUBTRACT": x - y, "MULTIPLY": x * y, "MIN": min(x, y)}
                    exact |= {"DIVIDE": y and x // y, "MAX": max(x, y), "LESS": int(x < y)}
                    answer = min(max(exact[operation], LOWEST), HIGHEST)
                    assert evaluate(entry, (x, y, 0))[result] == answer
                    model.run({"a": x, "b": y, "wanted": answer}, entry=name)
            with pytest.raises(Error, match="differs"):
                model.run({"a": 1, "b": 1, "wanted": 3}, entry=name)


def test_values_are_checked_against_their_range_and_against_32_bits(tmp_path):
    t = Terms()
    launch = Launch(2, 1, 1, (ARENA, Argument(ArgumentKind.TERM, t("VARIABLE", 0))))
    steps = (Jump(t("VARIABLE", 1), 2), Launches(1))
    variables = (Variable("n", 0, 1 << 40, Origin.VALUE), Variable("go", 0, 1, Origin.VALUE, 1))
    entry = scalar_entry({"n": "int64", "go": "bool"}, variables, tuple(t), steps, (launch,))
    with load(write_entry(tmp_path / "m.fmem", entry)) as model:
        assert model.run({"n": 1 << 31, "go": False}) == model.run({"n": 1, "go": True}) == {}
        with pytest.raises(Error, match="a kernel is given 2147483648, which does not fit 32 bits"):
            model.run({"n": 1 << 31, "go": True})
        with pytest.raises(Error, match="'n' is -1 and the package takes 0 to 1099511627776"):
            model.run({"n": -1, "go": False})


@pytest.mark.parametrize("launches", [0, 1])
def test_an_endless_loop_steps_aside_and_can_be_stopped(tmp_path, tiny, spy, launches):
    t = Terms()
    steps = (Launches(launches), Jump(t("CONSTANT", 0), 0))
    body = (Launch(2, 1, 1, (ARENA, number(1))),) * launches
    path = write_entry(tmp_path / "m.fmem", scalar_entry({}, (), tuple(t), steps, body))
    with Engine(host=spy.host, max_queued_launches=8) as engine:
        endless, other = engine.load(path), engine.load(tiny.path)
        future = endless.submit({})
        time.sleep(0.1)
        tiny.check(other.run(tiny.inputs, priority=1))
        engine.set_budget("64MiB")
        assert future.cancel()
        tiny.check(other.run(tiny.inputs))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            endless.run({})
        assert spy.most_queued <= 8
