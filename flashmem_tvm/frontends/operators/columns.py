"""Col2Im, which adds the columns of an unfolded image back into their places."""

import math
from typing import Any

from tvm import te, tirx

from flashmem_tvm.frontends.builder import reduction_axis
from flashmem_tvm.frontends.operators.convolution import explicit_windows
from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import product


@converts("Col2Im")
def _col2im(node: Node) -> Tensor:
    """Each pixel sums the taps that reach it, so no two threads write to one place."""
    b, image, block = node.builder, node.required_sizes(1, "image"), node.required(2, "block")
    if node[0].dtype == "bool":
        raise Unsupported("type bool is not supported")
    axes, (batch, rows, _) = explicit_windows(node, image, block), node[0].shape
    for axis in axes:
        axis.require_room(b)
    counts, channels = [axis.count for axis in axes], rows // math.prod(block)
    x = b.fit(node[0], {1: channels * math.prod(block), 2: product(counts)})

    def pixel(index: Any, data: Any) -> Any:
        taps, places, hits = [reduction_axis(size) for size in block], [], []
        for axis, at, tap in zip(axes, index[2:], taps, strict=True):
            start = at + axis.before - tap.var * axis.dilation
            place, last = tirx.max(start, 0) // axis.stride, as_dimension(axis.count - 1)
            places.append(tirx.min(place, last))
            hits.append(tirx.EQ(places[-1] * axis.stride, start))
        value = data(*index[:2], *(tap.var for tap in taps), *places)
        return te.sum(tirx.Select(tirx.all(*hits), value, tirx.const(0, x.dtype)), axis=taps)

    columns = b.reshape(x, (batch, channels, *block, *counts))
    return b.compute("col2im", (batch, channels, *image), pixel, columns)
