"""Sampling an image at places that are computed at run time."""

import functools
import itertools
import operator
from typing import Any

from tvm import tirx

from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.operators.resize_live import cubic_taps
from flashmem_tvm.frontends.tensor import Tensor, Unsupported


@converts("GridSample")
def _grid_sample(node: Node) -> Tensor:
    x, grid = node[0], node[1]
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix(
        "bi"
    )
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    aligned, sizes = bool(node.attrs["align_corners"]), tuple(map(int, x.shape[2:]))
    if x.dtype != "float32":
        raise Unsupported(f"type {x.dtype} is not supported")
    if grid.shape[0] != x.shape[0] or not grid.shape[-1] == grid.rank - 2 == len(sizes) <= 3:
        raise Unsupported(
            f"a grid of shape {grid.shape} on data of shape {x.shape} is not supported"
        )

    def sample(index: Any, data: Any, places: Any) -> Any:
        axes = [
            _taps(places(index[0], *index[2:], len(sizes) - 1 - axis), size, mode, padding, aligned)
            for axis, size in enumerate(sizes)
        ]
        terms = (
            functools.reduce(
                operator.mul,
                (weight for _, weight in taps),
                data(*index[:2], *(at for at, _ in taps)),
            )
            for taps in itertools.product(*axes)
        )
        return functools.reduce(operator.add, terms)

    return node.builder.compute("grid_sample", x.shape[:2] + grid.shape[1:-1], sample, x, grid)


def _taps(place: Any, size: int, mode: str, padding: str, aligned: bool) -> list[tuple[Any, Any]]:
    """Index and weight of each tap along one axis. `place` runs from -1 to 1 over the image."""
    low, span = (0.0, size - 1.0) if aligned else (-0.5, float(size))
    place = (place + 1) * (span / 2) + low

    def folded(at: Any) -> Any:
        if padding == "reflection" and span:
            period = 2 * span
            at = low + tirx.abs(at - low - tirx.floor((at - low) / period + 0.5) * period)
        return tirx.max(tirx.min(at, _float(size - 1)), _float(0))

    if padding != "zeros" and mode != "cubic":
        place = folded(place)
    base = tirx.floor(place)
    rest = place - base
    if mode == "nearest":
        taps = [(tirx.nearbyint(place), _float(1))]
    elif mode == "linear":
        taps = [(base, 1 - rest), (base + 1, rest)]
    else:
        taps = [(base + at, weight) for at, weight in enumerate(cubic_taps(rest, -0.75), -1)]
    if padding == "zeros":
        taps = [
            (at, tirx.Select(tirx.all(at >= 0, at <= size - 1), w, _float(0))) for at, w in taps
        ]
    # The second clamp keeps the read in bounds when the grid holds NaN.
    return [(tirx.max(tirx.min(folded(at).astype("int32"), size - 1), 0), w) for at, w in taps]


def _float(value: float) -> Any:
    return tirx.const(value, "float32")
