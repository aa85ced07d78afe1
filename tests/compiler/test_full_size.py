"""Pretrained models at full size. `make test-models` runs these, which download."""

import statistics
import time

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks.models import export
from flashmem_tvm.tools.bench.fresh_process import Setup, probe_locally
from flashmem_tvm.tools.check.accuracy import compare
from tests.runtime.spy import loaded_spy, spy  # noqa: F401

pytestmark = pytest.mark.full_size
BUDGETS = {"resnet50": 32 << 20, "vit_base": 32 << 20, "bert_base": 32 << 20, "gpt2": 64 << 20}


class Pretrained:
    def __init__(self, name, folder, dynamo=False):
        self.source = export(name, folder, pretrained=True, dynamo=dynamo)
        self.package = folder / f"{name}.fmem"
        self.inputs = dict(np.load(folder / f"{name}.inputs.npz"))
        self.expected = dict(np.load(folder / f"{name}.expected.npz"))
        start = time.perf_counter()
        flashmem.compile(self.source, self.package)
        self.compile_s = time.perf_counter() - start

    def error(self, outputs):
        return max(each.error for each in compare(outputs, self.expected))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Pretrained(name, tmp_path_factory.mktemp(name)) for name in BUDGETS}


@pytest.fixture(scope="module")
def alone(models):
    """Each model's outputs with no budget."""
    outputs = {}
    for name, model in models.items():
        with flashmem.load(model.package) as loaded:
            outputs[name] = loaded.run(model.inputs)
    return outputs


def same_bits(a, b):
    return all(np.array_equal(a[name], b[name]) for name in b)


@pytest.mark.parametrize("name", BUDGETS)
def test_streams_in_its_budget_with_the_bits_of_no_budget(name, models, alone, spy):  # noqa: F811
    model = models[name]
    with flashmem.load(model.package, BUDGETS[name], host=spy.host) as loaded:
        outputs, peak_bytes = loaded.run(model.inputs), loaded.stats.peak_bytes
    print(f"error {model.error(outputs):.1e}, peak {peak_bytes}, driver's count {spy.peak_bytes}")
    print(f"compiled in {model.compile_s:.0f} s")
    assert model.error(outputs) <= 1e-4
    assert same_bits(outputs, alone[name])
    assert peak_bytes - (1 << 20) < spy.peak_bytes < peak_bytes <= BUDGETS[name]
    assert model.compile_s < 60


@pytest.mark.parametrize("name", BUDGETS)
def test_the_newer_exporter(name, tmp_path):
    model = Pretrained(name, tmp_path, dynamo=True)
    with flashmem.Engine(BUDGETS[name]) as engine:
        loaded = engine.load(model.package)
        outputs = loaded.run(model.inputs)
        engine.set_budget(None)
        assert same_bits(outputs, loaded.run(model.inputs))
    print(f"error {model.error(outputs):.1e}")
    assert model.error(outputs) <= 1e-4


@pytest.mark.parametrize("name", BUDGETS)
def test_half_precision_weights(name, models, tmp_path):
    flashmem.compile(models[name].source, tmp_path / "m.fmem", weights="fp16")
    with flashmem.load(tmp_path / "m.fmem", BUDGETS[name]) as loaded:
        error = models[name].error(loaded.run(models[name].inputs))
    print(f"error {error:.1e}")
    assert error <= 1e-2


def test_four_models_in_random_order_share_one_budget(models, alone, spy):  # noqa: F811
    order = np.random.default_rng(0).permutation([*BUDGETS, "resnet50", "bert_base"])
    with flashmem.Engine("96MiB", host=spy.host) as engine:
        loaded = {name: engine.load(model.package) for name, model in models.items()}
        assert sum(each.info.weight_bytes for each in loaded.values()) > 1.3e9
        futures = [loaded[name].submit(models[name].inputs) for name in order]
        assert all(same_bits(f.result(), alone[n]) for n, f in zip(order, futures, strict=True))
        print(f"peak {engine.stats.peak_bytes}, driver's count {spy.peak_bytes}")
        assert spy.peak_bytes < engine.stats.peak_bytes <= 96 << 20


def test_the_process_grows_by_the_peak_and_the_drivers_share(models, alone):
    """The driver's share is what it adds with no budget, where the peak is ten times as large."""
    model, budget = models["bert_base"], BUDGETS["bert_base"]
    streamed, resident = (
        probe_locally(Setup(str(model.package), "cpu", limit, None, 0), model.inputs, "cached")
        for limit in (budget, None)
    )
    shares = [each.host_memory_bytes - each.peak_bytes for each in (streamed, resident)]
    print(f"growth {streamed.host_memory_bytes}, peak {streamed.peak_bytes}, driver {shares}")
    assert 0 < shares[0] < 16 << 20
    assert abs(shares[0] - shares[1]) < 8 << 20


def test_reading_overlaps_computing(models):
    model = models["bert_base"]

    def median_ms(**options):
        with flashmem.load(model.package, device="cpu", **options) as loaded:
            loaded.run(model.inputs)
            runs = [(loaded.run(model.inputs), loaded.stats)[1] for _ in range(3)]
        return statistics.median(each.last_run_ms for each in runs), runs[-1].bytes_read

    computing_ms, _ = median_ms()
    rate = 340e6 / computing_ms * 1e3  # All of BERT's weights but its table, in that time.
    streamed_ms, bytes_read = median_ms(budget=BUDGETS["bert_base"], read_rate=rate)
    reading_ms = bytes_read / rate * 1e3
    print(f"computing {computing_ms:.0f} ms, reading {reading_ms:.0f}, together {streamed_ms:.0f}")
    assert streamed_ms <= 1.25 * min(computing_ms, reading_ms)
