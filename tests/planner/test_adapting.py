import dataclasses
import json
import re

import numpy as np
import onnx
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.api import load_entries
from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Format, OperatorClass
from flashmem_tvm.planner.rewrite import rewrite_kernels
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import LaunchTimes, ReadRate, Traits, Transfer, UnderLoad
from flashmem_tvm.schedules.matmul import Matmul
from tests.small_models import dense, rounded
from tests.vulkan.mode import ON_VULKAN
from tests.waiting import overtaken

LAYERS, WIDTH = 6, 128


@pytest.fixture(autouse=True)
def several_rounds(monkeypatch):
    """A kernel copies a page in its main loop, which products this small would do without."""
    tiling = dict(zip(Matmul.knobs, (2, 1, 8, 8, 2, 2, 1), strict=True))
    monkeypatch.setattr(Matmul, "default", lambda rule: tiling)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    model, inputs = dense(LAYERS, rows=16, width=WIDTH)
    path = tmp_path_factory.mktemp("dense") / "dense.onnx"
    onnx.save(model, path)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}

    def expected(precision="source"):
        y = inputs["x"]
        for at in range(LAYERS):
            y = np.tanh(y @ rounded(weights[f"w{at}"], precision) + weights[f"b{at}"])
        return y

    return path, inputs, expected


def build(model, path, precision="source", split=()):
    options = Options.parse(precision, page_size="16KiB")
    with open(path, "wb") as file:
        options = dataclasses.replace(options, split_weights=frozenset(split))
        return compile_graphs(load_entries(model), file, options)


def answers(path, inputs):
    """At the smallest budget and with none, twice each."""
    for budget in (flashmem.inspect(path).min_budget_bytes, None):
        with flashmem.load(path, budget) as model:
            yield from (model.run(inputs)["y"] for _ in range(2))


@pytest.mark.parametrize("precision", ["source", "fp16", "int8"])
def test_pages_that_kernels_copy_give_the_same_bits(tmp_path, network, precision):
    (model, inputs, expected), path = network, tmp_path / "m.fmem"
    compiled = build(model, path, precision)
    plain, before = read_program(path), next(answers(path, inputs))
    np.testing.assert_allclose(before, expected(precision), atol=1e-5)

    rewritten = rewrite_kernels(plain, compiled.entries)
    replace_program(path, rewritten)
    formats = [rewritten.slot_classes[page.slot_class].format for page in rewritten.pages]
    assert len(formats) - formats.count(Format.BUFFER) == 1  # Nothing runs before the first.
    assert {each.tobytes() for each in answers(path, inputs)} == {before.tobytes()}

    def branches(program):
        return {len(re.findall(r"\bif\b|\?", kernel.source)) for kernel in program.kernels}

    assert ON_VULKAN or any("write_imagef" in kernel.source for kernel in rewritten.kernels)
    assert branches(rewritten) == branches(plain)


@pytest.mark.opencl
def test_an_overtaken_run_keeps_its_scratch_images(tmp_path, network):
    (model, inputs, expected), path = network, tmp_path / "m.fmem"
    compiled = build(model, path)
    replace_program(path, rewrite_kernels(read_program(path), compiled.entries))
    budget = flashmem.inspect(path).min_budget_bytes + 200_000
    with flashmem.Engine(budget, read_rate="2MB/s") as engine:
        slow, urgent = engine.load(path), engine.load(path)
        other = {"x": -inputs["x"]}
        outputs = overtaken(engine, slow, inputs, lambda: urgent.run(other, priority=1), 200_000)
        np.testing.assert_allclose(outputs["y"], expected(), atol=1e-5)
        assert engine.stats.peak_bytes <= budget


@pytest.mark.opencl
def test_a_split_fusion_leaves_the_bias_with_the_matmul(tmp_path, network):
    (model, inputs, expected), path = network, tmp_path / "m.fmem"
    build(model, path, split=("w1", "w4"))
    program = read_program(path)
    launches = program.entries[0].launches
    epilogues = [each for each in launches if each.operator_class is OperatorClass.ELEMENTWISE]
    assert [len(each.arguments) for each in epilogues] == [4, 4]  # The sums, and the result.
    assert all("tanh" in program.kernels[each.kernel].source for each in epilogues)
    np.testing.assert_allclose(next(answers(path, inputs)), expected(), atol=1e-5)


FAST = Transfer(0, 1e12)
COPYING = dataclasses.replace(
    ESTIMATES["adreno-750"],
    reads=(ReadRate(16384, 1, 1e12),),
    maps_pages=False,
    image_upload=FAST,
    buffer_upload=FAST,
    kernel_copy=FAST,
    load_ms_per_kernel=0,
    launch_gap_ms=0,
    handoff_ms=0,
)


def under_load(operator_class, ratio):
    """Samples in which any load makes a launch of this class `ratio` times as long."""
    traits = (Traits(f"k{n}", operator_class, n, 64, 0, 1000, 1000) for n in range(1, 5))
    samples = tuple(UnderLoad(1 << shift, 0.1 * ratio) for shift in range(8, 17))
    return tuple(LaunchTimes(each, 0.1, samples) for each in traits)


TOUCHY_MATMULS = dataclasses.replace(
    COPYING,
    image_upload=Transfer(0, 6e8),
    buffer_upload=Transfer(0, 6e8),
    traffic=FAST,
    flops_per_second=1e9,
    launches=under_load(OperatorClass.CONTRACTION, 9) + under_load(OperatorClass.ELEMENTWISE, 1),
)
DEVICES = {
    "matmuls that bear no load": (TOUCHY_MATMULS, True, False),
    "and dear launches": (dataclasses.replace(TOUCHY_MATMULS, launch_gap_ms=0.1), False, False),
    "a phone": (ESTIMATES["adreno-750"], False, False),
    "slow images": (dataclasses.replace(COPYING, image_upload=Transfer(0, 1e8)), False, True),
    "slow images and kernels": (
        dataclasses.replace(COPYING, image_upload=Transfer(0, 1e8), kernel_copy=Transfer(0, 5e7)),
        False,
        False,
    ),
}


@pytest.mark.opencl
@pytest.mark.parametrize("name", DEVICES)
def test_kernels_change_only_where_the_profile_says_that_they_win(tmp_path, network, name):
    (model, inputs, expected), (profile, splits, carries) = network, DEVICES[name]
    profile.save(tmp_path / "device.json")
    path = tmp_path / "m.fmem"
    flashmem.compile(
        model, path, page_size="16KiB", profile=tmp_path / "device.json", budget="1MiB"
    )
    program = read_program(path)
    assert ("split_weights" in json.loads(program.options)) == splits
    assert bool(program.scratch) == carries
    assert program.plan.budget_bytes == 1 << 20
    np.testing.assert_allclose(next(answers(path, inputs)), expected(), atol=1e-5)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["device.json", "m.fmem"]


def test_a_failed_compile_leaves_the_old_package(tmp_path, network):
    path = tmp_path / "m.fmem"
    path.write_text("old")
    with pytest.raises(flashmem.Error, match="which needs a profile too"):
        flashmem.compile(network[0], path, budget="1MiB")
    with pytest.raises(flashmem.Error, match="budget 1 KiB is too small"):
        flashmem.compile(network[0], path, profile="mali-g78", budget="1KiB")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
