"""Upload routes and device limits, with the forwarding library acting as a phone's GPU."""

from dataclasses import replace

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, inspect, load
from tests.runtime.packages import WIDTH, write_chain
from tests.runtime.spy import PHONES

TEXELS = WIDTH // 4


def traffic(sample, spy, budget=None, **options):
    """The bytes of pages that one right run maps, and that the driver sees it copy."""
    spy.copied_bytes = 0
    with Engine(budget, host=spy.host, **options) as engine:
        sample.check(engine.load(sample.path).run(sample.inputs))
        assert spy.peak_bytes < engine.stats.peak_bytes
        return engine.stats.bytes_mapped, spy.copied_bytes


def test_a_phone_maps_every_page_at_every_budget_unless_told_to_copy(chain, spy):
    spy.phone, spy.pitch_texels, spy.poison = PHONES["mali"], TEXELS, 1
    info = inspect(chain.path)
    for budget in np.linspace(info.min_budget_bytes, info.resident_budget_bytes, 5).astype(int):
        mapped, copied = traffic(chain, spy, budget)
        assert (mapped >= chain.page_bytes, copied) == (True, 0)
    assert traffic(chain, spy, upload_route="copy") == (0, chain.page_bytes)
    assert spy.refusals == 0


def test_images_that_break_the_pitch_rule_are_copied_or_refused(chain, spy):
    spy.phone = PHONES["mali"]
    classes = chain.program.slot_classes
    images = sum(p.size_bytes for p in chain.program.pages if classes[p.slot_class].width_texels)
    assert traffic(chain, spy) == (chain.page_bytes - images, images)
    with pytest.raises(Error, match=r"cannot view a buffer as an image 16 texels wide.*copy route"):
        load(chain.path, upload_route="mapped", host=spy.host)
    assert spy.refusals == 0


def test_a_driver_that_lists_views_and_refuses_them_gets_the_copy_route(chain, spy):
    spy.phone, spy.pitch_texels, spy.refuse_views = PHONES["mali"], TEXELS, 1
    assert traffic(chain, spy) == (0, chain.page_bytes)
    assert spy.refusals == 1


def test_a_trace_on_the_mapped_route_has_an_upload_for_each_read(chain, spy):
    spy.phone, spy.pitch_texels = PHONES["mali"], TEXELS
    with load(chain.path, inspect(chain.path).min_budget_bytes, host=spy.host) as model:
        spans = model.trace(chain.inputs)
    read, uploaded = (sum(s.size_bytes for s in spans if s.kind == k) for k in ("read", "upload"))
    assert read == uploaded > chain.page_bytes


def test_a_damaged_page_fails_a_mapped_run(tmp_path, spy):
    spy.phone, spy.pitch_texels = PHONES["mali"], TEXELS
    sample = write_chain(tmp_path / "m.fmem")
    whole = sample.path.read_bytes()
    at = sample.program.pages[5].file_offset + 20_000
    sample.path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    with load(sample.path, inspect(sample.path).min_budget_bytes, host=spy.host) as model:
        with pytest.raises(Error, match="a page fails its checksum"):
            model.run(sample.inputs)
        sample.path.write_bytes(whole)
        sample.check(model.run(sample.inputs))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"group_size": 512}, "a work group size of 512 and Emulated Mali allows 384"),
        ({"group_size": 128}, "a kernel's work group size of 128 and Emulated Mali allows 64"),
        ({"local_bytes": 48 << 10}, "in bytes, of 49152 and Emulated Mali allows 32768"),
    ],
)
def test_a_kernel_beyond_a_phones_limits_is_refused_before_any_launch(
    tmp_path, spy, limit, message
):
    def enlarge(program):
        return replace(
            program, kernels=(replace(program.kernels[0], **limit), *program.kernels[1:])
        )

    spy.phone = PHONES["mali"]
    with pytest.raises(Error, match=message):
        load(write_chain(tmp_path / "m.fmem", layers=2, edit=enlarge).path, host=spy.host)
    assert spy.refusals == 0


def test_an_unknown_route_is_refused():
    with pytest.raises(
        Error, match="'zero' is not an upload route; choose from auto, copy, mapped"
    ):
        Engine(upload_route="zero")


def test_half_arithmetic_is_refused_on_a_device_without_it(tmp_path, spy):
    def ask_for_half(program):
        pragma = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
        return replace(program, half_arithmetic=True, prelude=pragma + program.prelude)

    spy.phone = PHONES["adreno"]
    sample = write_chain(tmp_path / "m.fmem", layers=2, edit=ask_for_half)
    with pytest.raises(Error, match="computes in half precision and Emulated Adreno lacks cl_khr"):
        load(sample.path, host=spy.host)
    assert spy.source_builds == 0


def test_a_launch_waits_for_an_upload_that_hundreds_of_others_have_followed(tmp_path, spy):
    sample = write_chain(tmp_path / "m.fmem", layers=400, rows=2)
    spy.phone, spy.pitch_texels = PHONES["mali"], TEXELS  # Mapping waits for no earlier upload.
    spy.poison, spy.upload_delay_us = 1, 300
    with Engine(host=spy.host) as engine:
        model = engine.load(sample.path)
        while engine.stats.bytes_mapped < sample.page_bytes:
            model.prefetch()
        sample.check(model.run(sample.inputs))
