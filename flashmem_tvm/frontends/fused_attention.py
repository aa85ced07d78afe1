"""Causal attention by the declared kernels, which never store their scores.

Those kernels know no batch, so the texts of a batch are further heads of one text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.cache import STORED_TYPES, Past
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.ir.sizes import Extent, bound

_CACHE_TYPES = {dtype: kind for kind, dtype in STORED_TYPES.items()}


@dataclass(frozen=True)
class Form:
    """`heads` and `cache_heads` are one text's. A query sees `window` positions, with its own."""

    heads: int
    cache_heads: int
    head_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None

    @property
    def widths(self) -> list[int]:
        """Of one token's query, key and value."""
        return [self.head_size * n for n in (self.heads, self.cache_heads, self.cache_heads)]


@dataclass(frozen=True)
class Rotation:
    """`cos` and `sin` are [tokens, pairs], for every text of the batch."""

    cos: Tensor
    sin: Tensor
    is_interleaved: bool


def attend(
    b: Builder, form: Form, query: Tensor, key: Tensor, value: Tensor, start: Extent
) -> Tensor:
    """The query is [batch, tokens, width], and the others [batch, heads, positions, head size]."""
    batch, count, width = query.shape
    cache = declared.Cache(
        batch * form.cache_heads, form.head_size, bound(key.shape[2]), CacheType.FP32
    )
    rows = b.concat([b.transpose(x, (2, 0, 1, 3)) for x in (key, value)], 1)
    operands = {"q": _by_token(b, b.multiply(query, form.scale)), "cache": rows}
    kernel = declared.Attention(cache, batch * form.heads, form.window, form.soft_cap)
    sizes = {"tokens": count, "start": start}
    return _by_text(b, b.launch(kernel, operands, "y", (count, batch, width), sizes))


def attend_with_cache(
    b: Builder,
    form: Form,
    parts: Sequence[Tensor],
    pasts: Sequence[Past],
    rotation: Rotation | None = None,
) -> list[Tensor]:
    """Adds the new keys and values to one state that stands for both `pasts`.

    `parts` are the query, key and value, [batch, tokens, width], or one tensor that has all three
    side by side. Returns the result, and the two presents, which nothing may read.
    """
    text, (batch, count, _) = pasts[0].text, parts[0].shape
    capacity = min((form.window or text.max_length) + text.most_tokens - 1, text.max_length)
    kind = _CACHE_TYPES[pasts[0].cache.stored_type]
    cache = declared.Cache(batch * form.cache_heads, form.head_size, capacity, kind)
    state = b.add_state((cache.size_bytes // 4,), "uint32")
    b.update_state(state, state)

    widths = form.widths
    offsets = {"q": 0, "k": widths[0], "v": widths[0] + widths[1]} if len(parts) == 1 else {}
    if offsets and batch != 1:
        spans = (range(at, at + n) for at, n in zip(offsets.values(), widths, strict=True))
        parts, offsets = [b.slice(parts[0], {2: span}) for span in spans], {}
    rows = [_by_token(b, x) for x in parts] * (3 // len(parts))
    operands = dict(zip("qkv", rows, strict=True))
    sizes = {f"{name}_stride": batch * x.shape[2] for name, x in operands.items()}
    sizes |= {"tokens": count, "start": text.start}
    operands["cache"] = state
    heads = declared.Heads(batch * form.heads, form.scale)
    if rotation is not None:
        operands |= {"cos": rotation.cos, "sin": rotation.sin}
        heads = replace(heads, pairs=rotation.cos.shape[1], is_interleaved=rotation.is_interleaved)

    attention = declared.Attention(cache, heads.query_heads, form.window, form.soft_cap)
    shape = (count, batch, widths[0])
    if count == 1:
        split = declared.SplitAttention(attention, heads)
        sums = b.launch(split, operands, "parts", (split.parts_bytes // 4,), sizes, offsets)
        join = declared.JoinSplits(heads.query_heads, form.head_size, split.span)
        y = b.launch(join, {"parts": sums}, "y", shape, sizes)
    else:
        queries = b.launch(declared.Append(cache, heads), operands, "y", shape, sizes, offsets)
        y = b.launch(attention, {"q": queries, "cache": state}, "y", shape, sizes)
    return [_by_text(b, y), *(past.seal() for past in pasts)]


def _by_token(b: Builder, x: Tensor) -> Tensor:
    """[tokens, batch, width], or for one text the same elements as they are."""
    return x if x.shape[0] == 1 else b.transpose(x, (1, 0, 2))


def _by_text(b: Builder, x: Tensor) -> Tensor:
    return b.transpose(x, (1, 0, 2))
