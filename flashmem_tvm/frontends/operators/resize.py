"""Resizing. Every mode is a few weighted taps along each axis, worked out at compile time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import relax

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.gather import take_known
from flashmem_tvm.frontends.operators.node import Node, along, converts, from_front
from flashmem_tvm.frontends.operators.resize_live import (
    TORCH_OFFSETS,
    cubic_weights,
    resize_live,
    scale_type,
)
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import is_fixed

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
    *TORCH_OFFSETS,
)
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One axis going from `size` to `resized`. `start` and `end` are the cropped fraction."""

    position: int
    size: int
    resized: int
    scale: float
    start: float = 0
    end: float = 1


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    b, x = node.builder, node[0]
    mode = node.choice("mode", "nearest", "linear", "cubic")
    is_old = node.op == "Upsample" or node.opset < 11
    transform = (
        "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    )
    if mode != "nearest" and x.dtype != "float32":
        raise Unsupported(f"mode {mode} on type {x.dtype} is not supported")
    if _is_live(node):
        return resize_live(node, mode, transform, is_old)
    axes = [
        axis
        for axis in _axes(node, is_old, transform == "tf_crop_and_resize")
        if (axis.resized, axis.scale, axis.start, axis.end) != (axis.size, 1, 0, 1)
    ]
    for axis in axes:
        limits.check_table(node.op, max(axis.resized, axis.size))
    if (whole := _as_relax_resize(node, axes, mode, transform, is_old)) is not None:
        return whole

    outside = []
    for axis in axes:
        sources = _sources(axis, transform)
        if mode == "nearest":
            x = take_known(b, x, _nearest(node, axis, sources, is_old), axis.position)
        else:
            x = _weighted(b, x, axis.position, *_taps(node, axis, sources, mode))
        if transform == "tf_crop_and_resize":
            beyond = (sources < 0) | (sources > axis.size - 1)
            outside.append(Tensor.from_array(beyond.reshape(along(axis.position, x.rank))))
    for beyond_axis in outside:
        x = b.apply(relax.op.where, beyond_axis, node.attrs["extrapolation_value"], x)
    return x


def _is_live(node: Node) -> bool:
    return not is_fixed(node[0].shape) or any(
        isinstance(x, Tensor) and x.sizes is not None for x in node.inputs
    )


def _axes(node: Node, is_old: bool, cropped: bool) -> list[_Axis]:
    x = node[0]
    positions = [from_front(axis, x.rank) for axis in node.attrs.get("axes", range(x.rank))]
    sizes = [x.shape[position] for position in positions]
    if scales := node.numbers(1 if is_old else 2, "scales"):
        real, pairs = scale_type(node), zip(scales, sizes, strict=True)
        resized = node.numbers(3, "sizes") or [int(real(s) * real(n)) for s, n in pairs]
    else:
        resized = node.required(3, "sizes")
        scales = [new / old for new, old in zip(resized, sizes, strict=True)]
        policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(scales)
            resized = [math.floor(scales[0] * size + 0.5) for size in sizes]
    if min(resized) < 1:
        raise Unsupported(f"a result with no elements (sizes {resized}) is not supported")
    count = len(positions)
    region = (node.numbers(1, "roi") if cropped else None) or [0] * count + [1] * count
    columns = zip(positions, sizes, resized, scales, region[:count], region[count:], strict=True)
    return [_Axis(*column) for column in columns]


def _sources(axis: _Axis, transform: str) -> np.ndarray:
    """Where each result lies in the input. In float32, so that ties fall as in onnxruntime."""
    at, scale = np.arange(axis.resized, dtype=np.float32), np.float32(axis.scale)
    last, steps = axis.size - 1, max(axis.resized - 1, 1)
    if transform in TORCH_OFFSETS:
        return (at + TORCH_OFFSETS[transform]) * np.float32(1 / axis.scale)
    match transform:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * last / steps
        case "tf_crop_and_resize" if axis.resized == 1:
            return at + (axis.start + axis.end) / 2 * last
        case "tf_crop_and_resize":
            return axis.start * last + at * (axis.end - axis.start) * last / steps
        case "pytorch_half_pixel" if axis.resized == 1:
            return at
        case "half_pixel_symmetric":
            shift = axis.size / 2 * (1 - axis.resized / (axis.scale * axis.size))
            return shift + (at + 0.5) / scale - 0.5
    return (at + 0.5) / scale - 0.5


def _nearest(node: Node, axis: _Axis, sources: np.ndarray, is_old: bool) -> np.ndarray:
    if is_old:
        rounding = "ceil" if axis.scale < 1 else "floor"
    else:
        rounding = node.choice("nearest_mode", *_ROUNDINGS)
    return np.clip(_ROUNDINGS[rounding](sources), 0, axis.size - 1).astype(np.int64)


def _taps(node: Node, axis: _Axis, sources: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Positions and weights, with a row for each result and a column for each tap."""
    squeeze = min(axis.scale, 1) if node.attrs.get("antialias") else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
    limits.check_unrolling(node.op, 2 * reach)
    places = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(places - sources[:, None].astype(np.float64)) * squeeze
    if mode == "cubic":
        near, far = cubic_weights(distance, node.attrs["cubic_coeff_a"])
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    else:
        weights = np.maximum(1 - distance, 0)
    if node.attrs.get("exclude_outside"):
        weights = weights * ((places >= 0) & (places < axis.size))
    total = weights.sum(axis=1, keepdims=True)
    return np.clip(places, 0, axis.size - 1), weights / np.where(total == 0, 1, total)


def _weighted(b: Builder, x: Tensor, axis: int, places: np.ndarray, weights: np.ndarray) -> Tensor:
    terms = [
        b.multiply(
            take_known(b, x, at, axis),
            Tensor.from_array(weight.reshape(along(axis, x.rank)), "float32"),
        )
        for at, weight in zip(places.T, weights.T, strict=True)
        if weight.any()
    ]
    return functools.reduce(b.add, terms)


def _as_relax_resize(
    node: Node, axes: list[_Axis], mode: str, transform: str, is_old: bool
) -> Tensor | None:
    """Relax's own operator, which can change layout, for the image resizes that it gets right."""
    x, positions = node[0], sorted(axis.position for axis in axes)
    if x.rank != 4 or x.dtype != "float32" or positions not in ([2, 3], [1, 2]):
        return None
    if any(axis.resized < 2 or abs(axis.scale * axis.size - axis.resized) > 1e-4 for axis in axes):
        return None
    if mode == "nearest":
        if transform == "tf_crop_and_resize" or not all(
            _repeats_elements(axis, _nearest(node, axis, _sources(axis, transform), is_old))
            for axis in axes
        ):
            return None
        mode, transform = "nearest_neighbor", "asymmetric"
    elif (
        mode == "cubic"
        or node.attrs.get("antialias")
        or transform not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ):
        return None
    return node.builder.apply(
        relax.op.image.resize2d,
        x,
        size=[axis.resized for axis in sorted(axes, key=lambda axis: axis.position)],
        layout="NCHW" if positions == [2, 3] else "NHWC",
        method=mode,
        coordinate_transformation_mode=transform.removeprefix("pytorch_"),
        rounding_method="floor",
    )


def _repeats_elements(axis: _Axis, places: np.ndarray) -> bool:
    return np.array_equal(places, np.arange(axis.size).repeat(axis.resized // axis.size))
