"""Packages on the servers of a real tracker, against numpy."""

import dataclasses
import os
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm import Error
from flashmem_tvm.rpc_tools import list_pool
from flashmem_tvm.rpc_tools.tracker import queues
from flashmem_tvm.runtime.toolchain import library
from tests.runtime.packages import WIDTH, write_accumulator, write_chain
from tests.waiting import fails_within, wait_until


def uploaded(device_cache, path):
    """The device's copy of a file, if it has one."""
    copies = (device_cache / "uploads").iterdir()
    return next((copy for copy in copies if copy.read_bytes() == path.read_bytes()), None)


def test_a_remote_model_streams_within_its_budget_and_matches_numpy(pool, sample):
    budget = flashmem.inspect(sample.path).min_budget_bytes
    with pickle.loads(pickle.dumps(pool)).load(sample.path, budget, evict=True) as model:
        for _ in range(2):
            sample.check(model.run(sample.inputs))
        assert model.stats.peak_bytes <= budget
        assert model.stats.bytes_read > sample.page_bytes // 2
        assert len(model.profile(sample.inputs)) == len(sample.program.entries[0].launches)
        sample.check(model.submit(sample.inputs).result(30))


def test_scalars_empty_tensors_and_state_cross_the_connection(pool, tmp_path):
    x = np.arange(WIDTH, dtype="float32")[None]
    with pool.load(write_accumulator(tmp_path / "sum.fmem")) as model:
        model.run({"x": x, "factor": 2})
        outputs = model.run({"x": x, "factor": 3})
    np.testing.assert_array_equal(outputs["total"], 5 * x)
    assert (outputs["none"].shape, outputs["none"].dtype) == ((0, 3), bool)


def test_two_servers_run_at_once_and_a_third_client_waits_for_a_limited_time(pool, sample):
    assert pool.size() == 2
    with pool.load(sample.path) as first, pool.load(sample.path) as second:
        sample.check(first.run(sample.inputs))
        sample.check(second.run(sample.inputs))
        (status,) = list_pool(pool.tracker)
        assert (status.free, status.busy, status.devices) == (0, 2, ())
        with fails_within(15, "stayed busy for 1 s"):
            dataclasses.replace(pool, patience_s=1).devices()


def test_more_sessions_than_tvm_has_room_for_can_follow_each_other(pool, sample):
    def run(_):
        with pool.load(sample.path) as model:
            sample.check(model.run(sample.inputs))
        return model

    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(run, range(36)))
    with pytest.raises(Error, match="use the model inside its block"):
        models[0].run(sample.inputs)


def test_the_listing_has_each_key_with_its_devices(pool):
    wait_until(lambda: queues(pool.tracker)[pool.key].free == 2)
    (status,) = list_pool(pool.tracker)
    assert (status.key, status.free, status.busy, status.problem) == ("phone", 2, 0, None)
    assert [device.name for device in status.devices] == [d.name for d in flashmem.devices()]


def test_a_package_of_many_pieces_is_sent_once(pool, device_cache, tmp_path):
    large = write_chain(tmp_path / "large.fmem", layers=24, rows=2048)
    assert large.path.stat().st_size > 8 << 20
    with pool.load(large.path) as model:
        large.check(model.run(large.inputs))
    # Holding the first copy open keeps its inode number from being used again.
    with open(uploaded(device_cache, large.path), "rb") as first:
        with pool.load(large.path.rename(tmp_path / "renamed.fmem")) as model:
            large.check(model.run(large.inputs))
        assert os.path.samestat(os.fstat(first.fileno()), os.stat(first.name))


def test_the_cache_drops_the_least_recently_used_but_nothing_in_use(pool, device_cache, tmp_path):
    a, b, c, d = (write_chain(tmp_path / f"{n}.fmem", rows=1024, seed=n).path for n in range(4))
    sizes = sorted(path.stat().st_size for path in (a, b, c, d))
    capacity = library("flashmem_ffi").stat().st_size + sum(sizes[-2:])
    small = dataclasses.replace(pool, cache_size=capacity)
    abandoned = device_cache / "uploads/partial-abcdef"
    for path in (a, b, a):
        with small.load(path):
            abandoned.write_bytes(b"half a package")
    with small.load(c):
        pass
    assert [uploaded(device_cache, path) is not None for path in (a, b, c)] == [True, False, True]
    assert not abandoned.exists()
    with small.load(a):
        for path in (b, c, d):
            with small.load(path):
                assert uploaded(device_cache, a)
                assert sum(f.stat().st_size for f in abandoned.parent.iterdir()) <= capacity


def test_a_package_larger_than_the_cache_is_refused(pool, tmp_path):
    package = write_chain(tmp_path / "large.fmem", rows=1024, seed=9).path
    with fails_within(30, "raise the pool's cache_size"):
        dataclasses.replace(pool, cache_size="2MiB").load(package).__enter__()


def test_a_damaged_copy_on_the_device_is_reported_and_replaced(pool, device_cache, tmp_path):
    own = write_chain(tmp_path / "own.fmem", seed=7)
    with pool.load(own.path):
        pass
    with open(uploaded(device_cache, own.path), "r+b") as copy:
        copy.seek(own.program.pages[0].file_offset)
        copy.write(b"\xff" * 8)
    with fails_within(30, f"{own.path} is damaged"), pool.load(own.path) as model:
        model.run(own.inputs)
    with pool.load(own.path) as model:
        own.check(model.run(own.inputs))


def test_the_runtimes_errors_come_back_as_they_are(pool, sample):
    with fails_within(30, "^budget .* is too small for .*sample.fmem"):
        pool.load(sample.path, budget="1KiB").__enter__()
    with pool.load(sample.path) as model:
        with pytest.raises(Error, match="is negative"):
            model.run(sample.inputs | {"x": -1 - sample.inputs["x"]})
        sample.check(model.run(sample.inputs))


def test_a_runtime_for_another_machine_asks_for_a_toolchain(pool, sample, tmp_path, monkeypatch):
    foreign = bytearray(library("flashmem_rpc").read_bytes())
    struct.pack_into("<H", foreign, 18, 22)  # e_machine: IBM S/390
    (tmp_path / "foreign.so").write_bytes(foreign)
    monkeypatch.setattr("flashmem_tvm.rpc_tools.pool.library", lambda *_: tmp_path / "foreign.so")
    with fails_within(30, "give a toolchain"):
        pool.load(sample.path).__enter__()
