"""What onnxruntime's transformer optimiser makes of a model with symmetric int8 steps around each
operator. "Ordered" refers to the layouts of NVIDIA's library; only those that it writes are read.
"""

from tvm import relax

from flashmem_tvm.frontends.operators.node import MICROSOFT, Node, converts
from flashmem_tvm.frontends.operators.onnxruntime_attention import (
    by_head,
    by_token,
    masked,
)
from flashmem_tvm.frontends.operators.quantised import dequantise, quantise
from flashmem_tvm.frontends.tensor import Tensor, Unsupported

op = relax.op
_BY_COLUMN, _BY_ROW = 0, 1


def _real(node: Node, position: int) -> Tensor:
    for name in node.attrs:
        if name.startswith("order_"):
            node.choice(name, _BY_COLUMN if name in ("order_B", "order_weight") else _BY_ROW)
    return dequantise(node.builder, node[position], node[position + 1], None)


def _codes(node: Node, x: Tensor, scale: int) -> Tensor:
    return quantise(node.builder, x, node[scale], Tensor.from_array(0, "int8"))


def _rounded(node: Node, x: Tensor, scale: int) -> Tensor:
    return dequantise(node.builder, _codes(node, x, scale), node[scale], None)


def _linear(node: Node, x: Tensor, weight: int, scale: int, bias: int) -> Tensor:
    """The weight has the shape of a product's right operand, but lies column by column."""
    b, codes, added = node.builder, node[weight], node.optional(bias)
    real = dequantise(b, b.reshape(codes, codes.shape[::-1]), node[scale], None, 0)
    y = b.apply(op.matmul, x, b.transpose(real, (1, 0)))
    return y if added is None else b.add(y, added)


@converts("QOrderedGelu", domain=MICROSOFT)
def _gelu(node: Node) -> Tensor:
    return _codes(node, node.builder.apply(op.nn.gelu, _real(node, 0)), 2)


@converts("QOrderedLayerNormalization", domain=MICROSOFT)
def _layer_norm(node: Node) -> Tensor:
    (y,) = node.as_standard("LayerNormalization", _real(node, 0), node[2], node.optional(3))
    return _codes(node, y, 4)


@converts("QOrderedMatMul", domain=MICROSOFT)
def _matmul(node: Node) -> Tensor:
    y = _linear(node, _real(node, 0), 2, 3, 5)
    return _codes(node, y if node.optional(6) is None else node.builder.add(y, _real(node, 6)), 4)


@converts("QOrderedAttention", domain=MICROSOFT)
def _attention(node: Node) -> Tensor:
    b, x, heads = node.builder, _real(node, 0), node.attrs["num_heads"]
    if node.optional(18) or node.optional(19):
        raise Unsupported("a cache or a bias on its scores is not supported")
    query, key, value = (
        by_head(b, _rounded(node, _linear(node, x, 5 + at, 8 + at, 11 + at), 2 + at), heads)
        for at in range(3)
    )
    products = _rounded(node, b.apply(op.matmul, query, b.transpose(key, (0, 1, 3, 2))), 14)
    scores = masked(node, b.multiply(products, query.shape[3] ** -0.5), node.optional(17))
    shares = _rounded(node, b.apply(op.nn.softmax, scores, axis=3), 15)
    return _codes(node, by_token(b, b.apply(op.matmul, shares, value)), 16)
