"""Run big neural networks on phone GPUs in a small, fixed amount of memory."""

import importlib
from typing import TYPE_CHECKING, Any

from flashmem_tvm.errors import Error

if TYPE_CHECKING:
    from flashmem_tvm.compiler.api import compile
    from flashmem_tvm.relax_build import transform
    from flashmem_tvm.runtime import Engine, Model, devices, inspect, load

__all__ = ["Engine", "Error", "Model", "compile", "devices", "inspect", "load", "transform"]

# Imported on first use: running a package must not pay for importing TVM and ONNX.
_HOMES = {"compile": "compiler.api", "transform": "relax_build"} | dict.fromkeys(
    ["Engine", "Model", "devices", "inspect", "load"], "runtime"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
