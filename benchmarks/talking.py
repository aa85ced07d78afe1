"""Timing a language model's compile, prompt and tokens, and llama.cpp's `llama-bench` beside it."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.seeded_gguf import TINY
from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.conversation import Conversation
from flashmem_tvm.support.quick_start import hide_torch

T = TypeVar("T")
PROMPT, TOKENS, REPEATS, READ_RATE = 512, 64, 3, 1_500_000_000


def afresh(function: Callable[..., T], *arguments: object) -> T:
    """In a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn"), hide_torch) as pool:
        return pool.submit(function, *arguments).result()


def compile_on(cores: int, source: Path, package: Path, flags: str) -> dict[str, float]:
    """From a fresh process, since a program inherits the peak memory of the one that starts it."""
    return afresh(_compile_on, cores, source, package, flags)


def _compile_on(cores: int, source: Path, package: Path, flags: str) -> dict[str, float]:
    command = [sys.executable, "-m", "flashmem_tvm", "compile", source, "-o", package]
    chosen, start = sorted(os.sched_getaffinity(0))[:cores], time.perf_counter()
    process = subprocess.Popen([*map(str, command), *flags.split()], stdout=subprocess.DEVNULL)
    os.sched_setaffinity(process.pid, chosen)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Error(f"compiling {source} failed")
    return {
        "seconds": time.perf_counter() - start,
        "peak_bytes": usage.ru_maxrss << 10,
        "source_bytes": source.stat().st_size,
        "package_bytes": package.stat().st_size,
    }


def token_ids(count: int, least: int = 0) -> list[int]:
    return np.random.default_rng(0).integers(least, TINY.vocabulary, count).tolist()


def prefill_seconds(chat: Conversation) -> float:
    chat.rewind(0)
    ids, start = token_ids(PROMPT), time.perf_counter()
    chat.feed(ids)
    return time.perf_counter() - start


def token_seconds(chat: Conversation, count: int) -> float:
    """The mean, with the choice of the next token. The first choice needs no step of the model."""
    length = chat.length
    tokens = chat.generate(temperature=0, max_tokens=count + 1, stop_tokens=())
    next(tokens)
    start = time.perf_counter()
    seconds = len(list(tokens)) ** -1 * (time.perf_counter() - start)
    chat.rewind(length)
    return seconds


def _first_position(end: int) -> int:
    """A conversation needs room for the two tokens that are chosen and never fed."""
    return end - TOKENS - 2


def resident(package: Path, api: str, ends: Sequence[int]) -> dict[str, float]:
    """Tokens a second: of a prompt, and of decoding up to each of these lengths."""
    with flashmem.load(package, api=api) as model, model.conversation() as chat:
        times = {"prefill": [prefill_seconds(chat) / PROMPT for _ in range(REPEATS + 1)]}
        for end in ends:
            chat.rewind(0)
            chat.feed(token_ids(_first_position(end)))
            times[f"decode {end}"] = [token_seconds(chat, TOKENS) for _ in range(REPEATS + 1)]
    return {name: 1 / statistics.median(each[1:]) for name, each in times.items()}


def llama_bench(source: Path, *flags: object, before: Sequence[str] = ()) -> list[dict[str, Any]]:
    """With flash attention, and without matrix units, which phones lack."""
    switches = dict.fromkeys(("GGML_VK_DISABLE_COOPMAT", "GGML_VK_DISABLE_COOPMAT2"), "1")
    command = [*before, "llama-bench", "-m", source, "-fa", 1, "-o", "json", *flags]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | switches
    )
    if done.returncode:
        raise Error(f"llama-bench failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def llama_cpp_resident(source: Path, ends: Sequence[int]) -> dict[str, float]:
    """Like `resident`, on Vulkan."""
    depths = ",".join(str(_first_position(end)) for end in ends)
    rows = llama_bench(source, "-r", REPEATS, "-p", PROMPT, "-n", 0)
    rows += llama_bench(source, "-r", REPEATS, "-p", 0, "-n", TOKENS, "-d", depths)
    names = ["prefill", *(f"decode {end}" for end in ends)]
    return {n: statistics.median(row["samples_ts"]) for n, row in zip(names, rows, strict=True)}


def side_by_side(
    source: Path, packages: Mapping[str, tuple[Path, str]], ends: Sequence[int], rounds: int
) -> dict[str, list[dict[str, float]]]:
    """A package comes with its API. They take turns, since a host's speed drifts."""
    found = defaultdict(list)
    for _ in range(rounds):
        for name, package in packages.items():
            found[name].append(afresh(resident, *package, ends))
        if shutil.which("llama-bench"):
            found["llama.cpp"].append(llama_cpp_resident(source, ends))
    return found


def logits(package: Path, api: str) -> np.ndarray:
    """After a prompt, and after one more token."""
    with flashmem.load(package, api=api) as model, model.conversation() as chat:
        return np.stack([chat.feed(token_ids(64)), chat.feed([1])])


def errors(packages: Mapping[str, tuple[Path, str]]) -> dict[str, float]:
    """Of each one's logits, against the first one's."""
    first, *others = (afresh(logits, *each) for each in packages.values())
    found = (float(np.abs(each - first).max() / np.abs(first).max()) for each in others)
    return dict(zip(list(packages)[1:], found, strict=True))


def device_name() -> str:
    with flashmem.Engine() as engine:
        return engine.device_name
