"""One token times a matrix: a team of work items shares each row, and takes it a block at a time.

Only a few neighbours in a team are neighbours in the group. The others are on other rows, so they
read the same activations, and those come from the cache at once.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.encodings import BLOCK
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.decoding import QUADS, Block, EncodedRows
from flashmem_tvm.schedules.epilogue import finish
from flashmem_tvm.schedules.expressions import (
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
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.split_attention import join_share
from flashmem_tvm.schedules.writer import Array, Lanes, Memory, Writer

# Room for the partial sums, beside a normalised token.
_SUMS_BYTES = 6 << 10
# With more rows than a large GPU's, smaller teams would not fit their sums in that room.
_LEAST_PHONE_TEAM = 8
# A staged block takes one quad more than it has, so that neighbours use different banks.
_STAGED_QUADS = QUADS + 1
# A core of a large GPU reads this much from its cache in about the time of a launch.
_MOST_JOINED_BYTES = 320 << 10


@dataclass(frozen=True)
class Tiling:
    team: int  # work items on one row
    across: int  # of them, how many are neighbours in the group
    teams: int  # in a group
    rows: int  # of a team
    depth: int  # blocks of each row that a work item fetches at once


@dataclass(frozen=True)
class Task:
    """What one work group does: which of the matrix's groups it is, and for which rows."""

    matrix: Memory | Lanes
    group: ir.Expr
    x_row: Index = 0
    y_row: Index = 0
    member: Index = 0
    is_live: ir.Expr | bool = True


def can_prepare(kernel: declared.VectorProduct, target: Target) -> bool:
    """Whether every group should make the token for itself, in local memory, to save a launch."""
    columns = kernel.product.columns
    if kernel.join is not None:
        read_bytes = ceil_div(kernel.join.span, declared.SPLIT_POSITIONS) * columns * 4
        if not target.fast_local_memory or read_bytes > _MOST_JOINED_BYTES:
            return False
    return _can_stage(kernel.product, target)


def _can_stage(product: declared.Product, target: Target) -> bool:
    # Floats take so few registers that Adreno runs them in wide waves, as it would half the items.
    room_bytes = target.local_room(target.max_group_size // (1 + (product.encoding.bits > 8)))
    token_bytes = ceil_div(product.columns, BLOCK) * _STAGED_QUADS * LANES * 4
    return target.stages and token_bytes + _SUMS_BYTES <= room_bytes


def choose_tiling(kernel: declared.VectorProduct, target: Target) -> Tiling:
    product = kernel.product
    blocks, items = ceil_div(product.columns, BLOCK), target.max_group_size
    rows = 2 if product.encoding.bits <= 8 else 1
    if target.is_phone:  # Its rows share the loads of the token, and each has its texels at once.
        rows = 1 << max(target.register_quads // len(product.encoding.fields), 1).bit_length() - 1
        rows = rows if _can_stage(product, target) else min(rows, 2)
        blocks = ceil_div(blocks, 1 + (blocks % 2 == 0 and product.encoding.bits <= 8))
    # The smallest team that still fills the device, with no more rounds than that needs.
    wanted = min(ceil_div(2 * target.busy_items * rows, product.rows), blocks, items // 4)
    wanted = max(wanted, min(blocks, _LEAST_PHONE_TEAM)) if target.is_phone else wanted
    steps = ceil_div(blocks, wanted)
    across = 4 if blocks % 4 == 0 else 2
    team = ceil_div(ceil_div(blocks, steps), across) * across
    teams = 1 << (items // team).bit_length() - 1
    return Tiling(
        team, across, teams, rows, 2 if steps % 2 == 0 and rows > 1 and not target.is_phone else 1
    )


class VectorProduct(Recipe[declared.VectorProduct]):
    name = "vector_product"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: declared.VectorProduct, target: Target, copies: int = 1) -> None:
        """A launch computes `copies` such products."""
        super().__init__(kernel, target)
        whole = replace(kernel.product, rows=kernel.product.rows * copies)
        self.tiling = choose_tiling(replace(kernel, product=whole), target)

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["rows"], self.tiling.teams * self.tiling.rows)

    def flops(self, sizes: Sizes) -> Extent:
        return 2 * sizes["rows"] * self.kernel.product.columns

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        return sizes["rows"] * self.kernel.product.encoding.row_bytes(self.kernel.product.columns)

    def write(self, w: Writer) -> None:
        is_texture = self.kernel.product.storage is Storage.TEXTURE
        with w.launch(self.group_size) as (group, _):
            self.write_group(w, Task(w.memory("matrix", "uint32", is_texture=is_texture), group))

    @property
    def group_size(self) -> int:
        return self.tiling.team * self.tiling.teams

    def write_group(self, w: Writer, task: Task) -> None:
        t, item = self.tiling, w.item
        slot = w.let(mod(div(item, t.across), t.teams), "slot")
        member = w.let(div(item, t.across * t.teams) * t.across + mod(item, t.across), "member")
        first = w.let(task.group * (t.teams * t.rows), "first")
        places = [w.let(slot * t.rows + number) for number in range(t.rows)]
        rows = [w.let(least(first + place, w.size("rows") - 1), "row") for place in places]
        sums = w.private(t.rows, real(0))
        add_up = self._add_in_pairs if self.target.is_phone else self._add_up
        squares = add_up(w, task, member, rows, sums)
        places = [place * (t.team | 1) + member for place in places]
        self._store(w, task, first, places, sums, squares)

    def _add_in_pairs(
        self, w: Writer, task: Task, member: ir.Expr, rows: list[ir.Expr], sums: Array
    ) -> Array | None:
        """An item takes two blocks in a row where they share scales, and fetches those once."""
        product, team = self.kernel.product, self.tiling.team
        quad_of, squares = self._token(w, task.x_row)
        for memory, skipped in task.matrix.one_by_one():
            matrix = EncodedRows(w, memory, product.encoding, product.columns, skipped)
            shared = matrix.paired_fields
            span, others = 2 if shared else 1, product.encoding.fields[: -len(shared) or None]
            with w.loop(ceil_div(matrix.blocks, team * span), unroll=1) as step:
                first = w.let((step * team + member) * span, "block")
                with w.when(matrix.blocks % (team * span) == 0 or first < matrix.blocks):
                    words: list[list[ir.Expr]] = [[]] * len(rows)
                    if shared:
                        words = [
                            [
                                matrix.words_of(*pair, first)[0]
                                for pair in zip(shared, texels, strict=True)
                            ]
                            for texels in matrix.fetch_all([(row, first) for row in rows], shared)
                        ]
                    with w.loop(span, unroll=1) as number:
                        block = w.let(first + number, "block")
                        own = matrix.fetch_all([(row, block) for row in rows], others)
                        blocks = [
                            Block(matrix, a + b, block) for a, b in zip(own, words, strict=True)
                        ]
                        _add_together(w, sums, blocks, functools.partial(quad_of, block))
        return squares

    def _add_up(
        self, w: Writer, task: Task, member: ir.Expr, rows: list[ir.Expr], sums: Array
    ) -> Array | None:
        product, t = self.kernel.product, self.tiling
        matrix = EncodedRows(w, task.matrix, product.encoding, product.columns)
        rounds = ceil_div(matrix.blocks, t.team * t.depth)
        is_even = matrix.blocks % (t.team * t.depth) == 0

        def fetch(step: ir.Expr) -> list[tuple[ir.Expr, list[list[ir.Expr]]]]:
            blocks = [w.let((step * t.depth + n) * t.team + member) for n in range(t.depth)]
            inside = [e if is_even else w.let(least(e, matrix.blocks - 1)) for e in blocks]
            texels = matrix.fetch_all([(row, block) for block in inside for row in rows])
            return [(block, texels[n * t.rows :][: t.rows]) for n, block in enumerate(blocks)]

        # Weights that are asked for before the barrier arrive while the token is staged.
        early = fetch(w.let(0)) if rounds == 1 else None
        quad_of, squares = self._token(w, task.x_row)
        with w.when(task.is_live), w.loop(rounds, unroll=1) as step:
            for block, texels in early or fetch(step):
                with w.when(is_even or block < matrix.blocks):
                    xs = [quad_of(block, quad) for quad in range(QUADS)]
                    for number, each in enumerate(texels):
                        sums[number] = _added(w, sums[number], Block(matrix, each, block), xs)
        return squares

    def _token(
        self, w: Writer, row: Index
    ) -> tuple[Callable[[ir.Expr, int], ir.Expr], Array | None]:
        """A way to read the token's quads, and with a norm, some sums of its squares."""
        quads = self.kernel.product.columns // LANES

        def padded(at: ir.Expr, load: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
            if quads % QUADS == 0:
                return load(at)
            return w.let(tirx.Select(at < quads, load(least(at, quads - 1)), spread(0)))

        def given(at: ir.Expr) -> ir.Expr:
            x = w.memory("x")
            return padded(at, lambda inside: x.load(x.row(row, LANES) + inside, LANES))

        def staged_quad(block: ir.Expr, quad: int) -> ir.Expr:
            return staged[block * _STAGED_QUADS + quad]

        # A phone would ask for a whole block of the token at once, and has no registers for that.
        is_staged = self.target.is_phone and _can_stage(self.kernel.product, self.target)
        if self.kernel.epsilon is None and self.kernel.join is None and not is_staged:
            return lambda block, quad: given(block * QUADS + quad), None
        blocks = ceil_div(quads, QUADS)
        staged = w.local(blocks * _STAGED_QUADS, QUAD)
        if self.kernel.epsilon is None:
            with w.shared_loop(blocks * QUADS, unroll=1) as at:
                staged[at + div(at, QUADS)] = (
                    padded(at, functools.partial(_joined, w, join))
                    if (join := self.kernel.join)
                    else given(at)
                )
            w.barrier()
            return staged_quad, None
        squares, own = w.local(w.group_size), w.private(1, real(0))
        with w.shared_loop(blocks * QUADS) as at:
            value = given(at)
            own[0] = dot(value, value, own[0])
            staged[at + div(at, QUADS)] = value * padded(
                at, lambda i: w.memory("gain").load(i, LANES)
            )
        squares[w.item] = own[0]
        w.barrier()
        count = _fewer(w.group_size)
        fewer = w.local(count)
        with w.when(w.item < count):
            fewer[w.item] = total(squares[w.item + at] for at in range(0, w.group_size, count))
        return staged_quad, fewer

    def _store(
        self,
        w: Writer,
        task: Task,
        first: ir.Expr,
        places: list[ir.Expr],
        sums: Array,
        squares: Array | None,
    ) -> None:
        product, t = self.kernel.product, self.tiling
        stride, width = t.team | 1, 1 + product.is_gated
        shared = w.local(t.teams * t.rows * stride)
        for number, place in enumerate(places):
            shared[place] = sums[number]
        w.barrier()
        with w.shared_loop(t.teams * t.rows // width) as result:
            place = w.let(result * width)
            with w.when(task.is_live), w.when(first + place < w.size("rows")):
                values = [
                    total(shared[(place + side) * stride + each] for each in range(t.team))
                    for side in range(width)
                ]
                if squares is not None and self.kernel.epsilon is not None:
                    square = total(squares[at] for at in range(_fewer(w.group_size)))
                    mean = square * real(1 / product.columns)
                    factor = w.let(tirx.rsqrt(mean + real(self.kernel.epsilon)), "factor")
                    values = [value * factor for value in values]
                finish(w, product, task.y_row, first + place, values, task.member)


def _joined(w: Writer, join: declared.JoinSplits, at: ir.Expr) -> ir.Expr:
    head, quad = (w.let(each(at, join.head_size // LANES)) for each in (div, mod))
    value, _, weight = join_share(w, join, head, quad, 0, 1, together=8)
    return value * spread(real(1) / weight)


def _fewer(items: int) -> int:
    """How many sums the squares of a group are first gathered into."""
    return next(count for count in (16, 8, 4, 2, 1) if items % count == 0)


def _added(w: Writer, found: ir.Expr, block: Block, xs: list[ir.Expr]) -> ir.Expr:
    for part in block.parts:
        inner: list[ir.Expr] = []
        for quad in part.quads:
            inner = [w.let(dot(block.codes(quad), xs[quad], *inner))]
        found += inner[0] if part.scale is None else inner[0] * part.scale
        if part.offset is not None:
            found += total(lanes(w.let(total(xs[quad] for quad in part.quads)))) * part.offset
    return found


def _add_together(
    w: Writer, sums: Array, blocks: list[Block], quad_of: Callable[[int], ir.Expr]
) -> None:
    """A quad of the token at a time for all the rows, since a phone cannot hold a block of it."""
    for parts in zip(*(each.parts for each in blocks), strict=True):
        inner: list[list[ir.Expr]] = [[] for _ in blocks]
        own: list[ir.Expr] = []
        for quad in parts[0].quads:
            x = quad_of(quad)
            inner = [[w.let(dot(b.codes(quad), x, *s))] for b, s in zip(blocks, inner, strict=True)]
            own = own if parts[0].offset is None else [w.let(total([*own, *lanes(x)]))]
        for number, (part, (found,)) in enumerate(zip(parts, inner, strict=True)):
            found = sums[number] + (found if part.scale is None else found * part.scale)
            sums[number] = found if part.offset is None else found + own[0] * part.offset
