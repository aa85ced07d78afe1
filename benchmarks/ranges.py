"""One package for a range of sizes, against packages for exactly a quarter, half and all of it."""

import dataclasses
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flashmem_tvm as flashmem
from benchmarks.workspace import Build, Workspace, run_benchmark
from flashmem_tvm.tools.check.accuracy import compare

# The flag with a place for the open size, its range, and how often the error is taken within that.
MODELS = {
    "bert_base": ("--shape input_ids=1x{0}", 1, 512, 1),
    "resnet50": ("--shape pixel_values=1x3x{0}x{0}", 32, 448, 13),
}
ROUNDS, RUNS = 5, 20


def _sizes(model: str) -> list[int]:
    return [MODELS[model][2] // part for part in (4, 2, 1)]


def _build(model: str, size: int | None) -> Build:
    flags, low, high, _ = MODELS[model]
    return Build(model, flags.format(size or f"{low}..{high}"))


BUILDS = [_build(model, size) for model in MODELS for size in (None, *_sizes(model))]


def _opened(workspace: Workspace) -> Workspace:
    flags = (*workspace.size_flags, "--open-sizes")
    return dataclasses.replace(workspace, folder=workspace.folder / "open", size_flags=flags)


def _inputs(sample: dict[str, np.ndarray], *sizes: int) -> dict[str, np.ndarray]:
    """The exported inputs, repeated to the given length, or height and width."""
    return {
        name: np.resize(x, (1, sizes[0]) if x.ndim == 2 else (*x.shape[:2], *sizes))
        for name, x in sample.items()
    }


def _resident_ms(models: Sequence[flashmem.Model], inputs: dict[str, np.ndarray]) -> list[float]:
    """The models take turns, so that a drifting clock is the same for all."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(ROUNDS):
        for model, own in zip(models, times, strict=True):
            model.run(inputs)
            for _ in range(RUNS):
                start = time.perf_counter()
                model.run(inputs)
                own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(each) for each in times]


def _references(
    path: Path, runs: Sequence[dict[str, np.ndarray]]
) -> Iterator[dict[str, np.ndarray]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    for inputs in runs:
        yield dict(zip(names, session.run(names, inputs), strict=True))


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    workspace, results = _opened(workspace), {}
    for name in dict.fromkeys(build.model for build in builds):
        build, (_, low, high, step) = _build(name, None), MODELS[name]
        sample, rows = workspace.inputs(build), {}
        with flashmem.Engine() as engine:
            ranged = engine.load(workspace.package(build))
            for size in _sizes(name):
                with engine.load(workspace.package(_build(name, size))) as exact:
                    times = _resident_ms([ranged, exact], _inputs(sample, size, size))
                rows[size] = dict(zip(("range_ms", "exact_ms"), times, strict=True))
            # An image's height rises while its width falls.
            tried = [_inputs(sample, n, low + high - n) for n in range(low, high + 1, step)]
            expected = _references(workspace.onnx(build), tried)
            errors = [
                each.error
                for inputs, wanted in zip(tried, expected, strict=True)
                for each in compare(ranged.run(inputs), wanted)
            ]
        results[name] = {"range": [low, high], "sizes_checked": len(tried), "error": max(errors)}
        results[name]["times"] = rows
    return {"device": ranged.device_name, "models": results}


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure, lambda space, builds: _opened(space).prepare(builds))
