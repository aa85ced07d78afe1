"""A decoder, told the same way whatever its family and its file.

Matrices stay on disk as `Source`s. Vectors are float32 arrays. What a format has done to either,
such as reordering rows or leaving 1 to be added to a gain, is already undone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal

import numpy as np

from flashmem_tvm.ir.declared import Clamp
from flashmem_tvm.ir.encodings import Source

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class Norm:
    """x / sqrt(mean(x * x) + epsilon) * gain, over each run of as many values as `gain` has."""

    gain: np.ndarray
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Source
    bias: np.ndarray | None = None

    def take(self, rows: np.ndarray | range) -> "Linear":
        """These results, in this order."""
        bias = None if self.bias is None else self.bias[np.asarray(rows)]
        return Linear(self.matrix.take(rows), bias)

    def split(self, *sizes: int) -> list["Linear"]:
        ends = np.cumsum(sizes)
        return [self.take(range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


@dataclass(frozen=True, eq=False)
class Rotary:
    """With n frequencies, a head's values i and n + i turn by position * frequencies[i].

    They are then multiplied by `scale`. Values from 2n on stay as they are.
    """

    frequencies: np.ndarray
    scale: float = 1.0
    # For every position, once the text is longer than `switch_length`.
    long_frequencies: np.ndarray | None = None
    switch_length: int = 0


@dataclass(frozen=True)
class QueryGrowth:
    """A query is multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Attention:
    """Heads are normalised, then rotated. Neighbouring query heads share a key and value head.

    A norm that is wider than a head spans them all.
    """

    query: Linear
    key: Linear | None  # None if the layer reads the cache of layer `shares`.
    value: Linear | None  # None also if the values are the keys, before their norm.
    output: Linear
    heads: int
    cache_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None  # The tokens that a query sees, its own among them.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    query_growth: QueryGrowth | None = None
    gate: Linear | None = None  # Its sigmoid multiplies the heads' results.
    shares: int | None = None
    sinks: np.ndarray | None = None  # For each head, a score whose weight goes to no value.


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """output(after(x) * convolution(before(x) * signal(x))), causal and channel by channel."""

    before: Linear
    after: Linear
    signal: Linear
    taps: np.ndarray  # [channels, taps], the newest token's last
    bias: np.ndarray | None
    output: Linear


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Gated linear attention. Each value head keeps a matrix S, of key_size by value_size.

    Queries, keys and values are silu(convolution(mixed(x))), in that order. Queries and keys get
    length 1, and queries are divided by sqrt(key_size). Then, for each token:

        S *= exp(decay_rates * softplus(decay(x)))
        S += outer(key, (value - key @ S) * sigmoid(strength(x)))
        result = output(norm(query @ S) * silu(gate(x)))
    """

    mixed: Linear
    taps: np.ndarray
    decay: Linear
    decay_rates: np.ndarray
    strength: Linear
    gate: Linear
    norm: Norm
    output: Linear
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    # Whether value head h has key head h % key_heads. Otherwise neighbours share one. The order
    # is also that of the columns of `output`, and rounded blocks cannot be reordered by column.
    cycles_keys: bool


@dataclass(frozen=True, eq=False)
class FeedForward:
    """down(activation(gate(x)) * up(x)). In an expert, a `clamp` may combine the two instead."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation
    clamp: Clamp | None = None


@dataclass(frozen=True, eq=False)
class Router:
    """Chooses the `used` experts with the best score: the softmax or sigmoid of linear(norm(x)).

    `bias` is added only to rank them. An expert's weight is its score: if it `normalises`, over
    `epsilon` plus the sum of those chosen; then times `scale`, and its own in `scales`.
    """

    linear: Linear
    used: int
    normalises: bool = True
    is_sigmoid: bool = False
    epsilon: float = 0.0
    scale: float = 1.0
    bias: np.ndarray | None = None
    scales: np.ndarray | None = None
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Mixture:
    """The chosen experts' results by their weights, plus shared(x) * sigmoid(shared_gate(x)).

    The experts together, and the shared one, may each have a norm before and another after.
    """

    router: Router
    experts: tuple[FeedForward, ...]
    shared: FeedForward | None = None
    shared_gate: Linear | None = None
    norms: tuple[Norm | None, Norm | None] = (None, None)
    shared_norms: tuple[Norm | None, Norm | None] = (None, None)


@dataclass(frozen=True, eq=False)
class LayerInput:
    """output(activation(gate(x)) * this layer's part of the decoder's `LayerEmbedding`)"""

    gate: Linear
    output: Linear
    activation: Activation


Block = Attention | ShortConvolution | DeltaRule | FeedForward | Mixture | LayerInput


@dataclass(frozen=True, eq=False)
class Branch:
    """x += scale * after(block(before(x)))"""

    before: Norm | None
    block: Block
    after: Norm | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    """Its branches in turn, and then x *= scale."""

    branches: tuple[Branch, ...]
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LayerEmbedding:
    """table[token] * table_scale + norm(projection(the embedding)), in a part for each layer."""

    table: Source
    table_scale: float
    projection: Linear
    norm: Norm


@dataclass(frozen=True, eq=False)
class Decoder:
    """The logits are head(norm(x)) * logit_scale, and then cap * tanh(logits / cap).

    A tied vocabulary is one `Source`, in both `embedding` and `head`.
    """

    embedding: Source
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    context_length: int  # The longest text that the model was made for.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_embedding: LayerEmbedding | None = None
    # Whether a longer text than `context_length` would take arithmetic that is not described here.
    ends_at_context: bool = False

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def blocks(self) -> list[Block]:
        return [branch.block for layer in self.layers for branch in layer.branches]

    @property
    def matrices(self) -> list[Source]:
        return list(dict.fromkeys(_sources(self)))

    @property
    def is_float32(self) -> bool:
        return all(matrix.kind == "F32" for matrix in self.matrices)


def _sources(part: object) -> Iterator[Source]:
    if isinstance(part, Source):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _sources(each)
    elif is_dataclass(part):
        yield from _sources(tuple(getattr(part, field.name) for field in fields(part)))
