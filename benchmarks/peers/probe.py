"""One engine on one model in a fresh process, watched from the process that started it."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Pipe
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


class Process:
    """It starts importing its engine at once, and does nothing else until it is asked."""

    def __init__(self, subject: Subject, x: np.ndarray) -> None:
        self._subject, self._x = subject, x
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "benchmarks.peers.steps", str(theirs.fileno())]
        environment = os.environ | dict.fromkeys(KERNEL_CACHES, str(subject.kernel_cache))
        with theirs:
            self._child = subprocess.Popen(
                command,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
            )

    def start(self) -> None:
        """Makes the driver's context."""
        subject = self._subject
        self._ask((subject.engine, subject.path, subject.options, self._x))
        self._context_ms = self._ask("start")

    def probe(self, y: np.ndarray, cards: NvidiaCards | None, is_first: bool) -> Probe:
        """`y` is the right answer. A subject's first probe also times later runs."""
        meter = MemoryMeter(self._child.pid, cards)
        cold_ms = self._ask("cold", meter.device_bytes)
        memory_bytes = meter.host_bytes() + (meter.device_bytes() or 0)
        errors, resident_ms, millijoules = [self._error(y)], None, None
        if is_first:
            self._ask("settle")
            before = cards.millijoules() if cards else None
            times = self._ask("resident")
            if cards and before is not None and (after := cards.millijoules()) is not None:
                millijoules = (after - before) / len(times)
            resident_ms = statistics.median(times)
            errors.append(self._error(y))
        description = self._ask("describe")
        # Its threads might spin during the next one's turn.
        self._child.send_signal(signal.SIGSTOP)
        return Probe(
            description,
            self._context_ms,
            cold_ms,
            memory_bytes,
            max(errors),
            resident_ms,
            millijoules,
        )

    def close(self, is_first: bool) -> None:
        """A driver may write its kernel cache only as it shuts down, which a first probe awaits."""
        with self._pipe, self._log:
            if is_first:
                self._child.send_signal(signal.SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired, ConnectionError):
                    self._pipe.send(None)
                    self._child.wait(_SHUTDOWN_S)
            self._child.kill()
            self._child.wait()

    def _ask(self, step: object, meanwhile: Callable[[], object] = lambda: None) -> Any:
        deadline = time.monotonic() + _PATIENCE_S
        try:
            self._pipe.send(step)
            while not self._pipe.poll(_POLL_S):
                meanwhile()
                if time.monotonic() > deadline:
                    self._child.kill()
                    raise Error(f"did not finish a step in {_PATIENCE_S} s")
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._child.wait()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            last = [line for line in lines if "error" in line.lower()][-2:] or lines[-1:]
            raise Error(f"ended with status {status}: {' '.join(last)}") from None

    def _error(self, y: np.ndarray) -> float:
        result = self._ask("result")
        if result.size != y.size:
            raise Error(f"gave {result.size} numbers instead of {y.size}")
        return compare({"y": result}, {"y": y.ravel()})[0].error
