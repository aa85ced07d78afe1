"""The phones' schedules: right, clean under Oclgrind, and within what keeps their occupancy."""

import re

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks.models import export
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import ArgumentKind, Format
from flashmem_tvm.schedules import indexing
from flashmem_tvm.schedules.matmul import Matmul
from tests.frontends.harness import assert_close, floats, make_model, run_on_device, run_onnxruntime
from tests.schedules import sized, sweep_phone
from tests.schedules.test_rules import under_oclgrind
from tests.small_models import dense, node
from tests.vulkan.mode import ON_VULKAN

PHONES = ("adreno", "mali")


@pytest.mark.parametrize(
    ("target", "precision"), [("adreno", "source"), ("adreno", "int4"), ("mali", "int8")]
)
def test_every_kind_of_addressing_is_right_and_clean(target, precision, tmp_path):
    if ON_VULKAN:
        return sweep_phone.main(tmp_path, target, precision)
    printed, complaints = under_oclgrind(
        "-m", "tests.schedules.sweep_phone", tmp_path, target, precision
    )
    assert (printed.split()[0], complaints) == ("Oclgrind", "")
    return None


@pytest.mark.parametrize("case", [sized.product, sized.convolution, sized.attention])
def test_sizes_that_a_run_chooses_are_right(case, tmp_path):
    sized.check(case(), tmp_path, target=TARGETS["adreno"])


@pytest.mark.opencl
@pytest.mark.parametrize("target", [*PHONES, "gpu"])
@pytest.mark.parametrize("name", ["resnet50", "vit_base"])
def test_a_model_indexes_no_private_array_and_keeps_to_its_local_memory(name, target, tmp_path):
    flashmem.compile(export(name, tmp_path, tiny=True), tmp_path / "m.fmem", target=target)
    kernels = read_program(tmp_path / "m.fmem").kernels
    indices = [index for each in kernels for index in re.findall(r"own_\d+\[(.*?)\]", each.source)]
    assert indices and all(map(str.isdigit, indices))
    assert all(each.local_bytes <= TARGETS[target].local_room(each.group_size) for each in kernels)


@pytest.mark.parametrize("target", PHONES)
def test_a_sum_beyond_the_range_of_halves_is_right_in_half_arithmetic(target, tmp_path):
    x, w = np.full((40, 2048), 30, np.float32), np.full((2048, 256), 2, np.float32)
    w[::2] += np.arange(256) / 256
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w})
    options = {"target": target, "weights": "fp16", "arithmetic": "fp16", "api": "vulkan"}
    assert (x @ w).min() > np.finfo(np.float16).max
    assert_close(run_on_device(model, {"x": x}, tmp_path, **options), {"y": x @ w}, 1e-2)


@pytest.mark.opencl
def test_halves_are_loaded_and_multiplied_without_becoming_floats(tmp_path):
    options = {"weights": "fp16", "activations": "fp16", "arithmetic": "fp16", "target": "adreno"}
    x, w = np.ones((64, 128), np.float32), np.eye(128, dtype=np.float32)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "v"], ["y"])]
    flashmem.compile(make_model(nodes, {"x": x}, {"w": w, "v": -w}), tmp_path / "m.fmem", **options)
    second = read_program(tmp_path / "m.fmem").kernels[1].source
    assert "read_imageh" in second and "__global half4*" in second
    assert not re.search(r"read_imagef|vload|convert_half", second)


@pytest.mark.parametrize("divisor", [3, 7, 14, 56, 197, 641, 40000])
@pytest.mark.parametrize("most", [5, 195, 3135, 46000, 1 << 20])
def test_a_reciprocal_divides_every_index_exactly(divisor, most):
    found = indexing._reciprocal(divisor, most)
    assert found or most > 10000
    if found:
        numbers = np.arange(most + 1, dtype=np.int32)
        assert (numbers * np.int32(found[0]) >> found[1] == numbers // divisor).all()


def textured(model, path, **options):
    """Compiles with every matmul that can reading its activations through a texture."""
    lowered = lower(load_model(model), Options.parse(target="adreno", **options))

    def choose(rule):
        return next(filter(rule.accepts, [rule.default() | {"textured": 1}]), None)

    with path.open("wb") as file:
        builder = PackageBuilder(file)
        builder.add_entry("main", lowered, choose)
        builder.finish()
    launches = read_program(path).entries[0].launches
    return [[e.value for e in each.arguments if e.kind is ArgumentKind.VIEW] for each in launches]


@pytest.mark.parametrize(("activations", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_activations_that_kernels_wrote_are_read_through_textures(activations, tolerance, tmp_path):
    model, inputs = dense(3, rows=512, width=128)
    views = textured(model, tmp_path / "m.fmem", activations=activations)
    assert views == [[Format.FLOAT32]] + [[Format.FLOAT16 if activations == "fp16" else 1]] * 2
    flashmem.compile(dense(1, rows=2048, width=128)[0], tmp_path / "plain.fmem")
    with flashmem.Engine() as engine:
        # The arena that this leaves behind is large enough, but has no view.
        engine.load(tmp_path / "plain.fmem").run({"x": np.zeros((2048, 128), np.float32)})
        assert_close(
            engine.load(tmp_path / "m.fmem").run(inputs), run_onnxruntime(model, inputs), tolerance
        )
    with flashmem.load(
        tmp_path / "m.fmem", budget=flashmem.inspect(tmp_path / "m.fmem").min_budget_bytes
    ) as loaded:
        assert_close(loaded.run(inputs), run_onnxruntime(model, inputs), tolerance)


def test_a_view_serves_single_steps_too_and_never_a_weight(tmp_path, monkeypatch):
    inputs = {"x": floats(6, 18)}
    nodes = [node("MatMul", ["x", "w"], ["ragged"]), node("Gemm", ["x", "v", "b"], ["y"])]
    constants = {"w": floats(18, 7), "v": floats(18, 4), "b": floats(4)}
    model = make_model(nodes, inputs, constants, ["ragged", "y"])

    def every_buffer(rule):
        return tuple(at for at, each in enumerate(rule.kernel.inputs) if len(each.shape) == 1)

    monkeypatch.setattr(Matmul, "_viewable", property(every_buffer))
    assert textured(model, tmp_path / "m.fmem") == [[Format.FLOAT32], []]
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        assert_close(loaded.run(inputs), run_onnxruntime(model, inputs))


def test_8_bit_arithmetic_is_refused_for_a_graph(tmp_path):
    with pytest.raises(flashmem.Error, match="for the prompts of a GGUF file"):
        flashmem.compile(dense(1)[0], tmp_path / "m.fmem", arithmetic="int8")
