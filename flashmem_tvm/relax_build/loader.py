"""Lets `tvm.runtime.load_module` open our libraries. `import tvm` calls `register`."""

import functools

import tvm_ffi

_LOADER = "ffi.Module.load_from_bytes.flashmem"


def register() -> None:
    """Registers a stand-in, so that only a process that meets such a library loads our runtime."""
    if tvm_ffi.get_global_func(_LOADER, allow_missing=True) is None:
        tvm_ffi.register_global_func(_LOADER, _load)


@functools.cache
def executor_library() -> tvm_ffi.Module:
    from flashmem_tvm.runtime.toolchain import library

    return tvm_ffi.load_module(library("flashmem_tvm"))


def _load(saved: bytes) -> tvm_ffi.Module:
    return executor_library()["load_executor"](saved)
