"""The Vulkan device on lavapipe, as itself and as other devices."""

import dataclasses
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Format
from tests.frontends.harness import assert_close, run_onnxruntime
from tests.runtime.builds import SOURCE, build
from tests.runtime.packages import number, write_chain
from tests.schedules.test_phone import textured
from tests.small_models import dense
from tests.vulkan.mode import ON_VULKAN, VALIDATION, is_complaint
from tests.vulkan.spy import ROLES

FORMATS = (Format.FLOAT32, Format.FLOAT16, Format.UNORM8)


def smallest(sample):
    return flashmem.inspect(sample.path).min_budget_bytes


@pytest.mark.parametrize("role", ROLES)
def test_streaming_is_right_and_in_budget_on_each_kind_of_device(chain_for, vulkan_spy, role):
    sample = chain_for(layers=60, rows=2048, formats=FORMATS, passes=2, copies=5000)
    vulkan_spy.role, budget = ROLES[role], smallest(sample)
    with flashmem.load(sample.path, budget, host=vulkan_spy.host, api="vulkan") as model:
        for _ in range(3):
            sample.check(model.run(sample.inputs))
        assert model.stats.bytes_read > sample.page_bytes / 2
        assert vulkan_spy.peak_bytes <= model.stats.peak_bytes <= budget
        spans = model.trace(sample.inputs)
    launches = [span for span in spans if span.kind == "launch"]
    assert len(launches) == len(sample.program.entries[0].launches)
    assert all(span.start_ns <= span.end_ns for span in spans)
    assert vulkan_spy.refusals == 0
    assert (vulkan_spy.imported > 0) == (role != "baseline")


@pytest.mark.parametrize("role", ["baseline", "card"])
def test_readers_that_wait_to_upload_share_a_submission_and_its_failure(
    chain_for, vulkan_spy, role
):
    sample, vulkan_spy.role = chain_for(layers=30, rows=4096), ROLES[role]
    vulkan_spy.submission_us, vulkan_spy.fails_shared = 5000, True
    options = {"host": vulkan_spy.host, "api": "vulkan", "upload_route": "copy", "readers": 8}
    with flashmem.load(sample.path, smallest(sample) + (12 << 20), **options) as model:
        with pytest.raises(flashmem.Error, match="out of memory to submit commands"):
            model.run(sample.inputs)
        vulkan_spy.fails_shared = False
        for _ in range(2):
            sample.check(model.run(sample.inputs))
    assert vulkan_spy.shared_submissions > 0


def test_a_package_at_an_odd_place_in_its_file_is_uploaded(chain_for, tmp_path):
    sample = chain_for(formats=FORMATS)
    (tmp_path / "app").write_bytes(bytes(4099) + sample.path.read_bytes())
    with flashmem.Engine(api="vulkan", upload_route="copy") as engine:
        model = engine.load(tmp_path / "app", offset=4099, read_mode="direct")
        sample.check(model.run(sample.inputs))


def test_a_run_that_repeats_records_nothing(chain_for, vulkan_spy):
    sample = chain_for(layers=200, rows=2, tokens=3)
    with flashmem.load(sample.path, host=vulkan_spy.host, api="vulkan") as model:
        for _ in range(3):
            model.run(sample.inputs)
        recordings, submissions = vulkan_spy.recordings, vulkan_spy.flushes
        other = sample.inputs | {"x": sample.inputs["x"] + 1}
        np.testing.assert_array_equal(model.run(other)["y"], sample.reference(other))
        assert vulkan_spy.recordings == recordings
        assert 1 < vulkan_spy.flushes - submissions < 12


def test_with_no_budget_pages_share_blocks_and_a_budget_frees_them(chain_for, vulkan_spy):
    sample = chain_for(layers=200, rows=64)
    with flashmem.Engine(host=vulkan_spy.host, api="vulkan", upload_route="copy") as engine:
        model = engine.load(sample.path)
        sample.check(model.run(sample.inputs))
        assert vulkan_spy.allocations < 12
        engine.set_budget(budget := smallest(sample))
        sample.check(model.run(sample.inputs))
        assert vulkan_spy.device_bytes <= budget


def test_a_device_that_pads_more_than_the_allowance_gives_its_own_figure(chain_for, vulkan_spy):
    sample, vulkan_spy.padding_bytes = chain_for(), 2 << 20
    with flashmem.Engine(smallest(sample), host=vulkan_spy.host, api="vulkan") as engine:
        with pytest.raises(flashmem.Error, match="too small") as refusal:
            engine.load(sample.path)
        engine.set_budget(needed := int(re.search(r"at least (\d+) bytes", str(refusal.value))[1]))
        sample.check(engine.load(sample.path).run(sample.inputs))
    assert smallest(sample) < vulkan_spy.peak_bytes < needed


def test_every_function_can_fail_and_the_engine_goes_on(chain_for, vulkan_spy, tmp_path):
    sample, vulkan_spy.role = chain_for(layers=2, rows=8, tokens=1), ROLES["card"]
    declared = (SOURCE / "device/vulkan/api.h").read_text()
    names = re.findall(r"F\(Result, (\w+)[,)]", declared)
    names += (f"Create{name}" for name in re.findall(r"OBJECT\(F, ([A-Z]\w+)", declared))
    assert len(names) > 30

    def twice(action):
        try:
            return action()
        except flashmem.Error as error:
            assert "Vulkan" in str(error)
            return action()

    def live(path, inputs, check):
        with twice(lambda: flashmem.Engine(host=vulkan_spy.host, api="vulkan")) as engine:
            model = twice(lambda: engine.load(path))
            check(twice(lambda: model.run_traced(inputs))[0])
            for _ in range(3):
                check(twice(lambda: model.run(inputs)))

    graph, inputs = dense(1, rows=16, width=16)
    textured(graph, viewing := tmp_path / "viewing.fmem", api="vulkan")
    expected = run_onnxruntime(graph, inputs)

    for name, call in itertools.product(names, (1, 2, 5)):
        vulkan_spy.only, vulkan_spy.calls, vulkan_spy.fail_at = f"vk{name}".encode(), 0, call
        shutil.rmtree(tmp_path / "kernels", ignore_errors=True)
        if name == "CreateBufferView":
            live(viewing, inputs, lambda outputs: assert_close(outputs, expected))
        else:
            live(sample.path, sample.inputs, sample.check)
        assert (vulkan_spy.calls > 0, vulkan_spy.objects) == (True, 0), name


def test_the_validation_layer_does_notice_a_missing_barrier(chain_for):
    sample = chain_for()
    sample.save_arrays()
    script = f"""
import ctypes, sys, numpy as np
sys.modules["torch"] = None
import flashmem_tvm as flashmem
from tests.vulkan.spy import VulkanSpy
state = ctypes.CDLL({str(build("vulkan_spy"))!r}).spy_state
state.restype = ctypes.c_void_p
with flashmem.load({str(sample.path)!r}) as model:
    for skips in (0, 1):
        VulkanSpy.from_address(state()).skip_barriers = skips
        print("run", flush=True)
        model.trace({{"x": np.ones(64, "float32"), "ids": np.zeros((1, 20), "int64")}})
"""
    loader = {"FLASHMEM_VULKAN_LIBRARY": str(build("vulkan_spy"))}
    environment = os.environ | VALIDATION | loader
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    *before, without = printed.split("run\n")
    assert not is_complaint("".join(before))
    assert "SYNC-HAZARD" in without


@pytest.mark.skipif(ON_VULKAN, reason="the validation layer would object too")
@pytest.mark.parametrize("skips", [False, True])
def test_the_forwarding_loader_does_turn_a_missing_barrier_into_a_wrong_answer(
    chain_for, vulkan_spy, skips
):
    sample, vulkan_spy.skip_barriers = chain_for(layers=4, rows=8), skips
    with flashmem.load(sample.path, host=vulkan_spy.host, api="vulkan") as model:
        is_right = np.array_equal(model.run(sample.inputs)["y"], sample.expected)
    assert is_right == (vulkan_spy.reordered == 0) == (not skips)


def test_an_engine_takes_the_api_that_its_package_has(chain_for, tmp_path):
    sample = chain_for()
    with flashmem.Engine() as engine:
        assert (engine.stats.api, engine.stats.api_reason) == ("opencl", "")
        with engine.load(sample.path) as model:
            sample.check(model.run(sample.inputs))
            assert engine.stats.api == engine.device.api == model.device.api == "vulkan"
            assert "has kernels only for Vulkan" in engine.stats.api_reason
        assert engine.stats.bytes_read >= sample.page_bytes
    with pytest.raises(flashmem.Error, match="only for Vulkan, and the engine runs on OpenCL"):
        flashmem.load(sample.path, api="opencl")


@pytest.mark.skipif(ON_VULKAN, reason="needs OpenCL's kernels")
class TestBoth:
    @pytest.mark.parametrize("api", ["auto", "opencl", "vulkan"])
    def test_either_api_runs_it_in_its_smallest_budget_and_no_less(self, chain_for, api):
        sample = chain_for("both")
        assert flashmem.inspect(sample.path).apis == ("opencl", "vulkan")
        with flashmem.load(sample.path, smallest(sample), api=api) as model:
            sample.check(model.run(sample.inputs))
            assert model.device.api == api.replace("auto", "opencl")
        with pytest.raises(flashmem.Error, match=f"at least {smallest(sample)} bytes"):
            flashmem.load(sample.path, smallest(sample) - 1, api=api)

    def test_a_kernel_that_opencl_rejects_runs_on_vulkan(self, chain_for):
        def spoil(kernel):
            return dataclasses.replace(kernel, source=kernel.source.replace("as_float", "?"))

        sample = chain_for("both", spoil)
        with flashmem.Engine(start_early=True) as engine:
            sample.check(engine.load(sample.path).run(sample.inputs))
            assert engine.stats.api == "vulkan"
            assert "cannot compile" in engine.stats.api_reason

    def test_a_kernel_that_vulkan_rejects_runs_on_opencl(self, chain_for, vulkan_spy):
        sample = chain_for("both")
        with flashmem.Engine(host=vulkan_spy.host) as engine:
            engine.load(chain_for(layers=1).path).close()
            vulkan_spy.rejects_readers = True
            sample.check(engine.load(sample.path).run(sample.inputs))
            assert engine.stats.api == "opencl"
            assert "cannot compile kernel" in engine.stats.api_reason

    def test_a_loaded_model_keeps_the_api(self, chain_for, tmp_path):
        plain = write_chain(tmp_path / "plain.fmem")
        with flashmem.Engine() as engine, engine.load(plain.path) as model:
            with pytest.raises(flashmem.Error, match="compile with --api both"):
                engine.load(chain_for().path)
            plain.check(model.run(plain.inputs))

    def test_without_opencl_vulkan_serves_and_says_why(self, chain_for):
        script = f"""import sys; sys.modules["torch"] = None
import flashmem_tvm as flashmem
engine = flashmem.Engine(); engine.load({str(chain_for("both").path)!r}); print(engine.stats)"""
        environment = os.environ | {"FLASHMEM_OPENCL_LIBRARY": "libmissing.so"}
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, text=True
        )
        assert re.search("api='vulkan', api_reason=.*libmissing.so", printed)


def test_an_early_start_runs_before_the_last_kernel_is_built(chain_for, vulkan_spy):
    sample, vulkan_spy.holds_readers = chain_for(layers=4, rows=8), True
    options = {"host": vulkan_spy.host, "api": "vulkan", "start_early": True}
    with flashmem.load(sample.path, **options) as model:
        future = model.submit(sample.inputs)
        try:
            while vulkan_spy.launches < 21:  # Those before the first layer.
                assert not future.done()
                threading.Event().wait(0.01)
            assert not future.done()
        finally:
            vulkan_spy.holds_readers = False
        sample.check(future.result())
        assert model.stats.kernels_compiled == 3
    with flashmem.load(sample.path, **options) as model:
        assert model.stats.kernels_compiled == 0


def test_after_an_early_start_a_rejected_kernel_fails_each_run(chain_for, vulkan_spy):
    sample = chain_for(layers=4, rows=8)
    vulkan_spy.holds_readers = vulkan_spy.rejects_readers = True
    with flashmem.load(sample.path, host=vulkan_spy.host, api="vulkan", start_early=True) as model:
        vulkan_spy.holds_readers = False
        for _ in range(2):
            with pytest.raises(flashmem.Error, match="cannot compile kernel layer"):
                model.run(sample.inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda code: code[:30], "shader of .* is damaged"),
        (lambda code: b"OpenCL C" + code, "shader of .* is damaged"),
        (lambda code: code.replace(b"wc\0", b"cw\0"), "shader of .* is damaged"),
    ],
)
def test_a_damaged_shader_is_refused(chain_for, change, message):
    sample = chain_for(change=lambda k: dataclasses.replace(k, shader=change(k.shader)))
    with pytest.raises(flashmem.Error, match=message):
        flashmem.load(sample.path)


def test_a_launch_that_gives_an_integer_for_a_buffer_is_refused(chain_for):
    path = chain_for().path
    (entry,) = (program := read_program(path)).entries
    first = dataclasses.replace(entry.launches[0], arguments=(number(0), number(0)))
    entry = dataclasses.replace(entry, launches=(first, *entry.launches[1:]))
    replace_program(path, dataclasses.replace(program, entries=(entry,)))
    with pytest.raises(flashmem.Error, match="wrong kind of argument"):
        flashmem.load(path)
