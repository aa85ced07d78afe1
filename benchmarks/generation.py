"""Tokens a second against budget, for SmolLM2-135M's architecture with its cache on the device."""

import time
from collections.abc import Sequence
from typing import Any

import flashmem_tvm as flashmem
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark

ENTRIES = "--max-length 256 --shape input_ids=1x16 --shape input_ids=1x1"
BUILDS = [Build("llama", f"--weights {each} {ENTRIES}") for each in ("fp16", "int4")]
BUDGETS_MIB, TOKENS = (32, 64, 128, 256, None), 12


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    """Pages are read from the disk itself, and never from the page cache."""
    rows: dict[str, dict[str, list[float]]] = {}
    for build in builds:
        row = rows[build.flags.removesuffix(f" {ENTRIES}")] = {}
        with flashmem.Engine() as engine:
            model = engine.load(workspace.package(build), read_mode="direct")
            for budget in BUDGETS_MIB:
                engine.set_budget(budget and budget * MIB)
                model.reset_state()
                logits, seconds = model.run({"input_ids": [range(100, 116)]})["logits"], []
                for _ in range(TOKENS):
                    start = time.perf_counter()
                    logits = model.run({"input_ids": [[logits[0, -1].argmax()]]})["logits"]
                    seconds.append(time.perf_counter() - start)
                row[f"{budget} MiB" if budget else "none"] = [1 / each for each in seconds]
    return {"device": model.device_name, "tokens_per_second": rows}


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure)
