"""Operators that move elements to places that follow from constants and sizes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.gather import take_known
from flashmem_tvm.frontends.operators.node import Node, Value, converts, from_front, replaced
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, Size, equal, is_fixed, less, maximum, minimum


@converts("Identity")
def _identity(node: Node) -> Sequence[Value]:
    return node.inputs


@converts("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    training = node.numbers(2, "training_mode") or [False]
    if training[0] and node.numbers(1, "ratio") != [0]:
        raise Unsupported("training mode is random, and is not supported")
    return [node[0], node.builder.full(node[0].shape, True)]


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x, shape = node[0], node.required_sizes(1, "shape")
    if not node.attrs.get("allowzero"):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return node.builder.reshape(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node[0].shape, node.attrs["axis"]
    return node.builder.reshape(node[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.numbers(1, "axes")
    if not axes:
        for size in x.shape:
            if isinstance(size, Size):
                cause = f"the size {size} must not be 1, which would change the number of axes"
                node.builder.require(1 - equal(size, 1), cause)
        return node.builder.reshape(x, (size for size in x.shape if size != 1))
    dropped = {from_front(axis, x.rank) for axis in axes}
    x = node.builder.fit(x, dict.fromkeys(dropped, 1))
    return node.builder.reshape(
        x, (size for axis, size in enumerate(x.shape) if axis not in dropped)
    )


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node[0].shape), node.required(1, "axes")
    for axis in sorted(from_front(axis, node[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return node.builder.reshape(node[0], shape)


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    rank = node[0].rank
    order = node.attrs.get("perm", range(rank)[::-1])
    return node.builder.transpose(node[0], (from_front(axis, rank) for axis in order))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    b, shape = node.builder, node.required_sizes(1, "shape")
    limits.check_shape("the result of Expand", shape)
    return b.broadcast(node[0], b.broadcast_shapes(node[0].shape, shape))


@converts("Tile")
def _tile(node: Node) -> Tensor:
    b, x, repeats = node.builder, node[0], node.required_sizes(1, "repeats")
    if all(count == 1 for count in repeats):
        return node[0]
    limits.check_shape("the repeats of Tile", repeats)
    if is_fixed((*x.shape, *repeats)):
        return b.apply(relax.op.tile, x, repeats=repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = b.reshape(x, (size for _, own in pairs for size in (1, own)))
    return b.reshape(b.broadcast(spread, list(itertools.chain(*pairs))), map(math.prod, pairs))


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return node.builder.concat(node.tensors, node.axis(max(x.rank for x in node.tensors)))


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, axis, sizes = node[0], node.axis(), node.sizes(1, "split")
    if not sizes:
        count = node.attrs.get("num_outputs", node.output_count)
        limits.check_unrolling("Split", count)
        step = -(-x.shape[axis] // count)
        sizes = [Span.cut(x.shape[axis], i * step, (i + 1) * step).count for i in range(count)]
    return split(node.builder, x, axis, sizes)


def split(b: Builder, x: Tensor, axis: int, sizes: Sequence[Extent]) -> list[Tensor]:
    cause = f"sizes {list(sizes)} do not add up to {x.shape[axis]}"
    for condition in (equal(sum(sizes), x.shape[axis]), *(less(-1, size) for size in sizes)):
        b.require(condition, cause)
    starts = itertools.accumulate(sizes, initial=0)
    return [b.slice(x, {axis: Span(*each)}) for each in zip(starts, sizes, strict=False)]


@converts("Pad")
def _pad(node: Node) -> Tensor:
    b, x, pads = node.builder, node[0], node.required_sizes(1, "pads")
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap", "symmetric")
    axes = [from_front(axis, x.rank) for axis in node.numbers(3, "axes") or range(x.rank)]
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis]
        x = b.slice(x, {axis: Span.between(maximum(-before, 0), size - maximum(-after, 0))})
        # A negative pad that is longer than the data goes on to shorten the other side's.
        added = size + before + after - x.shape[axis]
        b.require(less(-1, added), f"pads {pads} remove more than all of shape {node[0].shape}")
        front = minimum(maximum(before, 0), added)
        widths[axis] = front, added - front
    padded = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    limits.check_shape("the result of Pad", padded)
    if mode == "constant":
        value = node.optional(2) or Tensor.from_array(node.attrs.get("value", 0), x.dtype)
        return pad_with(b, x, widths, value if value.size != 0 else Tensor.from_array(0, x.dtype))
    for axis, pair in enumerate(widths):
        if pair == (0, 0):
            continue
        if is_fixed((x.shape[axis], *pair)):
            limits.check_table("Pad", padded[axis])
            x = take_known(b, x, np.pad(np.arange(x.shape[axis]), np.array(pair), mode), axis)
        else:
            x = _repeated(b, x, axis, pair, mode)
    return x


def _repeated(b: Builder, x: Tensor, axis: int, pair: tuple[Extent, Extent], mode: str) -> Tensor:
    """Padding with the tensor's own elements, along an axis whose size a run chooses."""
    size = x.shape[axis]
    b.require(less(0, size), "an empty axis cannot be padded with its own elements")
    period = {"wrap": size, "symmetric": 2 * size}.get(mode, maximum(2 * size - 2, 1))

    def source(at: Any) -> Any:
        if mode == "edge":
            return tirx.max(tirx.min(at - as_dimension(pair[0]), as_dimension(size - 1)), 0)
        at = (at + as_dimension(-pair[0] % period)) % as_dimension(period)
        return (
            at if mode == "wrap" else tirx.min(at, as_dimension(period - (mode != "reflect")) - at)
        )

    shape = replaced(x.shape, axis, size + sum(pair))
    return b.compute("pad", shape, lambda i, t: t(*replaced(i, axis, source(i[axis]))), x)


def pad_with(
    b: Builder, x: Tensor, widths: Sequence[tuple[Extent, Extent]], value: Tensor
) -> Tensor:
    flat = [width for pair in widths for width in pair]
    if all(width == 0 for width in flat):
        return x
    if not is_fixed((*x.shape, *flat)) and x.size != 0:
        return _live_pad(b, x, widths, b.reshape(value, ()))
    if value.is_constant and x.dtype == "float32" and x.size != 0:
        return b.apply(relax.op.nn.pad, x, pad_width=flat, pad_value=value.array().item())
    # Relax's pad takes its value as a float attribute.
    value = b.reshape(value, ())
    for axis, pair in enumerate(widths):
        before, after = (b.broadcast(value, replaced(x.shape, axis, width)) for width in pair)
        x = b.concat([before, x, after], axis)
    return x


def _live_pad(
    b: Builder, x: Tensor, widths: Sequence[tuple[Extent, Extent]], value: Tensor
) -> Tensor:
    def element(index: Any, data: Any, filler: Any) -> Any:
        at = [i - as_dimension(before) for i, (before, _) in zip(index, widths, strict=True)]
        padded = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]
        inside = (tirx.all(at[axis] >= 0, at[axis] < data.shape[axis]) for axis in padded)
        return tirx.if_then_else(tirx.all(*inside), data(*at), filler())

    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    return b.compute("pad", shape, element, x, value)


@converts("Trilu")
def _trilu(node: Node) -> Tensor:
    b, x = node.builder, node[0]
    rows, columns = map(b.arange, x.shape[-2:])
    diagonal = b.subtract(columns, b.reshape(rows, (-1, 1)))
    limit = b.reshape(node.optional(1) or Tensor.from_array(0, "int64"), ())
    compare = relax.op.greater_equal if node.attrs["upper"] else relax.op.less_equal
    return b.apply(relax.op.where, b.apply(compare, diagonal, limit), x, 0)


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    b, block, (n, c, h, w) = node.builder, node.attrs["blocksize"], node[0].shape
    if node.choice("mode", "DCR", "CRD") == "DCR":
        x = b.transpose(b.reshape(node[0], (n, block, block, -1, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = b.transpose(b.reshape(node[0], (n, -1, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (n, c // block**2, h * block, w * block))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    b, block, (n, c, h, w) = node.builder, node.attrs["blocksize"], node[0].shape
    x = b.reshape(node[0], (n, c, h // block, block, w // block, block))
    order = (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return b.reshape(b.transpose(x, order), (n, -1, h // block, w // block))
