"""A package as the two external modules of an executable: the executor, and its weights' source.

TVM loads a module's saved bytes whole, so the executor saves only a description. The package is
linked in by a line of assembly in a C file, which any `fcompile` can build for any machine.
"""

import hashlib
import json
import os
import string
from dataclasses import dataclass
from pathlib import Path

import tvm_ffi
from xxhash import xxh3_128

from flashmem_tvm.package.program import ALIGNMENT_BYTES
from flashmem_tvm.relax_build.loader import executor_library
from flashmem_tvm.runtime.host import call

_VERSION = 1  # kVersion in runtime/tvm/executor.cc
_HEADER_BYTES = 56
_PLAIN = (string.ascii_letters + string.digits + "/._-").encode()


@dataclass(frozen=True)
class EngineOptions:
    budget_bytes: int
    device_type: int
    device_index: int


@dataclass(frozen=True)
class External:
    modules: tuple[tvm_ffi.Module, ...]
    symbol: str

    def function_name(self, entry: int) -> str:
        return f"{self.symbol}_{entry}"


def attach(package: Path, entries: int, engine: EngineOptions, linked: bool) -> External:
    """If `linked`, the executor owns the file `package`. Otherwise that is the side file."""
    with open(package, "rb") as file:
        header = file.read(_HEADER_BYTES)
        file.seek(0)
        digest = hashlib.file_digest(file, xxh3_128)
        size_bytes = file.tell()
    path = os.fsencode(package)
    symbol = f"flashmem_{'package' if linked else 'beside'}_{digest.hexdigest()}"
    description = {
        "version": _VERSION,
        "symbol": symbol,
        "header_hex": header.hex(),
        "side_file_hex": "" if linked else path.hex(),
        "size_bytes": size_bytes,
        "entries": entries,
        "budget_bytes": engine.budget_bytes,
        "device_type": engine.device_type,
        "device_index": engine.device_index,
    }
    executor = call(executor_library()["create_executor"], json.dumps(description).encode(), path)
    create_source = tvm_ffi.get_global_func("runtime.CSourceModuleCreate")
    source = create_source(_c_source(symbol, path if linked else None), "c", [symbol], [])
    return External((executor, source), symbol)


def _c_source(symbol: str, path: bytes | None) -> str:
    lines = ['.pushsection .rodata.flashmem,"a"', f".globl {symbol}", f".type {symbol},%object"]
    if path is None:
        lines += [f"{symbol}:", ".byte 0"]
    else:
        quoted = "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in path)
        lines += [f".balign {ALIGNMENT_BYTES}", f"{symbol}:", f'.incbin "{quoted}"']
    lines += [f".size {symbol},.-{symbol}", ".popsection", ""]
    assembly = json.dumps("\n".join(lines))
    return f"__asm__({assembly});\n"
