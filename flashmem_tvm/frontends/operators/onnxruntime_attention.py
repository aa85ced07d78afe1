"""The attention operators that onnxruntime's transformer optimiser writes."""

import math
from typing import Any

import numpy as np
from tvm import relax, tirx

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.gather import take
from flashmem_tvm.frontends.operators.linear import transposed_matrices
from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import MICROSOFT, Node, converts
from flashmem_tvm.frontends.operators.quantised import dequantise
from flashmem_tvm.frontends.tensor import Misfit, Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent

op = relax.op
# The score of a key that a query may not see.
HIDDEN = float(np.finfo(np.float32).min)


def by_head(b: Builder, x: Tensor, heads: int) -> Tensor:
    """From [batch, tokens, width] to [batch, heads, tokens, width of a head]."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def by_token(b: Builder, x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _scores(node: Node, query: Tensor, key: Tensor) -> Tensor:
    b, scale = node.builder, node.attrs.get("scale") or 1 / math.sqrt(query.shape[3])
    return b.multiply(b.apply(op.matmul, query, transposed_matrices(b, key)), scale)


def masked(node: Node, scores: Tensor, mask: Tensor | None, past: Extent = 0) -> Tensor:
    """Padding lowers a score by `mask_filter_value`, whereas a later token is hidden outright."""
    b, (batch, _, tokens, total) = node.builder, scores.shape
    keys = b.arange(total, "int32")
    if mask is not None:
        shown = _shown(b, b.cast(mask, "int32"), batch, keys)
        penalty = Tensor.from_array(node.attrs.get("mask_filter_value", -10000), "float32")
        scores = b.add(scores, b.apply(op.where, shown, 0, penalty))
    if not node.attrs.get("unidirectional") or tokens == 1:
        return scores
    # Where keys outnumber the past and the tokens, onnxruntime shows the last token all of them.
    seen = keys if total == past + tokens else b.apply(op.minimum, keys, past + tokens - 1)
    own = b.reshape(b.add(b.arange(tokens, "int32"), past), (tokens, 1))
    return b.apply(op.where, b.apply(op.less_equal, seen, own), scores, HIDDEN)


def _shown(b: Builder, mask: Tensor, batch: Extent, keys: Tensor) -> Tensor:
    """Which scores count. A mask has flags, or each text's end, or the ends and then the starts."""
    if mask.rank in (2, 3):
        rows = mask.shape[1] if mask.rank == 3 else 1
        return b.apply(op.greater, b.reshape(mask, (mask.shape[0], 1, rows, mask.shape[-1])), 0)
    if mask.rank != 1:
        raise Unsupported(f"a mask of {mask.rank} axes is not supported")
    has_starts = mask.size == 2 * batch
    limits = b.reshape(mask, (1 + has_starts, batch, 1, 1, 1))
    shown = b.apply(op.less, keys, b.select(limits, 0, 0))
    if not has_starts:
        return shown
    return b.apply(op.logical_and, shown, b.apply(op.greater_equal, keys, b.select(limits, 0, 1)))


def _attend(
    node: Node,
    operands: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    pasts: list[Tensor],
) -> list[Tensor]:
    """Takes the query, key and value by head. Returns the result, and all the keys and values."""
    b, (query, *new) = node.builder, operands
    key, value = [b.concat(pair, 2) for pair in zip(pasts, new, strict=True)] if pasts else new
    scores = _scores(node, query, key)
    scores = scores if bias is None else b.add(scores, bias)
    scores = masked(node, scores, mask, pasts[0].shape[2] if pasts else 0)
    result = b.apply(op.matmul, b.apply(op.nn.softmax, scores, axis=3), value)
    return [by_token(b, result), key, value]


def _self_attention(
    node: Node, x: Tensor, weight: Tensor, mask: Tensor | None, past: Tensor | None
) -> list[Tensor]:
    b, bias = node.builder, node.optional(2)
    node.choice("do_rotary", 0)
    node.choice("past_present_share_buffer", 0)
    projected = b.apply(op.matmul, x, weight)
    projected = projected if bias is None else b.add(projected, bias)
    widths = node.attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    parts = [by_head(b, part, node.attrs["num_heads"]) for part in split(b, projected, 2, widths)]
    pasts = [] if past is None else [b.select(past, 0, at) for at in (0, 1)]
    added = node.optional(5) if node.op == "Attention" else None
    result, *presents = _attend(node, parts, mask, added, pasts)
    return [result] if node.output_count == 1 else [result, b.stack(presents, 0)]


@converts("Attention", domain=MICROSOFT)
def _attention(node: Node) -> list[Tensor]:
    return _self_attention(node, node[0], node[1], node.optional(3), node.optional(4))


@converts("QAttention", domain=MICROSOFT)
def _quantised_attention(node: Node) -> list[Tensor]:
    x = dequantise(node.builder, node[0], node[3], node.optional(6))
    weight = dequantise(node.builder, node[1], node[4], node.optional(7), 1)
    return _self_attention(node, x, weight, node.optional(5), node.optional(8))


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: Node) -> list[Tensor]:
    b, heads, bias = node.builder, node.attrs["num_heads"], node.optional(3)
    if node.optional(8) or node.optional(9):
        raise Unsupported("a cache that is updated in place is not supported")
    parts = []
    for x in filter(None, map(node.optional, range(3))):
        # Five axes hold two or three operands: [batch, tokens, heads, operand, width].
        packed = [b.select(x, 3, at) for at in range(x.shape[3])] if x.rank == 5 else []
        parts += [b.reshape(each, (*x.shape[:2], heads * x.shape[4])) for each in packed] or [x]
    if len(parts) != 3:
        raise Unsupported("it needs a query, a key and a value")
    if bias is not None:
        width = parts[0].shape[2]
        biases = split(b, bias, 0, [width, width, bias.size - 2 * width])
        # Keys and values that come by head are a cache, and have their bias already.
        parts = [x if x.rank == 4 else b.add(x, own) for x, own in zip(parts, biases, strict=True)]
    parts = [x if x.rank == 4 else by_head(b, x, heads) for x in parts]
    pasts = [node[6], node[7]] if node.optional(6) else []
    return _attend(node, parts, node.optional(4), node.optional(5), pasts)


@converts("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(node: Node) -> Tensor:
    b, x, positions, half = node.builder, node[0], node[1], node[2].shape[1]
    node.choice("is_packed_batching", 0)
    node.choice("scale", 1)
    if x.rank == 3:
        heads = node.attrs.get("num_heads") if node.attrs.get("rotary_embedding_dim") else 0
        heads = heads or x.shape[2] // (2 * half)
        x = b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    tokens, rotated = x.shape[2 if node[0].rank == 4 else 1], node.attrs.get("rotary_embedding_dim")
    rotated = rotated or x.shape[3]
    if rotated > min(2 * half, x.shape[3]) or rotated % 2:
        raise Misfit(f"{rotated} of {x.shape[3]} channels cannot turn by {half} angles")
    if positions.rank < 2:  # the first token's
        positions = b.add(b.reshape(positions, (1, 1)), b.arange(tokens, positions.dtype))
    batch = positions.shape[0]
    shape = (batch, 1, tokens) if node[0].rank == 4 else (batch, tokens, 1)
    cos, sin = (
        b.reshape(
            b.slice(take(b, table, positions, 0), {2: range(rotated // 2)}), (*shape, rotated // 2)
        )
        for table in (node[2], node[3])
    )
    turned, rest = split(b, x, 3, [rotated, x.shape[3] - rotated])
    axis, pairs = (4, (-1, 2)) if node.attrs.get("interleaved") else (3, (2, -1))
    turned = b.reshape(turned, (*x.shape[:3], *(rotated // 2 if n < 0 else n for n in pairs)))
    real, imaginary = (b.select(turned, axis, at) for at in (0, 1))
    halves = [
        b.subtract(b.multiply(real, cos), b.multiply(imaginary, sin)),
        b.add(b.multiply(imaginary, cos), b.multiply(real, sin)),
    ]
    turned = b.reshape(b.stack(halves, axis), (*x.shape[:3], rotated))
    return b.reshape(b.concat([turned, rest], 3), node[0].shape)


@converts("RelativePositionBias", domain=MICROSOFT)
def _relative_position_bias(node: Node) -> Tensor:
    """T5's: a bucket for each near distance, and then buckets that widen up to `max_distance`."""
    b, (buckets, heads), most = node.builder, node[0].shape, node.attrs["max_distance"]
    queries, keys = (node.required_sizes(at, "length")[0] for at in (1, 2))
    distances = np.arange(-most, most + 1)
    if node.attrs.get("is_bidirectional"):
        count, far, first = buckets // 2, np.abs(distances), (distances > 0) * (buckets // 2)
    else:
        count, far, first = buckets, np.maximum(-distances, 0), 0
    near = count // 2
    widened = np.log(np.maximum(far, near).astype(np.float32) / near) / math.log(most / near)
    bucket = np.minimum(near + (widened * (count - near)).astype(int), count - 1)
    bucket = Tensor.from_array(first + np.where(far < near, far, bucket))
    # Whatever its shape says, the table lies head by head.
    table = take(b, b.reshape(node[0], (heads, buckets)), bucket, 1)

    def element(index: Any, biases: Any) -> Any:
        return biases(index[1], tirx.max(tirx.min(index[3] - index[2], most), -most) + most)

    return b.compute("position_bias", (1, heads, queries, keys), element, table)
