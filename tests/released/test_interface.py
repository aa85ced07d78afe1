"""The C API, the import paths, the arguments and the flags that the release documented."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import flashmem_tvm as flashmem
from flashmem_tvm import onnx_backend, passes
from flashmem_tvm.frontends import Graph, load_model
from flashmem_tvm.rpc_tools import TrackerPool, list_pool, local_tracker
from flashmem_tvm.runtime import Host, native_dir
from tests.released import surface
from tests.released.models import CASES, every_rule, integers, make_model, node

HERE = Path(__file__).parent
PLAIN, PLAIN_PATH = CASES["source-texture"], HERE / "packages/source-texture.bin"
for_each_release = pytest.mark.parametrize("folder", [HERE, HERE / "second"], ids=["1", "2"])


@pytest.mark.parametrize("header", ["released", "today's"])
def test_a_c_program_for_the_released_header_runs_on_todays_library(header, tmp_path):
    app, source, library = tmp_path / "app", HERE / "native/app.c", native_dir() / "lib"
    if header != "released":
        source = shutil.copy(source, tmp_path)
    flags = [f"-I{native_dir()}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lflashmem"]
    subprocess.run(["cc", "-std=c11", "-pthread", source, *flags, "-o", app], check=True)
    facts = json.loads((HERE / "packages/facts.json").read_text())
    for name in ("entries", "table", "planned"):
        case, info = CASES[name], facts[name]["info"]
        (x,) = case.runs[-1].values()
        x.tofile(tmp_path / "x")
        arguments = [HERE / f"packages/{name}.bin", str(info["min_budget_bytes"]), "x", "y"]
        said = subprocess.check_output([app, *arguments], cwd=tmp_path, text=True)
        assert said.splitlines() == [
            " ".join(map(str, [each["name"], each["dtype"], *each["shape"]]))
            for side in ("inputs", "outputs")
            for each in info["entries"][-1][side]
        ]
        y = np.fromfile(tmp_path / "y", np.float32)
        np.testing.assert_array_equal(y, case.reference(case.runs).ravel())


@for_each_release
def test_every_documented_call_still_binds_with_its_defaults(folder):
    for name, members in json.loads((folder / "python.json").read_text()).items():
        today = surface.describe(name)
        for member, old in members.items():
            new, where = today[member], f"{name}.{member}"
            positional = [each for each in old if each[1].startswith("POSITIONAL")]
            assert [each[0] for each in new[: len(positional)]] == [p[0] for p in positional], where
            assert [each for each in old if each not in new] == [], where
            added = [each for each in new if each not in old and "VAR_" not in each[1]]
            assert [each for each in added if each[2] is None] == [], where


@for_each_release
def test_every_flag_is_still_there_with_its_default(folder):
    today = surface.flags()
    for command, old in json.loads((folder / "flags.json").read_text()).items():
        for flag, (was_needed, default) in old.items():
            assert today[command][flag] in ([was_needed, default], [False, default]), flag
        assert not [
            flag for flag, (needed, _) in today[command].items() if needed and flag not in old
        ]


def test_the_manuals_single_passes_fuse_a_loaded_model(tmp_path):
    onnx.save(PLAIN.model, tmp_path / "m.onnx")
    graph = load_model(tmp_path / "m.onnx", {"x": (4, 64)})
    assert isinstance(graph, Graph) and (graph.input_names, graph.output_names) == (("x",), ("y",))
    weights = dict(graph.weights)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in PLAIN.model.graph.initializer}
    assert {w.name: w.read().tobytes() for w in weights.values()} == {
        name: array.tobytes() for name, array in stored.items()
    }
    steps = [passes.FoldWeights(weights), passes.Legalize(), passes.Fuse(weights)]
    fused = tvm.transform.Sequential(steps)(graph.module)
    assert graph.module["main"].script().count("R.matmul") == 2
    assert fused["main"].script().count("R.call_tir") == 2


def test_every_pass_takes_its_released_arguments_and_they_make_the_pipeline():
    precision, storage, page_bytes = passes.Precision("fp16"), passes.Storage("texture"), 16 << 10

    def by_hand(weights):
        return [
            passes.FoldWeights(weights),
            passes.FoldBatchNorm(weights),
            passes.MergeMatmuls(weights, 1 << 23),
            passes.FoldWeights(weights),
            passes.ReadRows(weights, precision),
            passes.Legalize(),
            passes.Fuse(weights),
            passes.SplitFusions(weights, ["w"]),
            passes.CutWeights(weights, precision, page_bytes, False),
            passes.HalveActivations(weights),
            passes.LayOutTiles(weights, storage),
            passes.StoreState(weights),
            passes.PackPages(weights, page_bytes),
            passes.AnnotateLaunches(weights),
        ]

    def whole(weights):
        options = {"half_activations": True, "for_any_shape": False, "split_weights": ["w"]}
        return passes.pipeline(weights, precision, storage, page_bytes, **options)

    for steps in (by_hand, whole):
        graph = load_model(every_rule())
        text = tvm.transform.Sequential(steps(dict(graph.weights)))(graph.module)["main"].script()
        # The weight fills two pages, and the softmax and the tanh are a launch each.
        assert text.count("R.call_tir") == 4 and "R.matmul" not in text


def test_a_pool_runs_a_package_behind_a_local_tracker():
    with local_tracker(key="frozen", servers=1) as tracker:
        assert [each.key for each in list_pool(tracker.address)] == ["frozen"]
        with TrackerPool(tracker.address, "frozen").load(PLAIN_PATH, budget="1MiB") as model:
            np.testing.assert_array_equal(
                model.run(PLAIN.runs[0])["y"], PLAIN.reference(PLAIN.runs)
            )


def test_a_host_of_ones_own_carries_the_tensors():
    class Counting(Host):
        tensors = 0

        def tensor_from(self, array):
            self.tensors += 1
            return super().tensor_from(array)

        def empty_tensor(self, shape, dtype):
            self.tensors += 1
            return super().empty_tensor(shape, dtype)

    host = Counting(tvm.runtime.load_module(str(native_dir() / "lib/libflashmem_ffi.so")))
    assert flashmem.devices(host) == flashmem.devices()
    with flashmem.Engine(host=host) as engine:
        y = engine.load(PLAIN_PATH).run(PLAIN.runs[0])["y"]
    np.testing.assert_array_equal(y, PLAIN.reference(PLAIN.runs))
    assert host.tensors == 2 and (native_dir() / "CMakeLists.txt").exists()


def test_the_onnx_backend_runs_a_model_and_a_node():
    x, add = integers(0, -9, 9, 2, 4), node("Add", ["x", "x"], ["y"])
    model = make_model([add], {"x": x.shape}, {})
    assert onnx_backend.supports_device("CPU")
    np.testing.assert_array_equal(onnx_backend.prepare(model).run([x])[0], 2 * x)
    np.testing.assert_array_equal(onnx_backend.run_model(model, {"x": x})["y"], 2 * x)
    np.testing.assert_array_equal(onnx_backend.run_node(add, [x, x])[0], 2 * x)


CLIENT = """
import json, sys, numpy, tvm
from tvm import relax
library = tvm.runtime.load_module(sys.argv[1])
x = tvm.runtime.tensor(numpy.ones((4, 64), "float32"))
y = relax.VirtualMachine(library, tvm.cpu())["main"](x).numpy()
stats = json.loads(library.get_function("flashmem_stats", query_imports=True)())
print(json.dumps([y.tolist(), stats]))
"""


def test_tvm_opens_an_exported_library_with_no_import_of_ours(tmp_path):
    weight, builder = integers(0, -7, 8, 64, 64), relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((4, 64), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.matmul(x, relax.const(weight))))
    module = flashmem.transform(budget="8MiB")(builder.get())
    relax.build(module, "llvm").export_library(tmp_path / "model.so")
    said = subprocess.check_output([sys.executable, "-c", CLIENT, tmp_path / "model.so"], cwd="/")
    y, stats = json.loads(said)
    np.testing.assert_array_equal(y, np.ones((4, 64)) @ weight)
    assert "peak_bytes" in json.dumps(stats)
