"""The steps that blocks are made of. Each has one form for a single token and one for many."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import ir

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language.description import Linear, Norm
from flashmem_tvm.frontends.language.stock import Merged, Stock, padded
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.declared import Activation, CacheType
from flashmem_tvm.ir.encodings import BLOCK, Scaling, Source
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.listing import Call, Operand, Port, Room, RowLookup, Rows
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.sizes import Extent, bound

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Choices:
    """`can_prepare` says whether a product for one token should make its own operand."""

    max_length: int
    chunk: int
    cache: CacheType
    storage: Storage
    can_prepare: Callable[[declared.VectorProduct], bool]
    quantises: bool = False  # the activations of many tokens, for a matrix of codes


class Net:
    """Collects one entry's calls, for `tokens` tokens from position `start`.

    A call whose result nothing reads is dropped later, so a step need not know what follows it.
    """

    def __init__(self, stock: Stock, choices: Choices, start: Extent, tokens: Extent) -> None:
        self.stock, self.choices, self.start, self.tokens = stock, choices, start, tokens
        self.calls: list[Call] = []
        self.lookups: list[RowLookup] = []
        self._quantised: dict[Rows, Rows] = {}
        # How a product could make these rows by itself: its fields, and its operands.
        self._origins: dict[Rows, tuple[dict[str, Any], dict[str, Operand]]] = {}

    @property
    def is_single(self) -> bool:
        return self.tokens == 1

    def rows(self, width: int, per_token: int = 1) -> Rows:
        """New ones."""
        count = bound(self.tokens) * per_token
        return Rows(Room(count * padded(width) * FLOAT_BYTES), width, padded(width))

    def call(
        self, kernel: declared.Declared, operands: Mapping[str, Operand | None], **sizes: Extent
    ) -> None:
        """The kernel also gets `start`, `tokens` and the strides of its rows."""
        given = {name: each for name, each in operands.items() if each is not None}
        strides = {f"{name}_stride": x.stride for name, x in given.items() if isinstance(x, Rows)}
        own = {"start": self.start, "tokens": self.tokens}
        self.calls.append(Call(kernel, given, own | strides | sizes))

    def look_up(self, source: Source, ids: Port, scale: float) -> Rows:
        matrix = self.stock.matrix(source)
        encoded, y = Room(bound(self.tokens) * matrix.row_bytes), self.rows(source.columns)
        self.lookups.append(RowLookup(matrix, ids, encoded))
        self.call(declared.Unpack(matrix.encoding, matrix.columns, scale), {"x": encoded, "y": y})
        return y

    def keep_last(self, *xs: Rows) -> list[Rows]:
        """The last token's row of each. From here on the net is for that token alone."""
        if self.is_single:
            return list(xs)
        last, capacity = self.tokens - 1, bound(self.tokens)
        self.start, self.tokens = self.start + last, 1
        ys = [self.rows(x.width) for x in xs]
        for x, y in zip(xs, ys, strict=True):
            move = declared.MoveRows(x.stride * FLOAT_BYTES, capacity, 1)
            self.call(move, {"x": x, "y": y}, first=last, count=1)
        return ys

    def map(self, function: Callable[..., ir.Expr], *xs: Rows, per_token: int = 1) -> Rows:
        y = self.rows(xs[0].width, per_token)
        operands = {f"x{number}": x for number, x in enumerate(xs)}
        kernel = declared.Map(function, len(xs), y.stride)
        self.call(kernel, operands | {"y": y}, tokens=self.tokens * per_token)
        return y

    def norm(
        self,
        x: Rows,
        norm: Norm | None,
        *,
        factor: float = 1.0,
        residual: Rows | None = None,
        scale: float = 1.0,
        gate: Rows | None = None,
    ) -> Rows:
        """(norm(x) * factor * silu(gate) + residual) * scale"""
        if norm is None:
            return x
        width, y = whole_quads(len(norm.gain), "a norm's width"), self.rows(x.width)
        kernel = declared.Normalise(
            width, x.width // width, norm.epsilon, residual is not None, scale, bool(gate)
        )
        gain = self.stock.vector((norm, factor), norm.gain * np.float32(factor))
        self.call(kernel, {"x": x, "y": y, "gain": gain, "residual": residual, "gate": gate})
        if (factor, residual, scale, width, gate) == (1, None, 1, x.width, None):
            self._origins[y] = {"epsilon": norm.epsilon}, {"x": x, "gain": gain}
        return y

    def join(self, kernel: declared.JoinSplits, parts: Room) -> Rows:
        y = self.rows(kernel.query_heads * kernel.head_size)
        self.call(kernel, {"parts": parts, "y": y})
        self._origins[y] = {"join": kernel}, {"parts": parts}
        return y

    def linears(self, x: Rows, *parts: Linear) -> list[Rows]:
        """Neighbours of one encoding take one launch."""
        starts = np.cumsum([0, *(padded(part.matrix.rows) for part in parts)]).tolist()
        whole = self.rows(starts[-1])
        ys = [whole.part(at, part.matrix.rows) for at, part in zip(starts, parts, strict=False)]
        pairs = zip(parts, ys, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: self.stock.encoding(pair[0].matrix)):
            own, results = zip(*run, strict=True)
            self._product(x, self.stock.merged(own), results[0])
        return ys

    def linear(
        self,
        x: Rows,
        part: Linear,
        *,
        into: Rows | None = None,
        residual: Rows | None = None,
        **ending: Any,
    ) -> Rows:
        """`ending` has a product's `activation`, `scale` and `soft_cap`."""
        y = into or self.rows(part.matrix.rows)
        self._product(x, self.stock.merged([part]), y, residual, **ending)
        return y

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: Activation) -> Rows:
        """activation(gate(x)) * up(x)"""
        if self.stock.encoding(gate.matrix) != self.stock.encoding(up.matrix):
            gates = self.linear(x, gate, activation=activation)
            return self.map(multiplied, gates, self.linear(x, up))
        y, both = self.rows(gate.matrix.rows), self.stock.merged([gate, up], in_turns=True)
        self._product(x, both, y, activation=activation, is_gated=True)
        return y

    def _product(
        self, x: Rows, merged: Merged, y: Rows, residual: Rows | None = None, **ending: Any
    ) -> None:
        matrix = merged.matrix
        product = declared.Product(
            matrix.encoding,
            self.choices.storage,
            matrix.columns,
            matrix.rows,
            has_bias=merged.bias is not None,
            has_residual=residual is not None,
            **ending,
        )
        operands: dict[str, Operand | None] = {"x": x, "matrix": matrix, "y": y}
        operands |= {"bias": merged.bias, "residual": residual}
        kernel, sources = self.fitted(product, x)
        self.call(kernel, operands | sources)

    def fitted(
        self, product: declared.Product, x: Rows, may_quantise: bool = True
    ) -> tuple[declared.Product | declared.VectorProduct, dict[str, Operand]]:
        """The kernel for this many tokens, and the operands from which it makes `x` itself."""
        if not self.is_single:
            if (
                not (may_quantise and self.choices.quantises)
                or product.encoding.scaling is Scaling.NONE
            ):
                return product, {}
            return replace(product, is_quantised=True), {"x": self._in_8_bits(x, product.columns)}
        fields, sources = self._origins.get(x, ({}, {}))
        if self.choices.can_prepare(kernel := declared.VectorProduct(product, **fields)):
            return kernel, sources
        return declared.VectorProduct(product), {}

    def _in_8_bits(self, x: Rows, columns: int) -> Rows:
        if x not in self._quantised:
            per_token = x.room.size_bytes // (bound(self.tokens) * x.stride * FLOAT_BYTES)
            y = self.rows(ceil_div(columns, BLOCK) * declared.QUANTISED_WORDS, per_token)
            self.call(declared.Quantise(columns), {"x": x, "y": y}, tokens=self.tokens * per_token)
            self._quantised[x] = y
        return self._quantised[x]


def multiplied(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return a * b


def whole_quads(size: int, what: str) -> int:
    if size % LANES:
        raise Error(
            f"{what} is {size} in this model, and only multiples of {LANES} are supported; "
            "export the model to ONNX and compile that"
        )
    return size
