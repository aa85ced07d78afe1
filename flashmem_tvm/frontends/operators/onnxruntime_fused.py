"""Fused operators that onnxruntime's optimiser writes into the models it saves."""

from tvm import relax

from flashmem_tvm.frontends.operators.node import Node, Value, converts, from_front
from flashmem_tvm.frontends.operators.normalisation import layer_norm, rms_norm
from flashmem_tvm.frontends.tensor import Tensor, Unsupported

MICROSOFT = "com.microsoft"


def _plus(node: Node, x: Tensor, position: int) -> Tensor:
    bias = node.optional(position)
    return x if bias is None else node.builder.add(x, bias)


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: Node) -> Tensor:
    operator = relax.op.nn.gelu_tanh if node.op == "FastGelu" else relax.op.nn.gelu
    return node.builder.apply(operator, _plus(node, node[0], 1))


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: Node) -> Tensor:
    b, x = node.builder, node[0]
    return b.multiply(x, b.apply(relax.op.sigmoid, b.multiply(x, node.attrs.get("alpha", 1.702))))


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_norm(node: Node) -> list[Value]:
    """The second and third results are statistics that only training uses."""
    b, simplified = node.builder, "Simplified" in node.op
    total = _plus(node, b.add(node[0], node[1]), 3 if simplified else 4)
    axis, epsilon = total.rank - 1, node.attrs.get("epsilon", 1e-12)
    if node.output_count in (2, 3):
        raise Unsupported("its mean and variance outputs are not supported")
    if simplified:
        return [rms_norm(b, total, node[2], axis, epsilon), None, None, total]
    return [layer_norm(b, total, node[2], node.optional(3), axis, epsilon), None, None, total]


# onnxruntime registers this one in the standard's domain, although the standard lacks it.
@converts("SimplifiedLayerNormalization")
def _simplified_norm(node: Node) -> Tensor:
    axis = from_front(node.attrs.get("axis", -1), node[0].rank)
    return rms_norm(node.builder, node[0], node[1], axis, node.attrs.get("epsilon", 1e-5))
