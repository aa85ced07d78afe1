"""An operator gives the same answer on a constant as on an input. `make explore` tries them all."""

import os
import random

import numpy as np
from onnx import helper

from flashmem_tvm.frontends import load_model
from tests.frontends.harness import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    ints,
    make_model,
    run_on_constants,
    run_onnxruntime,
)
from tests.frontends.node_cases import judge, load_cases, pinned_names

SAMPLE_SIZE = 120
node = helper.make_node


def test_node_cases_that_pass_on_inputs_pass_on_constants():
    cases, names = {case.name: case for case in load_cases()}, pinned_names()
    if "FLASHMEM_EXAMPLES" not in os.environ:
        names = random.Random(0).sample(names, SAMPLE_SIZE)
    outcomes = {name: judge(cases[name], on_constants=True) for name in names}
    assert {name: each for name, each in outcomes.items() if each.verdict != "passed"} == {}


def test_result_of_any_operator_on_constants_may_decide_a_shape():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ReduceProd", ["shape"], ["size"]),
        node("Pow", ["size", "one"], ["same"]),
        node("Reshape", ["x", "same"], ["y"]),
    ]
    inputs = {"x": floats(2, 3)}
    assert_matches_onnxruntime(make_model(nodes, inputs, {"one": ints(1)}), inputs)


def test_long_recurrence_over_weights_is_computed_once_a_step():
    constants = {"w": floats(1, 160, 40) / 8, "r": floats(1, 160, 40, seed=1) / 8}
    inputs = {"x": floats(40, 1, 40)}
    nodes = [node("LSTM", ["x", "w", "r"], ["", "y"], hidden_size=40, clip=0.5)]
    model = make_model(nodes, inputs, constants)
    assert_close(run_on_constants(model, inputs), run_onnxruntime(model, inputs))


def test_operators_on_large_weights_are_computed_in_pieces():
    nodes = [
        node("Conv", ["x", "kernel"], ["c"], pads=[1, 1, 1, 1]),
        node("MatMul", ["c", "w"], ["m"]),
        node("Softmax", ["m"], ["y"]),
    ]
    inputs = {"x": floats(1, 8, 200, 200)}
    model = make_model(nodes, inputs, {"kernel": floats(4, 8, 3, 3), "w": floats(200, 30) / 99})
    assert_close(run_on_constants(model, inputs), run_onnxruntime(model, inputs))


def test_operator_that_no_kernel_computes_still_folds():
    model = make_model(
        [node("Det", ["c"], ["d"]), node("Mul", ["d", "x"], ["y"])],
        {"x": floats(2)},
        {"c": np.diag(np.float32([2, 3]))},
    )
    assert "R.const(6.0" in load_model(model).module.script()
