"""ONNX's branches and loops.

A short loop of known length is unrolled, so that its steps fuse. So is a longer one whose body
needs constants: the step's number, say, or a sequence that it appends to.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence

from flashmem_tvm.frontends import control, limits
from flashmem_tvm.frontends.operators.node import Node, Value, converts, from_front
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent, NotFixed, Size


def _tensors(node: Node, values: Sequence[Value]) -> list[Tensor]:
    """Sequences and optionals exist only at compile time, so a run cannot choose among them."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len(tensors) != len(values):
        for operand in node.inputs[: 1 if node.op == "If" else 2]:
            if isinstance(operand, Tensor):
                node.known(operand, "condition or count (as a sequence or optional passes through)")
        raise Unsupported("a sequence or optional cannot pass through steps that a run decides")
    return tensors


@converts("If")
def _if(node: Node) -> Sequence[Value]:
    b, sides = node.builder, (node.attrs["then_branch"], node.attrs["else_branch"])
    condition = control.value_as_size(b, node[0])
    if not isinstance(condition, Size):
        return list(sides[not condition]())
    then, otherwise = (lambda side=side: _tensors(node, side()) for side in sides)
    return control.branch(b, condition, then, otherwise, b.inputs_behind(node[0]))


class _Undecided(Exception):
    """Unrolling has met a condition that only a run can decide, or has no step to give shapes."""


def _either(
    count: Extent | None,
    rolled: Callable[[], Sequence[Value]],
    unrolled: Callable[[], Sequence[Value]],
) -> Sequence[Value]:
    if isinstance(count, Size):
        return rolled()
    if count is not None and count > control.MAX_SHORT_STEPS:
        with contextlib.suppress(Unsupported, NotFixed):
            return rolled()
    try:
        return unrolled()
    except _Undecided:
        return rolled()


@converts("Loop")
def _loop(node: Node) -> Sequence[Value]:
    b, trips, start, first = node.builder, node.optional(0), node.optional(1), node.inputs[2:]
    count = None if trips is None else control.value_as_size(b, trips)
    going = 1 if start is None else control.value_as_size(b, start)

    def body(step: Extent, carried: Sequence[Tensor]) -> tuple[Extent, Sequence[Tensor]]:
        given = Tensor.from_sizes(step), Tensor.from_array(True), *carried
        goes_on, *results = _tensors(node, node.attrs["body"](*given))
        return 1 if start is None else control.value_as_size(b, goes_on), results

    def rolled() -> Sequence[Value]:
        inputs = [name for x in filter(None, (trips, start)) for name in b.inputs_behind(x)]
        stacks = node.output_count > len(first)
        return control.loop(b, count, going, _tensors(node, first), body, stacks, inputs)

    def unrolled() -> Sequence[Value]:
        goes_on, state, collected = start or Tensor.from_array(True), list(first), []
        for step in itertools.count() if count is None else range(count):
            if start is not None and not goes_on.is_constant:
                raise _Undecided
            if start is not None and not goes_on.array().item():
                break
            limits.check_unrolling("Loop", step + 1)
            goes_on, *results = node.attrs["body"](
                Tensor.from_array(step, "int64"), goes_on, *state
            )
            state, scanned = results[: len(state)], results[len(state) :]
            collected.append(scanned)
        if not collected and node.output_count > len(state):
            raise _Undecided
        return [*state, *(b.stack(steps, 0) for steps in zip(*collected, strict=True))]

    return _either(count, rolled, unrolled)


@converts("Scan")
def _scan(node: Node) -> Sequence[Value]:
    if node.opset < 9:
        raise Unsupported("the batched form of opset 8 is not supported")
    b, carried = node.builder, len(node.inputs) - node.attrs["num_scan_inputs"]
    first, scanned = node.tensors[:carried], node.tensors[carried:]

    def setting(name: str, position: int) -> int:
        return node.attrs[name][position] if name in node.attrs else 0

    axes = [from_front(setting("scan_input_axes", i), x.rank) for i, x in enumerate(scanned)]
    steps = scanned[0].shape[axes[0]]
    scanned = [b.fit(x, {axis: steps}) for x, axis in zip(scanned, axes, strict=True)]

    def body(step: Extent, state: Sequence[Tensor]) -> tuple[Extent, Sequence[Tensor]]:
        slices = [
            b.select(x, axes[i], steps - 1 - step if setting("scan_input_directions", i) else step)
            if steps != 0
            else b.full(x.shape[: axes[i]] + x.shape[axes[i] + 1 :], 0, x.dtype)
            for i, x in enumerate(scanned)
        ]
        return 1, node.attrs["body"](*state, *slices)

    def rolled() -> Sequence[Value]:
        results = control.loop(b, steps, 1, first, body, stacks=True)
        for i, x in enumerate(results[carried:]):
            if setting("scan_output_directions", i):
                x = b.slice(x, {0: Span.backwards(steps)})
            order = list(range(1, x.rank))
            order.insert(from_front(setting("scan_output_axes", i), x.rank), 0)
            results[carried + i] = b.transpose(x, order)
        return results

    def unrolled() -> Sequence[Value]:
        limits.check_unrolling("Scan", steps)
        if steps == 0 and node.output_count > carried:
            raise _Undecided
        state: Sequence[Tensor] = first
        collected = []
        for step in range(steps):
            results = body(step, state)[1]
            state = results[:carried]
            collected.append(results[carried:])
        stacked = [
            b.stack(
                parts[::-1] if setting("scan_output_directions", i) else parts,
                from_front(setting("scan_output_axes", i), parts[0].rank + 1),
            )
            for i, parts in enumerate(zip(*collected, strict=True))
        ]
        return [*state, *stacked]

    return _either(steps, rolled, unrolled)
