"""What phones' drivers and file systems do and a server's do not, under stand-ins."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.support import page_cache
from flashmem_tvm.tuning.records import Records
from tests.frontends.harness import floats, make_model
from tests.runtime.builds import build
from tests.runtime.packages import write_chain
from tests.runtime.spy import PHONES
from tests.runtime.test_library import python
from tests.runtime.test_native import ROUTES, execute, smallest_budget
from tests.runtime.test_phones import TEXELS

DIRECT, DROPPED, DEVICE_COPY, HOST_COPY, IN_PLACE = 2, 3, 1, 2, 3


def stream(command, sample, **environment):
    arguments = [build("audit"), command, smallest_budget(sample), sample.save_arrays()]
    return json.loads(execute(arguments, **environment).stdout)


@pytest.mark.parametrize("launch", [1, 30, 400, 402])
@pytest.mark.parametrize("queued", [None, 1000])
def test_a_killed_launch_fails_its_run_and_not_the_next(tmp_path, spy, launch, queued):
    sample, spy.phone = write_chain(tmp_path / "m.fmem", layers=380, rows=2), PHONES["mali"]
    with flashmem.load(sample.path, host=spy.host, max_queued_launches=queued) as model:
        sample.check(model.run(sample.inputs))
        spy.kill_at = spy.launches + launch
        with pytest.raises(flashmem.Error, match="ended a command early"):
            model.run(sample.inputs)
        sample.check(model.run(sample.inputs))


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("environment", "route"),
    [
        ({"FLASHMEM_SPY_PHONE": "mali"}, None),
        (ROUTES["mapped"], HOST_COPY),
        (ROUTES["mapped"] | {"FLASHMEM_SPY_IMPORTS": "1"}, IN_PLACE),
    ],
)
def test_no_direct_read_goes_into_a_phones_mappings(chain, environment, route):
    result = stream("fault-in-mappings", chain, **environment)
    assert (result["faulted_reads"], result["read_route"]) == (0, DIRECT)
    assert route in (None, result["slot_route"])


@pytest.mark.opencl
def test_the_stand_in_does_fail_a_read_into_a_mapping(chain):
    result = stream("fault-in-mappings", chain)  # PoCL as itself stages in a mapped buffer.
    assert result["faulted_reads"] > 0
    assert (result["read_route"], result["slot_route"]) == (DROPPED, DEVICE_COPY)


def test_where_direct_reads_are_ignored_the_pages_do_not_stay_cached(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", rows=4096)
    page_cache.evict(sample.path)
    assert stream("ignore-direct", sample)["read_route"] == DROPPED
    cached = subprocess.check_output(["fincore", "--bytes", "--noheadings", "-oRES", sample.path])
    assert int(cached) < sample.page_bytes / 10


@pytest.mark.parametrize(("imports", "route"), [(0, "host copy"), (1, "in place")])
def test_statistics_name_the_routes(chain, spy, imports, route):
    spy.phone, spy.pitch_texels, spy.imports = PHONES["mali"], TEXELS, imports
    with flashmem.load(
        chain.path, smallest_budget(chain), read_mode="buffered", host=spy.host
    ) as model:
        chain.check(model.run(chain.inputs))
        assert (model.stats.read_route, model.stats.slot_route) == ("cached", route)
    assert spy.refusals == 0


def test_kernels_are_compiled_again_for_a_new_version_or_a_stale_binary(
    tiny, spy, tmp_path, monkeypatch
):
    def compiled():
        with flashmem.load(tiny.path, host=spy.host) as model:
            tiny.check(model.run(tiny.inputs))
            return model.stats.kernels_compiled

    monkeypatch.setenv("FLASHMEM_CACHE_DIR", str(tmp_path))
    spy.phone = PHONES["mali"]
    assert [compiled(), compiled()] == [3, 0]
    assert spy.source_builds <= 2
    spy.version = 1
    assert [compiled(), compiled()] == [3, 0]
    spy.stale_binaries = 1
    assert compiled() == 3


def test_tuning_records_of_another_version_stay_apart(tmp_path):
    first, again, other = (Records.for_device(tmp_path, "Mali", v).path for v in ("r1", "r1", "r2"))
    assert first == again != other == Records.for_device(tmp_path, "Mali", "r2").path


@pytest.mark.parametrize(("phone", "requests"), [("adreno", 1), ("mali", 2)])
def test_a_low_priority_is_asked_for_in_each_vendors_way(tiny, spy, phone, requests):
    spy.phone = PHONES[phone]
    for is_low in (False, True):
        with flashmem.load(tiny.path, host=spy.host, low_priority=is_low) as model:
            tiny.check(model.run(tiny.inputs))
        assert spy.low_priorities == requests * is_low


def test_a_library_that_does_not_load_is_named_with_the_reason(tmp_path):
    for name in ("libOpenCL.so.1", "libOpenCL.so"):
        (tmp_path / name).write_text("not a library" * 10)
    code = "import flashmem_tvm.runtime as r; r.devices()"
    assert "libOpenCL.so: invalid ELF header" in python(code, LD_LIBRARY_PATH=str(tmp_path)).stderr


@pytest.fixture
def heavy(tmp_path):
    """One product of 2 MFLOP, in a package whose launches may have a tenth of that."""
    x, w, path = floats(64, 128), floats(128, 128), tmp_path / "m.fmem"
    flashmem.compile(
        make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w}),
        path,
        target="mali",
    )
    program = read_program(path)
    assert program.launch_flops == 500_000_000
    replace_program(path, replace(program, launch_flops=200_000))
    return path, x, x @ w


def test_a_launch_in_parts_gives_the_answer_and_one_span(heavy):
    path, x, y = heavy
    with flashmem.load(path, max_queued_launches=2) as model:
        outputs, spans = model.run_traced({"x": x})
    np.testing.assert_allclose(outputs["y"], y, atol=1e-4)
    assert [span.kind for span in spans].count("launch") == 1


def test_a_phone_gets_the_parts_a_few_at_a_time(heavy, spy):
    (path, x, _), spy.phone, before = heavy, PHONES["mali"], spy.launches
    with flashmem.load(path, host=spy.host, max_queued_flops=800_000) as model:
        model.run({"x": x})
    assert spy.launches - before == min(11, read_program(path).entries[0].launches[0].groups) > 7
    assert spy.most_queued <= 6
