"""Operator forms that ONNX's node cases leave out, each against onnxruntime."""

import numpy as np
import pytest
from onnx import helper, parser

from tests.frontends.harness import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    ints,
    make_model,
    run_on_constants,
    run_onnxruntime,
)


def check(op, x, *constants, opset=21, outputs=("y",), tolerance=1e-5, **attributes):
    """Applies `op` to the input `x` and to `constants`, of which None is an absent one.

    Then again, with `x` a constant too.
    """
    named = {f"c{i}": np.asarray(c) for i, c in enumerate(constants) if c is not None}
    operands = ["x", *(f"c{i}" if f"c{i}" in named else "" for i in range(len(constants)))]
    node = helper.make_node(op, operands, outputs, **attributes)
    model = make_model([node], {"x": x}, named, [name for name in outputs if name], opset)
    assert_matches_onnxruntime(model, {"x": x}, tolerance)
    assert_close(run_on_constants(model, {"x": x}), run_onnxruntime(model, {"x": x}), tolerance)


def scales(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("data", "kernel", "attributes"),
    [
        ((1, 6, 11), (4, 3, 3), {"group": 2, "dilations": [2], "pads": [1, 3], "strides": [2]}),
        ((2, 3, 7, 8), (6, 1, 2, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 2, 3), {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_convolution(data, kernel, attributes):
    check("Conv", floats(*data), floats(*kernel), floats(kernel[0]), **attributes)


@pytest.mark.parametrize(
    ("data", "kernel", "attributes"),
    [
        ((1, 4, 5), (4, 3, 4), {"group": 2, "strides": [3], "pads": [2, 1], "output_padding": [2]}),
        ((1, 2, 4, 5), (2, 3, 3, 2), {"dilations": [2, 1], "strides": [2, 2]}),
        ((1, 2, 4, 5), (2, 3, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((1, 2, 4, 5), (2, 3, 3, 3), {"output_shape": [8, 9], "strides": [2, 2]}),
    ],
)
def test_transposed_convolution(data, kernel, attributes):
    bias = floats(kernel[1] * attributes.get("group", 1))
    check("ConvTranspose", floats(*data), floats(*kernel), bias, **attributes)


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool_whose_last_window_overhangs_the_padding(count_include_pad):
    window = {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 1, 1, 0], "ceil_mode": 1}
    check("AveragePool", floats(1, 2, 8, 8), count_include_pad=count_include_pad, **window)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "window",
    [
        {"strides": [2, 3], "auto_pad": "VALID", "ceil_mode": 1},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"pads": [0, 0, 1, 1]},
    ],
)
def test_pool_padding(op, window):
    check(op, floats(1, 2, 7, 8), kernel_shape=[2, 3], **window)


def test_squeeze_with_an_empty_list_of_axes_drops_every_one_of_size_1():
    check("Squeeze", floats(1, 3, 1), ints())


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceSum", "ReduceProd", "ReduceL1", "ReduceL2"])
def test_integer_reduction_keeps_its_type(op):
    check(op, np.array([[-7, 2, 1], [9, 4, 4]], np.int32), ints(1))


def test_max_pool_indices_count_batches_and_channels():
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 0, 1]}
    check("MaxPool", floats(2, 3, 5, 6), outputs=("y", "places"), **window)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("size", [(10, 21), (3, 12)])
def test_resize_to_a_size(mode, transform, size):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    check("Resize", floats(1, 2, 5, 7), None, None, ints(1, 2, *size), **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_by_a_scale_that_gives_no_whole_size(mode):
    check("Resize", floats(1, 2, 5, 7), None, scales(1, 1, 1.7, 0.6), mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_opset_10(mode):
    check("Resize", floats(1, 2, 5, 7), scales(1, 1, 2.5, 0.6), opset=10, mode=mode)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_before_opset_13_covers_every_later_axis(op):
    check(op, floats(2, 3, 4), opset=11)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Slice", {"starts": [1], "ends": [-1], "axes": [2]}),
        ("Pad", {"pads": [0, 1, 0, 0, 0, 2], "value": 1.5}),
        ("Clip", {"min": -0.5}),
        ("Unsqueeze", {"axes": [0, 4]}),
        ("ReduceSum", {"axes": [0, 2], "keepdims": 0}),
    ],
)
def test_operands_that_old_opsets_give_as_attributes(op, attributes):
    check(op, floats(2, 3, 4), opset=9, **attributes)


@pytest.mark.parametrize(
    ("start", "end", "step"), [(-1, -(2**63), -1), (-99, -99, -2), (5, 0, -3), (1, 2**63 - 1, 4)]
)
def test_slice_clamps_its_bounds(start, end, step):
    check("Slice", floats(2, 7), ints(start), ints(end), ints(1), ints(step))


@pytest.mark.parametrize("indices", [[-1, 0, 2, 2], [4, 2, 0], -2, [[0, 1], [2, 3]]])
def test_gather_at_constant_indices(indices):
    check("Gather", floats(3, 5), np.array(indices), axis=1)


def test_scatter_at_constant_indices():
    check("ScatterND", floats(3, 4, 2), ints(2, -1, 0, 1).reshape(2, 2), floats(2, 2))


def test_padding_keeps_integers_that_a_float_cannot_hold():
    check("Pad", ints(1, 2, 3), ints(1, 2), np.int64(2**40 + 1))


def test_integer_division_rounds_towards_zero():
    check("Div", ints(-7, 7, -8, 5), ints(2, -2, -3, 7))


def test_top_k_breaks_ties_by_position():
    check("TopK", floats(3, 40).round(), ints(9), outputs=("y", "places"))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhwc,hkc->bhwk", (2, 3, 4, 5), (3, 6, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("iij,k->kj", (3, 3, 2), (4,)),
    ],
)
def test_einsum(equation, left, right):
    check("Einsum", floats(*left), floats(*right), equation=equation)


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 0.5}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_bidirectional_recurrence_over_sequences_of_unequal_length(op, gates, attributes):
    weights = floats(2, 3 * gates, 4), floats(2, 3 * gates, 3, seed=1), floats(2, 6 * gates)
    check(
        op,
        floats(3, 3, 4),
        *weights,
        np.array([3, 0, 2], np.int32),
        floats(2, 3, 3),
        outputs=("y", "last"),
        direction="bidirectional",
        hidden_size=3,
        **attributes,
    )


@pytest.mark.parametrize(
    ("op", "operands", "outputs", "attributes"),
    [
        ("BiasGelu", [(8,)], ("y",), {}),
        ("FastGelu", [(8,)], ("y",), {}),
        ("QuickGelu", [], ("y",), {"alpha": 1.3}),
        ("SkipLayerNormalization", [(1, 3, 8), (8,), (8,), (8,)], ("y", "", "", "sum"), {}),
        ("SkipSimplifiedLayerNormalization", [(1, 3, 8), (8,), (8,)], ("y",), {"epsilon": 0.1}),
    ],
)
def test_fused_operators_of_onnxruntime(op, operands, outputs, attributes):
    constants = [floats(*shape, seed=seed) for seed, shape in enumerate(operands, 1)]
    check(op, floats(1, 3, 8), *constants, outputs=outputs, domain="com.microsoft", **attributes)


def parsed(text):
    return parser.parse_model('<ir_version: 10, opset_import: ["": 21, "local": 1]>' + text)


def test_loop_with_a_constant_trip_count_is_unrolled():
    model = parsed("""
        g (float[3] x) => (float[3] y, float[4, 3] all) <int64 n = {4}, bool yes = {1}> {
            y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[3] v)
                                                 => (bool go, float[3] w, float[3] seen) {
                go = Identity(c)
                step = Cast <to = 1> (i)
                seen = Mul(v, x)
                w = Add(seen, step)
            }>
        }""")
    assert_matches_onnxruntime(model, {"x": floats(3)})


def test_branch_that_a_shape_rules_out_may_hold_unsupported_operators():
    model = parsed("""
        g (float[2, 2] x) => (float[2, 2] y) <int64 four = {4}> {
            size = Size(x)
            fits = Equal(size, four)
            y = If(fits) <then_branch = t () => (float[2, 2] a) { a = Neg(x) },
                          else_branch = e () => (float[2, 2] b) { d = Det(x) b = Mul(x, d) }>
        }""")
    assert_matches_onnxruntime(model, {"x": floats(2, 2)})


def test_functions_of_the_model_get_their_callers_attributes():
    model = parsed("""
        g (float[5] x) => (float[5] y) {
            h = local.Leak <slope = 0.5> (x)
            y = local.Leak(h)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""")
    assert_matches_onnxruntime(model, {"x": floats(5) - 1})


def test_empty_past_drops_out_of_a_concatenation():
    inputs = {"past": floats(1, 0, 4), "x": floats(1, 3, 4)}
    model = make_model([helper.make_node("Concat", ["past", "x"], ["y"], axis=1)], inputs)
    assert assert_matches_onnxruntime(model, inputs).input_names == ("x",)


@pytest.mark.parametrize(
    ("shape", "image", "block", "attributes"),
    [
        ((2, 12, 9), (6, 7), (2, 3), {"strides": [2, 3], "pads": [1, 0, 0, 2]}),
        (
            (1, 6, 12),
            (9, 4),
            (3, 2),
            {"strides": [2, 1], "dilations": [2, 1], "pads": [1, 0, 2, 0]},
        ),
    ],
)
def test_columns_add_back_into_an_image(shape, image, block, attributes):
    check("Col2Im", floats(*shape), ints(*image), ints(*block), **attributes)


def test_recurrence_over_no_steps_ends_in_zeros():
    lstm = helper.make_node(
        "LSTM", ["x", "w", "r", "", "", "h", "h"], ["", "y", "c"], hidden_size=3
    )
    inputs = {"x": floats(0, 2, 4), "h": floats(1, 2, 3)}
    model = make_model([lstm], inputs, {"w": floats(1, 12, 4), "r": floats(1, 12, 3)}, ("y", "c"))
    assert_close(run_on_constants(model, inputs), dict.fromkeys("yc", 0 * inputs["h"]))
