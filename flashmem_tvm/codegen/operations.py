"""Rewriting the operations that no GPU API has in terms of those that every one has."""

import functools
import operator
from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import function_of, intrinsic_of
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.expr import dtype_of

# What a printer must spell, each with the meaning that C gives its name.
FUNCTIONS = frozenset(
    (
        *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt", "erf"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("floor", "ceil", "trunc", "nearbyint", "fabs", "fmod", "fma", "copysign", "nextafter"),
        *("isnan", "isinf", "isfinite", "popcount", "clz", "reinterpret"),
    )
)
# Values that cost nothing to spell again, and so need no variable.
SIMPLE = (ir.Var, tirx.IntImm, tirx.FloatImm, tirx.Shuffle)
_EXPANSION = "default.FLegalize"


def lower_operations(node: tirx.Stmt | ir.Expr) -> tirx.Stmt | ir.Expr:
    """Leaves no floored division, minima and maxima only of integers, and only `FUNCTIONS`."""
    rewrites = [
        ((tirx.FloorDiv, tirx.FloorMod), _floored),
        ((tirx.Min, tirx.Max), _extreme),
        (ir.Call, _call),
    ]
    return tvm_ffi.structural_map(node, rewrites)


def _named(value: ir.Expr, use: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """`use(value)`, with `value` computed once."""
    if isinstance(value, SIMPLE):
        return use(value)
    variable = ir.Var("v", value.ty)
    return tirx.Let(variable, value, use(variable))


def _floored(node: ir.Expr) -> ir.Expr:
    is_quotient, dtype = isinstance(node, tirx.FloorDiv), dtype_of(node)
    if isinstance(node.b, tirx.IntImm) and (by := int(node.b.value)) > 0 and by.bit_count() == 1:
        if is_quotient:
            return tirx.RShift(node.a, tirx.IntImm(dtype, by.bit_length() - 1))
        return tirx.BitwiseAnd(node.a, tirx.IntImm(dtype, by - 1))
    if not dtype.startswith("int"):
        return (tirx.Div if is_quotient else tirx.Mod)(node.a, node.b)
    zero, one = tirx.IntImm(dtype, 0), tirx.IntImm(dtype, 1)

    def corrected(a: ir.Expr, b: ir.Expr, rest: ir.Expr) -> ir.Expr:
        is_short = tirx.all(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, b), zero))
        if is_quotient:
            return tirx.Sub(tirx.Div(a, b), tirx.Select(is_short, one, zero))
        return tirx.Add(rest, tirx.Select(is_short, b, zero))

    def divided(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return _named(tirx.Mod(a, b), functools.partial(corrected, a, b))

    return _named(node.a, lambda a: _named(node.b, functools.partial(divided, a)))


def _extreme(node: ir.Expr) -> ir.Expr:
    is_least = isinstance(node, tirx.Min)
    if dtype_of(node) == "bool":
        return (tirx.And if is_least else tirx.Or)(node.a, node.b)
    if not dtype_of(node).startswith("float"):
        return node

    def chosen(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return tirx.Select(tirx.Or((tirx.LT if is_least else tirx.GT)(a, b), tirx.NE(a, a)), a, b)

    return _named(node.a, lambda a: _named(node.b, functools.partial(chosen, a)))


def _call(call: ir.Call) -> ir.Expr:
    if intrinsic_of(call) is not None:
        return call
    match function_of(call), list(call.args):
        case "pow", [base, tirx.FloatImm(value=2 | 3 as power)]:
            return _named(base, lambda each: functools.reduce(operator.mul, [each] * int(power)))
        case "round", [value]:  # TVM's rounds ties to even.
            return tirx.call_intrin(dtype_of(call), "tirx.nearbyint", value)
        case "ldexp", [value, exponent]:
            return value * tirx.exp2(exponent.astype(dtype_of(value)))
        case "if_then_else", arguments:
            return tirx.Select(*arguments)
        case name, _ if name in FUNCTIONS:
            return call
    if (expand := call.op.get_attr(_EXPANSION)) is None:
        raise Error(
            f"the model calls {call.op.name}, which has no kernel; compute it outside the model"
        )
    return lower_operations(expand(call))
