"""Every engine on every model, in one precision."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.peers.contender import (
    FIRST_EVER,
    HALF_TOLERANCES,
    TOLERANCES,
    Contender,
    take_turns,
)
from benchmarks.peers.convert import converted
from benchmarks.peers.engines import OURS, PEERS
from benchmarks.peers.matrix_units import hiding_environment
from benchmarks.peers.preparing import prepare
from benchmarks.peers.probe import Subject
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm import runtime
from flashmem_tvm.support import npz
from flashmem_tvm.tools.bench.meters import NvidiaCards
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed, used_read_ms

# In float32, and in float16. None gets less than its smallest.
BUDGETS_MIB = {
    "resnet50": (15, 9),
    "plain_vit_base": (22, 14),
    "plain_bert_base": (26, 18),
    "plain_gpt2": (41, 37),
    "mobilenet_v3": (14, 9),
    "yolo": (24, 20),
    "whisper_tiny_encoder": (26, 20),
}
RECORDS = "--tuning benchmarks/tuning"
# Vulkan alone has half arithmetic on NVIDIA.
VULKAN = "--api vulkan"
HALF = f"{VULKAN} --weights fp16 --activations fp16 --arithmetic fp16"
REPEATS = 3
_CONVOLUTIONAL = {"resnet50", "mobilenet_v3", "yolo"}


@dataclass(frozen=True)
class Comparison:
    """`ways` are the flags of our packages, by name. The first one's weights set the floor."""

    ways: Mapping[str, str]
    is_half: bool

    def run(self, description: str | None) -> None:
        builds = [Build(model, flags) for model in BUDGETS_MIB for flags in self.ways.values()]
        run_benchmark(description, builds, self._measure, partial(prepare, is_half=self.is_half))

    def _measure(self, workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
        if self.is_half:
            os.environ.update(hiding_environment(workspace.folder))
        with flashmem.Engine() as engine:
            device = engine.device
        cards, models = NvidiaCards.behind(device.name), dict.fromkeys(b.model for b in builds)
        return {
            "device": device.name,
            "counts_device_memory": cards is not None or device.type == "cpu",
            "models": {model: self._compare(workspace, model, cards) for model in models},
        }

    def _contenders(self, workspace: Workspace, model: str, caches: Path) -> list[Contender]:
        ways: list[tuple[str, str, Path, Mapping[str, Any]]] = []
        for name, flags in self.ways.items():
            package = workspace.package(Build(model, flags))
            least = -(-runtime.inspect(package).min_budget_bytes // MIB) * MIB
            api = "vulkan" if VULKAN in flags else "opencl"
            ways.append(
                (OURS, name, package, {"budget": max(self._budget(model), least), "api": api})
            )
        for peer, engine in PEERS.items():
            path = converted(workspace.onnx(Build(model)), peer, self.is_half)
            settings = engine.tried(self.is_half, is_convolutional=model in _CONVOLUTIONAL)
            ways += [(peer, name, path, options) for name, options in settings.items()]
        tolerances = HALF_TOLERANCES if self.is_half else TOLERANCES
        return [
            Contender(
                name, Subject(engine, path, own, Path(tempfile.mkdtemp(dir=caches))), tolerances
            )
            for engine, name, path, own in ways
        ]

    def _budget(self, model: str) -> int:
        return BUDGETS_MIB[model][self.is_half] * MIB

    def _compare(
        self, workspace: Workspace, model: str, cards: NvidiaCards | None
    ) -> dict[str, Any]:
        (x,) = workspace.inputs(Build(model)).values()
        (y,) = npz.read(workspace.folder / f"{model}.expected.npz").values()
        reads, used_reads = [], []
        with tempfile.TemporaryDirectory(prefix="flashmem-") as caches:
            everyone = self._contenders(workspace, model, Path(caches))
            package = everyone[0].subject.path
            take_turns(everyone, FIRST_EVER, x, y, cards)  # This fills the kernel caches.
            take_turns(everyone, "cached", x, y, cards, times_contexts=True)
            finalists = _finalists(everyone)
            # A disk's speed drifts, so all take turns, and the floor is taken between them.
            for start in ["cached"] * (REPEATS - 1) + ["evicted"] * REPEATS:
                take_turns(finalists, start, x, y, cards)
                if start == "evicted":
                    reads.append(best_read_ms(package, bytes_needed(package)))
                    used_reads.append(used_read_ms(package, bytes_needed(package)))
        engines: dict[str, dict[str, Any]] = {}
        for each in everyone:
            engines.setdefault(each.subject.engine, {})[each.setting] = each.figures()
        resident_ms = min(each.get("resident_ms", np.inf) for each in engines[OURS].values())
        return {
            "budget_bytes": everyone[0].subject.options["budget"],
            "bytes_needed": bytes_needed(package),
            "read_samples_ms": reads,
            "used_read_samples_ms": used_reads,
            "floor_ms": max(min(reads), resident_ms) if np.isfinite(resident_ms) else None,
            "engines": engines,
        }


def _finalists(everyone: Sequence[Contender]) -> list[Contender]:
    firsts = {each.subject.engine: each for each in reversed(everyone)}
    return [
        each
        for each in everyone
        if each.subject.engine == OURS
        or each in firsts.values()
        or each.beats(firsts[each.subject.engine])
    ]
