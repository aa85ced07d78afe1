"""Scans, sorts and compaction along the last axis, whose work is about in proportion to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from flashmem_tvm.frontends.builder import Builder, reduction_axis
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.graph import READ_BACK, ReadBack
from flashmem_tvm.ir.ordering import Collect, MergeRuns
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, bound

op = relax.op
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="prod")
# Up to this length, one kernel that compares every position with every other is the quickest.
SHORT = 256
_BLOCK = 16
_INT32 = np.iinfo("int32")


def as_rows(b: Builder, x: Tensor, axis: int) -> Tensor:
    """A matrix with a row for each line along `axis`."""
    others = [at for at in range(x.rank) if at != axis]
    rows = sizes.product(x.shape[at] for at in others)
    return b.reshape(b.transpose(x, [*others, axis]), (rows, x.shape[axis]))


def from_rows(b: Builder, rows: Tensor, shape: Sequence[Extent], axis: int) -> Tensor:
    """The reverse of `as_rows`, for a tensor that had this shape but along `axis`."""
    x, last = b.reshape(rows, (*shape[:axis], *shape[axis + 1 :], rows.shape[1])), len(shape) - 1
    return b.transpose(x, [*range(axis), last, *range(axis, last)])


def scan(b: Builder, x: Tensor, is_exclusive: bool = False, multiplies: bool = False) -> Tensor:
    """Within each block, and then over the blocks' totals."""
    (rows, length), (reduce, neutral) = x.shape, (PRODUCT, 1) if multiplies else (te.sum, 0)
    block = _BLOCK if bound(length) > SHORT else max(bound(length), 1)

    def between(data: Any, row: Any, first: Any, end: Any) -> Any:
        k = reduction_axis(block)
        value = data(row, tirx.min(first + k.var, as_dimension(length - 1)))
        return reduce(tirx.Select(first + k.var < end, value, tirx.const(neutral, x.dtype)), axis=k)

    def running(at: Any, data: Any) -> Any:
        return between(data, at[0], at[1] // block * block, at[1] + (1 - is_exclusive))

    def total(at: Any, data: Any) -> Any:
        return between(data, at[0], at[1] * block, as_dimension(length))

    within = b.compute("cumulative", x.shape, running, x)
    if bound(length) <= SHORT:
        return within
    totals = b.compute("block_totals", (rows, ceil_div(length, block)), total, x)
    starts = scan(b, totals, True, multiplies)
    spread = b.view("block_starts", starts, x.shape, lambda at: (at[0], at[1] // block))
    return b.multiply(spread, within) if multiplies else b.add(spread, within)


def take_along(b: Builder, x: Tensor, places: Tensor) -> Tensor:
    """The `places` must exist."""
    return b.compute("gather", places.shape, lambda at, data, p: data(at[0], p(*at)), x, places)


def sorting_order(
    b: Builder, x: Tensor, is_descending: bool = False, count: Extent | None = None
) -> Tensor:
    """The first `count` positions of a stable sort, as int32. NaN is above every number."""
    *lower, highest = (b.apply(op.subtract, -1, e) if is_descending else e for e in _keys(b, x))
    order = None
    for keys, kept in (*((each, None) for each in lower), (highest, count)):
        entries = sorted_entries(b, keys if order is None else take_along(b, keys, order), kept)
        places = b.select(entries, 2, 1)
        order = places if order is None else take_along(b, order, places)
    assert order is not None
    return order


def _keys(b: Builder, x: Tensor) -> list[Tensor]:
    """int32 that sort as the values do, the least significant first."""

    def of_float(value: Any) -> Any:
        bits, top = tirx.reinterpret("int32", value), tirx.const(_INT32.max, "int32")
        size = bits & top
        return tirx.Select(tirx.isnan(value), top, tirx.Select(bits < 0, -size, size))

    def word(shift: int, is_signed: bool) -> Tensor:
        def own(value: Any) -> Any:
            bits = (value >> tirx.const(shift, x.dtype)).astype("int32")
            return bits if is_signed else bits ^ tirx.const(_INT32.min, "int32")

        return b.map("key", own, x)

    if x.dtype == "float32":
        return [b.map("key", of_float, x)]
    if x.dtype.endswith("64"):
        return [word(0, False), word(32, x.dtype == "int64")]
    return [word(0, False) if x.dtype == "uint32" else b.cast(x, "int32")]


def as_entries(b: Builder, keys: Tensor) -> Tensor:
    def entry(at: Any, data: Any) -> Any:
        return tirx.Select(at[2] < 1, data(*at[:2]), at[1].astype("int32"))

    return b.compute("entries", (*keys.shape, 2), entry, keys)


def sorted_entries(b: Builder, keys: Tensor, count: Extent | None = None) -> Tensor:
    """[rows, count, 2]. Runs double in length, and none keeps more than `count` entries."""
    (rows, length), entries = keys.shape, as_entries(b, keys)
    count = length if count is None else count
    if keys.size == 0 or count == 0:
        return Tensor.empty((rows, count, 2), "int32")
    span, width = 1, 1
    while span < bound(length):
        merged, runs = min(2 * span, bound(count)), ceil_div(length, span)
        live = {"rows": rows, "length": length, "runs": runs, "span": span, "width": width}
        live |= {"merged": merged, "steps": width.bit_length()}
        shape = (rows, ceil_div(runs, 2) * merged, 2)
        entries = b.launch(MergeRuns(), {"x": entries}, "y", shape, live, dtype="int32")
        span, width = 2 * span, merged
    return b.view("first_entries", entries, (rows, count, 2), lambda at: at)


def last_positions(b: Builder, entries: Tensor, keys: Extent) -> Tensor:
    """[rows, keys]: the position in each key's last entry, or -1."""
    return collect(b, Collect(), {"x": entries}, (entries.shape[0], keys))


def collect(
    b: Builder, kernel: Collect, operands: dict[str, Tensor], shape: tuple[Extent, Extent]
) -> Tensor:
    own, length, _ = operands["x"].shape
    live = {"rows": shape[0], "keys": shape[1], "length": length}
    live |= {"steps": bound(length).bit_length(), "x_stride": 0 if own == 1 else 2 * length}
    return b.launch(kernel, operands, "y", shape, live, dtype=kernel.dtype)


def where_true(b: Builder, flags: Tensor, count: Extent | None = None) -> Tensor:
    """The positions of the true elements, as an int32 vector. The run waits for their number.

    With a `count` it does not wait, and gives that many, with -1 after the last.
    """
    if flags.size == 0:
        return b.full((count or 0,), -1, "int32")
    ones = b.reshape(b.cast(flags, "int32"), (1, flags.size))
    found = b.apply(op.sum, ones, axis=1)
    entries = as_entries(b, scan(b, ones, is_exclusive=True))
    if count is None:
        variable = b.new_variable("count", 0, bound(flags.size))
        b.emit_control(READ_BACK, ReadBack(variable), [found])
        return b.reshape(last_positions(b, entries, sizes.of(variable)), (sizes.of(variable),))
    exists = b.apply(op.less, b.arange(count, "int32"), found)
    return b.apply(op.where, exists, b.reshape(last_positions(b, entries, count), (count,)), -1)


def reversed_rows(b: Builder, x: Tensor) -> Tensor:
    return b.slice(x, {1: Span.backwards(x.shape[1])})
