"""What happens to a product's sums before they are stored."""

import math
from collections.abc import Sequence

from tvm import ir, tirx

from flashmem_tvm.ir.declared import Activation, Clamp, Product
from flashmem_tvm.schedules.expressions import Index, div, lanes, real, vector
from flashmem_tvm.schedules.writer import Writer


def activated(x: ir.Expr, activation: Activation) -> ir.Expr:
    one = real(1)
    match activation:
        case Activation.SIGMOID:
            return one / (one + tirx.exp(-x))
        case Activation.SILU:
            return x / (one + tirx.exp(-x))
        case Activation.GELU:
            return real(0.5) * x * (one + tirx.erf(x * real(math.sqrt(0.5))))
        case Activation.GELU_TANH:
            inner = real(math.sqrt(2 / math.pi)) * (x + real(0.044715) * x * x * x)
            return real(0.5) * x * (one + tirx.tanh(inner))
        case Activation.RELU:
            return tirx.max(x, real(0))
        case Activation.RELU_SQUARED:
            return tirx.max(x, real(0)) * x


def clamped(gate: ir.Expr, up: ir.Expr, clamp: Clamp) -> ir.Expr:
    limit = real(clamp.limit)
    gate, up = tirx.min(gate, limit), tirx.max(tirx.min(up, limit), -limit)
    return gate * activated(gate * real(clamp.slope), Activation.SIGMOID) * (up + real(1))


def capped(x: ir.Expr, cap: float | None) -> ir.Expr:
    return x if cap is None else tirx.tanh(x * real(1 / cap)) * real(cap)


def finish(
    w: Writer,
    kernel: Product,
    token: Index,
    row: ir.Expr,
    sums: Sequence[ir.Expr],
    member: Index = 0,
) -> None:
    """Stores the results of 1, 2 or 4 neighbouring rows of the tile, from an aligned `row` on."""
    at = w.let(div(w.size("first") + row, len(sums)), "at")

    def plus(values: Sequence[ir.Expr], name: str, token: Index) -> list[ir.Expr]:
        memory, count = w.memory(name), len(values)
        loaded = memory.load(memory.row(token, count) + at, count)
        others = lanes(loaded) if count > 1 else [loaded]
        return [w.let(value + other) for value, other in zip(values, others, strict=True)]

    values = plus(sums, "bias", member) if kernel.has_bias else list(map(w.let, sums))
    values, factors = (values[::2], values[1::2]) if kernel.is_gated else (values, [])
    if kernel.clamp is not None:
        values = [clamped(*pair, kernel.clamp) for pair in zip(values, factors, strict=True)]
        factors = []
    elif kernel.activation is not None:
        values = [activated(value, kernel.activation) for value in values]
    if factors:
        values = [value * factor for value, factor in zip(values, factors, strict=True)]
    values = [capped(value * real(kernel.scale), kernel.soft_cap) for value in values]
    if kernel.has_residual:
        values = plus(values, "residual", token)
    y = w.memory("y")
    y.store(y.row(token, len(values)) + at, vector(values) if len(values) > 1 else values[0])
