"""Cold time of GPT-Neo 1.3B at each precision, with reads held to a phone's 1.5 GB/s."""

from collections.abc import Sequence
from typing import Any

import flashmem_tvm as flashmem
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark
from flashmem_tvm.tools.bench.fresh_process import Setup, probe_locally

BUILDS = [Build("gpt_neo_1_3b", f"--weights {each}") for each in ("fp16", "int8", "int4")]
BUDGET, READ_RATE, REPEATS = 64 * MIB, "1.5GB/s", 3


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    rows = {}
    for build in builds:
        package, inputs = workspace.package(build), workspace.inputs(build)
        with flashmem.load(package, BUDGET) as model:  # This also fills the kernel cache.
            error, stats = workspace.error(build, model.run(inputs)), model.stats
        request = Setup(str(package), None, BUDGET, READ_RATE, 0)
        times = [probe_locally(request, inputs, "evicted").cold_ms for _ in range(REPEATS)]
        rows[build.flags] = {
            "bytes_read": stats.bytes_read,
            "evicted_samples_ms": times,
            "error": error,
        }
    return {"device": model.device_name, "read_rate": READ_RATE, "budget_bytes": BUDGET} | rows


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure)
