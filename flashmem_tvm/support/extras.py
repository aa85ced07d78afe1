"""Imports the packages that only some users need."""

import importlib
from types import ModuleType

from flashmem_tvm.errors import Error
from flashmem_tvm.support.quick_start import reveal_torch


def require(module: str, extra: str, user: str = "this model format") -> ModuleType:
    if extra == "torch":
        reveal_torch()
    try:
        return importlib.import_module(module)
    except ImportError as failure:
        raise Error(
            f"{user} needs the package {module.partition('.')[0]} ({failure}); install "
            f"it with: pip install 'flashmem-tvm[{extra}]'"
        ) from failure
