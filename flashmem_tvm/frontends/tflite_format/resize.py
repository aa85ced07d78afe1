"""TFLite's resizes. The nearest pixel is found with the very arithmetic that LiteRT uses."""

from typing import Any

import numpy as np
from tvm import tirx

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.operators.gather import take_known
from flashmem_tvm.frontends.operators.node import replaced
from flashmem_tvm.frontends.operators.resize_live import quotient
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, is_fixed

_FRACTION = 1 << 16


def _resized(call: Call, x: Tensor, **attributes: str) -> Tensor:
    return call.onnx(
        "Resize", x, None, None, call.required_sizes(1, "size"), axes=[1, 2], **attributes
    )


@translates("RESIZE_BILINEAR")
def _bilinear(call: Call) -> Tensor:
    b, transform = call.builder, "half_pixel" if call.option("HalfPixelCenters") else "asymmetric"
    result = _resized(
        call,
        b.cast(call[0], "float32"),
        mode="linear",
        coordinate_transformation_mode="align_corners"
        if call.option("AlignCorners")
        else transform,
    )
    if call[0].dtype == "float32":
        return result
    return b.cast(call.onnx("Floor", b.add(result, 0.5)), call[0].dtype)


@translates("RESIZE_NEAREST_NEIGHBOR")
def _nearest(call: Call) -> Tensor:
    b, x = call.builder, call[0]
    axes = list(zip((1, 2), x.shape[1:3], call.required_sizes(1, "size"), strict=True))
    for _, size, resized in axes:
        b.require(sizes.less(0, size) * sizes.less(0, resized), "an image cannot be empty")
    if is_fixed((*x.shape, *(resized for _, _, resized in axes))) and all(
        np.array_equal(_sources(call, size, resized), np.arange(size).repeat(resized // size))
        for _, size, resized in axes
    ):
        return _resized(
            call,
            x,
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    for axis, size, resized in axes:
        if is_fixed((size, resized)):
            x = take_known(b, x, _sources(call, size, resized), axis)
        else:
            x = _nearest_live(call, x, axis, resized)
    return x


def _is_fixed_point(call: Call) -> bool:
    is_plain = not call.option("AlignCorners") and not call.option("HalfPixelCenters")
    return is_plain and call.result_type in ("int8", "uint8")


def _ratio(call: Call, size: Extent, resized: Extent) -> tuple[Extent, Extent]:
    corner = sizes.less(1, resized) if call.option("AlignCorners") else 0
    return size - corner, resized - corner


def _sources(call: Call, size: int, resized: int) -> np.ndarray:
    limits.check_table(call.op, max(size, resized))
    at = np.arange(resized)
    if _is_fixed_point(call):
        places = at * (size * _FRACTION // resized + 1) // _FRACTION
    else:
        above, below = (np.float32(int(part)) for part in _ratio(call, size, resized))
        centres = at.astype(np.float32) + np.float32(call.option("HalfPixelCenters") / 2)
        halves = (centres * (above / below) * 2).astype(np.int64)
        places = (halves + call.option("AlignCorners")) // 2
    return np.minimum(places, size - 1)


def _nearest_live(call: Call, x: Tensor, axis: int, resized: Extent) -> Tensor:
    """`_sources`, in a kernel."""
    size = x.shape[axis]
    step = size * _FRACTION // resized + 1

    def source(at: Any) -> Any:
        if _is_fixed_point(call):
            return at * as_dimension(step) // _FRACTION
        above, below = (as_dimension(n).astype("float32") for n in _ratio(call, size, resized))
        doubled = (2 * at + int(call.option("HalfPixelCenters"))).astype("float32")
        halves = (doubled * quotient(above, below)).astype("int64")
        return (halves + int(call.option("AlignCorners"))) // 2

    def element(index: Any, data: Any) -> Any:
        place = tirx.max(tirx.min(source(index[axis]), as_dimension(size - 1)), 0)
        return data(*replaced(index, axis, place))

    return call.builder.compute("resize", replaced(x.shape, axis, resized), element, x)
