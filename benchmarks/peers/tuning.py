"""Tunes the models that meet the other engines, side by side, each within its budget there."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.peers.comparing import BUDGETS_MIB, HALF, VULKAN
from benchmarks.workspace import Build, Workspace, python, run_benchmark

MODELS = ("resnet50", "plain_vit_base", "plain_bert_base", "plain_gpt2")
SECONDS = 80


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    """The records go to the folder's `tuning`."""

    def tune(build: Build) -> dict[str, Any]:
        is_half = build.flags == HALF
        flags = [*build.flags.split(), "--budget", f"{BUDGETS_MIB[build.model][is_half]}MiB"]
        flags += ["--tuning", str(workspace.folder / "tuning"), "--time-limit", str(SECONDS)]
        report = json.loads(python("flashmem_tvm", "tune", workspace.onnx(build), *flags, "--json"))
        del report["records"]
        return {"model": build.model, "is_half": is_half} | report

    with ThreadPoolExecutor(workspace.jobs) as pool:
        reports = list(pool.map(tune, builds))
    return {"device": reports[0]["device"], "time_limit_s": SECONDS, "models": reports}


if __name__ == "__main__":
    builds = [Build(model, flags) for model in MODELS for flags in (VULKAN, HALF)]
    run_benchmark(__doc__, builds, measure, Workspace.export)
