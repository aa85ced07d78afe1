"""Imports tvm_ffi without PyTorch, yet so that the two work together if PyTorch comes later.

tvm_ffi imports PyTorch wherever it is installed, which takes seconds and hundreds of megabytes, and
never looks again if it was missing. So it is given a stand-in, which turns to the real module once
the program has imported that.
"""

import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any

# Turns off the part of tvm_ffi that compiles an extension for old releases of PyTorch.
_NO_EXTENSION = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


class _Absent:
    """Stands for an attribute of PyTorch's. As a class, it has none of a program's objects."""


class _LateTorch(ModuleType):
    def __init__(self) -> None:
        super().__init__("torch")
        self._handed_out: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        torch = sys.modules.get("torch")
        is_tested_for = name in ("Tensor", "dtype")
        if name.startswith("__"):
            raise AttributeError(name)
        if torch is self:
            return _Absent if is_tested_for else self._handed_out.setdefault(name, _Absent())
        if is_tested_for and not hasattr(torch, name):
            return _Absent
        torch = importlib.import_module("torch")
        self._rekey(torch)
        return getattr(torch, name)

    def _rekey(self, torch: ModuleType) -> None:
        """What was handed out are the keys of tvm_ffi's table of types, which has no name."""
        keys, self._handed_out = self._handed_out, {}
        for table in gc.get_referrers(*keys.values()) if keys else ():
            for name, key in keys.items():
                if isinstance(table, dict) and key in table and hasattr(torch, name):
                    table[getattr(torch, name)] = table[key]


def import_tvm_ffi() -> ModuleType:
    if "torch" in sys.modules or "tvm_ffi" in sys.modules:
        return importlib.import_module("tvm_ffi")
    sys.modules["torch"] = _LateTorch()
    chosen, os.environ[_NO_EXTENSION] = os.environ.get(_NO_EXTENSION), "1"
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        del sys.modules["torch"], os.environ[_NO_EXTENSION]
        if chosen is not None:
            os.environ[_NO_EXTENSION] = chosen
