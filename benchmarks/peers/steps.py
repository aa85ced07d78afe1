"""What a probe's fresh process does when it is asked. It imports only the engine that it runs."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.engines import ENGINES
from flashmem_tvm.support.quick_start import hide_torch

_MIN_RESIDENT_RUNS = 5
# Long enough for the energy counter to move many times.
_RESIDENT_S = 1.0


class _Steps:
    def __init__(self, engine: str, path: Path, options: Mapping[str, Any], x: np.ndarray) -> None:
        self._engine, self._x = ENGINES[engine](path, options), x

    def start(self) -> float:
        return _timed_ms(self._engine.start)

    def cold(self) -> float:
        return _timed_ms(lambda: self._engine.load(self._x)) + _timed_ms(self._run)

    def settle(self) -> None:
        self._engine.keep_everything()
        self._run()
        self._run()

    def resident(self) -> list[float]:
        times: list[float] = []
        while len(times) < _MIN_RESIDENT_RUNS or sum(times) < 1e3 * _RESIDENT_S:
            times.append(_timed_ms(self._run))
        return times

    def result(self) -> np.ndarray:
        return np.ravel(self._y)

    def describe(self) -> str:
        return self._engine.describe()

    def _run(self) -> None:
        self._y = None  # An app would be done with the last result.
        self._y = self._engine.run(self._x)


def _timed_ms(function: Callable[[], None]) -> float:
    start = time.perf_counter()
    function()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    hide_torch()
    parent = Connection(int(sys.argv[1]))
    steps = _Steps(*parent.recv())
    parent.send(None)
    while step := parent.recv():
        parent.send(getattr(steps, step)())


if __name__ == "__main__":
    main()
