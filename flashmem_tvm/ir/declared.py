"""Declared kernels: the kinds that are asked for by name, where the others are found by fusion.

Each is a frozen record of all that its code depends on. A launch adds its *operands*, which are
places in memory, and its *sizes*, which are ints; a kind's docstring names both. Activations are
float32, with a row for each token. `schedules.declared` has a recipe for each kind.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from tvm import ir

from flashmem_tvm.ir.encodings import TEXEL_BYTES, Encoding
from flashmem_tvm.ir.operands import Storage


@dataclass(frozen=True)
class Declared:
    """An operand `x` that has rows comes with a size `x_stride`, a multiple of 4 elements."""


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"
    RELU_SQUARED = "relu_squared"
    SIGMOID = "sigmoid"


@dataclass(frozen=True)
class Clamp:
    """g * sigmoid(slope * g) * (u + 1), once the gate g and the size of u are held to `limit`."""

    slope: float
    limit: float


@dataclass(frozen=True)
class Product(Declared):
    """`x`, which has rows, times the transpose of a tile of `matrix`, into `y`, which has rows.

    The tile has `rows` rows, and is the matrix's from row `first` on. Both are sizes and multiples
    of 4, and the field `rows` is only the usual count. In this order, each result gets its `bias`,
    the activation, the scale, the soft cap and its `residual`, which has rows. If it is gated, each
    even row's result is multiplied by the next one's after the activation, which halves the width.
    A `clamp` then takes the activation's place. If it `is_quantised`, `Quantise` has made `x`.
    """

    encoding: Encoding
    storage: Storage
    columns: int
    rows: int
    has_bias: bool = False
    activation: Activation | None = None
    is_gated: bool = False
    scale: float = 1.0
    soft_cap: float | None = None
    has_residual: bool = False
    clamp: Clamp | None = None
    is_quantised: bool = False


QUANTISED_WORDS = 12


@dataclass(frozen=True)
class Quantise(Declared):
    """`y` is `x` in 8 bits, for `tokens` rows of `columns`, with `QUANTISED_WORDS` a block.

    Those are 32 int8; then, as float32, their scale, and the sums of what the first 16, the last 16
    and all of them stand for. A block that is not finite gets a scale that is not.
    """

    columns: int


@dataclass(frozen=True)
class VectorProduct(Declared):
    """The product for one token. With `epsilon`, `x` is first normalised, with `gain`.

    With `join`, there is no `x`: the token is what that kernel would make of `parts`.
    """

    product: Product
    epsilon: float | None = None
    join: "JoinSplits | None" = None


@dataclass(frozen=True)
class Unpack(Declared):
    """`y` is `scale` times the values of `tokens` encoded rows, which lie in `x`."""

    encoding: Encoding
    columns: int
    scale: float = 1.0


@dataclass(frozen=True)
class Normalise(Declared):
    """`y` is `x` over its root mean square, times `gain`, plus `residual`, all times `scale`.

    A row of each has `heads` parts of `width`, which are normalised apart and share the gain.
    If it is gated, the gain is multiplied by the SiLU of `gate`, which has rows. Sizes: `tokens`.
    """

    width: int
    heads: int
    epsilon: float
    has_residual: bool = False
    scale: float = 1.0
    is_gated: bool = False


@dataclass(frozen=True)
class Map(Declared):
    """`y` is `function(x0, x1, ...)`, element by element, for `tokens` rows of `width`."""

    function: Callable[..., ir.Expr]
    operands: int
    width: int


@dataclass(frozen=True)
class Angles(Declared):
    """`cos` and `sin`, [tokens, pairs]: of each position from `start` times `frequencies`.

    Both are multiplied by `scale`. If the size `is_long` is 1, a second run of frequencies serves.
    """

    pairs: int
    scale: float = 1.0


class CacheType(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"

    @property
    def size_bytes(self) -> int:
        return {"fp32": 4, "fp16": 2, "int8": 1}[self.value]


@dataclass(frozen=True)
class Cache:
    """Position p lies in row p % capacity: every head's key, then every head's value.

    With int8, a float32 scale for each of those follows. `head_size` is a multiple of 4.
    """

    heads: int
    head_size: int
    capacity: int
    type: CacheType

    @property
    def token_bytes(self) -> int:
        head_bytes = self.head_size * self.type.size_bytes + 4 * (self.type is CacheType.INT8)
        return -(-2 * self.heads * head_bytes // TEXEL_BYTES) * TEXEL_BYTES

    @property
    def size_bytes(self) -> int:
        return self.capacity * self.token_bytes


@dataclass(frozen=True)
class Heads:
    """What is done to the rows `q`, `k` and `v` of new tokens before they meet the cache.

    With `epsilon`, queries and keys are normalised head by head, with `q_gain` and `k_gain`, and
    values too, with no gain, if `normalises_values`. Then the first `pairs` pairs of a query or a
    key are rotated by `cos` and `sin`, [tokens, pairs]. A pair is elements i and i + pairs, or 2i
    and 2i + 1 if interleaved. Queries are multiplied by `scale`; with `growth` (a, b), also by
    1 + a * log(1 + position // b). Without `appends` there is no `k` and no `v`.
    """

    query_heads: int
    scale: float
    epsilon: float | None = None
    normalises_values: bool = False
    pairs: int = 0
    is_interleaved: bool = False
    growth: tuple[float, int] | None = None
    appends: bool = True


@dataclass(frozen=True)
class Append(Declared):
    """Puts `tokens` keys and values in `cache`, from position `start`, and the queries in `y`.

    `y` is dense. `tokens` is at most the capacity.
    """

    cache: Cache
    heads: Heads


@dataclass(frozen=True)
class Attention(Declared):
    """Causal attention of `tokens` queries in `q`, from position `start`, into `y`. Both are dense.

    `cache` holds them already. A query sees `window` positions at most, with its own. The scores
    are never stored. Each head's value in `sinks` is one more score, whose weight goes to nothing.
    """

    cache: Cache
    query_heads: int
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False


# One token's attention is shared among work groups, each with this many positions.
SPLIT_POSITIONS = 64


@dataclass(frozen=True)
class SplitAttention(Declared):
    """The append and the attention for the one token at `start`, which leaves its `parts` apart.

    `parts` is float32 [query heads, splits, head size + 4]: a weighted sum of values, then the
    largest score and the sum of the weights. Only the splits that have positions are written.
    """

    attention: Attention
    heads: Heads

    @property
    def span(self) -> int:
        """The most positions that the token can see."""
        capacity = self.attention.cache.capacity
        return min(self.attention.window or capacity, capacity)

    @property
    def splits(self) -> int:
        return -(-self.span // SPLIT_POSITIONS)

    @property
    def parts_bytes(self) -> int:
        return self.heads.query_heads * self.splits * (self.attention.cache.head_size + 4) * 4


@dataclass(frozen=True)
class JoinSplits(Declared):
    """`y` is the attention's result, from the `parts` of the token at `start`."""

    query_heads: int
    head_size: int
    span: int


@dataclass(frozen=True)
class MoveRows(Declared):
    """Copies `count` positions from `first` on, from the cache `x` to the cache `y`."""

    token_bytes: int
    x_capacity: int
    y_capacity: int
