"""Decoding: an operand's elements, as arithmetic on the buffers that store it.

An image of codes is read as floats, and a phone may flush or normalise a float whose bits are
reinterpreted. So codes are taken apart by value, unless they lie in an image of integers, as
bfloat16 does.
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
    (b, k, n), (batches, rows, columns) = at, shape_of(operand.elements)
    buffer, row = kernel.inputs[operand.position], b * rows + k

    def read(row: ir.Expr) -> ir.Expr:
        if operand.storage is Storage.BUFFER:
            return load(buffer, [row * columns + n])
        return load(
            buffer, [row // LANES * (columns // LANES) + n // LANES, row % LANES, n % LANES]
        )

    if str(buffer.dtype) == "uint32" and operand.codes is not None:
        return cast(
            read(row // 8) >> cast(k % 8 * 4, "uint32") & tirx.const(15, "uint32"), "float32"
        )
    if str(buffer.dtype) == "uint32":
        pair, half = read(row // 2), tirx.const(16, "uint32")
        value = tirx.Select(k % 2 < 1, pair << half, pair & tirx.const(0xFFFF0000, "uint32"))
        return tirx.reinterpret("float32", value)
    if operand.codes is None or operand.codes.bits == 8:
        return cast(read(row), "float32")
    pair = cast(read(row // 2), "float32")
    odd = tirx.floor(pair * tirx.const(1 / 16, "float32"))
    low = tirx.Select(k % 2 < 1, pair - odd * tirx.const(16, "float32"), odd)
    if not (bits := operand.codes.bits - 4):
        return low
    count = 8 // bits
    byte = cast(cast(read(batches * rows // 2 + row // count), "float32"), "int32")
    high = byte >> k % count * bits & (1 << bits) - 1
    return cast(high, "float32") * tirx.const(16, "float32") + low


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
