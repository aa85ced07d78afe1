"""onnxruntime's GroupQueryAttention, and the standard's Attention on a decoder's cache.

The fused kernels serve where every text of the batch has one length and the scores are plain.
Other forms are spelled out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import relax, tirx

from flashmem_tvm.frontends import control, fused_attention
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.cache import Past, Text
from flashmem_tvm.frontends.fused_attention import Form, Rotation
from flashmem_tvm.frontends.operators.linear import transposed_matrices
from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import MICROSOFT, Node, convert, converts
from flashmem_tvm.frontends.operators.onnxruntime_attention import HIDDEN, by_head, by_token
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Misfit, Tensor, Unsupported
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import Extent, Size

op = relax.op
# GroupQueryAttention's operands, after the query, key and value.
_PASTS, _LAST, _TOTAL, _TABLES, _POSITIONS, _BIAS, _SINK = (3, 4), 5, 6, (7, 8), 9, 10, 11
_GAINS, _QUERY_LENGTHS = (14, 15), 16
_OUTSIDE = "its seqlens_k must lie in the text"


def standard_on_cache(node: Node) -> list[Tensor] | None:
    """The results of an Attention whose past is left to the fused kernels, or None for another."""
    b, past = node.builder, node.optional(4)
    if past is None or (keys := b.past_of(past)) is None or not keys.cache.is_for_attention:
        return None
    values, (_, cache_heads, _, head_size) = b.past_of(node[5]), past.shape
    assert values is not None
    parts = [by_token(b, x) if x.rank == 4 else x for x in (node[0], node[1], node[2])]
    heads, scale = parts[0].shape[2] // head_size, node.attrs.get("scale", head_size**-0.5)
    form = Form(heads, cache_heads, head_size, scale, None, node.attrs.get("softcap") or None)
    parts = _fitted(b, form, parts, keys)
    y, *presents = fused_attention.attend_with_cache(b, form, parts, [keys, values])
    return [by_head(b, y, heads) if node[0].rank == 4 else y, *presents]


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: Node) -> list[Tensor]:
    for name, plain in (("k_quant_type", "NONE"), ("v_quant_type", "NONE"), ("qk_output", 0)):
        node.choice(name, plain)
    if node.optional(_QUERY_LENGTHS) is not None:
        raise Unsupported("its operand query_seqlens is not supported")
    b, is_packed = node.builder, node.optional(1) is None
    heads, cache_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    head_size = int(node[0].shape[2]) // (heads + 2 * cache_heads * is_packed)
    window, cap = node.attrs.get("local_window_size", -1), node.attrs.get("softcap", 0)
    form = Form(
        heads,
        cache_heads,
        head_size,
        node.attrs.get("scale") or 1 / math.sqrt(head_size),
        window if window > 0 else None,
        cap if cap > 0 else None,
    )
    parts = [node[0]] if is_packed else [node[0], node[1], node[2]]
    given = [x for at in _PASTS if (x := node.optional(at)) is not None]
    pasts = [past for x in given if (past := b.past_of(x)) is not None]
    if len(pasts) == 2 and all(past.can_grow for past in pasts):
        return _on_cache(node, form, _fitted(b, form, parts, pasts[0]), pasts)
    if node.attrs.get("sliding_window_cache") or any(x.cache.is_for_attention for x in pasts):
        raise Unsupported("its past must be the decoder's cache; compile with --max-length")
    return _on_tensors(node, form, _fitted(b, form, parts), given)


def _fitted(
    b: Builder, form: Form, parts: Sequence[Tensor], past: Past | None = None
) -> list[Tensor]:
    """The fused kernels trust these shapes."""
    if form.heads % form.cache_heads:
        raise Misfit(f"{form.heads} heads cannot share {form.cache_heads} heads of keys")
    batch, count = parts[0].shape[:2]
    if past is not None:
        batch, count, shape = past.cache.shape[0], past.text.count, past.cache.shape
        if (
            past.cache.axis != 2
            or shape[1] != form.cache_heads
            or shape[3] not in (0, form.head_size)
        ):
            raise Misfit(f"its past must have {form.cache_heads} heads of size {form.head_size}")
    widths = form.widths if len(parts) == 3 else [sum(form.widths)]
    return [b.fit(x, {0: batch, 1: count, 2: n}) for x, n in zip(parts, widths, strict=True)]


def _has_plain_scores(node: Node, form: Form) -> bool:
    is_changed = any(node.optional(at) is not None for at in (_BIAS, _SINK))
    is_changed |= node.attrs.get("smooth_softmax") == 1 or node.attrs.get("causal") == 0
    return not is_changed and form.head_size % LANES == 0


def _on_cache(node: Node, form: Form, parts: list[Tensor], pasts: Sequence[Past]) -> list[Tensor]:
    b, text = node.builder, pasts[0].text
    text.once(node[_LAST], lambda: _require_whole_text(b, node[_LAST], text))
    for past in pasts:
        past.cache.shape = (*past.cache.shape[:3], form.head_size)
    if _has_plain_scores(node, form) and all(past.cache.may_be_fused for past in pasts):
        if any(node.optional(at) is not None for at in (_POSITIONS, *_GAINS)):
            parts, rotation = _prepared(node, form, parts, text.past), None
        else:
            rotation = _rotation(node, form, text) if node.attrs.get("do_rotary") else None
        return fused_attention.attend_with_cache(b, form, parts, pasts, rotation)
    if pasts[0].cache.stored_type == "int8":
        raise Unsupported("this form of it cannot have an int8 cache; give --cache fp16")
    query, *new = _prepared(node, form, parts, text.past)
    key, value = (
        past.grow(by_head(b, x, form.cache_heads)) for past, x in zip(pasts, new, strict=True)
    )
    return [_spelled_out(node, form, query, key, value, text.past), key, value]


def _require_whole_text(b: Builder, last: Tensor, text: Text) -> None:
    differs = b.apply(op.not_equal, b.cast(last, "int32"), text.total - 1)
    _forbid(b, differs, "its seqlens_k must be one less than the number of tokens so far")


def _forbid(b: Builder, flags: Tensor, cause: str) -> None:
    """A run in which any of `flags` is true fails. Outside a region, it need not wait to know."""
    flag = b.apply(op.max, b.cast(b.reshape(flags, (-1,)), "int32"), axis=[0])
    if b.is_in_region or flag.var is None:
        b.require(sizes.equal(control.value_as_size(b, flag), 0), cause)
    else:
        b.guard(f"{b.place} cannot run, as {cause}; give inputs that fit the model", flag)


def _rotation(node: Node, form: Form, text: Text) -> Rotation:
    """Every layer shares the rows of the tables that the run's tokens need."""
    b, (cos, sin) = node.builder, (node[at] for at in _TABLES)
    if cos.rank != 2 or cos.shape[1] != sin.shape[1] or 2 * cos.shape[1] > form.head_size:
        raise Misfit(f"a head of size {form.head_size} cannot turn by tables of {cos.shape}")

    def rows(table: Tensor) -> Tensor:
        if (weight := table.weight) is not None and table.shape[0] > text.max_length:
            shape = (text.max_length, table.shape[1])
            table = Tensor.from_weight(weight.rearranged(shape, lambda x: x[: text.max_length]))
        return b.slice(table, {0: Span(text.start, text.count)})

    cos_rows, sin_rows = text.once((cos, sin), lambda: (rows(cos), rows(sin)))
    return Rotation(cos_rows, sin_rows, bool(node.attrs.get("rotary_interleaved")))


def _on_tensors(node: Node, form: Form, parts: list[Tensor], pasts: list[Tensor]) -> list[Tensor]:
    """A past may have spare room after its tokens, and each text its own number of them."""
    b, (batch, count, _) = node.builder, parts[0].shape
    room = pasts[0].shape[2] if pasts else 0
    pasts = [
        b.fit(x, dict(enumerate((batch, form.cache_heads, room, form.head_size)))) for x in pasts
    ]
    total = _value_once(b, node[_TOTAL]) if pasts else count
    b.require(
        sizes.less(count - 1, total) * sizes.less(total, room + count + 1),
        "its total_sequence_length must be the new tokens and no more than the past has room for",
    )
    length = sizes.maximum(sizes.minimum(total, room + count), sizes.maximum(room, count))
    last = b.reshape(b.cast(node[_LAST], "int32"), (batch,))
    is_even = batch == 1 or (last.is_constant and len(set(last.array().flat)) == 1)
    start: Extent | Tensor
    if is_even:
        end = (int(last.array()[0]) if last.is_constant else _value_once(b, node[_LAST])) + 1
        b.require(sizes.less(0, end) * sizes.less(end, length + 1), _OUTSIDE)
        start = sizes.maximum(sizes.minimum(end, length) - count, 0)
    else:
        inside = b.clip(last, 0, length - 1)
        _forbid(b, b.apply(op.not_equal, inside, last), _OUTSIDE)
        start = b.apply(op.maximum, b.add(inside, 1 - count), 0)
    query, *new = _prepared(node, form, parts, start)
    key, value = (by_head(b, x, form.cache_heads) for x in new)
    if room != 0:
        key, value = (
            _placed(b, *pair, start, length) for pair in ((pasts[0], key), (pasts[1], value))
        )
    if (
        _has_plain_scores(node, form)
        and not isinstance(start, Tensor)
        and not isinstance(batch, Size)
    ):
        return [fused_attention.attend(b, form, query, key, value, start), key, value]
    return [_spelled_out(node, form, query, key, value, start, last), key, value]


def _value_once(b: Builder, x: Tensor) -> Extent:
    """All layers take the same lengths, and a run need wait for them only once."""
    if x.var is None or b.is_in_region:
        return control.value_as_size(b, x)
    if x.var not in b.input_values:
        b.input_values[x.var] = control.value_as_size(b, x)
    return b.input_values[x.var]


def _starts(b: Builder, start: Extent | Tensor, batch: Extent) -> Tensor:
    if isinstance(start, Tensor):
        return start
    return b.broadcast(Tensor.from_sizes([start], "int32"), (batch,))


def _placed(
    b: Builder, past: Tensor, new: Tensor, start: Extent | Tensor, length: Extent
) -> Tensor:
    """Each text's past, then its new tokens from its `start` on, and then zeros."""
    count = as_dimension(new.shape[2])

    def element(index: Any, old: Any, fresh: Any, starts: Any) -> Any:
        text, head, place, at = index
        own = place - starts(text).astype("int64")
        later = tirx.Select(own < count, fresh(text, head, own, at), tirx.const(0, "float32"))
        return tirx.Select(own < 0, old(*index), later)

    shape = (*new.shape[:2], length, new.shape[3])
    return b.compute("present", shape, element, past, new, _starts(b, start, new.shape[0]))


def _positions(b: Builder, start: Extent | Tensor, batch: Extent, count: Extent) -> Tensor:
    return b.add(b.reshape(_starts(b, start, batch), (batch, 1)), b.arange(count, "int32"))


def _prepared(node: Node, form: Form, parts: list[Tensor], start: Extent | Tensor) -> list[Tensor]:
    """The query, key and value apart, with the first two normalised and rotated."""
    b, (batch, count, _) = node.builder, parts[0].shape
    *turning, value = parts if len(parts) == 3 else split(b, parts[0], 2, form.widths)
    for at, (x, name) in enumerate(zip(turning, "qk", strict=True)):
        if (gain := node.optional(_GAINS[at])) is not None:
            epsilon = node.attrs.get(
                f"{name}_norm_epsilon", node.attrs.get("qk_norm_epsilon", 1e-6)
            )
            rows = b.reshape(x, (batch, count, x.shape[2] // form.head_size, form.head_size))
            rows = _through(
                node, "", "SimplifiedLayerNormalization", [rows, gain], axis=-1, epsilon=epsilon
            )
            turning[at] = b.reshape(rows, x.shape)
    if not node.attrs.get("do_rotary"):
        return [*turning, value]
    positions, tables = node.optional(_POSITIONS), [node[at] for at in _TABLES]
    positions = _positions(b, start, batch, count) if positions is None else positions
    settings = {"interleaved": node.attrs.get("rotary_interleaved")}
    settings["rotary_embedding_dim"] = 2 * tables[0].shape[1]
    turned = (
        _through(
            node, MICROSOFT, "RotaryEmbedding", [x, positions, *tables], num_heads=n, **settings
        )
        for x, n in zip(turning, (form.heads, form.cache_heads), strict=True)
    )
    return [*turned, value]


def _through(node: Node, domain: str, name: str, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """The first result of another operator."""
    other = replace(node, op=name, domain=domain, inputs=inputs, attrs=attrs, output_count=1)
    first = convert(other)[0]
    assert isinstance(first, Tensor)
    return first


def _spelled_out(
    node: Node,
    form: Form,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Extent | Tensor,
    last: Tensor | None = None,
) -> Tensor:
    """`last` has each text's last position, where a text may end before the keys do."""
    b, (batch, count, _), length = node.builder, query.shape, key.shape[2]
    grouped = (batch, form.cache_heads, form.heads // form.cache_heads * count)
    rows = b.reshape(by_head(b, query, form.heads), (*grouped, form.head_size))
    scores = b.multiply(b.apply(op.matmul, rows, transposed_matrices(b, key)), form.scale)
    scores = b.reshape(scores, (batch, form.heads, count, length))
    if form.soft_cap is not None:
        scores = b.multiply(b.apply(op.tanh, b.divide(scores, form.soft_cap)), form.soft_cap)
    if (bias := node.optional(_BIAS)) is not None:
        # It ends with the text, and the keys may have spare room after that.
        end = as_dimension(bias.shape[3] - 1)
        shape = (*bias.shape[:3], length)
        scores = b.add(
            scores, b.view("bias", bias, shape, lambda at: (*at[:3], tirx.min(at[3], end)))
        )
    keys = b.arange(length, "int32")
    own = b.reshape(_positions(b, start, batch, count), (batch, 1, count, 1))
    limits = (
        [] if last is None else [b.apply(op.less_equal, keys, b.reshape(last, (batch, 1, 1, 1)))]
    )
    if node.attrs.get("causal") != 0:
        limits.append(b.apply(op.less_equal, keys, own))
    if form.window is not None:
        limits.append(b.apply(op.greater, keys, b.subtract(own, form.window)))
    for shown in limits:
        scores = b.apply(op.where, shown, scores, HIDDEN)
    weights = b.reshape(_softmax(node, scores), (*grouped, length))
    result = b.apply(op.matmul, weights, value)
    return by_token(b, b.reshape(result, (batch, form.heads, count, form.head_size)))


def _softmax(node: Node, scores: Tensor) -> Tensor:
    """A sink is one more score for each head, whose weight goes to no value."""
    b, sink = node.builder, node.optional(_SINK)
    if sink is None and node.attrs.get("smooth_softmax") != 1:
        return b.apply(op.nn.softmax, scores, axis=3)
    sink = Tensor.from_array(0, "float32") if sink is None else b.reshape(sink, (-1, 1, 1))
    peak = b.apply(op.maximum, b.apply(op.max, scores, axis=[3], keepdims=True), sink)
    weights, spare = (b.apply(op.exp, b.subtract(x, peak)) for x in (scores, sink))
    return b.divide(weights, b.add(b.apply(op.sum, weights, axis=[3], keepdims=True), spare))
