"""Several models in one budget: the queue, priorities, resizing, pipelines and state."""

import concurrent.futures
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Format
from flashmem_tvm.runtime import Engine, inspect, load
from tests.runtime.packages import WIDTH, write_accumulator, write_chain
from tests.vulkan.mode import ON_VULKAN
from tests.waiting import wait_until

BOOKKEEPING_BYTES = 40_000  # More than any model here needs while idle.
ONES = {"x": np.ones((1, WIDTH), "float32"), "factor": 1}


def begin(engine, model, inputs):
    """Submits a run, and returns once it is well under way."""
    before = engine.stats.bytes_read
    future = model.submit(inputs)
    wait_until(lambda: engine.stats.bytes_read > before + 400_000)
    return future


@pytest.fixture
def slow(tmp_path):
    """Streams about 4.7 MB a run, which takes a second at the read rates used here."""
    return write_chain(tmp_path / "slow.fmem", layers=48, passes=2, arena_bytes=300_000, seed=3)


def budget_for(sample, extra_bytes=0):
    return inspect(sample.path).min_budget_bytes + BOOKKEEPING_BYTES + extra_bytes


@pytest.mark.parametrize("extra_bytes", [0, 300_000, 1_500_000])
def test_models_in_random_order_give_their_own_bits_within_one_budget(
    tmp_path, chain, spy, extra_bytes
):
    samples = [
        chain,
        write_chain(tmp_path / "a.fmem", seed=1),
        write_chain(tmp_path / "b.fmem", rows=100, formats=(Format.FLOAT16,), seed=2),
        write_chain(tmp_path / "c.fmem", arena_bytes=100_000, seed=3),
    ]
    budget = max(budget_for(s, 2 * BOOKKEEPING_BYTES + extra_bytes) for s in samples)
    spy.poison, spy.upload_delay_us = 1, 300
    choose = random.Random(0)
    with Engine(budget, host=spy.host) as engine:
        models = [engine.load(sample.path) for sample in samples]
        futures = []
        for index in choose.choices(range(len(samples)), k=40):
            futures.append(
                (index, models[index].submit(samples[index].inputs, choose.randrange(3)))
            )
            time.sleep(choose.random() * 0.01)
        for index, future in futures:
            samples[index].check(future.result(60))
        assert spy.peak_bytes < engine.stats.peak_bytes <= budget
        assert engine.stats.runs == 40


@pytest.mark.opencl
def test_an_idle_models_pages_stay_until_the_room_is_needed(tmp_path, chain, tiny):
    large = write_chain(tmp_path / "large.fmem", layers=48, seed=1)
    with Engine(inspect(chain.path).resident_budget_bytes + 400_000) as engine:
        model, small, big = (engine.load(s.path) for s in (chain, tiny, large))
        model.run(chain.inputs)
        small.run(tiny.inputs)
        model.run(chain.inputs)
        assert model.stats.bytes_read == chain.row_bytes
        big.run(large.inputs)
        assert big.stats.kept_bytes > model.stats.kept_bytes
        chain.check(model.run(chain.inputs))
        assert model.stats.bytes_read > chain.page_bytes / 2


def test_a_model_that_does_not_fit_beside_the_others_is_refused(chain, tiny):
    with Engine(inspect(chain.path).min_budget_bytes) as engine:
        model = engine.load(chain.path)
        with pytest.raises(Error, match=r"too small for .*tiny\.fmem beside the engine's other"):
            engine.load(tiny.path)
        chain.check(model.run(chain.inputs))


def test_requests_run_by_priority_and_then_in_order(slow, tiny):
    order = []
    with Engine(budget_for(slow), read_rate="5MB/s") as engine:
        blocker, model = engine.load(slow.path), engine.load(tiny.path)
        first = blocker.submit(slow.inputs, priority=9)
        futures = [model.submit(tiny.inputs, priority) for priority in (0, 2, 0, -1, 2)]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: order.append(number))
        first.cancel()
        wait_until(lambda: len(order) == 5)
        assert model.stats.wait_reason == "queue"
    assert order == [1, 4, 0, 2, 3]


def test_an_urgent_run_overtakes_and_the_other_resumes_with_the_same_answer(slow, tiny):
    with Engine(budget_for(slow, 100_000), read_rate="4MB/s") as engine:
        long, short = engine.load(slow.path), engine.load(tiny.path)
        future = begin(engine, long, slow.inputs)
        tiny.check(short.run(tiny.inputs, priority=1))
        tiny.check(short.submit(tiny.inputs, priority=1).result(30))
        assert not future.done()
        assert short.stats.wait_reason is None
        slow.check(future.result(30))
        assert long.stats.preemptions == engine.stats.preemptions >= 1


def test_an_urgent_run_waits_if_its_activations_do_not_fit_and_says_why(tmp_path, slow):
    roomy = write_chain(tmp_path / "roomy.fmem", arena_bytes=300_000)
    with Engine(budget_for(slow, 100_000), read_rate="8MB/s") as engine:
        long, urgent = engine.load(slow.path), engine.load(roomy.path)
        future = begin(engine, long, slow.inputs)
        roomy.check(urgent.run(roomy.inputs, priority=1))
        assert long.stats.runs == 1
        slow.check(future.result(30))
        assert urgent.stats.wait_reason == "memory"
        assert urgent.stats.wait_ms > 50
        assert (engine.stats.memory_waits, engine.stats.preemptions) == (1, 0)


def test_cancelling_stops_a_queued_or_running_request(slow):
    with Engine(budget_for(slow), read_rate="4MB/s") as engine:
        model = engine.load(slow.path)
        running, queued = begin(engine, model, slow.inputs), model.submit(slow.inputs)
        assert queued.cancel()
        assert running.cancel()
        assert not concurrent.futures.wait([running, queued], timeout=30).not_done
        assert (engine.stats.queued, engine.stats.runs) == (0, 0)
        assert engine.stats.bytes_read < slow.page_bytes
        slow.check(model.run(slow.inputs))


@pytest.mark.parametrize("closes", ["model", "engine"])
def test_closing_ends_unfinished_runs_and_frees_the_device(slow, spy, closes):
    with Engine(budget_for(slow), read_rate="4MB/s", host=spy.host) as engine:
        model = engine.load(slow.path)
        futures = [begin(engine, model, slow.inputs), model.submit(slow.inputs)]
        (model if closes == "model" else engine).close()
        assert spy.device_bytes == 0
        for future in futures:
            with pytest.raises(Error, match="closed before its run ended"):
                future.result(30)
        with pytest.raises(Error, match="is closed"):
            model.run(slow.inputs)


def test_futures_fail_if_the_runtime_stops_reporting_and_later_ones_work(slow, monkeypatch):
    def broken(_):
        raise ConnectionResetError("the link is down")

    with Engine(budget_for(slow), read_rate="10MB/s") as engine:
        model = engine.load(slow.path)
        with monkeypatch.context() as patch:
            patch.setattr(engine._submissions, "_next_ended", broken)
            for future in [model.submit(slow.inputs) for _ in range(2)]:
                with pytest.raises(Error, match=r"did not answer \(the link is down\)"):
                    future.result(30)
        assert (engine.stats.queued, engine.stats.runs) == (0, 0)
        slow.check(model.submit(slow.inputs).result(30))


def test_a_submitted_run_needs_neither_the_model_nor_the_inputs_to_be_kept(chain, spy):
    inputs = {name: array.copy() for name, array in chain.inputs.items()}
    model = load(chain.path, read_rate="10MB/s", host=spy.host)
    futures = [model.submit(inputs) for _ in range(2)]
    inputs["x"][:] = 0
    del model
    for future in futures:
        chain.check(future.result(30))
    wait_until(lambda: gc.collect() >= 0 and spy.objects == 0)


def test_set_budget_returns_memory_during_a_run_and_uses_more_when_given_it(slow, spy):
    minimum = inspect(slow.path).min_budget_bytes
    with Engine(read_rate="4MB/s", host=spy.host) as engine:
        model = engine.load(slow.path)
        future = begin(engine, model, slow.inputs)
        wait_until(lambda: spy.device_bytes > minimum)
        engine.set_budget(minimum)
        spy.peak_bytes = 0
        assert not future.done()
        assert spy.device_bytes < engine.stats.used_bytes <= minimum
        slow.check(future.result(30))
        with pytest.raises(Error, match=f"at least {minimum} bytes"):
            engine.set_budget(minimum - 1)
        assert spy.peak_bytes < engine.stats.budget_bytes == minimum
        engine.set_budget(None)
        for _ in range(2):
            slow.check(model.run(slow.inputs))
        assert model.stats.bytes_read == slow.row_bytes


def test_a_lower_budget_shrinks_the_process_every_time(tmp_path, monkeypatch):
    sample = write_chain(tmp_path / "m.fmem", layers=24, rows=4096)
    np.savez(arrays := tmp_path / "arrays.npz", y=sample.expected, **sample.inputs)
    if ON_VULKAN:  # glibc does not trim the top of a thread's arena, where lavapipe's blocks lie.
        monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    script = f"""
import mmap, pathlib, numpy as np, flashmem_tvm as flashmem
def resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
inputs = dict(np.load({str(arrays)!r}))
expected = inputs.pop("y")
with flashmem.Engine(device="cpu") as engine:  # Whose device memory is the process's own.
    model = engine.load({str(sample.path)!r})
    for _ in range(3):
        engine.set_budget(None)
        assert model.run(inputs)["y"].tobytes() == expected.tobytes()
        before = resident_bytes()
        engine.set_budget({budget_for(sample)})
        assert (freed := before - resident_bytes()) > {0.8 * sample.page_bytes}, freed
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_prefetch_reads_ahead_so_that_the_run_does_not_wait(chain, tiny):
    with Engine(read_rate="10MB/s") as engine:
        other, model = engine.load(tiny.path), engine.load(chain.path)
        other.run(tiny.inputs)
        before = engine.stats.bytes_read
        model.prefetch()
        wait_until(lambda: engine.stats.bytes_read == before + chain.page_bytes)
        chain.check(model.run(chain.inputs))
        assert engine.stats.bytes_read == before + chain.page_bytes + chain.row_bytes


@pytest.mark.parametrize("announced", ["queued", "pipeline", "prefetched", "not at all"])
def test_the_next_models_first_pages_are_read_before_it_begins(tmp_path, announced):
    first, second = (write_chain(tmp_path / f"{n}.fmem", layers=40, seed=n) for n in (1, 2))
    with Engine(budget_for(first, 300_000), read_rate="6MB/s") as engine:
        a, b = engine.load(first.path), engine.load(second.path)
        if announced == "pipeline":
            engine.set_pipeline([a, b])
        future = begin(engine, a, first.inputs)
        if announced == "prefetched":
            b.prefetch()
        if announced != "queued":
            future.result(30)
            time.sleep(0.2)
        # A trace starts at the run's first turn, so it lacks what was read before that.
        read = [span for span in b.trace(second.inputs) if span.kind == "read"]
        first.check(future.result(30))
        assert b.stats.bytes_read == second.page_bytes + second.row_bytes
        # The last reads may be of the model after it.
        pages = {span.index for span in read[: len(read) // 2]}
        first_pages = {visit.page for visit in second.program.entries[0].visits[:2]}
        assert (first_pages <= pages) == (announced == "not at all")
        second.check(b.run(second.inputs))


@pytest.mark.opencl
def test_a_pipeline_reads_less_than_the_same_models_undeclared(tmp_path):
    samples = [write_chain(tmp_path / f"{n}.fmem", layers=40, seed=n) for n in (1, 2)]

    def bytes_a_round(declare):
        with Engine(budget_for(samples[0], 1_500_000)) as engine:
            models = [engine.load(sample.path) for sample in samples]
            engine.set_pipeline(models if declare else [])
            for model, sample in 3 * list(zip(models, samples, strict=True)):
                sample.check(model.run(sample.inputs))
            return sum(model.stats.bytes_read for model in models)

    assert bytes_a_round(True) < bytes_a_round(False) - 600_000


def test_a_pipeline_takes_only_the_engines_own_models(tiny):
    with (
        Engine() as engine,
        load(tiny.path) as other,
        pytest.raises(Error, match="not this engine's"),
    ):
        engine.set_pipeline([other])


def test_entries_are_chosen_by_shape_or_name_and_share_state_until_it_is_reset(tmp_path):
    with load(write_accumulator(tmp_path / "m.fmem")) as model:
        assert model.run({**ONES, "factor": 5})["total"].tolist() == [[5] * WIDTH]
        outputs = model.run({"x": np.ones((2, WIDTH)), "factor": -2})
        assert outputs["total"].tolist() == [[3] * WIDTH, [-2] * WIDTH]
        assert (outputs["none"].shape, outputs["none"].dtype) == ((0, 3), bool)
        assert model.run(ONES, entry="peek")["total"].tolist() == [[3] * WIDTH]
        model.reset_state()
        assert not model.run(ONES, entry="peek")["total"].any()
        with pytest.raises(Error, match="no entry 'main'; choose from 'add', 'peek'"):
            model.run(ONES, entry="main")
        with pytest.raises(Error, match=r"no entry takes 'x' \[3, 64\]"):
            model.run({**ONES, "x": np.ones((3, WIDTH))})
        with pytest.raises(Error, match="fits 32 bits"):
            model.run({**ONES, "factor": 1 << 31})


def test_an_urgent_run_never_sees_half_updated_state(tmp_path, spy):
    spy.launch_delay_us = 8000
    with Engine(max_queued_launches=1, host=spy.host) as engine:
        model = engine.load(write_accumulator(tmp_path / "m.fmem", steps=500))
        before = spy.launches
        future = model.submit(ONES)
        wait_until(lambda: spy.launches > before + 5)
        assert model.run(ONES, priority=1, entry="peek")["total"].tolist() == [[500] * WIDTH]
        assert (model.stats.wait_reason, engine.stats.state_waits) == ("state", 1)
        future.result(30)


def test_ctrl_c_stops_a_run_promptly(slow):
    with load(slow.path, budget_for(slow), read_rate="100kB/s") as model:
        # The timer's thread can only run because the GIL is released.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            model.run(slow.inputs)
    assert time.monotonic() - start < 3  # The whole run would take 47 s.


def test_a_signal_handler_may_close_the_running_model(slow, spy):
    model = load(slow.path, budget_for(slow), read_rate="100kB/s", host=spy.host)
    previous = signal.signal(signal.SIGUSR1, lambda *_: model.close())
    try:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(Error, match="closed before its run ended"):
            model.run(slow.inputs)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert spy.device_bytes == 0


def test_an_urgent_model_keeps_its_pages_beside_one_that_could_fill_the_budget(tmp_path, chain):
    large = write_chain(tmp_path / "large.fmem", layers=200, seed=1)
    with Engine(2 * inspect(chain.path).resident_budget_bytes, read_rate="40MB/s") as engine:
        urgent, background = engine.load(chain.path), engine.load(large.path)
        background.run(large.inputs)
        chain.check(urgent.run(chain.inputs, priority=1))
        before = engine.stats.bytes_read
        futures = [background.submit(large.inputs) for _ in range(2)]
        while not futures[1].done():
            time.sleep(0.005)
            chain.check(urgent.run(chain.inputs, priority=1))
            assert urgent.stats.bytes_read == chain.row_bytes
        for future in futures:
            large.check(future.result())
        # Nor does overtaking throw away the pages that are on their way.
        urgent_bytes = (urgent.stats.runs - 1) * chain.row_bytes
        assert engine.stats.preemptions > 10
        assert engine.stats.bytes_read - before - urgent_bytes < 2.02 * large.page_bytes
