"""What the passes do to a module, as it shows in the printed IR and in the list of launches."""

import re

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm import passes
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program
from tests.frontends.harness import (
    assert_close,
    floats,
    ints,
    make_model,
    run_on_device,
    run_onnxruntime,
)
from tests.small_models import dense, node


def launches(model, **options):
    return lower(load_model(model), Options.parse(**options)).calls()


def test_each_pass_shows_in_the_printed_module():
    graph = load_model(dense(1, width=128)[0])
    module, printed = graph.module, {}
    weights = dict(graph.weights)
    for each in passes.pipeline(weights, passes.Precision.FP16, passes.Storage.TEXTURE, 16 << 10):
        module = each(module)
        printed[each.info.name.removeprefix("flashmem.")] = module.script()
    assert printed["LegalizeOps"].count("R.call_tir") == 3
    assert printed["Fuse"].count("R.call_tir") == 1
    assert printed["CutWeights"].count("R.call_tir") == 2
    assert "float16" in printed["CutWeights"]
    assert "texture" not in printed["CutWeights"]
    assert "global.texture-weight" in printed["LayOutTiles"]
    notes = re.findall(
        r'"flashmem\.(need_page|free_page|free_tensor)"', printed["AnnotateLaunches"]
    )
    assert notes.count("need_page") == notes.count("free_page") == 3
    assert notes.count("free_tensor") == 1


def test_equal_layers_and_the_tiles_of_a_weight_share_one_kernel():
    calls = launches(dense(3, width=128)[0], page_size="16KiB")
    assert len(calls) == 12
    assert len({call.function for call in calls}) == 1


def test_reshapes_and_transposes_cost_no_launch():
    nodes = [
        node("Reshape", ["x", "split"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=[1, 0, 2]),
        node("MatMul", ["b", "w"], ["c"]),
        node("Reshape", ["c", "flat"], ["y"]),
    ]
    constants = {"split": ints(6, 2, 16), "w": floats(16, 20), "flat": ints(-1)}
    assert len(launches(make_model(nodes, {"x": floats(6, 32)}, constants))) == 1


def test_query_key_and_value_are_one_matmul(tmp_path):
    nodes = [node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"]
    nodes += [node("Mul", ["q", "k"], ["qk"]), node("Add", ["qk", "v"], ["y"])]
    constants = {f"w{name}": floats(32, 32, seed=ord(name)) for name in "qkv"}
    inputs = {"x": floats(5, 32)}
    model = make_model(nodes, inputs, constants)
    assert [call.kernel.n.extent for call in launches(model) if call.kernel.reductions] == [96]
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs))


def test_batch_norm_is_folded_into_the_convolutions_weights(tmp_path):
    statistics = {name: floats(12, seed=at) for at, name in enumerate(("gain", "shift", "mean"))}
    constants = {"w": floats(12, 4, 3, 3), "variance": floats(12) ** 2, **statistics}
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("BatchNormalization", ["c", "gain", "shift", "mean", "variance"], ["y"]),
    ]
    inputs = {"x": floats(1, 4, 6, 6)}
    model = make_model(nodes, inputs, constants)
    (call,) = launches(model)
    assert len(call.inputs) == 3  # The image, the weight, and one bias.
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs))


@pytest.mark.opencl
def test_no_layer_sets_the_smallest_budget(tmp_path):
    flashmem.compile(dense(1, width=1500)[0], tmp_path / "m.fmem", page_size="256KiB")
    info = flashmem.inspect(tmp_path / "m.fmem")
    assert info.min_budget_bytes < 1.2 * (1 << 20) < info.weight_bytes / 7
    assert all(
        page.file_offset % (16 << 10) == 0 for page in read_program(tmp_path / "m.fmem").pages
    )


def test_a_table_is_read_by_row_and_a_computed_index_is_checked(tmp_path):
    table = floats(3000, 64)
    nodes = [
        node("Gather", ["table", "ids"], ["y"]),
        node("Add", ["ids", "ids"], ["doubled"]),
        node("Gather", ["small", "doubled"], ["z"]),
    ]
    model = make_model(nodes, {"ids": ints(1, 2)}, {"table": table, "small": table[:8]}, "yz")
    flashmem.compile(model, tmp_path / "m.fmem")
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        assert_close(loaded.run({"ids": [3, -1]}), {"y": table[[3, -1]], "z": table[[6, 6]]})
        assert loaded.stats.bytes_read < table.nbytes / 100
        with pytest.raises(flashmem.Error, match="holds 3000 at position 1"):
            loaded.run({"ids": [0, 3000]})
        with pytest.raises(flashmem.Error, match="index into 'small' is out of range"):
            loaded.run({"ids": [0, 4]})


def test_the_models_names_never_reach_a_kernel(tmp_path):
    name = 'a/b "*/ #error é'
    model = make_model([node("Relu", [name], [f"{name}!"])], {name: floats(3)}, {}, [f"{name}!"])
    outputs = run_on_device(model, {name: floats(3)}, tmp_path)
    np.testing.assert_array_equal(outputs[f"{name}!"], np.maximum(floats(3), 0))
    assert "#error" not in read_program(tmp_path / "model.fmem").kernels[0].source


def test_a_long_chain_of_views_is_not_inlined_without_end(tmp_path):
    turns = [node("Transpose", [f"t{at}"], [f"t{at + 1}"], perm=[1, 2, 0]) for at in range(400)]
    nodes = [node("Softmax", ["x"], ["t0"]), *turns, node("Relu", ["t400"], ["y"])]
    inputs = {"x": floats(2, 3, 4)}
    model = make_model(nodes, inputs)
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs))


def test_narrow_integers_take_their_remainder_with_the_divisors_sign(tmp_path):
    inputs = {"x": np.array([-7, 7, -128], np.int8), "d": np.array([3, -3, -1], np.int8)}
    model = make_model([node("Mod", ["x", "d"], ["y"])], inputs)
    assert run_on_device(model, inputs, tmp_path)["y"].tolist() == [2, -2, 0]


def test_no_kernel_has_more_arguments_than_opencl_promises():
    inputs = {f"x{at}": floats(3, seed=at) for at in range(200)}
    sums = [node("Add", [f"s{at}", f"x{at}"], [f"s{at + 1}"]) for at in range(200)]
    nodes = [node("Softmax", ["x0"], ["s0"]), *sums, node("Concat", [*inputs], ["y"], axis=0)]
    calls = launches(make_model(nodes, inputs, outputs=["y", "s200"]))
    assert max(12 * (len(call.inputs) + 1) for call in calls) <= 1024


@pytest.mark.parametrize("after_matmul", [False, True])
def test_a_long_chain_of_reshapes_and_transposes_keeps_its_indices_short(after_matmul, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["r0"]) if after_matmul else node("Neg", ["x"], ["r0"])]
    for k in range(12):
        order = [2, 0, 1] if k % 2 else [1, 0, 2]
        nodes.append(node("Transpose", [f"r{k}"], [f"t{k}"], perm=order))
        nodes.append(node("Reshape", [f"t{k}", f"s{k % 3}"], [f"r{k + 1}"]))
    nodes.append(node("Relu", ["r12"], ["y"]))
    shapes = {"s0": ints(10, 21, 4), "s1": ints(7, 8, 15), "s2": ints(6, 10, 14)}
    inputs = {"x": floats(6, 10, 14)}
    model = make_model(nodes, inputs, {"w": floats(14, 14), **shapes})
    calls = launches(model)
    assert len(calls) <= 5
    assert max(len(str(each)) for call in calls for each in call.kernel.expressions) < 20_000
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs))


def test_half_activations_give_one_answer_whether_or_not_a_sum_is_cut(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Transpose", ["t"], ["u"])]
    nodes.append(node("Add", ["t", "u"], ["y"]))
    # Halfway the sums are beyond float16, and they end at odd numbers that it has to round.
    w = np.full((512, 256), 1000, np.float32)
    w[256:] *= -1
    w[0] += np.arange(2048, 2304)
    inputs = {"x": np.ones((256, 512), np.float32)}
    t = (inputs["x"] @ w).astype(np.float16).astype(np.float32)
    model = make_model(nodes, inputs, {"w": w})
    for page_size in ("4MiB", "64KiB"):
        actual = run_on_device(model, inputs, tmp_path, activations="fp16", page_size=page_size)
        np.testing.assert_array_equal(actual["y"], t + t.T)
