"""OpenCL beside Vulkan, from one package, and their first ever start beside the peers'."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.contender import HALF_TOLERANCES, Contender
from benchmarks.peers.convert import converted
from benchmarks.peers.engines import OURS, PEERS
from benchmarks.peers.preparing import prepare
from benchmarks.peers.probe import Subject
from benchmarks.talking import afresh, device_name
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm.support import npz
from flashmem_tvm.tools.bench.read_floor import bytes_needed, used_read_ms

BUDGETS_MIB = {
    "resnet50": 16,
    "mobilenet_v3": 12,
    "plain_vit_base": 24,
    "plain_bert_base": 24,
    "plain_gpt2": 48,
}
BOTH, HALF = "--api both", "--api vulkan --weights fp16 --arithmetic fp16"
REPEATS = 3


def _compare(workspace: Workspace, model: str, caches: Path) -> dict[str, Any]:
    (x,) = workspace.inputs(Build(model)).values()
    (y,) = npz.read(workspace.folder / f"{model}.expected.npz").values()
    package, budget = workspace.package(Build(model, BOTH)), BUDGETS_MIB[model] * MIB

    def subject(engine: str, path: Path, **options: Any) -> Subject:
        return Subject(engine, path, options, Path(tempfile.mkdtemp(dir=caches)))

    ours = [
        Contender(api, subject(OURS, package, budget=budget, api=api))
        for api in ("opencl", "vulkan")
    ]
    half = subject(OURS, workspace.package(Build(model, HALF)), budget=budget, api="vulkan")
    others = [Contender("half", half, HALF_TOLERANCES)]
    for peer, engine in PEERS.items():
        path = converted(workspace.onnx(Build(model)), peer)
        options = next(iter(engine.settings.values()))
        others.append(Contender(peer, subject(peer, path, **options)))
    for each in ours + others:
        each.measure("first ever", x, y, None)
    reads = []
    for _ in range(REPEATS):  # A disk's speed drifts, so all take turns.
        for each in ours:
            each.measure("evicted", x, y, None)
        reads.append(used_read_ms(package, bytes_needed(package)))
    figures = {each.setting: each.figures() for each in ours + others}
    return {"budget_bytes": budget, "used_read_samples_ms": reads, "settings": figures}


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="flashmem-") as caches:
        names = dict.fromkeys(each.model for each in builds)
        models = {name: _compare(workspace, name, Path(caches)) for name in names}
    return {"device": afresh(device_name), "models": models}


if __name__ == "__main__":
    builds = [Build(model, flags) for model in BUDGETS_MIB for flags in (BOTH, HALF)]
    run_benchmark(__doc__, builds, measure, prepare)
