"""A package's kernels as files that an OpenCL compiler, or a tool for SPIR-V, takes as they are."""

import os
import re
from pathlib import Path

from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program
from flashmem_tvm.support.atomic import atomic_write

_MAX_NAME = 200


def write_kernels(package: Path, folder: Path) -> list[Path]:
    """Writes NAME.cl or NAME.spv for each kernel, or nothing if a file there differs."""
    program, taken = read_program(package), set[str]()
    sources: dict[Path, bytes] = {}
    for kernel in program.kernels:
        # A package may come from anyone, and some file systems ignore case.
        name = re.sub(r"\W", "_", kernel.name, flags=re.ASCII)[:_MAX_NAME]
        stem = f"{name}-{len(sources)}" if name.lower() in taken else name
        taken.add(name.lower())
        if kernel.source:
            sources[folder / f"{stem}.cl"] = f"{program.prelude}\n{kernel.source}\n".encode()
        if kernel.shader:
            sources[folder / f"{stem}.spv"] = kernel.shader
    try:
        missing = [path for path in sources if not os.path.lexists(path)]
        for path in sorted(sources.keys() - missing):
            if not path.is_file() or path.read_bytes() != sources[path]:
                raise Error(f"{path} exists and differs; move it away, or choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot write to {folder}: {error.strerror}; choose a folder that is writable"
        ) from error
    for path in missing:
        with atomic_write(path) as file:
            file.write(sources[path])
    return list(sources)
