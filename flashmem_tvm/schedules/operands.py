"""Decoding: an operand's elements, as arithmetic on the buffers that store it.

Codes are taken apart in float32, since an image is read as floats and a phone may flush or
normalise a float whose bits are reinterpreted.
"""

from collections.abc import Sequence

from tvm import ir, tirx

from flashmem_tvm.ir.expr import cast, load, map_loads, shape_of
from flashmem_tvm.ir.kernel import LANES, Kernel
from flashmem_tvm.ir.operands import Operand, Storage


def decoded(kernel: Kernel, expr: ir.Expr) -> ir.Expr:
    """One of the kernel's expressions, with loads from its inputs alone."""
    operands = {each.elements: each for each in kernel.operands}

    def element(at: ir.TensorLoad) -> ir.Expr:
        if (operand := operands.get(at.source)) is None:
            return at
        value, codes = stored(kernel, operand, at.indices), operand.codes
        if codes is None:
            return value
        scale, zero = scale_and_zero(kernel, operand, at.indices)
        return (value - zero) * scale

    return map_loads(expr, element) if operands else expr


def stored(kernel: Kernel, operand: Operand, at: Sequence[ir.Expr]) -> ir.Expr:
    """An element's value or its code, as float32."""
    assert operand.storage is not None
    (b, k, n), (_, rows, columns) = at, shape_of(operand.elements)
    is_packed = operand.codes is not None and operand.codes.bits == 4
    row = (b * rows + k) // 2 if is_packed else b * rows + k
    if operand.storage is Storage.TEXTURE:
        place = [row // LANES * (columns // LANES) + n // LANES, row % LANES, n % LANES]
    else:
        place = [row * columns + n]
    value = cast(load(kernel.inputs[operand.position], place), "float32")
    if not is_packed:
        return value
    high = tirx.floor(value * tirx.const(1 / 16, "float32"))
    return tirx.Select(k % 2 < 1, value - high * tirx.const(16, "float32"), high)


def scale_and_zero(
    kernel: Kernel, operand: Operand, at: Sequence[ir.Expr]
) -> tuple[ir.Expr, ir.Expr]:
    codes = operand.codes
    assert codes is not None
    (b, k, n), (batches, _, columns) = at, shape_of(operand.elements)
    groups = shape_of(kernel.inputs[codes.scales])[0] // (batches * columns)
    index = b * (groups * columns) + (k // codes.group * columns if groups > 1 else 0) + n

    def read(position: int) -> ir.Expr:
        return cast(load(kernel.inputs[position], [index]), "float32")

    zero = tirx.const(codes.zero, "float32") if codes.zeros is None else read(codes.zeros)
    return read(codes.scales), zero
