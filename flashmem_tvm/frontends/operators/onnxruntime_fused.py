"""Fused operators that onnxruntime's optimiser writes into the models it saves."""

from dataclasses import replace

from tvm import relax

from flashmem_tvm.frontends.operators.convolution import channels_first, channels_last
from flashmem_tvm.frontends.operators.gather import take
from flashmem_tvm.frontends.operators.linear import transposed_matrices
from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import (
    MICROSOFT,
    Node,
    Value,
    along,
    converts,
    from_front,
)
from flashmem_tvm.frontends.operators.normalisation import layer_norm, rms_norm
from flashmem_tvm.frontends.operators.quantised import dequantise
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import less

op = relax.op
# The activations that may be fused into a product, and their attributes in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _plus(node: Node, x: Tensor, position: int) -> Tensor:
    bias = node.optional(position)
    return x if bias is None else node.builder.add(x, bias)


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: Node) -> Tensor:
    operator = op.nn.gelu_tanh if node.op == "FastGelu" else op.nn.gelu
    return node.builder.apply(operator, _plus(node, node[0], 1))


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: Node) -> Tensor:
    b, x = node.builder, node[0]
    return b.multiply(x, b.apply(op.sigmoid, b.multiply(x, node.attrs.get("alpha", 1.702))))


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


@converts("GemmFastGelu", domain=MICROSOFT)
def _gemm_gelu(node: Node) -> Tensor:
    b = node.builder
    return b.apply(op.nn.gelu_tanh, _plus(node, b.apply(op.matmul, node[0], node[1]), 2))


@converts("BiasSplitGelu", domain=MICROSOFT)
def _gated_gelu(node: Node) -> Tensor:
    b, x = node.builder, _plus(node, node[0], 1)
    value, gate = split(b, x, x.rank - 1, [x.shape[-1] // 2] * 2)
    return b.multiply(value, b.apply(op.nn.gelu, gate))


@converts("BiasAdd", domain=MICROSOFT)
def _bias_add(node: Node) -> Tensor:
    return _plus(node, _plus(node, node[0], 1), 2)


@converts("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def _group_norm(node: Node) -> list[Tensor]:
    b, x, is_last = node.builder, node[0], node.attrs.get("channels_last", 1)
    channel = x.rank - 1 if is_last else 1
    if skip := node.optional(3):
        by_image = [size if axis in (0, channel) else 1 for axis, size in enumerate(x.shape)]
        x = b.add(x, b.reshape(skip, by_image) if skip.rank == 2 else skip)
    if bias := node.optional(4):
        x = b.add(x, b.reshape(bias, along(channel, x.rank)))
    operands = (channels_first(b, x) if is_last else x), node[1], node[2]
    (y,) = node.as_standard("GroupNormalization", *operands, num_groups=node.attrs["groups"])
    y = b.multiply(y, b.apply(op.sigmoid, y)) if node.choice("activation", 0, 1) else y
    return [channels_last(b, y) if is_last else y, x]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def _embedding(node: Node) -> list[Tensor]:
    return _embedded(node, [node.optional(at) for at in range(2, 7)], node.optional(8))


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def _quantised_embedding(node: Node) -> list[Tensor]:
    weights = [
        node.optional(at) and dequantise(node.builder, node[at], node[at + 6], node[at + 11])
        for at in range(2, 7)
    ]
    return _embedded(node, weights, None)


def _embedded(node: Node, weights: list[Tensor | None], positions: Tensor | None) -> list[Tensor]:
    """The normalised sum of the embeddings, each text's number of tokens, and the plain sum."""
    b, ids, mask = node.builder, node[0], node.optional(7)
    words, places, segments, scale, bias = weights
    if not (words and places and scale):
        raise Unsupported("one of its weights is missing")
    if positions is None:
        cause = f"{ids.shape[1]} tokens are more than its {places.shape[0]} positions"
        b.require(less(ids.shape[1], places.shape[0] + 1), cause)
        placed = b.slice(places, {0: Span(0, ids.shape[1])})
    else:
        placed = take(b, places, positions, 0)
    total = b.add(take(b, words, ids, 0), placed)
    if segments and node.optional(1):
        total = b.add(total, take(b, segments, node[1], 0))
    if mask is None:
        lengths = b.full(ids.shape[:1], 0, "int32")
    else:
        lengths = b.apply(op.sum, b.cast(b.apply(op.equal, mask, 1), "int32"), axis=[1])
    return [layer_norm(b, total, scale, bias, 2, node.attrs.get("epsilon", 1e-12)), lengths, total]


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(node: Node) -> Tensor:
    b, operands, alpha = node.builder, [], node.attrs.get("alpha", 1)
    for x, side in zip(node.tensors, "AB", strict=True):
        if node.attrs.get(f"transBatch{side}"):
            x = b.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        operands.append(transposed_matrices(b, x) if node.attrs.get(f"trans{side}") else x)
    product = b.apply(op.matmul, *operands)
    return product if alpha == 1 else b.multiply(product, alpha)


@converts("FusedGemm", domain=MICROSOFT)
def _fused_gemm(node: Node) -> Tensor:
    (y,) = node.as_standard("Gemm", *node.inputs)
    prefix = "activation_"
    given = {k.removeprefix(prefix): v for k, v in node.attrs.items() if k.startswith(prefix)}
    return _activated(node, y, given)


@converts("FusedConv", "NhwcConv", domain=MICROSOFT)
def _fused_conv(node: Node) -> Tensor:
    b, is_last = node.builder, node.op == "NhwcConv"
    x, kernel = (channels_first(b, node[at]) if is_last else node[at] for at in (0, 1))
    (y,) = node.as_standard("Conv", x, kernel, node.optional(2))
    names = _ACTIVATIONS.get(node.attrs.get("activation", ""), ())
    given = dict(zip(names, node.attrs.get("activation_params", ()), strict=False))
    return _activated(node, _plus(node, channels_last(b, y) if is_last else y, 3), given)


def _activated(node: Node, x: Tensor, given: dict[str, float]) -> Tensor:
    b, name = (
        node.builder,
        node.choice("activation", "", "Softsign", "ThresholdedRelu", *_ACTIVATIONS),
    )
    if name == "Softsign":
        return b.divide(x, b.add(b.apply(op.abs, x), 1))
    if name == "ThresholdedRelu":
        return b.apply(op.where, b.apply(op.greater, x, given.get("alpha", 1)), x, 0)
    # The product's own alpha and beta must not reach the activation.
    return replace(node, attrs={}).as_standard(name, x, **given)[0] if name else x


@converts("NhwcMaxPool", domain=MICROSOFT)
def _max_pool(node: Node) -> Tensor:
    b = node.builder
    return channels_last(b, node.as_standard("MaxPool", channels_first(b, node[0]))[0])
