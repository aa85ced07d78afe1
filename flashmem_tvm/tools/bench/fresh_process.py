"""One cold start, timed in a process of its own, with its memory counted from outside."""

import dataclasses
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, Model
from flashmem_tvm.support import npz, quick_start
from flashmem_tvm.support.page_cache import cache, evict
from flashmem_tvm.support.units import Size
from flashmem_tvm.tools.bench.meters import MemoryMeter, NvidiaCards

Arrays = dict[str, np.ndarray]
# Ours, and those of the drivers that have one: NVIDIA, PoCL, Intel and Mesa.
KERNEL_CACHES = (
    "FLASHMEM_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "POCL_CACHE_DIR",
    "NEO_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
)


@dataclass(frozen=True)
class Setup:
    package: str
    device: str | int | None
    budget: Size
    read_rate: Size
    later_runs: int
    api: str = "auto"


@dataclass(frozen=True)
class Probe:
    device: str
    cold_ms: float
    later_ms: list[float]
    peak_bytes: int
    digest: str
    context_ms: float | None = None
    host_memory_bytes: int | None = None
    device_memory_bytes: int | None = None


def probe_locally(setup: Setup, inputs: Arrays, start: str) -> Probe:
    """`start` is "evicted" or "first ever"; any other finds the file and the kernels cached."""
    (evict if start == "evicted" else cache)(Path(setup.package))
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        npz.write(Path(folder, "inputs.npz"), inputs)
        empty_caches = dict.fromkeys(KERNEL_CACHES, folder) if start == "first ever" else {}
        program = f"import {quick_start.__name__} as first; first.hide_torch(); "
        program += f"import {__name__} as probe; probe.main()"
        command = [sys.executable, "-c", program, json.dumps(dataclasses.asdict(setup)), folder]
        child = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | empty_caches
        )
        if child.returncode:
            raise Error(
                child.stderr.strip() or f"the measuring process died with status {child.returncode}"
            )
        return Probe(**json.loads(Path(folder, "probe.json").read_text()))


def probe_remotely(model: Model, inputs: Arrays, later_runs: int) -> Probe:
    """An RPC session is a fresh process. The runtime's own clock leaves the network out."""
    outputs = model.run(inputs)
    digest, first, later_ms = _digest(outputs), model.stats, []
    for _ in range(later_runs):
        model.reset_state()
        outputs = model.run(inputs)
        later_ms.append(model.stats.last_run_ms)
    cold_ms = first.load_ms + first.last_run_ms
    digest = _if_repeated(digest, outputs)
    return Probe(model.device_name, cold_ms, later_ms, model.stats.peak_bytes, digest)


def main() -> None:
    setup, folder = Setup(**json.loads(sys.argv[1])), Path(sys.argv[2])
    try:
        probe = _probe_here(setup, npz.read(folder / "inputs.npz"))
    except Error as error:
        sys.exit(str(error))
    (folder / "probe.json").write_text(json.dumps(dataclasses.asdict(probe)))


def _probe_here(setup: Setup, inputs: Arrays) -> Probe:
    with Engine(
        setup.budget, setup.device, setup.read_rate, api=setup.api, start_early=True
    ) as engine:
        meter = MemoryMeter(os.getpid(), NvidiaCards.behind(engine.device.name))
        start = time.perf_counter()
        model = engine.load(setup.package)
        outputs = model.run(inputs)
        cold_ms = (time.perf_counter() - start) * 1e3
        # A first run frees nothing on the device, so what is in use now is its peak.
        host_bytes, device_bytes = meter.host_bytes(), meter.device_bytes()
        digest, later_ms = _digest(outputs), []
        for _ in range(setup.later_runs):
            del outputs
            model.reset_state()
            start = time.perf_counter()
            outputs = model.run(inputs)
            later_ms.append((time.perf_counter() - start) * 1e3)
        if engine.device.type == "cpu":
            device_bytes = 0
        stats = engine.stats
        return Probe(
            model.device_name,
            cold_ms,
            later_ms,
            stats.peak_bytes,
            _if_repeated(digest, outputs),
            stats.context_ms,
            host_bytes,
            device_bytes,
        )


def _if_repeated(digest: str, last: Arrays) -> str:
    """The first run's digest, or else one that no run has."""
    return digest if digest == _digest(last) else "differs between runs"


def _digest(outputs: Arrays) -> str:
    digest = hashlib.sha256()
    for array in outputs.values():
        digest.update(np.ravel(array).data)
    return digest.hexdigest()
