"""Slices whose bounds only a run knows, against onnxruntime."""

import contextlib

import numpy as np
import pytest
from onnx import parser

import flashmem_tvm as flashmem
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.refusals import UnsupportedModel
from tests.frontends.harness import assert_close, floats, ints, run_onnxruntime

X = floats(2, 9)


def model_of(inputs, body):
    return parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        slices (float[2, 9] x, {inputs}) => (float y)
        <int64[1] front = {{0}}, int64[1] one = {{1}}, int64 four = {{4}}, int64[1] two = {{2}},
         int64[1] back = {{-2}}, int64[1] far = {{9223372036854775807}}> {{ {body} }}""")


@contextlib.contextmanager
def checker(model, folder, **options):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    flashmem.compile(model, folder / "m.fmem", **options)
    with flashmem.load(folder / "m.fmem") as loaded:

        def check(**inputs):
            inputs = {"x": X} | {name: np.asarray(value) for name, value in inputs.items()}
            assert_close(loaded.run(inputs), run_onnxruntime(model, inputs))

        yield check


WINDOW = """
    j = Add(i, four)
    start = Unsqueeze(i, front)
    end = Unsqueeze(j, front)
    y = Slice(x, start, end, one{})"""


def test_window_from_an_input_is_exact_at_every_start_and_waits_for_nothing(tmp_path):
    model = model_of("int64 i", WINDOW.format(""))
    graph = load_model(model)
    (control,) = graph.controls
    assert control.variable.high > 1 << 32  # the input itself, not an int32 from the device
    with checker(model, tmp_path) as check:
        for i in (*range(-15, 11), -(1 << 40), 1 << 40):
            check(i=i)


@pytest.mark.parametrize(("step", "last"), [("", 5), (", two", 6)])
def test_window_from_a_computed_start_has_a_fixed_length_and_a_guard(step, last, tmp_path):
    model = model_of("int64[2] pair", "i = ReduceSum<keepdims = 0>(pair)" + WINDOW.format(step))
    assert load_model(model).controls == ()
    with checker(model, tmp_path) as check:
        for i in (0, 3, last, -5, -9):
            check(pair=ints(i - 1, 1))
        for i in (last + 1, -4, -1, -10, 1 << 40):
            with pytest.raises(
                flashmem.Error, match=r"4 positions.*pass an end of their axis of 9"
            ):
                check(pair=ints(i - 1, 1))


def test_crop_on_two_axes_whose_ends_are_put_together(tmp_path):
    body = """
        top = Gather(corner, front)
        left = Gather(corner, one)
        bottom = Add(top, one)
        right = Add(two, left)
        ends = Concat<axis = 0>(bottom, right)
        y = Slice(x, corner, ends)"""
    model = model_of("int64[2] corner", body)
    assert load_model(model).controls == ()
    with checker(model, tmp_path) as check:
        for corner in ((0, 0), (1, 7), (1, -4)):
            check(corner=ints(*corner))


@pytest.mark.parametrize("step", ["one", "back"])
def test_other_bounds_are_read_back(step, tmp_path):
    body = f"a = Neg(start) b = Neg(end) y = Slice(x, a, b, one, {step})"
    with checker(model_of("int64[1] start, int64[1] end", body), tmp_path) as check:
        for start in (-(1 << 40), -7, -1, 0, 3, 12):
            for end in (-(1 << 40), -5, 0, 2, 1 << 40):
                check(start=ints(start), end=ints(end))


def test_window_in_a_branch_reads_its_start_back(tmp_path):
    body = f"""
        i = ReduceSum<keepdims = 0>(pair)
        y = If(wanted) <
            then_branch = yes () => (float[?, ?] z) {{ {WINDOW.format("").replace("y =", "z =")} }},
            else_branch = no () => (float[?, ?] z) {{ z = Neg(x) }}>"""
    with checker(model_of("int64[2] pair, bool wanted", body), tmp_path) as check:
        for i, wanted in ((2, True), (7, True), (99, False)):
            check(pair=ints(i, 0), wanted=wanted)


def test_window_as_long_as_a_live_size(tmp_path):
    body = """
        length = Shape(tokens)
        i = ReduceSum(pair)
        j = Add(i, length)
        window = Slice(x, i, j, one)
        y = Add(window, tokens)"""
    model, shapes = model_of("int64[2] pair, float[n] tokens", body), {"tokens": (range(1, 6),)}
    assert load_model(model, shapes).controls == ()
    with checker(model, tmp_path, shapes=shapes) as check:
        for i, length in ((8, 1), (2, 5)):
            check(pair=ints(i, 0), tokens=floats(length))


def test_tail_feeds_further_operators(tmp_path):
    body = "tail = Slice(x, start, far, one) e = Exp(tail) y = ReduceSum(e, one)"
    with checker(model_of("int64[1] start", body), tmp_path) as check:
        for start in (0, 4, -2, 9):
            check(start=ints(start))


def test_input_that_sizes_a_slice_is_offered_as_a_constant():
    body = """
        tail = Slice(x, start, far, one)
        size = Shape<start = 1>(tail)
        y = ReduceSum(x, size)"""
    with pytest.raises(UnsupportedModel) as refusal:
        load_model(model_of("int64[1] start", body))
    assert refusal.value.constant_inputs == {"start"}
