"""Arithmetic on a model's data, spelled so that no compiler may take it for anything else.

TVM and C reason about numbers as they do about indices, which never overflow and are never NaN.
"""

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.ir.expr import cast, dtype_of

HALF_TYPES = ("float16", "bfloat16")
WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift)
DIVIDING = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
# Below this a float16 is a multiple of the step, and from the overflow on it is infinite.
_HALF_NORMAL, _HALF_STEP, _HALF_OVERFLOW = 2.0**-14, 2.0**-24, 65520.0


def wrapping(operation: type, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """In unsigned numbers where a signed overflow would be undefined."""
    dtype = dtype_of(a)
    if dtype not in ("int32", "int64"):
        return operation(a, b)

    def unsigned(x: ir.Expr) -> ir.Expr:
        is_wrapped = isinstance(x, tirx.Cast) and dtype_of(x.value) == f"u{dtype}"
        return x.value if is_wrapped else cast(x, f"u{dtype}")

    return tirx.Cast(dtype, operation(unsigned(a), unsigned(b)))


def dividing(operation: type, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Of integers, and with no trap: a divisor of 0 gives 0, and the least number by -1 wraps."""
    dtype = dtype_of(a)
    traps = (0, -1) if dtype.startswith("int") else (0,)
    if isinstance(b, tirx.IntImm) and b.value not in traps:
        return operation(a, b)
    trapping = tirx.any(*(tirx.EQ(b, tirx.const(each, dtype)) for each in traps))
    safe = tirx.Select(trapping, tirx.const(1, dtype), b)
    if operation in (tirx.Mod, tirx.FloorMod):
        return operation(a, safe)
    # Both of those quotients are products.
    return wrapping(tirx.Mul, operation(a, safe), tirx.Select(trapping, b, tirx.const(1, dtype)))


def rounding(x: ir.Expr, half_type: str) -> ir.Expr:
    """The float32 `x`, rounded to a half type and widened again."""
    return tirx.Cast("float32", tirx.Cast(half_type, x))


def is_rounding(expr: ir.Expr) -> bool:
    return (
        isinstance(expr, tirx.Cast)
        and dtype_of(expr) == "float32"
        and isinstance(expr.value, tirx.Cast)
        and dtype_of(expr.value) in HALF_TYPES
    )


def rounded(x: ir.Expr, half_type: str) -> ir.Expr:
    """`rounding` for a device with no half types: to nearest, ties to even. It repeats `x`."""

    def number(value: float) -> ir.Expr:
        return tirx.const(value, "float32" if isinstance(value, float) else "uint32")

    dropped = 13 if half_type == "float16" else 16
    bits = tirx.call_intrin("uint32", "tirx.reinterpret", x)
    is_odd = tirx.BitwiseAnd(tirx.RShift(bits, number(dropped)), number(1))
    raised = tirx.Add(tirx.Add(bits, number((1 << dropped - 1) - 1)), is_odd)
    kept = tirx.BitwiseAnd(raised, number((1 << 32) - (1 << dropped)))
    result = tirx.call_intrin("float32", "tirx.reinterpret", kept)
    if half_type == "bfloat16":
        return tirx.Select(tirx.NE(x, x), x, result)
    size = tirx.call_intrin("float32", "tirx.fabs", x)
    steps = tirx.call_intrin("float32", "tirx.nearbyint", tirx.Mul(x, number(1 / _HALF_STEP)))
    result = tirx.Select(size < _HALF_NORMAL, tirx.Mul(steps, number(_HALF_STEP)), result)
    return tirx.Select(size < _HALF_OVERFLOW, result, tirx.Mul(x, number(np.inf)))
