"""Bringing an operator's expression to the types that kernels compute in.

TVM indexes with int64, which phones emulate slowly, so arithmetic on indices becomes int32 while
int64 data stays as it is. Half-precision values become float32. Every choice becomes a `Select`.
Arithmetic on integer data wraps, and never traps.
"""

from collections.abc import Mapping

from tvm import ir, tirx

from flashmem_tvm.ir import arithmetic
from flashmem_tvm.ir.expr import cast, dtype_of, load, loads_in

_BINARY = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod),
    *(tirx.Min, tirx.Max, tirx.And, tirx.Or, tirx.LShift, tirx.RShift),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
    *(tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE),
)


class UnsupportedTir(Exception):
    """TIR that is not made of maps and reductions; the caller knows which operator to name."""


def compute_dtype(dtype: str) -> str:
    if dtype in arithmetic.HALF_TYPES:
        return "float32"
    if dtype.startswith("float") and dtype != "float32":
        raise UnsupportedTir(f"it computes in {dtype}")
    return dtype


def narrow(expr: ir.Expr, values: Mapping[ir.Var, ir.Expr], is_index: bool = False) -> ir.Expr:
    """`values` replaces the variables of `expr`. An int64 result may come back as int32."""

    def visit(*parts: ir.Expr) -> list[ir.Expr]:
        results = [narrow(part, values, is_index) for part in parts]
        if any(dtype_of(result) == "int64" for result in results):
            return [
                cast(result, "int64") if dtype_of(part) == "int64" else result
                for part, result in zip(parts, results, strict=True)
            ]
        return results

    dtype = compute_dtype(dtype_of(expr))
    if is_index and dtype == "int64":
        dtype = "int32"
    if isinstance(expr, ir.Var):
        if expr not in values:
            raise UnsupportedTir("one of its sizes is known only at run time")
        return values[expr]
    if isinstance(expr, tirx.IntImm):
        if dtype_of(expr) == "int64":
            # Larger constants are data, or bounds whose sums would overflow.
            dtype = "int32" if abs(expr.value) < 1 << 30 else "int64"
        return tirx.IntImm(dtype, expr.value)
    if isinstance(expr, tirx.FloatImm):
        return tirx.FloatImm(dtype, expr.value)
    if isinstance(expr, ir.TensorLoad):
        indices = [cast(narrow(index, values, is_index=True), "int32") for index in expr.indices]
        return cast(load(expr.source, indices), dtype)
    if arithmetic.is_rounding(expr):
        return arithmetic.rounding(cast(visit(expr.value.value)[0], dtype), dtype_of(expr.value))
    if isinstance(expr, tirx.Cast):
        return cast(visit(expr.value)[0], dtype)
    if isinstance(expr, _BINARY):
        is_integer_data = "int" in dtype and not is_index and bool(loads_in(expr))
        if is_integer_data and isinstance(expr, arithmetic.WRAPPING):
            return arithmetic.wrapping(type(expr), *visit(expr.a, expr.b))
        if is_integer_data and isinstance(expr, arithmetic.DIVIDING):
            return arithmetic.dividing(type(expr), *visit(expr.a, expr.b))
        return type(expr)(*visit(expr.a, expr.b))
    if isinstance(expr, tirx.Not | tirx.BitwiseNot):
        return type(expr)(*visit(expr.a))
    if isinstance(expr, tirx.Select):
        return tirx.Select(*visit(expr.condition, expr.true_value, expr.false_value))
    if isinstance(expr, tirx.Let):
        return narrow(expr.body, {**values, expr.var: visit(expr.value)[0]}, is_index)
    if isinstance(expr, ir.Call):
        arguments = visit(*expr.args)
        if expr.op.name.endswith(".if_then_else"):
            return tirx.Select(*arguments)
        if expr.op.name.endswith(".likely"):
            return arguments[0]
        return tirx.call_intrin(dtype, expr.op.name, *arguments)
    raise UnsupportedTir(f"it uses {type(expr).__name__}")
