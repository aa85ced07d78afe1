"""Matrix products."""

import math

from tvm import relax

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return node.builder.apply(relax.op.matmul, node[0], node[1])


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    b, bias = node.builder, node.optional(2)
    left = transposed_matrices(b, node[0]) if node.attrs["transA"] else node[0]
    right = transposed_matrices(b, node[1]) if node.attrs["transB"] else node[1]
    result = _scaled(b, b.apply(relax.op.matmul, left, right), node.attrs["alpha"])
    if bias is None or node.attrs["beta"] == 0:
        return result
    return b.add(result, _scaled(b, bias, node.attrs["beta"]))


def transposed_matrices(b: Builder, x: Tensor) -> Tensor:
    axes = list(range(x.rank))
    return b.transpose(x, axes[:-2] + axes[:-3:-1])


def _scaled(b: Builder, x: Tensor, factor: float) -> Tensor:
    if x.dtype != "float32" and factor != int(factor):
        raise Unsupported(f"a factor of {factor} on type {x.dtype} is not supported")
    return x if factor == 1 else b.multiply(x, factor)


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    """Contracts the operands from left to right, each step as one batched matrix product."""
    b = node.builder
    terms, result = _parse_equation(node.attrs["equation"], [x.rank for x in node.tensors])
    operands = [_diagonal(b, x, term) for x, term in zip(node.tensors, terms, strict=True)]
    x, labels = operands[0]
    for position, (y, others) in enumerate(operands[1:], 2):
        needed = result + "".join(terms[position:])
        x, labels = _sum_out(b, x, labels, needed + others)
        y, others = _sum_out(b, y, others, needed + labels)
        x, labels = _contract(b, x, labels, y, others, needed)
    x, labels = _sum_out(b, x, labels, result)
    return b.transpose(x, map(labels.index, result))


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One label for each axis. Axes under an ellipsis get labels that no equation can hold."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    ellipsis = "".join(chr(0x100 + axis) for axis in range(max(hidden)))
    if not arrow:
        once = (label for label in sorted(left) if label.isalpha() and left.count(label) == 1)
        result = "..." + "".join(once)
    terms = [
        term.replace("...", ellipsis[len(ellipsis) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    if [len(term) for term in terms] != ranks:
        raise Unsupported(f"equation {equation!r} does not fit operands with {ranks} axes")
    return terms, result.replace("...", ellipsis)


def _diagonal(b: Builder, x: Tensor, labels: str) -> tuple[Tensor, str]:
    unique = "".join(dict.fromkeys(labels))
    if unique == labels:
        return x, labels
    shape = [x.shape[labels.index(label)] for label in unique]
    if tuple(shape[unique.index(label)] for label in labels) != x.shape:
        raise Unsupported(f"shape {x.shape} has no diagonal {labels!r}")
    return b.compute(
        "diagonal", shape, lambda index, t: t(*(index[unique.index(k)] for k in labels)), x
    ), unique


def _sum_out(b: Builder, x: Tensor, labels: str, kept: str) -> tuple[Tensor, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    if axes:
        x = b.apply(relax.op.sum, x, axis=axes)
    return x, "".join(label for label in labels if label in kept)


def _contract(
    b: Builder, x: Tensor, left: str, y: Tensor, right: str, needed: str
) -> tuple[Tensor, str]:
    sizes = dict(zip(left, x.shape, strict=True))
    for label, size in zip(right, y.shape, strict=True):
        sizes[label] = b.broadcast_shapes([size], [sizes.get(label, 1)])[0]
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def as_matrices(t: Tensor, labels: str, *groups: list[str]) -> Tensor:
        t = b.broadcast(t, [sizes[label] for label in labels])
        t = b.transpose(t, (labels.index(label) for group in (batch, *groups) for label in group))
        merged = [math.prod(sizes[label] for label in group) for group in (batch, *groups)]
        return b.reshape(t, merged if batch else merged[1:])

    product = b.apply(
        relax.op.matmul, as_matrices(x, left, rows, summed), as_matrices(y, right, summed, columns)
    )
    labels = "".join(batch + rows + columns)
    return b.reshape(product, (sizes[label] for label in labels)), labels
