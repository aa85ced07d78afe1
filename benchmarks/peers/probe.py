"""One engine on one model in a fresh process, watched from the process that started it."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.tools.bench.fresh_process import KERNEL_CACHES
from flashmem_tvm.tools.bench.meters import MemoryMeter, NvidiaCards
from flashmem_tvm.tools.check.accuracy import compare

_POLL_S = 0.005
_PATIENCE_S, _SHUTDOWN_S = 600, 10


@dataclass(frozen=True)
class Subject:
    engine: str
    path: Path
    options: Mapping[str, Any]
    kernel_cache: Path


@dataclass(frozen=True)
class Probe:
    """`memory_bytes` is the host's and, where it can be counted, the device's."""

    description: str
    context_ms: float
    cold_ms: float
    memory_bytes: int
    error: float
    resident_ms: float | None
    resident_millijoules: float | None


def probe(
    subject: Subject, x: np.ndarray, y: np.ndarray, cards: NvidiaCards | None, is_first: bool
) -> Probe:
    """`y` is the right answer for `x`. A subject's first probe also times later runs."""
    ours, theirs = Pipe()
    command = [sys.executable, "-m", "benchmarks.peers.steps", str(theirs.fileno())]
    environment = os.environ | dict.fromkeys(KERNEL_CACHES, str(subject.kernel_cache))
    with tempfile.TemporaryFile() as log, ours:
        with theirs:
            child = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, pass_fds=[theirs.fileno()]
            )
        try:
            ours.send((subject.engine, subject.path, subject.options, x))
            result = _watch(ours, child.pid, y, cards, is_first)
            if is_first:
                ours.send(None)
                # A driver may write its kernel cache only as it shuts down.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_SHUTDOWN_S)
            return result
        except (EOFError, ConnectionError):
            status = child.wait()
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
            last = [line for line in lines if "error" in line.lower()][-2:] or lines[-1:]
            raise Error(f"ended with status {status}: {' '.join(last)}") from None
        finally:
            child.kill()
            child.wait()


def _watch(
    child: Connection, pid: int, y: np.ndarray, cards: NvidiaCards | None, resident: bool
) -> Probe:
    def ask(step: str, meanwhile: Callable[[], object] = lambda: None) -> Any:
        child.send(step)
        deadline = time.monotonic() + _PATIENCE_S
        while not child.poll(_POLL_S):
            meanwhile()
            if time.monotonic() > deadline:
                raise Error(f"did not finish `{step}` in {_PATIENCE_S} s")
        return child.recv()

    def error() -> float:
        result = ask("result")
        if result.size != y.size:
            raise Error(f"gave {result.size} numbers instead of {y.size}")
        return compare({"y": result}, {"y": y.ravel()})[0].error

    context_ms = ask("start")
    meter = MemoryMeter(pid, cards)
    cold_ms = ask("cold", meter.device_bytes)
    memory_bytes = meter.host_bytes() + (meter.device_bytes() or 0)
    errors, resident_ms, millijoules = [error()], None, None
    if resident:
        ask("settle")
        before = cards.millijoules() if cards else None
        times = ask("resident")
        if cards and before is not None and (after := cards.millijoules()) is not None:
            millijoules = (after - before) / len(times)
        resident_ms = statistics.median(times)
        errors.append(error())
    description = ask("describe")
    return Probe(
        description, context_ms, cold_ms, memory_bytes, max(errors), resident_ms, millijoules
    )
