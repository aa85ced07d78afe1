"""Measuring a package: cold and resident time, memory, and the floor that reading sets.

docs/performance.md defines the terms.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.file import read_program
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.runtime.engine import api_for
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.support.progress import Progress, track
from flashmem_tvm.support.units import Size, parse_rate, parse_size
from flashmem_tvm.tools.bench.fresh_process import Probe, Setup, probe_locally, probe_remotely
from flashmem_tvm.tools.bench.read_floor import best_read_ms, bytes_needed


@dataclass(frozen=True)
class Benchmark:
    """Times are medians. What cannot be measured on a remote device is None."""

    device: str
    budget_bytes: int | None
    peak_bytes: int
    bytes_needed: int
    context_ms: float | None
    first_ever_ms: float | None
    cold_cached_ms: float
    cold_evicted_ms: float | None
    streamed_ms: float
    resident_ms: float
    read_ms: float | None
    floor_ms: float | None
    host_memory_bytes: int | None
    device_memory_bytes: int | None
    same_bits: bool
    shapes: str


def bench(
    package: Path,
    inputs: dict[str, np.ndarray],
    pool: Pool,
    budget: Size = None,
    read_rate: Size = None,
    repeat: int = 3,
    progress: Progress | None = None,
) -> Benchmark:
    program = read_program(package)
    if (course := specialise(program, inputs)).assumptions:
        with pool.load(package, budget) as model:
            course = follow(program, inputs, model.trace(inputs))[0]
    needed = bytes_needed(package, course)
    probes: dict[str, list[Probe]] = defaultdict(list)
    reads: list[float] = []
    # The first step also fills the kernel cache.
    steps = ["resident", "streamed", *["cached"] * repeat]
    if isinstance(pool, LocalPool):
        # A disk's speed drifts, so the floor is taken between the runs that it is compared with.
        steps += [*["evicted", "read"] * repeat, "first ever"]
    else:
        steps += ["evicted"] * repeat
    for step in track(steps, "Measuring", progress):
        limit = None if step == "resident" else budget
        later_runs = {"resident": 10 * repeat, "streamed": repeat}.get(step, 0)
        if step == "read":
            reads.append(best_read_ms(package, needed))
        elif isinstance(pool, LocalPool):
            api = api_for(package, pool.api)
            setup = Setup(str(package), pool.device, limit, read_rate, later_runs, api)
            probes[step].append(probe_locally(setup, inputs, step))
        else:
            with pool.load(package, limit, read_rate, evict=step == "evicted") as model:
                probes[step].append(probe_remotely(model, inputs, later_runs))

    def cold_ms(name: str) -> float | None:
        return statistics.median(each.cold_ms for each in probes[name]) if name in probes else None

    cached, resident_ms = probes["cached"][-1], statistics.median(probes["resident"][0].later_ms)
    read_ms = min(reads, default=None)
    if read_ms is not None and read_rate is not None:
        read_ms = max(read_ms, 1e3 * needed / parse_rate(read_rate))
    return Benchmark(
        device=cached.device,
        budget_bytes=None if budget is None else parse_size(budget),
        peak_bytes=max(each.peak_bytes for each in probes["streamed"] + probes["cached"]),
        bytes_needed=needed,
        context_ms=cached.context_ms,
        first_ever_ms=cold_ms("first ever"),
        cold_cached_ms=statistics.median(each.cold_ms for each in probes["cached"]),
        cold_evicted_ms=cold_ms("evicted"),
        streamed_ms=statistics.median(probes["streamed"][0].later_ms),
        resident_ms=resident_ms,
        read_ms=read_ms,
        floor_ms=None if read_ms is None else max(read_ms, resident_ms),
        host_memory_bytes=cached.host_memory_bytes,
        device_memory_bytes=cached.device_memory_bytes,
        same_bits=len({each.digest for group in probes.values() for each in group}) == 1,
        shapes=course.describe(),
    )
