"""Qwen3-30B-A3B's architecture under hard budgets, replaying a file of routes and with random ones.

It needs 36 GB of disk, or 53 with --resident. llama.cpp runs beside it if `llama-bench` is on PATH.
"""

import argparse
import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh32_hexdigest

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf, talking
from benchmarks.talking import PROMPT, READ_RATE, afresh
from benchmarks.workspace import MIB
from flashmem_tvm.support.atomic import atomic_path, atomic_write
from flashmem_tvm.support.page_cache import evict
from flashmem_tvm.tools.bench.meters import MemoryMeter, NvidiaCards

NAME, FLAGS = "Qwen3-30B-A3B", "--max-length 512"
FULL = seeded_gguf.MODELS[NAME]
TINY = replace(FULL, width=256, heads=4, cache_heads=2, head_size=16, inner=32, vocabulary=640)
BUDGETS, SMALLEST = (3072 * MIB, 1536 * MIB), 256 * MIB
# The first quarter of a text fills the cache, and is not counted. Slow cases take fewer tokens.
FEW_TOKENS, RANDOM_TOKENS, RESIDENT_ROUNDS = 8, 24, 2
APIS = ("opencl", "vulkan")
Result = dict[str, Any]


def replay(package: Path, budget: int, ids: Sequence[int], api: str = "opencl") -> Result:
    """A token at a time, around the page cache, with the memory counted from outside."""
    evict(package)
    with flashmem.Engine(budget, read_rate=READ_RATE, api=api) as engine:
        meter = MemoryMeter(os.getpid(), NvidiaCards.behind(engine.device_name))
        model, digest = engine.load(package, read_mode="direct"), hashlib.sha256()
        cached_bytes = _cached_bytes()
        chat, rows = model.conversation(), []
        for count, token in enumerate(ids):
            start, logits = time.perf_counter(), chat.feed([token])
            ms, stats = 1e3 * (time.perf_counter() - start), model.stats
            rows.append((ms, stats.bytes_read, stats.expert_hits, stats.expert_misses))
            digest.update(logits.data if count < FEW_TOKENS else b"")
        ms, size_bytes, hits, misses = np.mean(rows[len(ids) // 4 :], axis=0).tolist()
        return {
            "budget_bytes": budget,
            "tokens": len(ids) - len(ids) // 4,
            "token_ms": ms,
            "token_bytes_read": size_bytes,
            "hit_rate": hits / (hits + misses),
            "first_tokens_digest": digest.hexdigest()[:16],
            "load_ms": model.stats.load_ms,
            "peak_bytes": model.stats.peak_bytes,
            "host_bytes": meter.host_bytes(),
            "device_bytes": meter.device_bytes() or 0,  # Only NVIDIA counts it apart.
            "page_cache_bytes": _cached_bytes() - cached_bytes,
        }


def _cached_bytes() -> int:
    """The whole system's."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Cached:"))


def prompt(package: Path, budget: int, first_id: int) -> Result:
    with flashmem.load(package, budget, read_rate=READ_RATE, read_mode="direct") as model:
        ids, start = talking.token_ids(PROMPT, first_id), time.perf_counter()
        spans = model.trace({"ids": np.int32(ids), "start": np.int32([0])}, entry="prefill")
        seconds, first = time.perf_counter() - start, model.info.pages - model.info.expert_pages
        reads = (each for each in spans if each.kind == "read" and each.index >= first)
        return {
            "seconds": seconds,
            "expert_bytes_read": sum(each.size_bytes for each in reads),
            "expert_bytes_chosen": sum(e.size_bytes for e in spans if e.kind in ("hit", "miss")),
        }


@contextlib.contextmanager
def _capped(budget: int) -> Iterator[list[str]]:
    """What goes before a command to put it in a control group, which counts the page cache too."""
    group = Path("/sys/fs/cgroup", f"flashmem-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.max").write_text(str(budget))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        group.rmdir()


def llama_cpp_mapped(source: Path, budget: int) -> Result:
    """On the CPU, at the disk's own rate."""
    evict(source)
    flags = "-ngl", 0, "-dev", "none", "-p", 0, "-n", 2, "-r", 1, "--no-warmup"
    try:
        with _capped(budget) as before:
            return {
                "tokens_per_second": talking.llama_bench(source, *flags, before=before)[0]["avg_ts"]
            }
    except (OSError, flashmem.Error) as error:
        return {"error": str(error)[-200:]}


def source_for(folder: Path, sizes: seeded_gguf.Sizes, routes: np.ndarray, used: int) -> Path:
    """The GGUF file, with `used` experts a token. It is written unless an earlier run has."""
    path = folder / f"mixture.{xxh32_hexdigest(repr((sizes, routes.tolist())).encode())}.gguf"
    if not path.exists():
        with atomic_path(path) as temporary:
            afresh(seeded_gguf.write, temporary, sizes, routes)
    afresh(seeded_gguf.set_used, path, used)
    return path


def measure(folder: Path, sizes: seeded_gguf.Sizes, routes: np.ndarray) -> Iterator[Result]:
    steps, used = len(routes), routes.shape[2]
    source, package = source_for(folder, sizes, routes, used), folder / "mixture.fmem"
    yield {"device": afresh(talking.device_name), "routed_experts": used}
    yield {"compile": talking.compile_on(2, source, package, FLAGS)}
    os.sync()
    afresh(replay, package, SMALLEST, [0])  # Fills the kernel cache.
    cases = [*((budget, steps) for budget in BUDGETS), (SMALLEST, FEW_TOKENS)]
    yield {"routed": [afresh(replay, package, budget, range(count)) for budget, count in cases]}

    package.unlink()
    afresh(seeded_gguf.set_used, source, sizes.used)
    talking.compile_on(os.cpu_count() or 1, source, package, FLAGS)
    afresh(replay, package, SMALLEST, [0])  # Its kernels differ.
    yield {"random": afresh(replay, package, BUDGETS[0], range(steps, steps + RANDOM_TOKENS))}
    yield {"prompt": afresh(prompt, package, BUDGETS[0], steps)}
    if shutil.which("llama-bench"):
        yield {"llama.cpp mapped": llama_cpp_mapped(source, BUDGETS[0])}


def measure_resident(
    folder: Path, sizes: seeded_gguf.Sizes, routes: np.ndarray
) -> Iterator[Result]:
    source, packages = source_for(folder, sizes, routes, sizes.used), {}
    (folder / "mixture.fmem").unlink(missing_ok=True)  # That of a run with budgets
    for storage in ("texture", "buffer"):
        package, flags = folder / f"{storage}.fmem", f"{FLAGS} --api both --storage {storage}"
        talking.compile_on(os.cpu_count() or 1, source, package, flags)
        packages |= {api + " buffer" * (storage == "buffer"): (package, api) for api in APIS}
    os.sync()
    errors = talking.errors({api: packages[api] for api in APIS})
    speeds = talking.side_by_side(source, packages, [512], 1 if sizes is TINY else RESIDENT_ROUNDS)
    yield {"device": afresh(talking.device_name), "resident": {NAME: speeds}}
    yield {"errors": {NAME: errors}}
    ids = range(len(routes), len(routes) + RANDOM_TOKENS // 2)
    yield {
        "streamed": {api: afresh(replay, packages[api][0], BUDGETS[0], ids, api) for api in APIS}
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model and its package are written")
    parser.add_argument("routes", type=Path, help="a line of experts for each layer of each token")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result here too")
    parser.add_argument("--resident", action="store_true", help="time it with no budget instead")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal")
    args = parser.parse_args()
    sizes, result = TINY if args.tiny else FULL, {}
    try:
        lines = np.loadtxt(args.routes, int, ndmin=2, encoding="utf-8-sig")
        routes = lines.reshape(-1, sizes.layers, lines.shape[1])
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}; give a file with {sizes.layers} lines for each token\n")
    if len(routes) > sizes.width // 2 or not 0 <= routes.min() <= routes.max() < sizes.experts:
        parser.exit(
            1, f"error: give up to {sizes.width // 2} tokens of experts below {sizes.experts}\n"
        )
    args.folder.mkdir(parents=True, exist_ok=True)
    for part in (measure_resident if args.resident else measure)(args.folder, sizes, routes):
        print(json.dumps(part), flush=True)
        result |= part
        if args.json is not None:
            with atomic_write(args.json) as file:
                file.write(json.dumps(result, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main()
