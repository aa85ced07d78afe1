"""Compiles the benchmark models' kernels with Mesa's Adreno and Mali compilers, and checks limits.

The figures are a compiler's static counts. Nothing runs, and none of them is a phone's speed.
"""

import argparse
import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import seeded_gguf
from benchmarks.phones.limits import BUILDS, LANGUAGE_MODELS, faults
from benchmarks.phones.mesa import GPUS, Compiler, Counts
from benchmarks.workspace import Build, Workspace, python
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.encodings import BLOCK
from flashmem_tvm.package.file import read_program
from flashmem_tvm.support.atomic import atomic_write
from flashmem_tvm.tools.kernel_sources import write_kernels

APIS = {"opencl": ".cl", "vulkan": ".spv"}
_PRODUCTS = ("matmul", "product", "chosen_product")
_MOST_4_BIT_BYTES = 0.7  # for each weight, with its scales


def _package(workspace: Workspace, build: Build, target: str) -> Path:
    build = replace(build, flags=f"{build.flags} --target {target} --api both")
    (package := workspace.package(build)).unlink(missing_ok=True)
    if build.model not in LANGUAGE_MODELS:
        workspace.prepare([build])
        return package
    # Every layer has the same kernels.
    if not (source := workspace.folder / f"{build.model}.gguf").exists():
        sizes = replace(seeded_gguf.MODELS[build.model], layers=1)
        seeded_gguf.write(partial := source.with_suffix(".partial"), sizes)
        partial.rename(source)
    python("flashmem_tvm", "compile", source, "-o", package, *build.flags.split())
    return package


def _summary(package: Path, counts: dict[str, Counts]) -> dict[str, Any]:
    program, work, narrow = read_program(package), Counter[str](), set()
    for launch in (each for entry in program.entries for each in entry.launches):
        name = program.kernels[launch.kernel].name
        work[name] += launch.flops * (name.rpartition("_")[0] in _PRODUCTS)
        if (
            0
            < launch.traffic_bytes
            < _MOST_4_BIT_BYTES * launch.flops / 2
            < 2 * launch.traffic_bytes
        ):
            narrow.add(name)
    found: dict[str, Any] = {
        "kernels": len(counts),
        "spilling": sorted(name for name, each in counts.items() if each.spills),
        "least_waves": min(each.waves for each in counts.values()),
        "slowest": min(counts, key=lambda name: counts[name].waves),
    }
    if loop := counts[heaviest := max(work, key=work.__getitem__)].loop:
        found["heaviest"] = [heaviest, loop.multiply_adds, loop.instructions]
    # A matrix-vector converts a weight for each product, but for a few products with scales.
    loops = (each for name in narrow if (each := counts[name].loop) and each.conversions >= BLOCK)
    costs = [e.instructions / e.conversions for e in loops if e.products < 1.5 * e.conversions]
    return found | ({"instructions_a_weight": round(max(costs), 2)} if costs else {})


def measure(workspace: Workspace, roots: Path, builds: list[Build]) -> dict[str, Any]:
    rows = []
    for target, gpu in GPUS.items():
        compiler = Compiler(roots, gpu)
        for build in builds:
            package = _package(workspace, build, target)
            shutil.rmtree(kernels := workspace.folder / "kernels", ignore_errors=True)
            counts = compiler.counts(write_kernels(package, kernels))
            for api, suffix in APIS.items():
                own = {file.stem: each for file, each in counts.items() if file.suffix == suffix}
                where = {"model": build.model, "flags": build.flags, "target": target, "api": api}
                rows.append(where | _summary(package, own))
                print(json.dumps(rows[-1]), flush=True)
            package.unlink()
    return {"compiler": compiler.version(), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, help="the folder that make-roots.sh filled")
    parser.add_argument("folder", type=Path, help="where models and kernels are kept")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result here too")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="leave out the other models")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    builds = [each for each in BUILDS if args.only is None or each.model in args.only]
    if not builds:
        parser.error(f"choose among {', '.join(dict.fromkeys(each.model for each in BUILDS))}")
    try:
        result = measure(Workspace(args.folder.absolute(), (), 1), args.roots.absolute(), builds)
    except Error as error:
        parser.exit(1, f"error: {error}\n")
    if args.json is not None:
        with atomic_write(args.json) as file:
            file.write(json.dumps(result, indent=1).encode() + b"\n")
    found = [fault for row in result["rows"] for fault in faults(row)]
    print(*found or [f"Every kernel is within the limits, by {result['compiler']}."], sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
