"""Values that pass through float64 are as good as onnxruntime's, or are refused."""

import numpy as np
import pytest
from onnx import parser

from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.refusals import UnsupportedModel
from tests.frontends.harness import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    run_on_device,
    run_onnxruntime,
)

INPUTS = {"x": floats(2, 3) * 100, "n": np.int64([[(1 << 40) + 1, -3, 7]])}


def model_of(body, result="float[2, 3]"):
    return parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        doubles (float[rows, 3] x, int64[1, 3] n) => ({result} y)
        <double tenth = {{0.1}}, double half = {{0.5}}, double huge = {{1e100}}> {{
            wide = Cast<to = 11>(x)
            count = Cast<to = 11>(n)
            {body}
        }}""")


def fixed(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    return model


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = Cast<to = 1>(wide)", "float[2, 3]"),
        ("y = Cast<to = 6>(wide)", "int32[2, 3]"),
        ("t = Transpose(count) y = CastLike(t, n)", "int64[3, 1]"),
        ("t = Add(wide, half) u = Neg(t) y = Cast<to = 1>(u)", "float[2, 3]"),
        ("t = Floor(wide) y = Cast<to = 7>(t)", "int64[2, 3]"),
        ("y = Less(wide, half)", "bool[2, 3]"),
    ],
)
def test_exactly(body, result):
    assert_matches_onnxruntime(fixed(model_of(body, result)), INPUTS, 0)


@pytest.mark.parametrize("step", ["Mul(wide, tenth)", "Div(wide, count)", "Sin(wide)"])
def test_to_the_rounding_of_float32(step):
    assert_matches_onnxruntime(fixed(model_of(f"t = {step} y = Cast<to = 1>(t)")), INPUTS, 2e-7)


@pytest.mark.parametrize(
    "body",
    [
        "t = Add(wide, half) u = Sub(t, wide) y = Cast<to = 1>(u)",
        "t = Mul(wide, wide) u = Sqrt(t) y = Cast<to = 1>(u)",
        "t = Mul(wide, tenth) u = Cast<to = 7>(t) y = Cast<to = 1>(u)",
        "t = Sub(count, wide) y = Cast<to = 1>(t)",
        "t = Div(wide, huge) y = Cast<to = 1>(t)",
        "t = ReduceSum(wide) y = Cast<to = 1>(t)",
        "y = Identity(wide)",
    ],
)
def test_what_needs_the_precision_is_refused(body):
    with pytest.raises(UnsupportedModel, match="type float64 is not supported"):
        load_model(fixed(model_of(body)))


def test_a_live_size_that_is_scaled_in_float64(tmp_path):
    body = """
        shape = Shape(wide) real = Cast<to = 11>(shape) scaled = Mul(real, half)
        whole = Ceil(scaled) ends = Cast<to = 7>(whole) starts = Sub(shape, shape)
        y = Slice(x, starts, ends)"""
    model, inputs = model_of(body, "float[?, 2]"), INPUTS | {"x": floats(5, 3)}
    actual = run_on_device(model, inputs, tmp_path, shapes={"x": (range(1, 9), 3)})
    assert_close(actual, run_onnxruntime(model, inputs))
