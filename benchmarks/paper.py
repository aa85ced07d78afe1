"""The FlashMem paper's eleven models with fp16 weights, each in under half of its memory."""

from collections.abc import Sequence
from typing import Any

import flashmem_tvm as flashmem
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm.tools.bench.fresh_process import Setup, probe_locally

FP16, REPEATS = "--weights fp16", 3
# The budget in MiB, and the paper's average memory in MB. The largest come first, to start early.
MODELS = {
    Build("gpt_neo_2_7b", FP16): (64, 1132),
    Build("gpt_neo_1_3b", FP16): (64, 554),
    Build("sd_unet", FP16): (112, 838),
    Build("sam2_encoder", f"{FP16} --activations fp16"): (64, 150),
    Build("depth_anything_large", FP16): (88, 246),
    Build("whisper_medium_encoder", FP16): (32, 240),
    Build("deepvit", FP16): (32, 165),
    Build("gpt_neo_small", FP16): (48, 260),
    Build("vit_14_layers", FP16): (24, 83),
    Build("depth_anything_small", FP16): (36, 86),
    Build("resnet50", FP16): (24, 83),
}


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    rows = {}
    for build in builds:
        (budget_mib, paper_mb), package = MODELS[build], workspace.package(build)
        inputs, budget = workspace.inputs(build), budget_mib * MIB
        with flashmem.load(package, budget) as model:  # This also fills the kernel cache.
            error, info = workspace.error(build, model.run(inputs)), model.info
        setup = Setup(str(package), None, budget, None, 0)
        probes = [probe_locally(setup, inputs, "evicted") for _ in range(REPEATS)]
        probe = max(probes, key=lambda each: each.host_memory_bytes or 0)
        rows[build.model] = {
            "flags": build.flags,
            "weight_bytes": info.weight_bytes,
            "arena_bytes": info.arena_bytes,
            "budget_bytes": budget,
            "peak_bytes": probe.peak_bytes,
            "half_of_paper_bytes": paper_mb * 500_000,
            "host_memory_bytes": probe.host_memory_bytes,
            "device_memory_bytes": probe.device_memory_bytes,
            "evicted_samples_ms": [each.cold_ms for each in probes],
            "error": error,
        }
    return {"device": probe.device, "models": rows}


if __name__ == "__main__":
    run_benchmark(__doc__, list(MODELS), measure)
