"""Slice, whose bounds may be constants, sizes, or values that a run computes."""

from dataclasses import replace
from typing import Any

from tvm import relax

from flashmem_tvm.frontends import control
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.node import Node, converts, from_front, replaced
from flashmem_tvm.frontends.positions import Positions
from flashmem_tvm.frontends.spans import Span, from_start
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent, bounds, is_at_most, maximum, minimum

op = relax.op


@converts("Slice")
def _slice(node: Node) -> Tensor:
    b, x, positions = node.builder, node[0], Positions(node.builder)
    starts, ends = (
        node.required(at, name) if node.optional(at) is None else positions.of(node[at])
        for at, name in ((1, "starts"), (2, "ends"))
    )
    axes = node.numbers(3, "axes") or range(len(starts))
    steps = node.numbers(4, "steps") or [1] * len(starts)
    if 0 in steps:
        raise Unsupported("its step is zero")

    def element(operand: int, number: int) -> Tensor:
        return b.select(b.reshape(node[operand], (-1,)), 0, number)

    spans = {}
    for number, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        size = x.shape[axis := from_front(axis, x.rank)]
        if positions.is_size(start) and positions.is_size(end):
            spans[axis] = _span(size, start, end, step)
            continue
        b.sizing_inputs.update(*map(b.inputs_behind, (node[1], node[2])))
        length = end - start
        is_told = positions.is_size(length) and step > 0 and bounds(length)[0] >= 0
        count = (length + step - 1) // step if is_told else size
        given = [positions.without_waiting(start), positions.without_waiting(end)]
        # A guard needs no wait for the device. A region has none, so there the start is read back.
        if None in given and is_told and is_at_most(length, size) and not b.is_in_region:
            x = _window(b, x, axis, element(1, number), length, step)
            continue
        first, last = (
            control.value_as_size(b, element(operand, number)) if known is None else known
            for operand, known in enumerate(given, 1)
        )
        span = _span(size, first, last, step)
        spans[axis] = replace(span, count=minimum(span.count, count))
    return b.slice(x, spans)


def _span(size: Extent, start: Extent, end: Extent, step: int) -> Span:
    # Unlike Python, ONNX moves a start before the first element onto it, even going backwards.
    return Span.cut(size, maximum(from_start(start, size), 0) if step < 0 else start, end, step)


def _window(b: Builder, x: Tensor, axis: int, start: Tensor, length: Extent, step: int) -> Tensor:
    """`x[start : start + length : step]` at its full size. A run fails if it would be shorter."""
    size, count = x.shape[axis], (length + step - 1) // step
    if count == 0:
        return Tensor.empty(replaced(x.shape, axis, 0), x.dtype)
    start, reach = b.cast(start, "int64"), (count - 1) * step + 1
    is_negative = b.apply(op.less, start, 0)
    first = b.apply(op.where, is_negative, b.add(start, size), start)
    # From a negative start, an end of 0 or more would count from the front.
    inside = b.clip(
        first, 0, b.apply(op.where, is_negative, *_sizes(size - length - 1, size - reach))
    )
    outside = b.apply(
        op.logical_or, b.apply(op.not_equal, inside, first), b.apply(op.less, first, 0)
    )
    message = (
        f"the {length} positions that {b.place} takes from a computed start pass an end of their "
        f"axis of {size}; give inputs that keep them inside it, or pad that axis in the model"
    )
    b.guard(message, outside)

    def taken(index: Any, data: Any, at: Any) -> Any:
        return data(*replaced(index, axis, at() + index[axis] * step))

    safe = b.apply(op.maximum, inside, 0)
    return b.compute("window", replaced(x.shape, axis, count), taken, x, safe)


def _sizes(*values: Extent) -> list[Tensor]:
    return [Tensor.from_sizes(value) for value in values]
