"""FlashMem beside onnxruntime, ncnn and LiteRT: one GPU, the same models, float32."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.peers.convert import converted
from benchmarks.peers.engines import OURS, PEERS
from benchmarks.peers.probe import Probe, Subject, probe
from benchmarks.workspace import MIB, Build, Workspace, python, run_benchmark
from flashmem_tvm.support import npz, page_cache
from flashmem_tvm.tools.bench.meters import NvidiaCards
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed, used_read_ms

BUDGETS_MIB = {"resnet50": 14, "plain_vit_base": 24, "plain_bert_base": 24, "plain_gpt2": 44}
FLAGS = {"tuned": "--tuning benchmarks/tuning", "untuned": ""}
REPEATS = 3
_CONVOLUTIONAL = {"resnet50"}
# A peer's other settings are measured in full only if they beat its first by this much somewhere.
_WORTHWHILE = 1.05
# A peer is held to less than we are, so that none is left out over its rounding.
_OUR_TOLERANCE, _PEER_TOLERANCE = 1e-4, 1e-2


@dataclass
class _Contender:
    """One setting of one engine, and its probes so far by how each started."""

    setting: str
    subject: Subject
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
            if not result.error <= (_OUR_TOLERANCE if subject.engine == OURS else _PEER_TOLERANCE):
                raise flashmem.Error(f"gave a wrong answer, with error {result.error:.1e}")
            self.probes.setdefault(start, []).append(result)
        except flashmem.Error as error:
            self.failure = str(error)

    def beats(self, other: "_Contender") -> bool:
        if self.failure is not None or other.failure is not None:
            return self.failure is None
        ours, theirs = self.figures(), other.figures()
        cells = ("cold_cached_ms", "memory_bytes", "resident_ms")
        return any(ours[cell] * _WORTHWHILE < theirs[cell] for cell in cells)

    def figures(self) -> dict[str, Any]:
        if self.failure is not None:
            return {"failure": self.failure}
        (first,), cached = self.probes["first ever"], self.probes["cached"]
        evicted = self.probes.get("evicted", [])
        return {
            "description": first.description,
            "error": max(each.error for each in (first, *cached, *evicted)),
            "context_ms": statistics.median(each.context_ms for each in cached),
            "first_ever_ms": first.cold_ms,
            "cold_cached_ms": statistics.median(each.cold_ms for each in cached),
            "cold_evicted_ms": statistics.median(e.cold_ms for e in evicted) if evicted else None,
            "evicted_samples_ms": [each.cold_ms for each in evicted],
            "memory_bytes": statistics.median(each.memory_bytes for each in cached + evicted),
            "resident_ms": first.resident_ms,
            "resident_millijoules": first.resident_millijoules,
        }


def prepare(workspace: Workspace, builds: Sequence[Build]) -> None:
    if "--pretrained" in workspace.size_flags:
        raise flashmem.Error("these models have only seeded weights; leave out --pretrained")
    workspace.prepare(builds)

    def convert(peer: str, source: Path) -> None:
        if not converted(source, peer).exists():
            python("benchmarks.peers.convert", peer, source, *workspace.size_flags)

    sources = dict.fromkeys(map(workspace.onnx, builds))
    with ThreadPoolExecutor(workspace.jobs) as pool:
        for job in [pool.submit(convert, peer, source) for source in sources for peer in PEERS]:
            job.result()


def _contenders(workspace: Workspace, model: str, caches: Path) -> list[_Contender]:
    budget, source = {"budget": BUDGETS_MIB[model] * MIB}, workspace.onnx(Build(model))
    ways = [(OURS, name, workspace.package(Build(model, f)), budget) for name, f in FLAGS.items()]
    is_convolutional = model in _CONVOLUTIONAL
    for peer, engine in PEERS.items():
        settings = {**engine.settings, **(engine.convolution_settings if is_convolutional else {})}
        ways += [(peer, name, converted(source, peer), o) for name, o in settings.items()]
    return [
        _Contender(setting, Subject(engine, path, options, Path(tempfile.mkdtemp(dir=caches))))
        for engine, setting, path, options in ways
    ]


def _compare(workspace: Workspace, model: str, cards: NvidiaCards | None) -> dict[str, Any]:
    (x,) = workspace.inputs(Build(model)).values()
    (y,) = npz.read(workspace.folder / f"{model}.expected.npz").values()
    package, reads, used_reads = workspace.package(Build(model)), [], []
    with tempfile.TemporaryDirectory(prefix="flashmem-") as caches:
        everyone = _contenders(workspace, model, Path(caches))
        for each in everyone:
            each.measure("first ever", x, y, cards)  # This fills its kernel caches.
            each.measure("cached", x, y, cards)
        firsts = {each.subject.engine: each for each in reversed(everyone)}
        finalists = [
            each
            for each in everyone
            if each.subject.engine == OURS
            or each in firsts.values()
            or each.beats(firsts[each.subject.engine])
        ]
        # A disk's speed drifts, so all take turns, and the floor is taken between them.
        for start in ["cached"] * (REPEATS - 1) + ["evicted"] * REPEATS:
            for each in finalists:
                each.measure(start, x, y, cards)
            if start == "evicted":
                reads.append(best_read_ms(package, bytes_needed(package)))
                used_reads.append(used_read_ms(package, bytes_needed(package)))
    engines: dict[str, dict[str, Any]] = {}
    for each in everyone:
        engines.setdefault(each.subject.engine, {})[each.setting] = each.figures()
    resident_ms = min(each.get("resident_ms", np.inf) for each in engines[OURS].values())
    return {
        "budget_bytes": BUDGETS_MIB[model] * MIB,
        "bytes_needed": bytes_needed(package),
        "read_samples_ms": reads,
        "used_read_samples_ms": used_reads,
        "floor_ms": max(min(reads), resident_ms) if np.isfinite(resident_ms) else None,
        "engines": engines,
    }


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    with flashmem.Engine() as engine:
        device = engine.device
    cards, models = NvidiaCards.behind(device.platform), dict.fromkeys(b.model for b in builds)
    return {
        "device": device.name,
        "counts_device_memory": cards is not None or device.type == "cpu",
        "models": {model: _compare(workspace, model, cards) for model in models},
    }


if __name__ == "__main__":
    builds = [Build(model, flags) for model in BUDGETS_MIB for flags in FLAGS.values()]
    run_benchmark(__doc__, builds, measure, prepare)
