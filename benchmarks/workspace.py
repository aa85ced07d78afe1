"""A folder of exported models and packages, which the benchmarks share and fill in parallel."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh32_hexdigest

from flashmem_tvm.errors import Error
from flashmem_tvm.support import npz
from flashmem_tvm.support.atomic import atomic_write
from flashmem_tvm.support.quick_start import hide_torch
from flashmem_tvm.tools.check.accuracy import compare

MIB = 1 << 20


@dataclass(frozen=True)
class Build:
    """A model of `benchmarks.models`, and the flags of `flashmem compile`."""

    model: str
    flags: str = ""

    @property
    def source(self) -> str:
        return self.model + ".cached" * ("--max-length" in self.flags)


@dataclass(frozen=True)
class Workspace:
    folder: Path
    size_flags: tuple[str, ...]
    jobs: int

    def onnx(self, build: Build) -> Path:
        return self.folder / f"{build.source}.onnx"

    def package(self, build: Build) -> Path:
        return self.folder / f"{build.source}.{xxh32_hexdigest(build.flags.encode())}.fmem"

    def inputs(self, build: Build) -> dict[str, np.ndarray]:
        return npz.read(self.folder / f"{build.model}.inputs.npz")

    def error(self, build: Build, outputs: dict[str, np.ndarray]) -> float:
        """Against onnxruntime, for `inputs`."""
        expected = npz.read(self.folder / f"{build.model}.expected.npz")
        return max(each.error for each in compare(outputs, expected))

    def prepare(self, builds: Iterable[Build]) -> None:
        """Exports and compiles what is missing, in the order given."""
        builds = [each for each in dict.fromkeys(builds) if not self.package(each).exists()]
        with ThreadPoolExecutor(self.jobs) as exporters, ThreadPoolExecutor(self.jobs) as compilers:
            sources = {build.source: build for build in builds}
            exports = {name: exporters.submit(self._export, each) for name, each in sources.items()}

            def compile(build: Build) -> None:
                exports[build.source].result()
                files = [self.onnx(build), "-o", self.package(build)]
                python("flashmem_tvm", "compile", *files, *build.flags.split())

            list(compilers.map(compile, builds))

    def export(self, builds: Iterable[Build]) -> None:
        """Only exports what is missing."""
        with ThreadPoolExecutor(self.jobs) as exporters:
            list(exporters.map(self._export, {each.source: each for each in builds}.values()))

    def _export(self, build: Build) -> None:
        is_cached = build.source != build.model
        last = self.onnx(build) if is_cached else self.folder / f"{build.model}.expected.npz"
        if not last.exists():
            flags = [*self.size_flags, *["--cache"] * is_cached]
            python("benchmarks.models", build.model, "--out", self.folder, *flags)


def python(module: str, *arguments: object) -> str:
    """Runs a module in a process of its own, and returns what it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout


def run_benchmark(
    description: str | None,
    builds: Sequence[Build],
    measure: Callable[[Workspace, Sequence[Build]], dict[str, Any]],
    prepare: Callable[[Workspace, Sequence[Build]], None] = Workspace.prepare,
) -> None:
    """The command line of a benchmark, whose result is one JSON object."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where models and packages are kept")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result here too")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="leave out the other models")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="builds at once")
    parser.add_argument("--prepare", action="store_true", help="only export and compile")
    sizes = parser.add_mutually_exclusive_group()
    for flag, text in (("--tiny", "a rehearsal"), ("--pretrained", "download published weights")):
        sizes.add_argument(flag, dest="size", action="append_const", const=flag, help=text)
    args = parser.parse_args()
    hide_torch()
    workspace = Workspace(args.folder.absolute(), tuple(args.size or ()), args.jobs)
    builds = [each for each in builds if args.only is None or each.model in args.only]
    try:
        prepare(workspace, builds)
        if args.prepare:
            return
        text = json.dumps(measure(workspace, builds), indent=1)
        print(text)
        if args.json is not None:
            with atomic_write(args.json) as file:
                file.write(text.encode() + b"\n")
    except Error as error:
        parser.exit(1, f"error: {error}\n")
