"""The machine that runs packages: the runtime's tvm-ffi module there, and tensors in its memory."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.support.atomic import FilePath
from flashmem_tvm.support.late_torch import import_tvm_ffi

tvm_ffi = import_tvm_ffi()
BINDING = "libflashmem_ffi.so"
tvm_ffi.register_error("FlashMemError", Error)


def native_dir() -> Path:
    """The installed runtime: `lib`, `include`, and sources with a `CMakeLists.txt` of their own."""
    # An editable install keeps what it builds apart from the Python sources.
    for package in (Path(__file__).parents[1], *(Path(root, "flashmem_tvm") for root in sys.path)):
        if (package / "runtime/native/lib" / BINDING).exists():
            return package / "runtime/native"
    raise Error("FlashMem's runtime is not built; run `pip install .` in the project's folder")


class Host:
    """This process. A subclass for an RPC session brings its own module and its own tensors."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def tensor_from(self, array: np.ndarray) -> Any:
        """A tensor with the content of a C-contiguous array."""
        # DLPack refuses a read-only array, which a run only reads.
        return tvm_ffi.from_dlpack(array if array.flags.writeable else array.copy())

    def empty_tensor(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Callable[[], Any]]:
        """A tensor, and a function that returns its content as an array."""
        array = np.empty(shape, dtype)
        return tvm_ffi.from_dlpack(array), lambda: array


@functools.cache
def local_host() -> Host:
    return Host(tvm_ffi.load_module(native_dir() / "lib" / BINDING))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls into the runtime. RPC turns our errors into its own, so this turns them back."""
    try:
        return function(*arguments)
    except Error as error:
        raise Error(str(error)) from None
    except RuntimeError as error:
        _, found, message = str(error).rpartition("Error caught from RPC call:")
        if not found:
            raise  # The connection has failed, which its owner can explain better.
        raise Error(message.strip()) from None


def call_for_json(function: Callable[..., Any], *arguments: Any) -> Any:
    text = call(function, *arguments)
    return None if text is None else json.loads(bytes(text).decode(errors="replace"))


def encode_path(path: FilePath, wanted: str) -> bytes:
    """As the runtime takes it. `wanted` says what it should be the path of."""
    if not isinstance(path, str | bytes | os.PathLike) or b"\0" in os.fsencode(path):
        raise Error(f"{path!r} is not a path; give the path of {wanted}")
    return os.fsencode(path)


def close_quietly(close: Callable[[], None]) -> None:
    with contextlib.suppress(Error, RuntimeError):  # A remote session may have ended already.
        call(close)
