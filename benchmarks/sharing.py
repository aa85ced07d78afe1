"""Several models in one engine: the paper's mix, and an urgent model behind a large one."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed, used_read_ms

NAMES = ("depth_anything_large", "sd_unet", "vit_14_layers", "gpt_neo_1_3b")
MIX = [Build(name, "--weights fp16") for name in (*NAMES, "whisper_medium_encoder")]
LARGE, URGENT = MIX[3], Build("resnet50", "--weights fp16")
BUDGET, ROUNDS, URGENT_RUNS = 512 * MIB, 10, 200


def _mix(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    packages = [workspace.package(build) for build in builds]
    inputs = [workspace.inputs(build) for build in builds]
    resident_ms, alone = [], []
    for package, arrays in zip(packages, inputs, strict=True):
        with flashmem.load(package) as model:
            model.run(arrays)
            alone.append(model.run(arrays))
            resident_ms.append(model.stats.last_run_ms)
    read_ms = [best_read_ms(package, bytes_needed(package)) for package in packages]
    used_ms = [used_read_ms(package, bytes_needed(package)) for package in packages]
    with flashmem.Engine(BUDGET) as engine:
        start = time.perf_counter()
        models = [engine.load(package, read_mode="direct") for package in packages]
        engine.set_pipeline(models)
        futures = [m.submit(x) for _ in range(ROUNDS) for m, x in zip(models, inputs, strict=True)]
        results, ends_ms = [], [0.0]
        for future in futures:
            results.append(future.result())
            ends_ms.append((time.perf_counter() - start) * 1e3)
        stats = engine.stats
    pairs = zip(results, alone * ROUNDS, strict=True)
    return {
        "total_ms": ends_ms[-1],
        "rounds_ms": np.diff(ends_ms[:: len(builds)]).tolist(),
        "floors_ms": ROUNDS * float(np.maximum(read_ms, resident_ms).sum()),
        "used_reads_ms": ROUNDS * sum(used_ms),
        "peak_bytes": stats.peak_bytes,
        "bytes_read": stats.bytes_read,
        "same_bits_as_alone": all(np.array_equal(a[key], b[key]) for a, b in pairs for key in a),
    }


def _urgent(workspace: Workspace) -> dict[str, Any]:
    with flashmem.Engine(BUDGET) as engine:
        small, large = (
            engine.load(workspace.package(b), read_mode="direct") for b in (URGENT, LARGE)
        )
        frame, tokens = workspace.inputs(URGENT), workspace.inputs(LARGE)

        def small_ms() -> float:
            time.sleep(1 / 60)
            start = time.perf_counter()
            small.run(frame, priority=1)
            return (time.perf_counter() - start) * 1e3

        alone_ms = statistics.median(small_ms() for _ in range(21))
        running, times = [large.submit(tokens) for _ in range(2)], []
        while len(times) < URGENT_RUNS:
            if running[0].done():
                running = [running[1], large.submit(tokens)]
            times.append(small_ms())
        return {
            "alone_ms": alone_ms,
            "median_ms": statistics.median(times),
            "p95_ms": float(np.percentile(times, 95)),
            "preemptions": engine.stats.preemptions,
            "large_error": workspace.error(LARGE, running[0].result()),
        }


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    with flashmem.Engine() as engine:
        result = {"device": engine.device_name, "budget_bytes": BUDGET}
    result["mix"] = _mix(workspace, [build for build in builds if build in MIX])
    if LARGE in builds and URGENT in builds:
        result["urgent"] = _urgent(workspace)
    return result


if __name__ == "__main__":
    run_benchmark(__doc__, [*MIX, URGENT], measure)
