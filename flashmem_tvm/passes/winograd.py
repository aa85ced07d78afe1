"""Compute a 3 x 3 convolution by Winograd's method: 16 products for 2 x 2 results, and not 36.

Its weight grows by 16 / 9 and the tensors inside it are four times as large, so whether that wins
depends on the device, the flash and the budget. The tuner finds out.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm import ir, te, tirx

from flashmem_tvm.ir.calls import live_shape, operator_of, tensor_dtype
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.sizes import bound_shape, is_fixed
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body, Weights

_SIDE = 4  # of a patch of the input, which gives 2 x 2 results
_SPREAD_TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
# With fewer channels on either side, the transforms cost more than the products save.
_MIN_CHANNELS = 16


@dataclass(frozen=True)
class Convolutions:
    """Those whose sizes are `chosen` are rewritten. `offered` gets the work of all that can be."""

    chosen: Collection[str] = ()
    offered: Counter[str] = field(default_factory=Counter)


def Winograd(weights: Weights, convolutions: Convolutions) -> tvm.transform.Pass:
    @tvm.transform.module_pass(opt_level=0, name="flashmem.Winograd")
    def winograd(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        spread: dict[ir.Expr, ir.Var] = {}
        for variable, value in body:
            if (sizes := _sizes(body, value)) is not None:
                name = "x".join(map(str, sizes))
                convolutions.offered[name] += math.prod(sizes)
                if name in convolutions.chosen:
                    if (kernel := value.args[1]) not in spread:
                        spread[kernel] = _spread(body, kernel, value.attrs.kernel_layout)
                    body.replace(variable, _convolved(body, value, spread[kernel]))
                    continue
            body.keep(variable, value)
        return body.finish()

    return winograd


def _sizes(body: Body, call: ir.Expr) -> tuple[int, ...] | None:
    """The results' batch, height, width and channels, and the input's channels."""
    if operator_of(call) != "nn.conv2d" or (kernel := body.weight(call.args[1])) is None:
        return None
    attrs, shape = call.attrs, live_shape(call)
    steps = [int(each) for each in (*attrs.strides, *attrs.dilation, attrs.groups)]
    taps = dict(zip(attrs.kernel_layout, kernel.shape, strict=True))
    if set(steps) != {1} or (taps["H"], taps["W"]) != (3, 3) or not is_fixed(shape):
        return None
    is_float = tensor_dtype(call) == tensor_dtype(call.args[0]) == "float32"
    if kernel.codes or not is_float or min(taps["I"], taps["O"]) < _MIN_CHANNELS:
        return None
    own = dict(zip(attrs.out_layout, bound_shape(shape), strict=True))
    return *(own[letter] for letter in "NHWC"), taps["I"]


def _spread(body: Body, parameter: ir.Expr, layout: str) -> ir.Var:
    """A matrix for each place in a patch."""
    kernel = body.weight(parameter)
    assert kernel is not None
    shape = _SIDE**2, *(kernel.shape[layout.index(letter)] for letter in "IO")

    def read() -> np.ndarray:
        taps, matrix = kernel.read().astype(np.float32), _SPREAD_TAPS
        return np.einsum(f"yH,xW,{layout}->yxIO", matrix, matrix, taps, optimize=True).reshape(
            shape
        )

    return body.add_weight(Weight(kernel.name, shape, "float32", read))


def _signed(is_added: ir.Expr, value: ir.Expr) -> ir.Expr:
    return tirx.Select(is_added, value, -value)


def _convolved(body: Body, call: ir.Call, matrices: ir.Var) -> ir.Var:
    attrs, shape = call.attrs, bound_shape(live_shape(call))
    given = dict(zip(attrs.data_layout, bound_shape(live_shape(call.args[0])), strict=True))
    made = dict(zip(attrs.out_layout, shape, strict=True))
    patches = made["N"], ceil_div(made["H"], 2), ceil_div(made["W"], 2)

    def gather(x: te.Tensor) -> te.Tensor:
        def pixel(n: ir.Expr, c: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
            at = {
                "N": n,
                "C": c,
                "H": row - int(attrs.padding[0]),
                "W": column - int(attrs.padding[1]),
            }
            inside = (test for e in "HW" for test in (at[e] >= 0, at[e] < given[e]))
            value = x(*(at[letter] for letter in attrs.data_layout))
            return tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, x.dtype))

        def element(place: ir.Var, n: ir.Var, y: ir.Var, z: ir.Var, c: ir.Var) -> ir.Expr:
            # Along each axis the four places have d0 - d2, d1 + d2, d2 - d1 and d1 - d3.
            down, across = place // _SIDE, place % _SIDE
            rows, columns = (
                (2 * start + i - i // 3 * 2, 2 * start + 2 - i // 2 + i // 3 * 2)
                for start, i in ((y, down), (z, across))
            )
            first, second = (
                pixel(n, c, row, columns[0])
                + _signed(across.equal(1), pixel(n, c, row, columns[1]))
                for row in rows
            )
            return first + _signed(down.equal(1), second)

        return te.compute((_SIDE**2, *patches, given["C"]), element, "patches")

    def multiply(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        c = te.reduce_axis((0, given["C"]), "channel")

        def element(place: ir.Var, n: ir.Var, y: ir.Var, z: ir.Var, out: ir.Var) -> ir.Expr:
            return te.sum(x(place, n, y, z, c) * w(place, c, out), c)

        return te.compute((_SIDE**2, *patches, made["C"]), element, "products")

    def combine(products: te.Tensor) -> te.Tensor:
        def element(*indices: ir.Var) -> ir.Expr:
            # Along each axis the two results are m0 + m1 + m2 and m1 - m2 - m3.
            at = dict(zip(attrs.out_layout, indices, strict=True))
            down, across = at["H"] % 2, at["W"] % 2

            def joined(parity: ir.Expr, terms: list[ir.Expr]) -> ir.Expr:
                return terms[0] + _signed(parity < 1, terms[1] + terms[2])

            def term(i: int, j: int) -> ir.Expr:
                place = (down + i) * _SIDE + across + j
                return products(place, at["N"], at["H"] // 2, at["W"] // 2, at["C"])

            return joined(down, [joined(across, [term(i, j) for j in range(3)]) for i in range(3)])

        return te.compute(shape, element, "convolution")

    return body.emit_te(
        combine, body.emit_te(multiply, body.emit_te(gather, call.args[0]), matrices)
    )
