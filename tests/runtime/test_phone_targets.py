"""Packages compiled for each phone target, under that phone's limits and on both upload routes."""

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.tools.check.reference import run_reference
from tests.frontends.harness import assert_close, run_onnxruntime
from tests.runtime.small_model import write_small_model
from tests.runtime.spy import PHONES
from tests.schedules.test_phone import textured
from tests.small_models import dense


@pytest.mark.parametrize(("target", "weights"), [("adreno", "fp16"), ("mali", "source")])
def test_a_phones_package_gives_the_same_right_answer_on_both_routes(
    tmp_path, spy, target, weights
):
    model, package = tmp_path / "m.onnx", tmp_path / "m.fmem"
    inputs = write_small_model(model)
    flashmem.compile(model, package, target=target, weights=weights, page_size="64KiB")
    info = flashmem.inspect(package)
    spy.phone, spy.poison = PHONES[target], 1
    answers = []
    for route in ("copy", "mapped"):
        spy.copied_bytes = 0
        with flashmem.Engine(info.min_budget_bytes, upload_route=route, host=spy.host) as engine:
            assert engine.device.name.lower() == f"emulated {target}"
            loaded = engine.load(package)
            answers += [loaded.run(inputs)["y"] for _ in range(2)]
            moved = {"copy": spy.copied_bytes, "mapped": engine.stats.bytes_mapped}
        assert moved.pop(route) > info.page_bytes  # The second run streamed too.
        assert list(moved.values()) == [0]
    assert (len({answer.tobytes() for answer in answers}), spy.refusals) == (1, 0)
    expected = run_reference(model, inputs)["y"]
    assert (
        np.abs(answers[0] - expected).max() < (2e-3 if weights == "fp16" else 1e-5) * expected.max()
    )


def test_an_arena_beyond_what_a_texture_can_view_is_refused_at_load(tmp_path, spy):
    model, inputs = dense(1, rows=4096, width=64)
    textured(model, package := tmp_path / "m.fmem")
    spy.phone = PHONES["adreno"]
    with flashmem.Engine(host=spy.host) as engine:
        assert_close(engine.load(package).run(inputs), run_onnxruntime(model, inputs))
    spy.phone = PHONES["mali"]
    refusal = pytest.raises(flashmem.Error, match="131072 texels and Emulated Mali allows 65536")
    with flashmem.Engine(host=spy.host) as engine, refusal:
        engine.load(package)
