"""Packages compiled for each phone target, under that phone's limits and on both upload routes."""

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.tools.check.reference import run_reference
from tests.runtime.small_model import write_small_model
from tests.runtime.spy import PHONES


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
