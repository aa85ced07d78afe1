"""FlashMem beside onnxruntime, ncnn and LiteRT: one GPU, the same models, float32."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.peers.contender import Contender
from benchmarks.peers.convert import converted
from benchmarks.peers.engines import OURS, PEERS
from benchmarks.peers.preparing import prepare
from benchmarks.peers.probe import Subject
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm.support import npz
from flashmem_tvm.tools.bench.meters import NvidiaCards
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed, used_read_ms

BUDGETS_MIB = {"resnet50": 14, "plain_vit_base": 24, "plain_bert_base": 24, "plain_gpt2": 44}
FLAGS = {"tuned": "--tuning benchmarks/tuning", "untuned": ""}
REPEATS = 3
_CONVOLUTIONAL = {"resnet50"}


def _contenders(workspace: Workspace, model: str, caches: Path) -> list[Contender]:
    budget, source = {"budget": BUDGETS_MIB[model] * MIB}, workspace.onnx(Build(model))
    ways = [(OURS, name, workspace.package(Build(model, f)), budget) for name, f in FLAGS.items()]
    is_convolutional = model in _CONVOLUTIONAL
    for peer, engine in PEERS.items():
        settings = {**engine.settings, **(engine.convolution_settings if is_convolutional else {})}
        ways += [(peer, name, converted(source, peer), o) for name, o in settings.items()]
    return [
        Contender(setting, Subject(engine, path, options, Path(tempfile.mkdtemp(dir=caches))))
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
    cards, models = NvidiaCards.behind(device.name), dict.fromkeys(b.model for b in builds)
    return {
        "device": device.name,
        "counts_device_memory": cards is not None or device.type == "cpu",
        "models": {model: _compare(workspace, model, cards) for model in models},
    }


if __name__ == "__main__":
    builds = [Build(model, flags) for model in BUDGETS_MIB for flags in FLAGS.values()]
    run_benchmark(__doc__, builds, measure, prepare)
