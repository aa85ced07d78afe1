"""Tiles that run abreast, under a driver that runs them last to first."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf
from flashmem_tvm.compiler.api import load_entries
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.ir.expr import shape_of
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.schedules import schedule
from flashmem_tvm.tuning.timing import workloads_of
from flashmem_tvm.tuning.trial import write_trial
from tests.frontends.harness import assert_close, floats, make_model, run_onnxruntime
from tests.small_models import dense, node


def mark(path, is_abreast):
    program = read_program(path)
    entries = (
        replace(entry, launches=tuple(replace(e, is_abreast=is_abreast) for e in entry.launches))
        for entry in program.entries
    )
    replace_program(path, replace(program, entries=tuple(entries)))


def resident(path, vulkan_spy, use):
    """What `use` makes of the package, and whether any launch overtook another."""
    vulkan_spy.reordered = 0
    with flashmem.load(path, host=vulkan_spy.host, api="vulkan") as model:
        use(model)  # While pages arrive, their uploads come between the launches.
        return use(model), vulkan_spy.reordered > 0


@pytest.mark.parametrize(
    ("x", "w", "tiles", "abreast", "options"),
    [
        ((5, 64), (64, 1000), 4, 3, {}),
        ((5, 64), (64, 999), 4, 3, {"activations": "fp16", "target": "mali"}),
        ((5, 1000), (1000, 64), 4, 0, {}),  # Each adds to the sums of the one before.
        ((5, 384), (384, 256), 6, 1, {"api": "both"}),  # OpenCL's tiles need more columns.
        ((5, 256), (256, 256), 4, 3, {}),
        ((6, 5, 64), (6, 64, 128), 3, 2, {}),
    ],
)
def test_tiles_with_results_of_their_own_need_no_barrier(
    x, w, tiles, abreast, options, vulkan_spy, tmp_path
):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"])]
    inputs, path = {"x": floats(*x) / 8}, tmp_path / "m.fmem"
    model = make_model(nodes, inputs, {"w": floats(*w, seed=1)})
    flashmem.compile(model, path, page_size="64KiB", **{"api": "vulkan"} | options)
    launches = read_program(path).entries[0].launches
    assert (len(launches) - 1, sum(each.is_abreast for each in launches)) == (tiles, abreast)
    found, overtook = resident(path, vulkan_spy, lambda model: model.run(inputs))
    assert_close(found, run_onnxruntime(model, inputs), 1e-2 if "activations" in options else 1e-5)
    mark(path, False)
    in_order, overtook_too = resident(path, vulkan_spy, lambda model: model.run(inputs))
    assert found["y"].tobytes() == in_order["y"].tobytes()
    assert (overtook, overtook_too) == (abreast > 0, False)


def test_a_language_models_tiles_give_the_same_bits_abreast(vulkan_spy, tmp_path):
    sizes = replace(seeded_gguf.TINY, layers=1, inner=2048, vocabulary=4096)
    seeded_gguf.write(source := tmp_path / "m.gguf", sizes)
    options = {"page_size": "64KiB", "max_length": 64, "api": "vulkan"}
    flashmem.compile(source, path := tmp_path / "m.fmem", **options)

    def talk(model):
        with model.conversation() as chat:
            return np.stack([chat.feed(range(9)), chat.feed([1])]).tobytes()

    found, overtook = resident(path, vulkan_spy, talk)
    mark(path, False)
    assert overtook and resident(path, vulkan_spy, talk) == (found, False)


def test_the_driver_does_show_a_launch_that_is_wrongly_abreast(vulkan_spy, tmp_path):
    model, inputs = dense(3)
    flashmem.compile(model, path := tmp_path / "m.fmem", api="vulkan")
    mark(path, True)
    found, _ = resident(path, vulkan_spy, lambda model: model.run(inputs))
    assert not np.allclose(found["y"], run_onnxruntime(model, inputs)["y"], atol=0.1)


def test_tiles_abreast_are_traced_as_they_run_and_share_their_time(vulkan_spy, tmp_path):
    model, inputs = dense(2, width=256)
    flashmem.compile(model, path := tmp_path / "m.fmem", page_size="64KiB", api="vulkan")
    with flashmem.load(path, host=vulkan_spy.host, api="vulkan") as loaded:
        loaded.run(inputs)
        vulkan_spy.reordered = 0
        outputs, spans = loaded.run_traced(inputs)
    assert_close(outputs, run_onnxruntime(model, inputs))
    assert [span.index for span in spans] == list(range(8)) and vulkan_spy.reordered >= 3
    for before, after in itertools.pairwise(spans[4:]):
        assert before.end_ns == after.start_ns
        assert 0 < before.duration_ms == pytest.approx(after.duration_ms, abs=2e-6)
    assert spans[3].end_ns <= spans[4].start_ns


@pytest.mark.parametrize(("api", "tiles"), [("vulkan", 4), ("both", 1)])
def test_a_trial_has_the_tiles_that_fill_the_device_together(api, tiles, tmp_path):
    options = Options.parse(page_size="64KiB", api=api)
    lowered = lower(load_entries(dense(1, width=256)[0])["main"], options)
    (rule,) = workloads_of(lowered)[0].values()
    arrays = [np.ones(shape_of(x), "float32") for x in (*rule.kernel.inputs, rule.kernel.output)]
    with open(path := tmp_path / "m.fmem", "wb") as file:
        trials = [(schedule(rule, rule.default()), {})]
        write_trial(file, options.target, trials, arrays, repeats=2)
    launches = read_program(path).entries[0].launches
    assert [each.is_abreast for each in launches] == [False, *[True] * (tiles - 1)] * 2
    assert len({each.arguments for each in launches}) == tiles
