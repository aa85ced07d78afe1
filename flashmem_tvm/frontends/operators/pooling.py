"""Pooling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from flashmem_tvm.frontends.builder import Builder, reduction_axis
from flashmem_tvm.frontends.operators.convolution import Window, slide, window_attributes, windows
from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Size, is_fixed, less

op = relax.op


def _pool_windows(node: Node) -> tuple[list[Window], list[Window]]:
    """The windows as written, and with `ceil_mode` expressed as more padding at the far end."""
    written = windows(node, node[0].shape[2:], node.attrs["kernel_shape"])
    if not 1 <= len(written) <= 3:
        raise Unsupported(f"{len(written)} spatial axes are not supported, only 1 to 3")
    if not node.attrs.get("ceil_mode") or node.attrs.get("auto_pad", "").startswith("SAME"):
        return written, written
    extended = []
    for axis in written:
        last = -(-(axis.before + axis.size + axis.after - axis.span) // axis.stride) * axis.stride
        last -= axis.stride * (1 - less(last, axis.before + axis.size))
        after = last + axis.span - axis.before - axis.size
        extended.append(replace(axis, after=after if isinstance(after, Size) else max(after, 0)))
    return written, extended


def _average(b: Builder, x: Tensor, axes: Sequence[Window], count_padding: bool) -> Tensor:
    x, axes = slide(b, x, 2, axes)
    return b.apply(
        (op.nn.avg_pool1d, op.nn.avg_pool2d, op.nn.avg_pool3d)[len(axes) - 1],
        x,
        pool_size=[axis.kernel for axis in axes],
        count_include_pad=count_padding,
        **window_attributes(axes),
    )


@converts("AveragePool")
def _average_pool(node: Node) -> Tensor:
    b, (written, axes) = node.builder, _pool_windows(node)
    count_padding = bool(node.attrs.get("count_include_pad"))
    is_plain = all(axis.dilation == 1 and is_fixed((axis.before, axis.after)) for axis in axes)
    if is_plain and (written == axes or not count_padding):
        return _average(b, node[0], axes, count_padding)
    if count_padding and written != axes and any(axis.dilation > 1 for axis in axes):
        raise Unsupported(
            "dilations with ceil_mode and count_include_pad are not supported, as ONNX and "
            "onnxruntime disagree on their meaning"
        )
    # Here Relax would count the wrong elements, so divide by the full window and correct that.
    result = _average(b, node[0], axes, True)
    if not is_fixed(node[0].shape[2:]):
        ends = [(axis.before, axis.after) if count_padding else (0, 0) for axis in written]
        spread = [
            replace(axis, size=axis.size + a + z, before=axis.before - a, after=axis.after - z)
            for axis, (a, z) in zip(axes, ends, strict=True)
        ]
        ones = b.full((1, 1, *(axis.size for axis in spread)), 1, "float32")
        return b.divide(result, _average(b, ones, spread, True))
    shares = []
    for axis, count in zip(written, result.shape[2:], strict=True):
        starts = np.arange(count) * axis.stride - axis.before
        taps = starts[:, None] + np.arange(axis.kernel) * axis.dilation
        counted = (
            taps < axis.size + axis.after if count_padding else (taps >= 0) & (taps < axis.size)
        )
        shares.append(counted.mean(axis=1))
    return b.divide(
        result, Tensor.from_array(functools.reduce(np.multiply.outer, shares), "float32")
    )


@converts("LpPool")
def _lp_pool(node: Node) -> Tensor:
    b, (_, axes), power = node.builder, _pool_windows(node), node.attrs["p"]
    mean = _average(b, b.apply(op.power, b.apply(op.abs, node[0]), power), axes, True)
    return b.apply(op.power, b.multiply(mean, math.prod(axis.kernel for axis in axes)), 1 / power)


def lowest(dtype: str) -> float:
    return -math.inf if dtype == "float32" else np.iinfo(dtype).min


@converts("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    _, axes = _pool_windows(node)
    x, bare = slide(node.builder, node[0], 2, axes, lowest(node[0].dtype))
    result = node.builder.apply(
        (op.nn.max_pool1d, op.nn.max_pool2d, op.nn.max_pool3d)[len(axes) - 1],
        x,
        pool_size=[axis.kernel for axis in axes],
        **window_attributes(bare),
    )
    return [result] if node.output_count == 1 else [result, _maximum_places(node, axes, result)]


def _maximum_places(node: Node, axes: Sequence[Window], maxima: Tensor) -> Tensor:
    b, x = node.builder, node[0]
    sizes, plane = x.shape[2:], math.prod(x.shape[2:])

    def first_place(index: Any, data: Any, best: Any) -> Any:
        taps = [reduction_axis(axis.kernel) for axis in axes]
        place, inside, clamped = tirx.const(0, "int64"), [], []
        for axis, out, tap in zip(axes, index[2:], taps, strict=True):
            at = out * axis.stride + tap.var * axis.dilation - as_dimension(axis.before)
            place = place * as_dimension(axis.size) + at
            inside += [at >= 0, at < as_dimension(axis.size)]
            clamped.append(tirx.max(tirx.min(at, as_dimension(axis.size - 1)), 0))
        value = data(*index[:2], *clamped)
        found = tirx.all(*inside, tirx.any(value >= best(*index), tirx.isnan(value)))
        return te.min(tirx.Select(found, place, as_dimension(plane - 1)), axis=taps)

    places = b.compute("max_place", maxima.shape, first_place, x, maxima)
    if node.attrs["storage_order"]:
        row_major, places = places, Tensor.from_array(0, "int64")
        for i, size in enumerate(sizes):
            at = b.apply(op.floor_mod, b.divide(row_major, math.prod(sizes[i + 1 :])), size)
            places = b.add(places, b.multiply(at, math.prod(sizes[:i])))
    planes = b.reshape(b.arange(math.prod(x.shape[:2])), (*x.shape[:2], *[1] * len(axes)))
    return b.add(places, b.multiply(planes, plane))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    operator = op.mean if node.op == "GlobalAveragePool" else op.max
    return node.builder.apply(operator, node[0], axis=list(range(2, node[0].rank)), keepdims=True)


@converts("GlobalLpPool")
def _global_lp_pool(node: Node) -> Tensor:
    b, power = node.builder, node.attrs["p"]
    powers = b.apply(op.power, b.apply(op.abs, node[0]), power)
    total = b.apply(op.sum, powers, axis=list(range(2, node[0].rank)), keepdims=True)
    return b.apply(op.power, total, 1 / power)
