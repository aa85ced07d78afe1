"""One setting of one engine, and what its probes have found."""

import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.peers.engines import OURS
from benchmarks.peers.probe import Probe, Subject, probe
from flashmem_tvm.support import page_cache
from flashmem_tvm.tools.bench.meters import NvidiaCards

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

    def measure(self, start: str, x: np.ndarray, y: np.ndarray, cards: NvidiaCards | None) -> None:
        subject = self.subject
        if self.failure is not None:
            return
        print(f"{subject.path.name}, {self.setting}: {start}", file=sys.stderr)
        try:
            for path in subject.path.parent.glob(f"{subject.path.name}*"):
                (page_cache.evict if start == "evicted" else page_cache.cache)(path)
            result = probe(subject, x, y, cards, is_first=start == "first ever")
            if not result.error <= self.tolerances[subject.engine != OURS]:
                raise flashmem.Error(f"gave a wrong answer, with error {result.error:.1e}")
            self.probes.setdefault(start, []).append(result)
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
        (first,), cached = self.probes["first ever"], self.probes.get("cached", [])
        evicted = self.probes.get("evicted", [])
        return {
            "description": first.description,
            "error": max(each.error for each in (first, *cached, *evicted)),
            "context_ms": _median(each.context_ms for each in cached),
            "first_ever_ms": first.cold_ms,
            "cold_cached_ms": _median(each.cold_ms for each in cached),
            "cold_evicted_ms": _median(each.cold_ms for each in evicted),
            "cached_samples_ms": [each.cold_ms for each in cached],
            "evicted_samples_ms": [each.cold_ms for each in evicted],
            "memory_bytes": _median(each.memory_bytes for each in cached + evicted),
            "resident_ms": first.resident_ms,
            "resident_millijoules": first.resident_millijoules,
        }


def _median(values: Iterable[float]) -> float | None:
    return statistics.median(known) if (known := list(values)) else None
