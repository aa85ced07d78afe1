"""Resizing where a run chooses the sizes, so that the kernel works out each tap itself."""

import functools
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import tirx

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.operators.node import Node, from_front, replaced
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, NotFixed

_MAX_DENOMINATOR = 1 << 12
# PyTorch's nearest resizes multiply where ONNX divides, which breaks ties another way.
TORCH_OFFSETS = {"torch_nearest": 0.0, "torch_nearest_exact": 0.5}


@dataclass(frozen=True)
class _Axis:
    """Each result is `scale`, or else `resized / size`, times as wide as each source."""

    position: int
    size: Extent
    resized: Extent
    scale: float | None


def resize_live(node: Node, mode: str, transform: str, is_old: bool) -> Tensor:
    if transform == "tf_crop_and_resize" or node.attrs.get("antialias"):
        raise NotFixed("cropping and antialias need fixed sizes; give the input one shape")
    x = node[0]
    for axis in _axes(node, is_old):
        node.builder.require(sizes.less(0, axis.size), "an empty axis cannot be resized")
        taps = functools.partial(_taps, node, axis, mode, transform, is_old)

        def element(index: Any, data: Any, at: int = axis.position, taps: Any = taps) -> Any:
            terms = (
                data(*replaced(index, at, place)) * weight
                if weight is not None
                else data(*replaced(index, at, place))
                for place, weight in taps(index[at])
            )
            return functools.reduce(operator.add, terms)

        x = node.builder.compute(
            "resize", replaced(x.shape, axis.position, axis.resized), element, x
        )
    return x


def _axes(node: Node, is_old: bool) -> list[_Axis]:
    x = node[0]
    positions = [from_front(axis, x.rank) for axis in node.attrs.get("axes", range(x.rank))]
    old = [x.shape[position] for position in positions]
    if scales := node.numbers(1 if is_old else 2, "scales"):
        real, pairs = scale_type(node), zip(old, scales, strict=True)
        resized = node.sizes(3, "sizes") or [_scaled(size, scale, real) for size, scale in pairs]
    else:
        node.choice("keep_aspect_ratio_policy", "stretch")
        resized, scales = node.required_sizes(3, "sizes"), [None] * len(old)
    axes = (_Axis(*column) for column in zip(positions, old, resized, scales, strict=True))
    return [axis for axis in axes if axis.resized != axis.size or axis.scale not in (None, 1)]


def scale_type(node: Node) -> Any:
    """PyTorch's scales are float64, and so is their product with a size."""
    scales = node.optional(2)
    return np.float64 if scales is not None and scales.dtype == "float64" else np.float32


def _scaled(size: Extent, scale: float, real: Any) -> Extent:
    """The `real` product, rounded down, as a fraction that agrees with it over the whole range."""
    ratio, (low, high) = Fraction(scale).limit_denominator(_MAX_DENOMINATOR), sizes.bounds(size)
    limits.check_table("Resize", high - low)
    every = np.arange(max(low, 0), high + 1)
    products = (every.astype(real) * real(scale)).astype(np.int64)
    if low == high:
        return int(products[0])
    if (products != every * ratio.numerator // ratio.denominator).any():
        raise NotFixed(f"a scale of {scale} needs a fixed size; give the input one shape")
    return size * ratio.numerator // ratio.denominator


def _float(size: Extent) -> Any:
    return as_dimension(size).astype("float32")


def quotient(a: Any, b: Any) -> Any:
    """Corrected by its remainder: a GPU's division is loose, and ties must fall as on a CPU."""
    rough = a / b
    return rough + tirx.call_intrin("float32", "tirx.fma", -rough, b, a) / b


def _source(axis: _Axis, transform: str, position: Any) -> Any:
    at, size, resized = position.astype("float32"), _float(axis.size), _float(axis.resized)
    scale = quotient(resized, size) if axis.scale is None else tirx.const(axis.scale, "float32")
    if transform in TORCH_OFFSETS:
        step = (
            quotient(size, resized) if axis.scale is None else tirx.const(1 / axis.scale, "float32")
        )
        return (at + TORCH_OFFSETS[transform]) * step
    match transform:
        case "asymmetric":
            return quotient(at, scale)
        case "tf_half_pixel_for_nn":
            return quotient(at + 0.5, scale)
        case "align_corners":
            return quotient(at * (size - 1), _float(sizes.maximum(axis.resized - 1, 1)))
    centred = quotient(at + 0.5, scale) - 0.5
    if transform == "half_pixel_symmetric":
        return size / 2 * (1 - resized / (scale * size)) + centred
    if transform == "pytorch_half_pixel":
        return centred * _float(sizes.less(1, axis.resized))
    return centred


def _taps(
    node: Node, axis: _Axis, mode: str, transform: str, is_old: bool, position: Any
) -> list[tuple[Any, Any]]:
    """The place and weight of each tap of one result."""

    def inside(place: Any) -> Any:
        return tirx.max(tirx.min(place.astype("int64"), as_dimension(axis.size - 1)), 0)

    source = _source(axis, transform, position)
    if mode == "nearest":
        roundings = {
            "round_prefer_floor": tirx.ceil(source - 0.5),
            "round_prefer_ceil": tirx.floor(source + 0.5),
            "floor": tirx.floor(source),
            "ceil": tirx.ceil(source),
        }
        old = "ceil" if (axis.scale or 1) < 1 else "floor"
        return [
            (inside(roundings[old if is_old else node.choice("nearest_mode", *roundings)]), None)
        ]
    base = tirx.floor(source)
    rest = source - base
    if mode == "linear":
        return [(inside(base), 1 - rest), (inside(base + 1), rest)]
    places = [base + step for step in range(-1, 3)]
    weights = cubic_taps(rest, node.attrs["cubic_coeff_a"])
    if node.attrs.get("exclude_outside"):
        exist = (tirx.all(place >= 0, place < _float(axis.size)) for place in places)
        weights = [w * e.astype("float32") for w, e in zip(weights, exist, strict=True)]
        weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
    return list(zip(map(inside, places), weights, strict=True))


def cubic_taps(rest: Any, slope: float) -> list[Any]:
    """The weights of four neighbours, at a place that lies `rest` beyond the second."""
    distances = (1 + rest, rest, 1 - rest, 2 - rest)
    return [cubic_weights(each, slope)[at in (0, 3)] for at, each in enumerate(distances)]


def cubic_weights(distance: Any, slope: float) -> tuple[Any, Any]:
    """Keys' cubic kernel at `distance`: its piece for 0 to 1, and its piece for 1 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * slope
