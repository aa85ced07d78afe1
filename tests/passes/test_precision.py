"""Lower precision only when asked, and awkward numbers as onnxruntime treats them."""

import ml_dtypes
import numpy as np
import pytest

import flashmem_tvm as flashmem
from tests.frontends.harness import assert_close, floats, make_model, run_on_device, run_onnxruntime
from tests.small_models import dense, node, rounded


@pytest.mark.parametrize(
    ("precision", "bits"), [("fp16", 16), ("int8", 8), ("int6", 6.5), ("int5", 5.5), ("int4", 5)]
)
def test_compressed_weights_are_read_compressed_and_act_as_rounded(precision, bits, tmp_path):
    weight = floats(256, 256) / np.float32(16)
    model, inputs = dense(1, width=256, w0=weight)
    flashmem.compile(model, tmp_path / "m.fmem", weights=precision)
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        outputs = loaded.run(inputs)
        assert loaded.stats.bytes_read < 1.05 * weight.size * bits / 8
    same = run_onnxruntime(dense(1, width=256, w0=rounded(weight, precision))[0], inputs)
    assert_close(outputs, same, 1e-5)
    assert np.abs(outputs["y"] - run_onnxruntime(model, inputs)["y"]).max() > 1e-4


@pytest.mark.parametrize(("weights", "storage"), [("source", "texture"), ("fp16", "buffer")])
def test_bfloat16_keeps_its_sixteen_bits_in_tables_matmuls_and_other_weights(
    weights, storage, tmp_path
):
    shapes = {"table": (900, 255), "gain": (257, 255), "w": (255, 510)}
    narrow = {name: floats(*shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    narrow["table"] *= ml_dtypes.bfloat16(1e-12)  # Both are beyond float16.
    narrow["w"] *= ml_dtypes.bfloat16(1e12)
    nodes = [
        *(node("Cast", [name], [f"wide_{name}"], to=1) for name in shapes),
        node("Gather", ["wide_table", "ids"], ["rows"]),
        node("Mul", ["rows", "wide_gain"], ["scaled"]),
        node("MatMul", ["scaled", "wide_w"], ["y"]),
    ]
    inputs = {"ids": np.arange(257) * 3}
    model = make_model(nodes, inputs, narrow)
    outputs = run_on_device(model, inputs, tmp_path, weights=weights, storage=storage)
    table, gain, w = (each.astype(np.float32) for each in narrow.values())
    assert_close(outputs, {"y": table[inputs["ids"]] * gain @ w})
    stored_bytes = flashmem.inspect(tmp_path / "model.fmem").weight_bytes
    assert stored_bytes < 1.05 * sum(each.nbytes for each in narrow.values())


def test_a_vocabulary_and_the_weight_that_scores_it_keep_eight_bits_under_int4(tmp_path):
    def decoder(table, hidden, head):
        nodes = [
            node("Gather", ["table", "ids"], ["rows"]),
            node("MatMul", ["rows", "hidden"], ["states"]),
            node("MatMul", ["states", "head"], ["y"]),
        ]
        return make_model(nodes, inputs, {"table": table, "hidden": hidden, "head": head})

    inputs = {"ids": np.array([3, 199, 0])}
    table, hidden, head = floats(200, 64), floats(64, 64), floats(64, 200)
    outputs = run_on_device(decoder(table, hidden, head), inputs, tmp_path, weights="int4")
    same = decoder(rounded(table.T, "int8").T, rounded(hidden, "int4"), rounded(head, "int8"))
    assert_close(outputs, run_onnxruntime(same, inputs), 1e-5)


@pytest.mark.parametrize(
    ("precision", "value"), [("fp16", 7e4), ("int8", np.inf), ("int5", 1e7), ("int4", np.nan)]
)
def test_a_weight_that_does_not_fit_is_refused_by_name(precision, value, tmp_path):
    weight = floats(64, 64)
    weight[5, 7] = value
    with pytest.raises(flashmem.Error, match=r"'w0'.*--weights source"):
        flashmem.compile(dense(1, w0=weight)[0], tmp_path / "m.fmem", weights=precision)
    assert not list(tmp_path.iterdir())


# Small pages cut the second weight along its reduction, and its sums keep a float32 place.
@pytest.mark.opencl
@pytest.mark.parametrize(("page_size", "share"), [("256KiB", 0.52), ("32KiB", 0.76)])
def test_half_activations_halve_the_arena(page_size, share, tmp_path):
    nodes = [node("MatMul", [a, w], [b]) for a, w, b in ("xua", "avb", "bwy")]
    shapes = {"u": (4, 256), "v": (256, 256), "w": (256, 4)}
    constants = {name: floats(*shape) / np.float32(8) for name, shape in shapes.items()}
    inputs = {"x": floats(257, 4)}
    model, arenas = make_model(nodes, inputs, constants), []
    for activations in ("fp32", "fp16"):
        flashmem.compile(model, tmp_path / "m.fmem", activations=activations, page_size=page_size)
        arenas.append(flashmem.inspect(tmp_path / "m.fmem").arena_bytes)
    assert arenas[1] < share * arenas[0]
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        assert_close(loaded.run(inputs), run_onnxruntime(model, inputs), 2e-3)


@pytest.mark.parametrize("weights", ["source", "fp16"])
def test_masked_rows_infinities_and_large_activations_behave_as_in_onnxruntime(weights, tmp_path):
    mask = np.zeros((256, 256), np.float32)
    mask[1], mask[2], mask[3, 5:] = np.finfo(np.float32).min, -np.inf, -np.inf
    large = floats(4, 40) * np.float32(3e4) + np.float32(1e6)
    large[3, 0] = np.inf
    nodes = [
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["attention"]),
        node("ReduceMean", ["large", "last"], ["mean"]),
        node("Sub", ["large", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares", "last"], ["variance"]),
        node("Sqrt", ["variance"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["normal"]),
        node("MatMul", ["normal", "w"], ["projected"]),
        *(node(name, ["extreme"], [name]) for name in ("Tanh", "Sigmoid", "Erf", "Relu")),
    ]
    constants = {"mask": mask, "last": np.array([-1]), "two": np.array(2, np.float32)}
    constants["w"] = rounded(floats(40, 8), "fp16")
    extreme = np.array([np.inf, -np.inf, 1e30, -1e30, 100, -100], np.float32)
    inputs = {"scores": floats(256, 256), "large": large, "extreme": extreme}
    outputs = ["attention", "projected", "Tanh", "Sigmoid", "Erf", "Relu"]
    model = make_model(nodes, inputs, constants, outputs)
    expected = run_onnxruntime(model, inputs)
    np.testing.assert_allclose(expected["attention"][1], 1 / 256)
    assert np.isnan(expected["projected"][3]).all()
    assert_close(run_on_device(model, inputs, tmp_path, weights=weights), expected, 1e-4)
