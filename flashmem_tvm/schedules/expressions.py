"""The integers, floats and quads that rules and recipes compute with."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir.expr import dtype_of
from flashmem_tvm.ir.kernel import LANES

Index: TypeAlias = ir.Expr | int
QUAD, HALF_QUAD, WORDS = f"float32x{LANES}", f"float16x{LANES}", f"uint32x{LANES}"


def integer(value: Index) -> ir.Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def real(value: float) -> ir.Expr:
    return tirx.const(float(np.float32(value)), "float32")


def word(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")


def div(a: Index, b: Index) -> ir.Expr:
    """Neither is negative."""
    if isinstance(b, int) and b.bit_count() == 1:
        return integer(a) >> b.bit_length() - 1
    return tirx.truncdiv(integer(a), integer(b))


def mod(a: Index, b: Index) -> ir.Expr:
    """Neither is negative."""
    if isinstance(b, int) and b.bit_count() == 1:
        return integer(a) & b - 1 if b > 1 else integer(0)
    return tirx.truncmod(integer(a), integer(b))


def least(a: Index, b: Index) -> ir.Expr:
    return tirx.min(integer(a), integer(b))


def most(a: Index, b: Index) -> ir.Expr:
    return tirx.max(integer(a), integer(b))


def lanes(vector: ir.Expr) -> list[ir.Expr]:
    count = int(dtype_of(vector).partition("x")[2])
    return [tirx.Shuffle([vector], [lane]) for lane in range(count)]


def vector(values: Sequence[ir.Expr]) -> ir.Expr:
    return Intrinsic.VECTOR(f"{dtype_of(values[0])}x{len(values)}", *values)


def spread(value: ir.Expr | float) -> ir.Expr:
    return tirx.Broadcast(real(value) if isinstance(value, int | float) else value, LANES)


def bits_as(dtype: str, value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(dtype, value)


def total(values: Iterable[ir.Expr]) -> ir.Expr:
    """From the left, so that each product can join the sum in one instruction."""
    return functools.reduce(operator.add, values)


def largest(values: Iterable[ir.Expr]) -> ir.Expr:
    """Of floats or of quads. It passes over NaN."""
    return functools.reduce(lambda a, b: Intrinsic.LARGER(dtype_of(a), a, b), values)


def dot(a: ir.Expr, b: ir.Expr, *start: ir.Expr) -> ir.Expr:
    return total((*start, *map(operator.mul, lanes(a), lanes(b))))
