"""Quantised operators. Their weights stay compressed, and the arithmetic is float32."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from tvm import relax

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.convolution import add_bias, convolve
from flashmem_tvm.frontends.operators.gather import take
from flashmem_tvm.frontends.operators.node import MICROSOFT, Node, along, converts, numpy_type
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported, compute_type, require_device_type
from flashmem_tvm.ir.weights import Codes, Weight

op = relax.op
_CODE_TYPES = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
_ONE = Tensor.from_array(1, "float32")


def _coded(
    name: str,
    shape: tuple[int, ...],
    bits: int,
    values: Callable[[], np.ndarray],
    scale: Callable[[], np.ndarray],
    zero: Callable[[], np.ndarray],
) -> Tensor:
    def full(read: Callable[[], np.ndarray]) -> Weight:
        return Weight(
            name, shape, "float32", lambda: np.broadcast_to(np.asarray(read(), np.float32), shape)
        )

    codes = Codes(bits, Weight(name, shape, "uint8", values), full(scale), full(zero))
    return Tensor.from_weight(Weight.from_codes(name, codes))


def dequantise(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 0, block: int = 0
) -> Tensor:
    """(x - zero) * scale. The two hold one value, or one for each position or block of `axis`."""
    parts = (scale, zero or Tensor.from_array(0, "int32"))
    scale, zero = (_aligned(b, part, x, axis, block) for part in parts)
    return _dequantised(b, x, scale, zero, axis, block)


def _dequantised(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int
) -> Tensor:
    if x in b.lookups and all(part.is_constant and part.size == 1 for part in (scale, zero)):
        # Quantisers gather the codes first. Only a table of real values can be read by row.
        table, indices, gathered_axis = b.lookups[x]
        return take(b, dequantise(b, table, scale, zero), indices, gathered_axis)
    if x.weight is not None and x.dtype in _CODE_TYPES and scale.is_constant and zero.is_constant:
        info = ml_dtypes.iinfo(x.dtype)

        def spread(part: Tensor) -> np.ndarray:
            values = part.array().astype(np.float32)
            if block and part.size > 1:
                return values.take(np.arange(x.shape[axis]) // block, axis)
            return values

        def values() -> np.ndarray:
            stored = x.array().astype(np.int8 if info.min else np.uint8, copy=False).view(np.uint8)
            return stored + np.uint8(-int(info.min)) if info.min else stored

        return _coded(
            x.weight.name,
            x.shape,
            max(info.bits, 4),
            values,
            lambda: spread(scale),
            lambda: spread(zero) - int(info.min),
        )
    scale, zero = (_unblocked(b, b.cast(part, "float32"), x, axis, block) for part in (scale, zero))
    centred = b.cast(x, "float32")
    if not zero.is_small or zero.array().any():
        centred = b.subtract(centred, zero)
    return centred if scale is _ONE else b.multiply(centred, scale)


def quantise(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int = 0,
    block: int = 0,
    shift_first: bool = False,
) -> Tensor:
    """The result has the type of `zero`, which is added after rounding unless `shift_first`."""
    require_device_type(dtype := zero.dtype)
    scale, zero = (
        _unblocked(b, b.cast(_aligned(b, part, x, axis, block), "float32"), x, axis, block)
        for part in (scale, zero)
    )
    steps = b.divide(b.cast(x, "float32"), scale)
    steps = (
        b.apply(op.round, b.add(steps, zero))
        if shift_first
        else b.add(b.apply(op.round, steps), zero)
    )
    return b.cast(b.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _aligned(b: Builder, part: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """A scale or zero point with axes that line up with those of `x`."""
    if part.size == 1:
        return b.reshape(part, ())
    if part.rank == 1 and not block:
        part = b.reshape(part, along(axis % x.rank, x.rank))
    sizes = [-(-n // block) if block and i == axis % x.rank else n for i, n in enumerate(x.shape)]
    if b.broadcast_shapes(part.shape, sizes) != tuple(sizes):
        raise Unsupported(f"scales of shape {part.shape} do not fit data of shape {x.shape}")
    return part


def _unblocked(b: Builder, part: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    if not block or part.size == 1:
        return part
    repeated = b.apply(op.repeat, part, repeats=block, axis=axis)
    return b.slice(repeated, {axis % x.rank: Span(0, x.shape[axis])})


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def _dequantize_linear(node: Node) -> Tensor:
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    return dequantise(node.builder, node[0], node[1], node.optional(2), axis, block)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def _quantize_linear(node: Node) -> Tensor:
    declared = node.attrs.get("output_dtype")
    dtype = compute_type(numpy_type(declared).name) if declared else "uint8"
    zero = node.optional(2) or Tensor.from_array(0, dtype)
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    return quantise(node.builder, node[0], node[1], zero, axis, block)


def _whole(b: Builder, x: Tensor) -> Tensor:
    return b.cast(b.apply(op.round, x), "int32")


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    b = node.builder
    left = dequantise(b, node[0], _ONE, node.optional(2), -2)
    right = dequantise(b, node[1], _ONE, node.optional(3), -1)
    return _whole(b, b.apply(op.matmul, left, right))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    b = node.builder
    x, kernel = (dequantise(b, node[i], _ONE, node.optional(2 + i)) for i in (0, 1))
    return _whole(b, convolve(node, x, kernel))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Tensor:
    b = node.builder
    left = dequantise(b, node[0], node[1], node[2], -2)
    right = dequantise(b, node[3], node[4], node[5], -1)
    return quantise(b, b.apply(op.matmul, left, right), node[6], node[7], -2)


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Tensor:
    b, bias = node.builder, node.optional(8)
    x, kernel = (dequantise(b, node[i], node[i + 1], node[i + 2]) for i in (0, 3))
    bias = bias and b.multiply(b.cast(bias, "float32"), b.multiply(node[1], node[4]))
    return quantise(b, add_bias(node, convolve(node, x, kernel), bias), node[6], node[7])


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """The codes in each byte, from its low bits up, along a new last axis."""
    return packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(node: Node) -> Tensor:
    b, (packed, scales), zeros, bias = (
        node.builder,
        (node[1], node[2]),
        node.optional(3),
        node.optional(5),
    )
    depth, columns, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    bits, blocks = node.choice("bits", 4, 8, 2), math.ceil(depth / block)
    if node.optional(4) is not None:
        raise Unsupported("g_idx is not supported")
    if packed.weight is None or not scales.is_constant or (zeros and not zeros.is_constant):
        raise Unsupported("its weights, scales and zero points must be constants")
    packs_zeros = zeros is not None and zeros.dtype == "uint8"
    expected = (
        (packed, blocks * block * bits // 8),
        (scales, blocks),
        (zeros or scales, math.ceil(blocks * bits / 8) if packs_zeros else blocks),
    )
    if any(part.size != columns * row for part, row in expected):
        raise Unsupported(f"its operands do not fit K={depth}, N={columns} and block_size={block}")

    def spread(per_block: np.ndarray) -> np.ndarray:
        rows = per_block.reshape(columns, -1)[:, :blocks].astype(np.float32)
        return rows.repeat(block, axis=1)[:, :depth].T

    def zero() -> np.ndarray:
        if zeros is None:
            return np.asarray(1 << bits - 1)
        return spread(unpacked(zeros.array(), bits) if packs_zeros else zeros.array())

    weight = _coded(
        packed.weight.name,
        (depth, columns),
        max(bits, 4),
        lambda: unpacked(packed.array(), bits).reshape(columns, -1)[:, :depth].T,
        lambda: spread(scales.array()),
        zero,
    )
    product = b.apply(op.matmul, node[0], weight)
    return product if bias is None else b.add(product, bias)
