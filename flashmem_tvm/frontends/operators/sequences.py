"""Sequences and optionals, which exporters use for Python lists. They vanish at compile time."""

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import Node, Value, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported


def _items(node: Node) -> list[Tensor]:
    if not isinstance(sequence := node.inputs[0], list):
        raise Unsupported("operand 0 is not a sequence")
    return list(sequence)


@converts("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> list[Value]:
    return [node.tensors]


@converts("SequenceAt")
def _at(node: Node) -> Tensor:
    return _items(node)[node.required(1, "position")[0]]


@converts("SequenceLength")
def _length(node: Node) -> Tensor:
    return Tensor.from_array(len(_items(node)), "int64")


@converts("SequenceInsert")
def _insert(node: Node) -> list[Value]:
    items = _items(node)
    items.insert((node.numbers(2, "position") or [len(items)])[0], node[1])
    return [items]


@converts("SequenceErase")
def _erase(node: Node) -> list[Value]:
    items = _items(node)
    del items[(node.numbers(1, "position") or [-1])[0]]
    return [items]


@converts("SplitToSequence")
def _split(node: Node) -> list[Value]:
    b, x, axis, given = node.builder, node[0], node.axis(), node.optional(1)
    size, sizes = x.shape[axis], node.sizes(1, "split") or [1]
    if given is None or given.rank == 0:
        limits.check_unrolling(node.op, size // sizes[0])
        sizes = [min(sizes[0], size - start) for start in range(0, size, sizes[0])]
    parts = split(b, x, axis, sizes)
    if given is None and not node.attrs["keepdims"]:
        return [[b.select(part, axis, 0) for part in parts]]
    return [parts]


@converts("ConcatFromSequence")
def _concat(node: Node) -> Tensor:
    b, items = node.builder, _items(node)
    if node.attrs["new_axis"]:
        return b.stack(items, node.axis(items[0].rank + 1))
    return b.concat(items, node.axis(items[0].rank))


@converts("Optional", "OptionalGetElement")
def _optional(node: Node) -> list[Value]:
    return [node.inputs[0] if node.inputs else None]


@converts("OptionalHasElement")
def _has_element(node: Node) -> Tensor:
    return Tensor.from_array(bool(node.inputs) and node.inputs[0] is not None)
