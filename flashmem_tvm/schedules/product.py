"""Many tokens times a matrix: a group decodes a block of its rows once, for all its tokens."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.expr import cast, ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.decoding import QUADS, Block, EncodedRows
from flashmem_tvm.schedules.epilogue import finish
from flashmem_tvm.schedules.expressions import (
    HALF_QUAD,
    QUAD,
    Index,
    div,
    dot,
    lanes,
    least,
    mod,
    real,
    spread,
    total,
    vector,
    word,
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.writer import Array, Lanes, Memory, Writer

# Neighbours in a group cover this many teams' rows, and then go on to other tokens.
_ACROSS = 8


@dataclass(frozen=True)
class Tiling:
    """A team has `down` by `across` work items, each with `tokens` by `rows` sums.

    A group's `teams` share each block's columns, which keeps a large GPU busy with few results.
    """

    down: int
    across: int
    tokens: int
    rows: int
    unroll: int = QUADS
    teams: int = 1


@dataclass(frozen=True)
class Band:
    """One group's share of `tokens` tokens, and of the matrix's rows."""

    matrix: Memory | Lanes
    number: ir.Expr
    group: ir.Expr
    tokens: ir.Expr
    x_row: Callable[[ir.Expr], ir.Expr] = lambda token: token
    y_row: Callable[[ir.Expr], ir.Expr] = lambda token: token
    member: Index = 0


@dataclass(frozen=True)
class Staging:
    """Local memory for a block of tokens and of rows, and for joining the teams' sums."""

    tokens: Array
    weights: Array
    room: Array


def choose_tiling(kernel: declared.Product, target: Target) -> Tiling:
    if target.is_phone:  # A large group could get wide waves for halves, and so fewer.
        side = 8 if target.capabilities.half_arithmetic else 16
        return Tiling(side, side, 4, 4, unroll=1)
    if kernel.rows >= 32 * target.cores:
        return Tiling(8, 16, 8, 8, unroll=2)
    if kernel.columns >= 2 * kernel.rows >= 16 * target.cores:
        return Tiling(16, 8, 8, 8, unroll=4, teams=2)
    return Tiling(16, 8, 4, 8, unroll=4)


class Product(Recipe[declared.Product]):
    name = "product"
    operator_class = OperatorClass.CONTRACTION

    def __init__(
        self, kernel: declared.Product, target: Target, tiling: Tiling | None = None
    ) -> None:
        super().__init__(kernel, target)
        self.tiling = t = tiling or choose_tiling(kernel, target)
        self.tokens, self.rows = t.down * t.tokens, t.across * t.rows  # of a group
        self.staged_type = HALF_QUAD if target.capabilities.half_arithmetic else QUAD

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["tokens"], self.tokens) * ceil_div(sizes["rows"], self.rows)

    def flops(self, sizes: Sizes) -> Extent:
        return 2 * sizes["tokens"] * sizes["rows"] * self.kernel.columns

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        columns, rows = self.kernel.columns, sizes["rows"]
        return rows * self.kernel.encoding.row_bytes(columns) + 4 * sizes["tokens"] * (
            columns + rows
        )

    def write(self, w: Writer) -> None:
        tokens, is_texture = w.size("tokens"), self.kernel.storage is Storage.TEXTURE
        with w.launch(self.group_size) as (group, _):
            # Groups that share rows are neighbours, so that the rows are fetched from memory once.
            bands = w.let(div(tokens + self.tokens - 1, self.tokens), "bands")
            matrix = w.memory("matrix", "uint32", is_texture=is_texture)
            band = Band(matrix, mod(group, bands), div(group, bands), tokens)
            self.write_band(w, self.staging(w), band)

    @property
    def group_size(self) -> int:
        return self.tiling.down * self.tiling.across * self.tiling.teams

    def staging(self, w: Writer) -> Staging | None:
        tokens, weights = (w.local(n * QUADS, self.staged_type) for n in (self.tokens, self.rows))
        needs_room = self.staged_type != QUAD and self.tiling.teams > 1
        return Staging(tokens, weights, w.local(w.group_size, QUAD) if needs_room else weights)

    def write_band(self, w: Writer, staging: Staging | None, band: Band) -> None:
        assert staging is not None
        kernel, t = self.kernel, self.tiling
        items, quads = t.down * t.across, QUADS // t.teams
        matrix = EncodedRows(w, band.matrix, kernel.encoding, kernel.columns)
        first_token = w.let(band.number * self.tokens, "token")
        first_row = w.let(band.group * self.rows, "row")
        team, item = w.let(div(w.item, items) if t.teams > 1 else 0), w.let(mod(w.item, items))
        down = w.let(mod(div(item, _ACROSS), t.down), "down")
        across = w.let(div(item, _ACROSS * t.down) * _ACROSS + mod(item, _ACROSS), "across")

        def x_row(number: ir.Expr) -> ir.Expr:
            return band.x_row(least(first_token + number, band.tokens - 1))

        stage = _Stage(w, self, matrix, staging, x_row, first_row)
        sums = w.private(t.tokens * t.rows, real(0))
        stage.fetch(w.let(0))
        with w.loop(matrix.blocks, unroll=1) as block:
            stage.store(block)
            w.barrier()
            stage.fetch(w.let(least(block + 1, matrix.blocks - 1), "next"))
            with (
                self._block_sums(w, sums) as parts,
                w.loop(quads, unroll=min(t.unroll, quads)) as quad,
            ):
                self._multiply(w, stage, parts, w.let(team * quads + quad), down, across)
            w.barrier()
        for number in range(t.tokens):
            token = w.let(first_token + number * t.down + down, "token")
            for at in range(0, t.rows, LANES):
                row = w.let(first_row + at * t.across + across * LANES, "row")
                own = [sums[number * t.rows + at + lane] for lane in range(LANES)]
                is_stored = tirx.all(token < band.tokens, row < w.size("rows"))
                if t.teams > 1:
                    own = self._joined(w, staging.room, own, item)
                    is_stored = tirx.all(is_stored, tirx.EQ(team, number % t.teams))
                with w.when(is_stored):
                    finish(w, kernel, band.y_row(token), row, own, band.member)

    @contextlib.contextmanager
    def _block_sums(self, w: Writer, sums: Array) -> Iterator[Array]:
        """Half arithmetic adds in pairs, and only within a block, so that its errors stay small."""
        if self.staged_type == QUAD:
            yield sums
            return
        count = self.tiling.tokens * self.tiling.rows
        pairs = w.private(count, tirx.Broadcast(tirx.const(0, "float16"), 2))
        yield pairs
        for at in range(count):
            sums[at] = sums[at] + total(lanes(pairs[at])).astype("float32")

    def _joined(self, w: Writer, room: Array, own: list[ir.Expr], item: ir.Expr) -> list[ir.Expr]:
        """The sum of all teams' values."""
        items = w.group_size // self.tiling.teams
        room[w.item] = vector(own)
        w.barrier()
        found = w.let(total(room[item + at] for at in range(0, w.group_size, items)))
        w.barrier()
        return lanes(found)

    def _multiply(
        self, w: Writer, stage: "_Stage", sums: Array, quad: ir.Expr, down: ir.Expr, across: ir.Expr
    ) -> None:
        t = self.tiling
        left, right = w.let(_place(down, quad)), w.let(quad * self.rows + across)
        weights = [stage.weights[right + number * t.across] for number in range(t.rows)]
        for token in range(t.tokens):
            x = stage.tokens[left + token * t.down * QUADS]
            for row, each in enumerate(weights, token * t.rows):
                sums[row] = (dot if self.staged_type == QUAD else _paired_dot)(x, each, sums[row])


def _paired_dot(a: ir.Expr, b: ir.Expr, start: ir.Expr) -> ir.Expr:
    pairs = (vector(lanes(a)[at : at + 2]) * vector(lanes(b)[at : at + 2]) for at in (0, 2))
    return total((start, *pairs))


def _place(token: ir.Expr, quad: ir.Expr) -> ir.Expr:
    """Quads are shuffled, so that neighbouring tokens have each in different banks."""
    return token * QUADS + (quad ^ mod(token, QUADS))


class _Stage:
    """A block of a group's tokens and rows in local memory, and the next one in registers."""

    def __init__(
        self,
        w: Writer,
        recipe: Product,
        matrix: EncodedRows,
        staging: Staging,
        x_row: Callable[[ir.Expr], ir.Expr],
        row: ir.Expr,
    ) -> None:
        self._w, self._matrix, self._rows = w, matrix, recipe.rows
        self._quads, items, across = (
            recipe.kernel.columns // LANES,
            w.group_size,
            recipe.tiling.across,
        )
        assert recipe.rows <= items and recipe.tokens * QUADS % items == 0
        self.tokens, self.weights, self._dtype = staging.tokens, staging.weights, recipe.staged_type
        self._quad = w.let(mod(w.item, QUADS), "quad")
        own = [w.let(div(w.item, QUADS) + at) for at in range(0, recipe.tokens, items // QUADS)]
        self._places = [w.let(_place(each, self._quad)) for each in own]
        self._starts = [w.let(w.memory("x").row(x_row(each), LANES)) for each in own]
        # A work item's sums are for four neighbouring rows, which lie `across` apart here.
        number, team = div(w.item, across), mod(w.item, across)
        row += (div(number, LANES) * across + team) * LANES + mod(number, LANES)
        self._row = w.let(least(row, w.size("rows") - 1), "row")
        self._xs = w.private(len(own), spread(0))
        self._texels = w.private(len(matrix.encoding.fields), spread(word(0)))

    def fetch(self, block: ir.Expr) -> None:
        w = self._w
        quad = w.let(block * QUADS + self._quad)
        is_ragged = self._quads % QUADS != 0
        for number, start in enumerate(self._starts):
            x = w.memory("x").load(
                start + (least(quad, self._quads - 1) if is_ragged else quad), LANES
            )
            self._xs[number] = tirx.Select(quad < self._quads, x, spread(0)) if is_ragged else x
        with w.when(self._rows == w.group_size or w.item < self._rows):
            for number, texel in enumerate(self._matrix.fetch(self._row, block)):
                self._texels[number] = texel

    def store(self, block: ir.Expr) -> None:
        w = self._w
        for number, place in enumerate(self._places):
            self.tokens[place] = cast(self._xs[number], self._dtype)
        with w.when(self._rows == w.group_size or w.item < self._rows):
            texels = [self._texels[at] for at in range(len(self._matrix.encoding.fields))]
            for quad, value in enumerate(Block(self._matrix, texels, block).values()):
                self.weights[quad * self._rows + w.item] = cast(value, self._dtype)
