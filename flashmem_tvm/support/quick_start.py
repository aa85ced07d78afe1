"""Keeps PyTorch out of our own processes until a model needs it.

TVM and tvm_ffi import it whenever it is installed, which takes seconds and hundreds of megabytes.
"""

import sys


class _NoTorch:
    """An import finder. `sys.modules["torch"] = None` would break SciPy, which looks there."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)


_FINDER = _NoTorch()


def hide_torch() -> None:
    reveal_torch()
    sys.meta_path.insert(0, _FINDER)


def reveal_torch() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
