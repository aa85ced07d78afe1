"""An error names a remedy that works, in a few lines, and a notice what was not as asked."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import flashmem_tvm as flashmem
from flashmem_tvm.support.notices import Notice
from tests.cli.invoke import printed
from tests.frontends.harness import floats, make_model
from tests.small_models import dense, node


def product(weight):
    inputs = {"x": floats(2, len(weight))}
    return make_model([node("MatMul", ["x", "w"], ["y"])], inputs, {"w": weight})


def total(weight):
    return make_model([node("Add", ["x", "w"], ["y"])], {"x": weight}, {"w": weight})


def table(weight):
    return make_model([node("Gather", ["w", "x"], ["y"])], {"x": np.int64([1, 2])}, {"w": weight})


TINY = floats(256, 256) * np.float32(1e-9)
ONE_SURVIVOR = TINY.copy()
ONE_SURVIVOR[-1, -1] = 1


@pytest.mark.parametrize(
    ("model", "weights", "expected"),
    [
        (product(TINY), "fp16", "rounds all of weight 'w' to zero"),
        (product(TINY), "int4", "rounds all of weight 'w' to zero"),
        (table(TINY), "fp16", "rounds all of weight 'w' to zero"),
        (product(TINY), "int8", None),
        (product(ONE_SURVIVOR), "fp16", None),
        (product(0 * TINY), "fp16", None),
        (total(TINY), "fp16", "leaves 'w' at 32 bits"),
        (total(1e6 * floats(256, 256)), "fp16", "leaves 'w' at 32 bits"),
        (total(floats(256, 256)), "int8", "leaves 'w' at 16 bits"),
        (total(floats(256, 256)), "fp16", None),
        (total(floats(256)), "int8", None),
        (table(floats(512, 32)), "int4", "leaves 'w' at 8 bits"),
        (table(floats(512, 32)), "int8", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_weight_that_is_lost_or_left_wide_gets_one_notice(model, weights, expected, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        flashmem.compile(model, tmp_path / "m.fmem", weights=weights, page_size="32KiB")
    notices = [str(each.message) for each in caught if each.category is Notice]
    assert [expected in each for each in notices] == [True] * (expected is not None)


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("rows", "width", "remedy", "other_rows", "page_size"),
    [(4, 768, "smaller page size", 4, "64KiB"), (8192, 64, "smaller inputs", 512, None)],
)
def test_the_remedy_for_a_small_budget_works(rows, width, remedy, other_rows, page_size, tmp_path):
    package, budget = tmp_path / "m.fmem", "1.5MiB"
    flashmem.compile(dense(1, rows, width)[0], package)
    with pytest.raises(flashmem.Error, match=remedy):
        flashmem.load(package, budget)
    with pytest.raises(flashmem.Error, match=remedy):
        printed("plan", package, "--profile", "mali-g78", "--budget", budget)
    with pytest.raises(flashmem.Error, match=r"raise it$"):
        flashmem.load(package, "256KiB")
    flashmem.compile(dense(1, other_rows, width)[0], package, page_size=page_size)
    flashmem.load(package, budget).close()


def test_a_model_with_many_inputs_or_faults_gets_a_short_error(tmp_path):
    def error(nodes, **options):
        shapes = {"ids": ["batch", "new"], "mask": ["batch", "new"]}
        shapes |= {f"past_key_values.{at}.key": ["batch", 8, "past", 64] for at in range(64)}
        inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, x) for n, x in shapes.items()]
        outputs = [helper.make_empty_tensor_value_info(each.output[0]) for each in nodes]
        model = helper.make_model(helper.make_graph(nodes, "many", inputs, outputs))
        with pytest.raises(flashmem.Error) as caught:
            flashmem.compile(model, tmp_path / "m.fmem", **options)
        assert len(str(caught.value)) < 1000
        return str(caught.value)

    relu = [node("Relu", ["ids"], ["y"])]
    assert "give --shape ids=NxN --shape past_key_values.0.key=Nx8xNx64, " in error(relu)
    assert "--max-length" in error(relu)
    assert "and 58 more" in error(relu, shapes={"id": (1, 1)})
    assert "and 58 more" in error(relu, values={"id": 1})
    unknown = [node(f"Op{at}", ["ids"], [f"y{at}"]) for at in range(50)]
    shapes = {"ids": (1, 1), "past_key_values.0.key": (1, 8, 1, 64)}
    assert "42 more causes" in error(unknown, shapes=shapes)


@pytest.mark.parametrize(
    ("option", "value"),
    [("shapes", 5), ("shapes", (2, 8)), ("shapes", np.array([2, 8])), ("signature", 5)],
)
def test_an_option_of_the_wrong_type_is_named(option, value, tmp_path):
    with pytest.raises(flashmem.Error, match=option):
        flashmem.compile(product(floats(8, 8)), tmp_path / "m.fmem", **{option: value})


def test_check_advises_only_a_precision_that_was_lowered(tmp_path):
    def advice(model, against, **options):
        flashmem.compile(model, tmp_path / "m.fmem", **options)
        onnx.save(against, tmp_path / "m.onnx")
        with pytest.raises(flashmem.Error, match="the error is above") as caught:
            printed("check", tmp_path / "m.fmem", "--against", tmp_path / "m.onnx")
        return str(caught.value)

    def shifted(steps):
        inputs, constants = {"x": np.zeros(4, "int8")}, {"w": np.full(4, steps, "int8")}
        return make_model([node("Add", ["x", "w"], ["y"])], inputs, constants)

    one, other = product(floats(8, 8)), product(floats(8, 8, seed=1))
    assert "higher precision than --weights int8" in advice(one, other, weights="int8")
    assert "precision" not in advice(one, other)
    assert "one step off" in advice(shifted(2), shifted(3))
    assert "one step off" not in advice(shifted(2), shifted(4))
