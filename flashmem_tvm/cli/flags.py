"""The arguments and flags that several commands share, and reading their values."""

import re
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.support import npz

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .tflite or .pt2 file.")]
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
        help="An input's shape, where the model leaves it open. Several give an entry point each.",
    ),
]
MaxLength = Annotated[
    int | None, Option(metavar="TOKENS", help="Keep an ONNX decoder's cache on the device.")
]
Activations = Annotated[str, Option(metavar="fp32|fp16", help="How large activations are stored.")]
Arithmetic = Annotated[
    str, Option(metavar="fp32|fp16", help="How matmuls compute; fp16 needs cl_khr_fp16.")
]
Weights = Annotated[str, Option(metavar="source|fp16|int8|int4", help="How weights are stored.")]
Storage = Annotated[str, Option(metavar="texture|buffer", help="Where kernels read weights from.")]
Target = Annotated[str, Option(metavar="gpu|adreno|mali", help="The kind of GPU to compile for.")]
PageSize = Annotated[
    str | None,
    Option(metavar="SIZE", help="Smaller pages lower the smallest budget; larger ones run faster."),
]
Tracker = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use the devices behind this TVM RPC tracker.")
]
Key = Annotated[str | None, Option(help="The key that those devices registered with.")]
Toolchain = Annotated[
    str | None,
    Option(metavar="PATH", help="A C++ compiler or CMake toolchain file for those devices."),
]

_SIZES = re.compile(
    r"[\[(]?\s*(\d{1,12}(\s*[x\u00d7*, ]\s*\d{1,12})*)?\s*,?\s*[\])]?", re.ASCII | re.I
)


def parse_shapes(flags: list[str] | None) -> list[dict[str, tuple[int, ...]]]:
    """The shapes of each entry point. An input that is given once has that shape in all."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for flag in flags or []:
        name, _, sizes = flag.rpartition("=")
        if not name or len(sizes) > 1000 or not _SIZES.fullmatch(sizes.strip()):
            raise Error(f"cannot read --shape {flag!r}; write it like --shape input_ids=1x128")
        shapes.setdefault(name, []).append(tuple(map(int, re.findall(r"\d+", sizes))))
    count = max(map(len, shapes.values()), default=1)
    for name, given in shapes.items():
        if len(given) not in (1, count):
            raise Error(
                f"--shape gives {name!r} {len(given)} shapes and another input {count}; "
                "give each input one shape, or one for every entry point"
            )
    return [{name: each[at % len(each)] for name, each in shapes.items()} for at in range(count)]


def choose_pool(
    device: str | None, tracker: str | None, key: str | None, toolchain: str | None
) -> Pool:
    if tracker is None:
        if key is not None or toolchain is not None:
            raise Error(
                "--key and --toolchain are for remote devices; give --tracker HOST:PORT too"
            )
        return LocalPool(device)
    if key is None:
        raise Error("--tracker needs --key; `flashmem devices --tracker HOST:PORT` lists the keys")
    from flashmem_tvm.rpc_tools import TrackerPool

    return TrackerPool(tracker, key, device, toolchain)


def given_or_sample_inputs(path: Path | None, package: Path) -> dict[str, np.ndarray]:
    return sample_inputs(package) if path is None else npz.read(path)
