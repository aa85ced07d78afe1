"""One setting of one engine, and what its probes have found."""

import contextlib
import statistics
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.peers.engines import OURS
from benchmarks.peers.probe import Probe, Process, Subject
from flashmem_tvm.support import page_cache
from flashmem_tvm.tools.bench.meters import NvidiaCards

FIRST_EVER = "first ever"
# A peer's other settings are measured in full only if they beat its first by this much somewhere.
_WORTHWHILE = 1.05
# A peer is held to less than we are, so that none is left out over its rounding.
TOLERANCES, HALF_TOLERANCES = (1e-4, 1e-2), (1e-2, 1e-1)  # ours, and a peer's


@dataclass
class Contender:
    """Its probes are by how each started."""

    setting: str
    subject: Subject
    tolerances: tuple[float, float] = TOLERANCES
    probes: dict[str, list[Probe]] = field(default_factory=dict)
    failure: str | None = None

    def start(self, process: Process) -> None:
        with self._failing():
            process.start()

    def measure(
        self, process: Process, start: str, y: np.ndarray, cards: NvidiaCards | None
    ) -> None:
        subject = self.subject
        print(f"{subject.path.name}, {self.setting}: {start}", file=sys.stderr)
        for path in subject.path.parent.glob(f"{subject.path.name}*"):
            (page_cache.evict if start == "evicted" else page_cache.cache)(path)
        with self._failing():
            result = process.probe(y, cards, is_first=start == FIRST_EVER)
            if not result.error <= self.tolerances[subject.engine != OURS]:
                raise flashmem.Error(f"gave a wrong answer, with error {result.error:.1e}")
            self.probes.setdefault(start, []).append(result)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except flashmem.Error as error:
            self.failure = str(error)

    def beats(self, other: "Contender") -> bool:
        if self.failure is not None or other.failure is not None:
            return self.failure is None
        ours, theirs = self.figures(), other.figures()
        cells = ("cold_cached_ms", "memory_bytes", "resident_ms")
        return any(ours[cell] * _WORTHWHILE < theirs[cell] for cell in cells)

    def figures(self) -> dict[str, Any]:
        if self.failure is not None:
            return {"failure": self.failure}
        (first,), cached = self.probes[FIRST_EVER], self.probes.get("cached", [])
        evicted = self.probes.get("evicted", [])
        return {
            "description": first.description,
            "error": max(each.error for each in (first, *cached, *evicted)),
            "context_ms": cached[0].context_ms if cached else None,
            "first_ever_ms": first.cold_ms,
            "cold_cached_ms": _median(each.cold_ms for each in cached),
            "cold_evicted_ms": _median(each.cold_ms for each in evicted),
            "cached_samples_ms": [each.cold_ms for each in cached],
            "evicted_samples_ms": [each.cold_ms for each in evicted],
            "memory_bytes": _median(each.memory_bytes for each in cached + evicted),
            "resident_ms": first.resident_ms,
            "resident_millijoules": first.resident_millijoules,
        }


def take_turns(
    contenders: Iterable[Contender],
    start: str,
    x: np.ndarray,
    y: np.ndarray,
    cards: NvidiaCards | None,
    times_contexts: bool = False,
) -> None:
    """Measures each once, while the others wait. Unless timed, contexts are made side by side."""
    left = [each for each in contenders if each.failure is None]
    processes = [Process(each.subject, x) for each in left]
    try:
        with ThreadPoolExecutor(1 if times_contexts else None) as pool:
            list(pool.map(Contender.start, left, processes))
        for each, process in zip(left, processes, strict=True):
            if each.failure is None:
                each.measure(process, start, y, cards)
    finally:
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(Process.close, is_first=start == FIRST_EVER), processes))


def _median(values: Iterable[float]) -> float | None:
    return statistics.median(known) if (known := list(values)) else None
