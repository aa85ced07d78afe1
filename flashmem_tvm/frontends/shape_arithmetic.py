"""Evaluates, at compile time, the operators by which a model computes shapes from its sizes.

An element of an integer or bool tensor is a size. Exporters also scale sizes in float32, so an
element of a float tensor is a number or a `Ratio`, kept only while float32 would be exact too.
Whatever cannot be evaluated here is computed on the device.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, relax, tirx

from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.size_vars import as_dimension, truncated
from flashmem_tvm.ir.sizes import Extent, Size

op = relax.op
MAX_ELEMENTS = 64
_EXACT_FLOATS = 1 << 24
_MAX_DENOMINATOR = 1 << 10


@dataclass(frozen=True)
class Ratio:
    above: Extent
    below: Extent = 1


class _Inexact(Exception):
    pass


def _ratio(value: Any) -> Ratio:
    if isinstance(value, Ratio):
        return value
    if not isinstance(value, Size) and not np.isfinite(value):
        raise _Inexact
    return Ratio(value) if isinstance(value, Size) else Ratio(*float(value).as_integer_ratio())


def _exact(value: Any) -> Ratio:
    ratio = _ratio(value)
    below, (low, high) = ratio.below, sizes.bounds(ratio.above)
    is_dyadic = isinstance(below, int) and below.bit_count() == 1 and below <= _MAX_DENOMINATOR
    if not is_dyadic or max(-low, high) > _EXACT_FLOATS:
        raise _Inexact
    return ratio


def _divisor(size: Extent) -> Extent:
    if sizes.bounds(size)[0] < 0 or size == 0:
        raise _Inexact
    return size


def _on_ratios(function: Callable[..., tuple[Extent, Extent]]) -> Callable[..., Any]:
    def result(*values: Any) -> Any:
        above, below = function(*map(_exact, values))
        if isinstance(above, int) and isinstance(below, int):
            return above / below
        if max(map(abs, sizes.bounds(above))) > _EXACT_FLOATS:
            raise _Inexact
        return Ratio(above, below)

    return result


def _rounded(value: Any, divide: Callable[[Extent, Extent], Extent]) -> Extent:
    ratio = _ratio(value)
    return divide(ratio.above, ratio.below)


def _as_float(size: Extent) -> Any:
    return _exact(size) if isinstance(size, Size) else float(size)


def _is_true(size: Extent) -> Extent:
    return 1 - sizes.equal(size, 0)


_ON_INTEGERS: dict[Callable[..., Any], Callable[..., Extent]] = {
    op.add: operator.add,
    op.subtract: operator.sub,
    op.multiply: operator.mul,
    op.divide: lambda a, b: truncated(a, _divisor(b)),
    op.floor_mod: lambda a, b: a % _divisor(b),
    op.mod: lambda a, b: a - truncated(a, _divisor(b)) * b,
    op.negative: operator.neg,
    op.abs: lambda a: sizes.maximum(a, -a),
    op.nn.relu: lambda a: sizes.maximum(a, 0),
    op.minimum: sizes.minimum,
    op.maximum: sizes.maximum,
    op.where: sizes.choose,
}
_TO_BOOL: dict[Callable[..., Any], Callable[..., Extent]] = {
    op.equal: sizes.equal,
    op.less: sizes.less,
    op.greater: lambda a, b: sizes.less(b, a),
    op.less_equal: lambda a, b: 1 - sizes.less(b, a),
    op.greater_equal: lambda a, b: 1 - sizes.less(a, b),
    op.logical_not: lambda a: 1 - a,
    op.logical_and: sizes.minimum,
    op.logical_or: sizes.maximum,
    op.logical_xor: lambda a, b: 1 - sizes.equal(a, b),
}
_ON_FLOATS: dict[Callable[..., Any], Callable[..., Any]] = {
    op.add: _on_ratios(lambda a, b: (a.above * b.below + b.above * a.below, a.below * b.below)),
    op.subtract: _on_ratios(
        lambda a, b: (a.above * b.below - b.above * a.below, a.below * b.below)
    ),
    op.multiply: _on_ratios(lambda a, b: (a.above * b.above, a.below * b.below)),
    op.divide: _on_ratios(lambda a, b: (a.above * b.below, a.below * _divisor(b.above))),
    op.negative: _on_ratios(lambda a: (-a.above, a.below)),
    op.floor: lambda a: _as_float(_rounded(a, operator.floordiv)),
    op.ceil: lambda a: _as_float(_rounded(a, lambda x, y: (x + y - 1) // y)),
}
_REDUCTIONS = {op.sum: op.add, op.prod: op.multiply, op.min: op.minimum, op.max: op.maximum}


def elements(x: Tensor) -> np.ndarray | None:
    """The elements as objects, if they are few and follow from the sizes alone."""
    if x.sizes is not None:
        return x.sizes
    if not x.is_constant or x.size > MAX_ELEMENTS:
        return None
    return (x.array().astype(int) if x.dtype == "bool" else x.array()).astype(object)


def move(function: Callable[..., Any], *operands: Tensor) -> Tensor | None:
    """An operator that only moves elements, as a numpy function; or None if it is not ours."""
    arrays = _operands(operands)
    if arrays is None or np.size(result := function(*arrays)) > MAX_ELEMENTS:
        return None
    return Tensor.from_sizes(result, operands[-1].dtype)


def evaluate(relax_operator: Callable[..., Any], *operands: Tensor, **attrs: Any) -> Tensor | None:
    """A Relax operator's result, or None if it has to be computed on the device."""
    arrays, dtype = _operands(operands), operands[-1].dtype
    if arrays is None or not all(array.size for array in arrays):
        return None
    if relax_operator in _REDUCTIONS and dtype in ("int32", "int64"):
        combine = np.frompyfunc(_ON_INTEGERS[_REDUCTIONS[relax_operator]], 2, 1)
        reduce = functools.partial(combine.reduce, keepdims=True)
        return Tensor.from_sizes(functools.reduce(reduce, attrs["axis"], arrays[0]), dtype)
    function: Callable[..., Any] | None
    if relax_operator is op.astype:
        function, dtype = _cast(dtype, attrs["dtype"]), attrs["dtype"]
    elif dtype == "float32":
        function = _ON_FLOATS.get(relax_operator)
    else:
        function = (_ON_INTEGERS | _TO_BOOL).get(relax_operator)
        dtype = "bool" if relax_operator in _TO_BOOL else dtype
    if function is None or dtype not in ("int32", "int64", "bool", "float32"):
        return None
    try:
        result = np.frompyfunc(function, len(arrays), 1)(*arrays)
    except _Inexact:
        return None
    result = np.array(result, object)
    if "int" in dtype:  # Wrapping is left to the device.
        limit = np.iinfo(dtype)
        ends = [end for value in result.flat for end in sizes.bounds(value)]
        if min(ends, default=0) < limit.min or max(ends, default=0) > limit.max:
            return None
    return Tensor.from_sizes(result, dtype)


def _cast(old: str, new: str) -> Callable[[Any], Any] | None:
    if old == "float32":
        return None if new == "bool" else lambda value: _rounded(value, truncated)
    return {"float32": _as_float, "bool": _is_true}.get(new, lambda value: value)


def _operands(operands: Sequence[Tensor]) -> list[np.ndarray] | None:
    if all(x.sizes is None for x in operands):
        return None
    arrays = [array for x in operands if (array := elements(x)) is not None]
    return arrays if len(arrays) == len(operands) else None


def on_device(value: Any, dtype: str) -> ir.Expr:
    """One element, as a kernel computes it."""
    if isinstance(value, Ratio):
        return on_device(value.above, dtype) / on_device(value.below, dtype)
    if not isinstance(value, Size):
        return tirx.const(value, dtype)
    if max(map(abs, sizes.bounds(value))) >> 31:
        value.__index__()  # A launch's arguments have 32 bits.
    return as_dimension(value).astype(dtype)
