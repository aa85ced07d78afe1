"""Pooling regions of an image whose corners a run gives."""

import itertools
from typing import Any

from tvm import relax, te, tirx

from flashmem_tvm.frontends.builder import reduction_axis
from flashmem_tvm.frontends.operators.gather import positions
from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, bound

op = relax.op


@converts("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    b, x, ratio = node.builder, node[0], node.attrs["sampling_ratio"]
    cells, is_max = (
        (node.attrs["output_width"], node.attrs["output_height"]),
        node.choice("mode", "avg", "max") == "max",
    )
    is_centred = node.attrs.get("coordinate_transformation_mode") == "half_pixel"
    corners = b.subtract(b.multiply(node[1], node.attrs["spatial_scale"]), 0.5 * is_centred)
    starts, ends = (b.slice(corners, {1: range(at, at + 2)}) for at in (0, 2))
    spans = b.subtract(ends, starts)
    spans = b.divide(
        spans if is_centred else b.apply(op.maximum, spans, 1), Tensor.from_array(cells, "float32")
    )
    counts, most = b.full(spans.shape, ratio, "float32"), [ratio, ratio]
    if ratio <= 0:  # A cell then has a sample for each pixel.
        counts = b.apply(op.ceil, spans)
        most = [ceil_div(2 * bound(size), n) for size, n in zip(x.shape[:1:-1], cells, strict=True)]
        if b.is_in_region:
            raise Unsupported("in a branch or a loop it needs a sampling_ratio above 0")
        excess = b.apply(
            op.max, b.subtract(counts, Tensor.from_array(most, "float32")), axis=[0, 1]
        )
        message = (
            f"a region of {b.place} is over twice the size of its image; clip the regions first"
        )
        b.guard(message, b.apply(op.greater, excess, 0))

    def pooled(at: Any, data: Any, images: Any, start: Any, span: Any, count: Any) -> Any:
        ks, taps, is_sample = [reduction_axis(n) for n in most], [], []
        for axis, k in enumerate(ks):
            step, own = k.var.astype("float32"), count(at[0], axis)
            cell = at[3 - axis].astype("float32") + (step + 0.5) / tirx.max(own, 1.0)
            taps.append(_taps(start(at[0], axis) + cell * span(at[0], axis), x.shape[3 - axis]))
            is_sample.append(step < own)
        a, c, d, e = (
            data(images(at[0]), at[1], row, column) * (across * down)
            for (column, across), (row, down) in itertools.product(*taps)
        )
        if is_max:
            value = tirx.max(tirx.max(a, c), tirx.max(d, e))
            return te.max(
                tirx.Select(tirx.all(*is_sample), value, tirx.min_value("float32")), axis=ks
            )
        share = (a + c + d + e) / (count(at[0], 0) * count(at[0], 1))
        return te.sum(tirx.Select(tirx.all(*is_sample), share, tirx.const(0, "float32")), axis=ks)

    shape = corners.shape[0], x.shape[1], *cells[::-1]
    images = b.fit(positions(b, node[2], x.shape[0]), {0: shape[0]})
    y = b.compute("roi_align", shape, pooled, x, images, starts, spans, counts)
    if not is_max:
        return y
    has_samples = b.apply(op.greater, b.apply(op.min, counts, axis=1), 0)
    return b.apply(op.where, b.reshape(has_samples, (shape[0], 1, 1, 1)), y, 0)


def _taps(place: Any, size: Extent) -> list[tuple[Any, Any]]:
    """The index and weight of two neighbours. A place more than a pixel outside has no weight."""
    last = as_dimension(size - 1).astype("int32")
    is_near = tirx.all(place >= -1.0, place <= last.astype("float32") + 1.0).astype("float32")
    place = tirx.min(tirx.max(place, 0.0), last.astype("float32"))
    low, rest = tirx.max(tirx.min(place.astype("int32"), last), 0), place - tirx.floor(place)
    return [(low, (1.0 - rest) * is_near), (tirx.min(low + 1, last), rest * is_near)]
