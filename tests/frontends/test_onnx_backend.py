"""A seeded sample of ONNX's own node cases. `operator_table.py` runs all of them."""

import random

import numpy as np
import pytest
from onnx import helper, parser

from flashmem_tvm import onnx_backend
from flashmem_tvm.frontends.refusals import UnsupportedModel
from tests.frontends.harness import floats, ints, run_onnxruntime
from tests.frontends.node_cases import Outcome, judge, load_cases, pinned_names
from tests.frontends.operator_table import failures

SAMPLE_SIZE = 16


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in load_cases()}


def test_a_sample_of_the_pinned_cases_passes(cases):
    sample = random.Random(0).sample(pinned_names(), SAMPLE_SIZE)
    assert {name: judge(cases[name]) for name in sample} == dict.fromkeys(sample, Outcome("passed"))


def test_a_pinned_case_may_not_be_refused_or_missing_and_no_case_may_be_wrong():
    verdicts = {"kept": "passed", "lost": "refused", "never": "refused", "new": "wrong"}
    outcomes = {name: Outcome(verdict) for name, verdict in verdicts.items()}
    assert set(failures(outcomes, ["kept", "lost", "gone"])) == {"lost", "gone", "new"}


@pytest.mark.parametrize(
    "name",
    [
        "test_argmax_keepdims_example_select_last_index",
        "test_attention_23_boolmask_fullymasked_row_nan_robustness",
        "test_cumsum_2d_int32",
        "test_gather_elements_negative_indices",
        "test_gridsample_reflection_padding",
        "test_mod_mixed_sign_float32",
        "test_scatter_elements_with_duplicate_indices",
        "test_scatternd",
    ],
)
def test_operators_that_we_define_ourselves_pass_on_the_device(cases, name):
    assert judge(cases[name]) == Outcome("passed")


def test_unsupported_type_is_named(cases):
    assert judge(cases["test_cast_FLOAT_to_DOUBLE"]) == Outcome(
        "refused", ("type float64 is not supported",)
    )


def test_an_operand_that_decides_a_shape_may_change_between_runs():
    x, node = floats(2, 3), helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    for axis in (0, 1):
        (y,) = onnx_backend.run_node(node, [x, ints(axis)])
        np.testing.assert_allclose(y, x.sum(axis), atol=1e-6)


def test_a_loop_takes_its_bound_from_the_options():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        doubling (float[1] x) => (float[1] last, float[?, 1] y) <bool go = {1}> {
            last, y = Loop("", go, x) <
                body = step (int64 i, bool c, float[1] v) => (bool more, float[1] w, float[1] s) {
                    top = Constant<value_float = 20.0>()
                    w = Add(v, v)
                    more = Less(w, top)
                    s = Identity(w)
                }
            >
        }""")
    inputs = {"x": np.ones(1, np.float32)}
    _, y = onnx_backend.prepare(model, max_extent=8).run(inputs)
    np.testing.assert_array_equal(y, run_onnxruntime(model, inputs)["y"], strict=True)


def test_a_shape_that_chance_decides_is_refused():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        tiling (float[4] x) => (float[?] y) {
            drawn = RandomUniform<shape = [1], high = 3.0>()
            repeats = Cast<to = 7>(drawn)
            y = Tile(x, repeats)
        }""")
    with pytest.raises(UnsupportedModel, match="depends on input 'flashmem_seed'"):
        onnx_backend.run_model(model, [floats(4)])
