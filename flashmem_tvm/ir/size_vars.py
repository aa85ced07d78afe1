"""Sizes inside TVM's IR, where each distinct `Size` is one variable that stands for it everywhere.

TVM then has nothing to prove about shapes but that a variable is itself. In a kernel, these are the
free variables, and each becomes an argument of its launches.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.sizes import Extent, NotFixed, Size

_SIZES: dict[ir.Var, Size] = {}


def truncated(a: Extent, b: Extent) -> Extent:
    """The quotient, rounded towards 0."""
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


OPERATIONS: dict[type, Callable[[Any, Any], Extent]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: sizes.minimum,
    tirx.Max: sizes.maximum,
}
_ON_SIZES = OPERATIONS | {
    tirx.Div: truncated,
    tirx.Mod: lambda a, b: a - truncated(a, b) * b,
    tirx.LT: sizes.less,
    tirx.GT: lambda a, b: sizes.less(b, a),
    tirx.LE: lambda a, b: 1 - sizes.less(b, a),
    tirx.GE: lambda a, b: 1 - sizes.less(a, b),
    tirx.EQ: sizes.equal,
    tirx.NE: lambda a, b: 1 - sizes.equal(a, b),
    tirx.And: operator.mul,
    tirx.Or: sizes.maximum,
}


@functools.cache
def variable_for(size: Size, dtype: str = "int32") -> ir.Var:
    """Relax's shapes are int64, and kernels index with int32."""
    variable = ir.Var("size", dtype)
    _SIZES[variable] = size
    return variable


def size_of(variable: ir.Var) -> Size | None:
    return _SIZES.get(variable)


def sizes_in(node: Any) -> dict[ir.Var, Size]:
    """The size variables of an expression or a statement, in order of first use."""
    found: list[ir.Var] = []
    if _SIZES:
        tvm_ffi.structural_walk(node, [(ir.Var, found.append)])
    return {variable: _SIZES[variable] for variable in found if variable in _SIZES}


def as_dimension(size: Extent) -> ir.Expr:
    """For a shape in Relax or TE, or for arithmetic with TE's indices."""
    return variable_for(size, "int64") if isinstance(size, Size) else tirx.const(int(size), "int64")


def as_dimensions(shape: Iterable[Extent]) -> list[ir.Expr]:
    return list(map(as_dimension, shape))


def as_factor(size: Extent) -> ir.Expr:
    """For a kernel. A constant factor stays visible, so that alignment can be proved."""
    if not isinstance(size, Size):
        return tirx.const(int(size), "int32")
    content = math.gcd(*size.terms.values()) * (-1 if sizes.bound(size) <= 0 else 1)
    variable = variable_for(size // content)  # type: ignore[arg-type]
    return variable if content == 1 else variable * content


def read_size(expr: ir.Expr, known: Mapping[ir.Var, Extent] | None = None) -> Extent:
    """An expression on size variables and `known` ones. Raises `NotFixed` for any other."""
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if isinstance(expr, ir.Var) and (size := (known or {}).get(expr, size_of(expr))) is not None:
        return size
    if type(expr) in _ON_SIZES:
        return _ON_SIZES[type(expr)](read_size(expr.a, known), read_size(expr.b, known))
    if isinstance(expr, tirx.Cast) and "int" in str(expr.ty.dtype):
        return read_size(expr.value, known)
    if isinstance(expr, tirx.Not):
        return 1 - read_size(expr.a, known)
    if isinstance(expr, tirx.Select):
        parts = (expr.condition, expr.true_value, expr.false_value)
        return sizes.choose(*(read_size(each, known) for each in parts))
    if isinstance(expr, ir.Call) and expr.op.name.endswith(".if_then_else"):
        return sizes.choose(*(read_size(each, known) for each in expr.args))
    raise NotFixed(f"the size {expr} has no bound; give its input a shape or a range")
