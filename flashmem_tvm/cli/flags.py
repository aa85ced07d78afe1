"""The arguments and flags that several commands share, and reading their values."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from flashmem_tvm.cli.parsing import parse_run_shapes
from flashmem_tvm.errors import Error
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.file import read_program
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.support import npz

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .tflite or .pt2 file.")]
AnyModel = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="An .onnx, .tflite, .pt2 or .gguf file, a checkpoint's folder, or hf:ORG/NAME.",
    ),
]
Package = Annotated[Path, Argument(metavar="PKG", help="A .fmem package.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Budget = Annotated[
    str | None, Option(metavar="SIZE", help="The hard peak of memory, such as 64MiB.")
]
Device = Annotated[
    str | None, Option(metavar="gpu|cpu|N", help="By default the first GPU, else a CPU device.")
]
ReadRate = Annotated[
    str | None, Option(metavar="RATE", help="Slow reads to try a slower flash, such as 1.5GB/s.")
]
SampleInputs = Annotated[
    Path | None, Option(metavar="IN.npz", help="The inputs by name; by default made-up ones.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=1x128",
        help="An input's shape, where the model leaves it open. A size may be a range, as in "
        "ids=1x1..512. Several shapes of one input give an entry point each.",
    ),
]
RunShapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1x128", help="An input's shape; by default at its bounds."),
]
Values = Annotated[
    list[str] | None, Option("--value", metavar="NAME=16000", help="Makes an input a constant.")
]
MaxExtent = Annotated[
    int | None,
    Option(metavar="N", help="Bounds a size that depends on values and has no bound of its own."),
]
EntryName = Annotated[
    str | None,
    Option("--entry", metavar="NAME", help="The entry point; by default the first that fits."),
]
Signatures = Annotated[
    list[str] | None,
    Option("--signature", metavar="NAME", help="A TFLite file's signature; by default all."),
]
MaxLength = Annotated[
    int | None,
    Option(
        metavar="TOKENS",
        help="What a decoder's cache holds; for a GGUF file or a checkpoint, 4096 by default.",
    ),
]
Cache = Annotated[
    str | None,
    Option(
        metavar="fp32|fp16|int8",
        help="How a language model's cache is stored; fp16 unless its weights are float32.",
    ),
]
Chunk = Annotated[
    int | None,
    Option(
        metavar="TOKENS",
        help="How much of a prompt goes at once; 512 by default. Less lowers the smallest budget.",
    ),
]
Activations = Annotated[str, Option(metavar="fp32|fp16", help="How large activations are stored.")]
Arithmetic = Annotated[
    str,
    Option(
        metavar="fp32|fp16|int8",
        help="How matmuls compute; int8 is for a language model's prompts.",
    ),
]
Weights = Annotated[
    str, Option(metavar="source|fp16|int8|int6|int5|int4", help="How weights are stored.")
]
Storage = Annotated[str, Option(metavar="texture|buffer", help="Where kernels read weights from.")]
Target = Annotated[str, Option(metavar="gpu|adreno|mali", help="The kind of GPU to compile for.")]
KernelApi = Annotated[str, Option(metavar="opencl|vulkan|both", help="What to make kernels for.")]
Api = Annotated[
    str,
    Option(metavar="auto|opencl|vulkan", help="auto is OpenCL, unless only Vulkan can run it."),
]
PageSize = Annotated[
    str | None,
    Option(metavar="SIZE", help="Smaller pages lower the smallest budget; larger ones run faster."),
]
ProfileName = Annotated[
    str | None,
    Option(
        metavar="FILE|NAME", help=f"A file from `profile`, or an estimate: {', '.join(ESTIMATES)}."
    ),
]
PlannedBudget = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="To plan for; by default the smallest plus a tenth of the weights."
    ),
]
GoalName = Annotated[
    str, Option("--goal", metavar="cold|repeated", help="A first run, or each run after it.")
]
Tracker = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use the devices behind this TVM RPC tracker.")
]
Key = Annotated[str | None, Option(help="The key that those devices registered with.")]
Toolchain = Annotated[
    str | None,
    Option(metavar="PATH", help="A C++ compiler or CMake toolchain file for those devices."),
]


def choose_pool(
    device: str | None,
    tracker: str | None,
    key: str | None,
    toolchain: str | None,
    api: str = "auto",
) -> Pool:
    if tracker is None:
        if key is not None or toolchain is not None:
            raise Error(
                "--key and --toolchain are for remote devices; give --tracker HOST:PORT too"
            )
        return LocalPool(device, api)
    if key is None:
        raise Error("--tracker needs --key; `flashmem devices --tracker HOST:PORT` lists the keys")
    from flashmem_tvm.rpc_tools import TrackerPool

    return TrackerPool(tracker, key, device, toolchain, api=api)


def inputs_and_shapes(
    path: Path | None, shapes: list[str] | None
) -> tuple[dict[str, np.ndarray] | None, dict[str, tuple[int, ...]]]:
    if path is not None and shapes:
        raise Error("--inputs have their own shapes; give either them or --shape")
    return None if path is None else npz.read(path), parse_run_shapes(shapes)


def given_or_sample_inputs(
    path: Path | None, shapes: list[str] | None, package: Path, entry: str | None = None
) -> dict[str, np.ndarray]:
    arrays, sizes = inputs_and_shapes(path, shapes)
    if arrays is not None:
        return arrays
    if sizes or entry is not None:
        chosen = specialise(read_program(package), sizes, entry).entry.inputs
        sizes = sizes if entry is None else {each.name: each.shape for each in chosen}
    return sample_inputs(package, shapes=sizes)
