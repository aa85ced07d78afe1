"""A value of the model while it is being imported, and the reasons for refusing one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.ir.arithmetic import HALF_TYPES
from flashmem_tvm.ir.weights import Weight

INLINE_BYTES = 1024
# Constants this small are cheap to copy, however many there are.
SCANT_ELEMENTS = 4096
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DEVICE_TYPES = ("float32", "bool", *INTEGER_TYPES)


class Unsupported(Error):
    """One reason why an operator cannot be compiled. Front ends collect these into one error."""


class Misfit(Unsupported):
    """The operator is fine, but not on these shapes. In a branch, that fails only its runs."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A constant (`weight`), the result of a Relax binding (`var`), or shape arithmetic (`sizes`).

    `shape` holds numbers and `Size`s. `dtype` is the type in which we compute, so it is float32 for
    a float16 or bfloat16 weight. `stored` marks a constant that comes straight from the model file.
    `sizes` is an array of objects, described in `shape_arithmetic`. `half_type` is the float16 or
    bfloat16 that the model gives it, if it is known to give it one.
    """

    shape: tuple[Any, ...]
    dtype: str
    weight: Weight | None = None
    var: relax.Var | None = None
    stored: bool = False
    sizes: np.ndarray | None = None
    half_type: str | None = None

    @staticmethod
    def from_weight(weight: Weight) -> Tensor:
        dtype, half = compute_type(weight.dtype), half_type(weight.dtype)
        return Tensor(weight.shape, dtype, weight, stored=True, half_type=half)

    @staticmethod
    def from_array(array: Any, dtype: str | None = None, name: str = "constant") -> Tensor:
        weight = Weight.from_array(name, np.asarray(array, dtype))
        return replace(Tensor.from_weight(weight), stored=False)

    @staticmethod
    def from_sizes(values: Any, dtype: str = "int64") -> Tensor:
        """A constant, if no run can change any of the values."""
        array = np.array(values, object)
        if all(isinstance(value, int | float | np.generic) for value in array.flat):
            return Tensor.from_array(array, dtype)
        return Tensor(array.shape, dtype, sizes=array)

    @staticmethod
    def empty(shape: Any, dtype: str) -> Tensor:
        """A tensor that has no elements in any run. It needs no place on the device."""
        if all(isinstance(size, int | np.integer) for size in shape):
            return Tensor.from_array(np.empty(shape, dtype))
        return Tensor(tuple(shape), dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.weight is not None

    @property
    def is_small(self) -> bool:
        """Whether this is a constant to compute with now.

        Work on real weights is left in the graph, for the compiler to do a tensor at a time.
        """
        stored_floats = self.stored and self.dtype == "float32"
        limit = SCANT_ELEMENTS if stored_floats else limits.MAX_FOLDED_ELEMENTS
        return self.is_constant and self.size <= limit

    def array(self) -> np.ndarray:
        assert self.weight is not None
        array = np.asarray(self.weight.read())
        return array.astype(np.float32) if self.weight.dtype in HALF_TYPES else array


def compute_type(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else dtype


def half_type(dtype: str) -> str | None:
    return dtype if dtype in HALF_TYPES else None


def require_device_type(dtype: str) -> None:
    if dtype not in DEVICE_TYPES:
        raise Unsupported(f"type {'string' if dtype == 'object' else dtype} is not supported")
