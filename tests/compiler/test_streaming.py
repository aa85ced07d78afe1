"""The promises about memory and time, on compiled models, measured from outside the runtime."""

import time

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.tools.bench.fresh_process import Setup, probe_locally
from tests.frontends.harness import assert_close, run_onnxruntime
from tests.runtime.spy import loaded_spy, spy  # noqa: F401
from tests.small_models import dense

BUDGET = 8 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Ten times the budget."""
    path = tmp_path_factory.mktemp("large") / "m.fmem"
    model, inputs = dense(80, rows=1, width=512)
    flashmem.compile(model, path, page_size="1MiB")
    return path, inputs, run_onnxruntime(model, inputs)


def test_the_drivers_count_agrees_with_the_runtimes(large, spy):  # noqa: F811
    path, inputs, expected = large
    with flashmem.load(path, BUDGET, host=spy.host) as model:
        assert_close(model.run(inputs), expected, 1e-4)
        # The rest is the engine's own 256 KiB, and the model's bookkeeping.
        assert model.stats.peak_bytes - (400 << 10) < spy.peak_bytes < model.stats.peak_bytes
        assert BUDGET - (1 << 20) < model.stats.peak_bytes <= BUDGET


def test_the_process_grows_by_the_budget_and_the_drivers_share(large, tmp_path):
    def probe(path, inputs, budget):
        return probe_locally(Setup(str(path), "cpu", budget, None, 0), inputs, "cached")

    path, inputs, _ = large
    # The same kernel with one layer's weights shows what the driver itself takes.
    flashmem.compile(dense(1, rows=1, width=512)[0], tmp_path / "one.fmem", page_size="1MiB")
    probe(tmp_path / "one.fmem", inputs, None)
    one = probe(tmp_path / "one.fmem", inputs, None)
    driver_bytes = one.host_memory_bytes - one.peak_bytes
    streamed, resident = probe(path, inputs, BUDGET), probe(path, inputs, None)
    assert abs(streamed.host_memory_bytes - driver_bytes - streamed.peak_bytes) < 2 << 20
    assert resident.host_memory_bytes > 10 * BUDGET
    assert streamed.digest == resident.digest


def test_a_model_ten_times_deeper_compiles_in_at_most_twelve_times_as_long(tmp_path):
    def seconds(layers):
        model, start = dense(layers, width=32)[0], time.process_time()
        flashmem.compile(model, tmp_path / "m.fmem")
        return time.process_time() - start

    # A shared processor's speed drifts by a third, and a quadratic pass would miss every time.
    assert any(seconds(400) < 12 * np.median([seconds(40) for _ in range(3)]) for _ in range(4))
