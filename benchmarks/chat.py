"""Times language models beside llama.cpp's `llama-bench`, if that is on PATH, and streamed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf, talking
from benchmarks.talking import READ_RATE, afresh
from benchmarks.workspace import MIB, Build, Workspace, run_benchmark

SMALL, MEDIUM, LARGE = "SmolLM2-135M", "Llama 3.2 1B", "Llama 3.1 8B"
STREAMED, STREAMED_MIB = Build(MEDIUM, "--max-length 1024"), 128
BUILDS = [Build(SMALL, "--api both"), Build(MEDIUM, "--api both"), STREAMED, Build(LARGE)]
ENDS, ROUNDS = (512, 4096), 3


def _source(workspace: Workspace, build: Build) -> Path:
    return workspace.folder / f"{build.model}.gguf"


def prepare(workspace: Workspace, builds: Sequence[Build]) -> None:
    workspace.folder.mkdir(parents=True, exist_ok=True)
    for build in builds:
        if not _source(workspace, build).exists():
            is_tiny = "--tiny" in workspace.size_flags
            sizes = seeded_gguf.TINY if is_tiny else seeded_gguf.MODELS[build.model]
            afresh(seeded_gguf.write, _source(workspace, build), sizes)


def streamed(package: Path) -> dict[str, float]:
    with (
        flashmem.load(package, STREAMED_MIB * MIB, read_rate=READ_RATE) as model,
        model.conversation() as chat,
    ):
        prompt_s, prompt_bytes = talking.prefill_seconds(chat), model.stats.bytes_read
        talking.token_seconds(chat, 2)
        return {
            "budget_bytes": STREAMED_MIB * MIB,
            "weight_bytes": model.info.weight_bytes,
            "prompt_ms": 1e3 * prompt_s,
            "prompt_bytes_read": prompt_bytes,
            "token_ms": 1e3 * talking.token_seconds(chat, 8),
            "token_bytes_read": model.stats.bytes_read,
            "peak_bytes": model.stats.peak_bytes,
        }


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    result: dict[str, Any] = {"device": afresh(talking.device_name), "compile": {}}
    result |= {"resident": {}, "errors": {}}
    for build in builds:
        source, package = _source(workspace, build), workspace.package(build)
        compiled = talking.compile_on(2, source, package, build.flags)
        if build == STREAMED:
            result["streamed"] = afresh(streamed, package)
            continue
        result["compile"][build.model] = compiled
        if build.model == LARGE:
            continue
        half = package.with_suffix(".half.fmem")
        talking.compile_on(2, source, half, "--api vulkan --arithmetic fp16")
        packages = {"opencl": (package, "opencl"), "vulkan": (package, "vulkan")}
        packages["half"] = half, "vulkan"
        result["errors"][build.model] = talking.errors(packages)
        result["resident"][build.model] = talking.side_by_side(source, packages, ENDS, ROUNDS)
    return result


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure, prepare)
