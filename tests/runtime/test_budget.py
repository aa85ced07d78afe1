"""One model: the answer, the memory and the reads at every budget."""

import re
import time

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, inspect, load
from tests.frontends.harness import assert_close, run_onnxruntime
from tests.runtime.packages import write_chain
from tests.small_models import dense


def test_every_budget_gives_the_same_bits_and_more_room_means_fewer_reads(chain, spy):
    info = inspect(chain.path)
    reads = []
    for budget in np.linspace(info.min_budget_bytes, info.resident_budget_bytes, 12).astype(int):
        spy.peak_bytes = 0
        with load(chain.path, budget, host=spy.host) as model:
            chain.check(model.run(chain.inputs))
            allocations = spy.allocations
            chain.check(model.run(chain.inputs))
            assert spy.allocations == allocations
            assert spy.peak_bytes < model.stats.peak_bytes <= budget
            reads.append(model.stats.bytes_read - chain.row_bytes)
    assert reads[0] == 2 * chain.page_bytes
    assert 0 < reads[-2] < reads[6] < reads[0]
    assert reads[-1] == 0


def test_the_minimum_budget_is_exact_and_the_error_names_it(chain):
    minimum = inspect(chain.path).min_budget_bytes
    with load(chain.path, minimum) as model:
        chain.check(model.run(chain.inputs))
        assert model.stats.peak_bytes == minimum
    for budget in (1, minimum - 1):
        with pytest.raises(Error, match=f"too small .* at least {minimum} bytes") as refusal:
            load(chain.path, budget)
    suggested = re.search(r"bytes, or ([\d.]+ \w+)", str(refusal.value))[1]
    load(chain.path, suggested).close()


def test_a_resident_run_reads_no_page_and_asks_for_no_event(chain, spy):
    with load(chain.path, host=spy.host) as model:
        chain.check(model.run(chain.inputs))
        assert model.stats.bytes_read == chain.page_bytes + chain.row_bytes
        events = spy.launch_events
        chain.check(model.run(chain.inputs))
        assert model.stats.bytes_read == chain.row_bytes
        assert model.stats.stall_ms == 0
        assert spy.launch_events - events == model.info.launches // 64  # Only to bound the queue.


@pytest.mark.opencl
def test_pages_are_kept_in_the_plans_order(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", layers=24, lookahead_bytes=0)
    with load(sample.path, inspect(sample.path).min_budget_bytes + 600_000) as model:
        model.run(sample.inputs)
        read = {span.index for span in model.trace(sample.inputs) if span.kind == "read"}
    assert read.isdisjoint(range(6))
    assert read.issuperset(range(14, 24))


def test_a_model_ten_times_deeper_loads_in_at_most_twelve_times_as_long(tmp_path):
    def load_seconds(layers):
        sample = write_chain(tmp_path / f"{layers}.fmem", layers=layers, rows=2)
        times = []
        with Engine(inspect(sample.path).min_budget_bytes + 100_000) as engine:
            for _ in range(7):
                start = time.thread_time()  # Unlike the wall clock, it ignores a busy machine.
                engine.load(sample.path).close()
                times.append(time.thread_time() - start)
        return min(times)

    assert load_seconds(5000) <= 12 * load_seconds(500)


def test_a_large_input_arrives_whole(tmp_path):
    model, inputs = dense(1, rows=9001, width=70)
    flashmem.compile(model, path := tmp_path / "m.fmem")
    for budget in (inspect(path).min_budget_bytes, None):
        with load(path, budget) as loaded:
            for scale in (1, -2):
                scaled = {name: scale * x for name, x in inputs.items()}
                assert_close(loaded.run(scaled), run_onnxruntime(model, scaled), 1e-4)


def test_a_large_output_arrives_whole(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", copies=9001)
    for budget in (inspect(sample.path).min_budget_bytes, None):
        with load(sample.path, budget) as model:
            sample.check(model.run(sample.inputs))


@pytest.mark.parametrize(
    ("option", "most"),
    [
        ({"max_queued_launches": 1}, 1),
        ({"max_queued_launches": 8}, 8),
        ({"max_queued_flops": 2}, 2),
    ],
)
def test_queued_work_is_bounded(chain, spy, option, most):
    with load(chain.path, host=spy.host, **option) as model:
        chain.check(model.run(chain.inputs))
    assert spy.most_queued == most


def test_a_trace_has_every_read_upload_and_launch_in_causal_order(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", layers=16)
    budget = inspect(sample.path).min_budget_bytes + 200_000
    with load(sample.path, budget, read_rate="20MB/s") as model:
        model.run(sample.inputs)
        spans = model.trace(sample.inputs)
        stats = model.stats
        times = model.profile(sample.inputs)
        sample.check(model.run(sample.inputs))
    entry = sample.program.entries[0]
    assert len(times) == len(entry.launches)
    assert min(times) > 0
    by_kind = {kind: [s for s in spans if s.kind == kind] for kind in {s.kind for s in spans}}
    assert sum(s.size_bytes for s in by_kind["read"] + by_kind["rows"]) == stats.bytes_read
    assert len(by_kind["upload"]) == len(by_kind["read"])
    assert 0 < sum(s.duration_ms for s in by_kind["stall"]) < stats.last_run_ms
    launches = {span.index: span for span in by_kind["launch"]}
    first_use = {visit.page: launches[visit.first_launch] for visit in entry.visits}
    assert all(read.end_ns < first_use[read.index].start_ns for read in by_kind["read"])
    # Reading runs ahead: some page is on its way before the launch that precedes its own starts.
    assert any(
        r.start_ns < launches[first_use[r.index].index - 1].start_ns for r in by_kind["read"]
    )


def test_a_launch_with_more_work_is_timed_as_longer(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", layers=4, rows=8192, tokens=2)
    with load(sample.path) as model:
        # Waiting for a core only adds, so each launch's least time is its own.
        times_ms = np.min([model.profile(sample.inputs) for _ in range(20)], axis=0)
    is_layer = np.array([each.kernel == 0 for each in sample.program.entries[0].launches])
    assert times_ms[is_layer].min() > times_ms[~is_layer].min()
