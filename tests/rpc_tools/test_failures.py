"""Whatever goes wrong with a tracker, a server or a kernel is a clear error in bounded time."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import tvm.rpc

from flashmem_tvm.rpc_tools import TrackerPool, local_tracker
from flashmem_tvm.rpc_tools.tracker import parse_address, queues
from tests.runtime.packages import write_chain
from tests.waiting import fails_within, wait_until

HANG = "while (*(volatile __global int*)arena != 0x7fc12345) {}"
CRASH = "*(volatile __global int*)(size_t)(flag * 8) = 1;"


def with_first_kernel(path, body):
    """A sample whose first launch runs `body`."""

    def edit(program):
        *others, first = program.kernels
        source = f"KERNEL negative(__global int* arena, int flag) {{ {body} }}"
        return dataclasses.replace(
            program, kernels=(*others, dataclasses.replace(first, source=source))
        )

    return write_chain(path, layers=3, rows=8, tokens=1, edit=edit)


@pytest.fixture(scope="module")
def hanging(tmp_path_factory):
    return with_first_kernel(tmp_path_factory.mktemp("hang") / "hang.fmem", HANG)


@pytest.fixture(scope="module")
def stock_pool(tracker, device_cache, hanging):
    """One server as TVM starts it, which nothing starts again if it stops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHMEM_CACHE_DIR", str(device_cache))
        address = parse_address(tracker.address)
        server = tvm.rpc.Server("127.0.0.1", key="stock", tracker_addr=address, silent=True)
    try:
        wait_until(lambda: "stock" in queues(tracker.address))
        pool = TrackerPool(tracker.address, "stock")
        with pool.load(hanging.path):  # Later loads are quick, so the limits can be short.
            pass
        yield pool
    finally:
        server.terminate()
        wait_until(lambda: not queues(tracker.address)["stock"].servers)


def assert_serves(pool, sample):
    with dataclasses.replace(pool, patience_s=60).load(sample.path) as model:
        sample.check(model.run(sample.inputs))


def test_a_hung_kernel_ends_at_the_timeout(stock_pool, hanging, sample):
    with fails_within(20, "within 5 s: a kernel may hang"):  # noqa: SIM117
        with stock_pool.load(hanging.path, timeout_s=5) as model:
            model.run(hanging.inputs)
    assert_serves(stock_pool, sample)


def test_a_hung_kernel_ends_without_a_timeout_too(stock_pool, hanging, sample):
    with dataclasses.replace(stock_pool, patience_s=4).load(hanging.path) as model:  # noqa: SIM117
        with fails_within(15, "did not answer for 4 s: a kernel may hang"):
            model.run(hanging.inputs)
    assert_serves(stock_pool, sample)


def test_a_crashing_kernel_costs_only_its_session(stock_pool, sample, tmp_path):
    crashing = with_first_kernel(tmp_path / "crash.fmem", CRASH)
    with stock_pool.load(crashing.path) as model, fails_within(30, "kernel or the driver crashed"):
        model.run(crashing.inputs)
    assert_serves(stock_pool, sample)


def test_a_client_killed_during_a_run_frees_the_server(stock_pool, hanging, sample):
    script = f"""
import numpy as np
from flashmem_tvm.rpc_tools import TrackerPool
with {stock_pool!r}.load({str(hanging.path)!r}) as model:
    inputs = {{t.name: np.zeros(t.shape, t.dtype) for t in model.inputs}}
    print(flush=True)
    model.run(inputs)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as client:
        try:
            assert client.stdout.readline() == b"\n"
            with pytest.raises(subprocess.TimeoutExpired):
                client.wait(1)
        finally:
            client.kill()
    assert_serves(stock_pool, sample)


def test_servers_that_freeze_or_are_killed_mid_run(hanging, sample):
    with local_tracker("doomed", servers=1) as started:
        (pid,), pool = started.server_pids, TrackerPool(started.address, started.key)
        assert_serves(pool, sample)

        with dataclasses.replace(pool, patience_s=3).load(sample.path) as model:
            os.killpg(pid, signal.SIGSTOP)
            with fails_within(15, "did not answer for 3 s"):
                model.run(sample.inputs)
        os.killpg(pid, signal.SIGCONT)

        with pool.load(hanging.path) as model:
            threading.Timer(1, os.killpg, (pid, signal.SIGKILL)).start()
            with fails_within(15, "lost the connection to the RPC server at 127.0.0.1"):
                model.run(hanging.inputs)
        wait_until(lambda: not queues(started.address)["doomed"].servers)
        with fails_within(15, "every server with key 'doomed' has left"):
            pool.load(sample.path).__enter__()
    with fails_within(5, "no TVM RPC tracker answers"):
        pool.size()


def test_a_server_that_is_frozen_while_free_is_given_up(sample, monkeypatch):
    monkeypatch.setattr("flashmem_tvm.rpc_tools.session._CONNECT_S", 1)
    with local_tracker("frozen", servers=1) as started:
        os.killpg(started.server_pids[0], signal.SIGSTOP)
        with fails_within(20, "does not accept the connection"):
            TrackerPool(started.address, started.key, patience_s=2).load(sample.path).__enter__()


def test_an_unknown_key_lists_the_known_ones(pool, sample):
    with fails_within(5, "no server with key 'tablet'; choose from 'phone'"):
        dataclasses.replace(pool, key="tablet").load(sample.path).__enter__()


def test_an_absent_tracker(sample):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        pool = TrackerPool(f"127.0.0.1:{reserved.getsockname()[1]}", "phone")
        with fails_within(5, "no TVM RPC tracker answers .* `flashmem serve`"):
            pool.load(sample.path).__enter__()


@pytest.mark.parametrize("reply", [None, b"", b"HTTP/1.1 400 Bad Request\r\n"])
def test_something_else_on_the_trackers_port(reply, monkeypatch):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(4)
            connection.sendall(reply)

    monkeypatch.setattr("flashmem_tvm.rpc_tools.tracker._REPLY_S", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if reply is not None:
            threading.Thread(target=answer).start()
        with fails_within(5, "no TVM RPC tracker answers"):
            TrackerPool(f"127.0.0.1:{listener.getsockname()[1]}", "phone").size()


@pytest.mark.parametrize(
    "address", ["", "127.0.0.1", ":9190", "127.0.0.1:", "127.0.0.1:x", "127.0.0.1:65536"]
)
def test_a_malformed_address(address):
    with fails_within(1, "give HOST:PORT"):
        TrackerPool(address, "phone")


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, fails_within(60, "choose a free port"):
        local_tracker("phone", port=taken.getsockname()[1]).__enter__()
