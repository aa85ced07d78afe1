"""Tensors with no elements, as inputs, operands and outputs, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper, parser

import flashmem_tvm as flashmem
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.refusals import UnsupportedModel
from tests.frontends.harness import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    ints,
    make_model,
    run_on_device,
    run_on_host,
    run_onnxruntime,
)

node = helper.make_node
# Too large to be evaluated at compile time.
WIDE = 5000


@pytest.mark.parametrize(
    ("op", "shape", "constants", "attributes"),
    [
        ("Relu", (0, 3), [], {}),
        ("Softplus", (0, 3), [], {}),
        ("Less", (0, WIDE), [floats(WIDE)], {}),
        ("Softmax", (2, 0), [], {}),
        ("MatMul", (0, WIDE), [floats(WIDE, 2)], {}),
        ("MatMul", (2, 0), [floats(0, 3)], {}),
        ("Gemm", (2, 0), [floats(0, WIDE), floats(WIDE)], {}),
        ("Conv", (0, 2, 5, 5), [floats(300, 2, 3, 3), floats(300)], {}),
        ("MaxPool", (0, 2, 5, 5), [], {"kernel_shape": [2, 2]}),
        ("LayerNormalization", (0, WIDE), [floats(WIDE), floats(WIDE)], {}),
        ("BatchNormalization", (0, WIDE, 2), [floats(WIDE) ** 2] * 4, {}),
        ("Concat", (0, 3), [floats(0, 2)], {"axis": 1}),
        ("Pad", (0, 3), [ints(1, 0, 1, 0), np.float32(2)], {}),
        ("Tile", (0, 3), [ints(2, 2)], {}),
        ("Gather", (0, 3), [ints(2, 0)], {"axis": 1}),
        ("CumSum", (0, 3), [np.array(1)], {}),
        ("ArgMax", (0, 3), [], {"axis": 1}),
        *((f"Reduce{kind}", (2, 0), [ints(1)], {}) for kind in ("Sum", "Prod", "Max", "Min", "L2")),
    ],
)
def test_operator_on_no_elements(op, shape, constants, attributes):
    named = {f"c{at}": np.asarray(x) for at, x in enumerate(constants)}
    inputs = {"x": floats(*shape)}
    model = make_model([node(op, ["x", *named], ["y"], **attributes)], inputs, named)
    assert_matches_onnxruntime(model, inputs)


def test_the_place_of_the_largest_of_nothing_is_refused():
    model = make_model([node("ArgMax", ["x"], ["y"], axis=1)], {"x": floats(2, 0)})
    with pytest.raises(UnsupportedModel, match="no elements"):
        load_model(model)


def emptied(inputs):
    nodes = [
        node("Slice", ["x", "one", "one", "one"], ["none"]),
        node("Exp", ["none"], ["y"]),
        node("Cast", ["none"], ["half"], to=10),
        node("ReduceSum", ["y", "one"], ["sum"]),
        node("Add", ["x", "sum"], ["same"]),
        node("Gather", ["table", "ids"], ["rows"]),
    ]
    constants = {"one": ints(1), "table": floats(WIDE, 2)}
    model = make_model(nodes, inputs, constants, ["y", "half", "same", "rows"])
    model.graph.output[1].type.tensor_type.elem_type = 10
    return model


def test_empty_inputs_may_be_given_and_empty_outputs_come_back(tmp_path):
    inputs = {"x": floats(2, 3), "ids": ints()}
    model = emptied(inputs)
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs))


def test_an_empty_output_keeps_its_other_live_sizes(tmp_path):
    model = emptied({"x": floats(2, 3), "ids": ints()})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    flashmem.compile(model, tmp_path / "m.fmem", shapes={"x": (range(1, 5), 3)})
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        for batch in (1, 4):
            inputs = {"x": floats(batch, 3), "ids": ints()}
            assert_close(loaded.run(inputs), run_onnxruntime(model, inputs))


def test_an_empty_input_keeps_its_other_live_sizes(tmp_path):
    model = make_model(
        [node("ReduceSum", ["x", "one"], ["y"])], {"x": floats(2, 0)}, {"one": ints(1)}
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    inputs = {"x": floats(3, 0)}
    actual = run_on_device(model, inputs, tmp_path, shapes={"x": (range(1, 5), 0)})
    assert_close(actual, run_onnxruntime(model, inputs))


@pytest.mark.parametrize(("op", "expected"), [("ReduceMax", np.any), ("ReduceMin", np.all)])
def test_any_and_all_of_nothing(op, expected):
    inputs = {"x": np.zeros((2, 0), bool)}
    model = make_model([node(op, ["x", "one"], ["y"], keepdims=0)], inputs, {"one": ints(1)})
    assert_close(run_on_host(load_model(model), inputs), {"y": expected(inputs["x"], axis=1)})


@pytest.mark.parametrize(
    "loop",
    [
        """last, steps = Loop(zero, , x) <body = step (int64 i, bool on, float[3] a)
            => (bool on2, float[3] b, float[3] c) { on2 = Identity(on) b = Neg(a) c = Exp(a) }>""",
        """last, steps = Scan(x, none) <num_scan_inputs = 1, body = step (float[3] a, float[3] row)
            => (float[3] b, float[3] c) { b = Add(a, row) c = Exp(a) }>""",
    ],
    ids=["Loop", "Scan"],
)
def test_a_loop_of_no_steps_stacks_nothing(loop, tmp_path):
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        idle (float[3] x, float[0, 3] none) => (float[3] last, float[0, 3] steps)
        <int64 zero = {{0}}> {{ {loop} }}""")
    actual = run_on_device(model, {"x": floats(3)}, tmp_path)
    assert_close(actual, {"last": floats(3), "steps": floats(0, 3)})
