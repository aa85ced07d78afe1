"""The code of a matmul's work group, for one tiling that loads its operands where it uses them."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir.expr import as_index, cast, ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Size, bound
from flashmem_tvm.schedules.code import Code, lane_of, pack
from flashmem_tvm.schedules.expressions import QUAD
from flashmem_tvm.schedules.matmul_cost import Tiling

Place = dict[ir.Var, ir.Expr]
_ZERO = tirx.const(0, "float32")


@dataclass
class Group:
    """The code of one work group. An item's rows and quads are interleaved with its neighbours'."""

    code: Code
    tiling: Tiling
    b: ir.Expr
    first_row: ir.Expr
    first_quad: ir.Expr
    item: ir.Expr
    sums: ir.Var
    local: ir.Var

    def write(self) -> None:
        code, tiling = self.code, self.tiling
        self.reduction = code.kernel.reductions[0]
        self.k_quads = ceil_div(self.reduction.k.size, LANES)
        self.item_n, self.item_m = map(code.index, ("item_n", "item_m"), self._place())
        self.item_k = code.index("item_k", self.item // tiling.plane)
        for at in range(tiling.sums):
            code.set(self.sums, at, self._as_sum(tirx.Broadcast(_ZERO, LANES)))
        self._sum()
        if str(self.sums.dtype) != QUAD:
            halves, self.sums = self.sums, code.private(tiling.sums)
            for at in range(tiling.sums):
                code.set(self.sums, at, cast(halves[at], QUAD))
        if tiling.items_k > 1:
            self._finish_split()
        else:
            self._finish_own()

    def _place(self) -> tuple[ir.Expr, ir.Expr]:
        """The item's column and row in its plane."""
        t = self.tiling
        return self.item % t.items_n, self.item // t.items_n % t.items_m

    def _row(self, within: ir.Expr) -> ir.Expr:
        return self.code.clamped("m", self.first_row + within, self.code.kernel.m.size)

    def _quad(self, within: ir.Expr) -> ir.Expr:
        quads = ceil_div(self.code.kernel.n.size, LANES)
        return self.code.clamped("n_quad", self.first_quad + within, quads)

    def _operand_places(
        self, rows: Iterable[ir.Expr], quads: Iterable[ir.Expr]
    ) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """The rows and quads that an item loads, with their share of the addressing done."""
        kernel, product = self.code.kernel, self.reduction.value
        rows, quads = list(rows), list(map(self._quad, quads))
        for m in rows:
            self.code.prepare([product.a], {kernel.b.var: self.b, kernel.m.var: m})
        for quad, lane in itertools.product(quads, range(LANES)):
            self.code.prepare(
                [product.b], {kernel.b.var: self.b, kernel.n.var: quad * LANES + lane}
            )
        return rows, quads

    def _own_row(self, number: ir.Expr | int, item_m: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """One of an item's rows, and whether the item is to store it."""
        row = number * self.tiling.items_m + item_m
        return self._row(row), self.first_row + row < as_index(self.code.kernel.m.size)

    def _own_places(self) -> tuple[list[ir.Expr], list[ir.Expr]]:
        tiling = self.tiling
        return self._operand_places(
            (self._own_row(at, self.item_m)[0] for at in range(tiling.rows)),
            (at * tiling.items_n + self.item_n for at in range(tiling.quads)),
        )

    def _masked(self, term: ir.Expr, k_quad: ir.Expr, step: int) -> ir.Expr:
        """0 beyond the end of the reduction. Both factors need it: either may be NaN there."""
        inside = k_quad * LANES + step < as_index(self.reduction.k.size)
        return self.code.choose(inside, term, _ZERO)

    def _at(self, at: Place, k_quad: ir.Expr, step: int) -> Place:
        inside = self.code.clamped("k_quad", k_quad, bound(self.k_quads))
        return at | {self.code.kernel.b.var: self.b, self.reduction.k.var: inside * LANES + step}

    def _term(self, factor: ir.Expr, at: Place, k_quad: ir.Expr, step: int, mask: bool) -> ir.Expr:
        """A factor at one step of the reduction."""
        term = self.code.evaluate(factor, self._at(at, k_quad, step))
        return self._masked(term, k_quad, step) if mask else term

    def _left(
        self, m: ir.Expr, k_quad: ir.Expr, mask: bool, factor: ir.Expr | None = None
    ) -> ir.Expr:
        """Four steps of one row, as a vector."""
        at = {self.code.kernel.m.var: m}
        factor = self.reduction.value.a if factor is None else factor
        terms = [self._term(factor, at, k_quad, step, mask) for step in range(LANES)]
        return self.code.let(pack(terms), "left")

    def _right(self, n_quad: ir.Expr, k_quad: ir.Expr, mask: bool) -> list[ir.Expr]:
        """Four steps of four columns, as a vector a step."""
        factor, n = self.reduction.value.b, self.code.kernel.n.var
        columns = [{n: n_quad * LANES + lane} for lane in range(LANES)]
        return [
            self.code.let(
                pack([self._term(factor, at, k_quad, i, mask) for at in columns]), "right"
            )
            for i in range(LANES)
        ]

    def _as_sum(self, quad: ir.Expr) -> ir.Expr:
        dtype = str(self.sums.dtype)
        return quad if dtype == QUAD else self.code.let(cast(quad, dtype), "rounded")

    def _multiply(self, lefts: list[ir.Expr], rights: list[list[ir.Expr]]) -> None:
        lefts, rights = list(map(self._as_sum, lefts)), [list(map(self._as_sum, r)) for r in rights]
        for at, (left, right) in enumerate(itertools.product(lefts, rights)):
            dtype = str(self.sums.dtype)
            total = Intrinsic.ADD_PRODUCTS(dtype, self.sums[at], left, *right)
            self.code.set(self.sums, at, total)

    def _sum(self) -> None:
        code, tiling = self.code, self.tiling
        rows, quads = self._own_places()

        def operands(k_quad: ir.Expr, mask: bool) -> tuple[list[ir.Expr], list[list[ir.Expr]]]:
            lefts = [self._left(m, k_quad, mask) for m in rows]
            return lefts, [self._right(n, k_quad, mask) for n in quads]

        # Whole rounds need no test for the end of the reduction.
        rounds = self.reduction.k.size // (LANES * tiling.round_quads)
        if bound(rounds):
            with code.loop(rounds, unroll=1) as number:
                start = code.index("k_round", number * tiling.items_k + self.item_k) * tiling.depth
                for each in [operands(start + at, mask=False) for at in range(tiling.depth)]:
                    self._multiply(*each)
        done = rounds * tiling.round_quads
        if done != self.k_quads:
            with code.loop(ceil_div(self.k_quads - done, tiling.items_k), unroll=1) as number:
                k_quad = as_index(done) + number * tiling.items_k + self.item_k
                with code.when(k_quad < as_index(self.k_quads)):
                    k_quad = code.clamped("k_quad", k_quad, bound(self.k_quads))
                    self._multiply(*operands(k_quad, mask=True))

    def _finish_own(self) -> None:
        finished = [[self.sums[at]] for at in range(self.tiling.sums)]
        for number, (total,) in self.code.one_by_one(finished):
            self._store(total, number, self.item_m, self.item_n)

    def _finish_split(self) -> None:
        """Add up the parts of the reduction through local memory; all items share the epilogue."""
        code, tiling, parts = self.code, self.tiling, self.tiling.items_k
        results = tiling.sums * tiling.plane

        def places(part: ir.Expr) -> list[ir.Expr]:
            own = self.item_m * tiling.items_n + self.item_n
            return [part * results + at * tiling.plane + own for at in range(tiling.sums)]

        while parts * results > math.prod(int(size) for size in self.local.shape):
            parts //= 2
            with code.when(tirx.all(self.item_k >= parts, self.item_k < 2 * parts)):
                for at, place in enumerate(places(self.item_k - parts)):
                    code.set(self.local, place, self.sums[at])
            code.barrier()
            with code.when(self.item_k < parts):
                for at, place in enumerate(places(self.item_k)):
                    code.set(self.sums, at, self.sums[at] + self.local[place])
            code.barrier()
        with code.when(self.item_k < parts):
            for at, place in enumerate(places(self.item_k)):
                code.set(self.local, place, self.sums[at])
        code.barrier()
        total = code.private(1)
        with code.loop(ceil_div(results, tiling.items), unroll=1) as number:
            result = number * tiling.items + self.item
            with code.when(result < results):
                result = code.clamped("result", result, results)
                code.set(total, 0, tirx.Broadcast(_ZERO, LANES))
                with code.loop(parts, unroll=4) as part:
                    code.set(total, 0, total[0] + self.local[part * results + result])
                item_m, item_n = result // tiling.items_n % tiling.items_m, result % tiling.items_n
                self._store(code.let(total[0], "sum"), result // tiling.plane, item_m, item_n)

    def _store(self, total: ir.Expr, at: ir.Expr, item_m: ir.Expr, item_n: ir.Expr) -> None:
        """Finish sum number `at` of the item at (item_m, item_n)."""
        kernel, tiling = self.code.kernel, self.tiling
        m, has_row = self._own_row(at // tiling.quads, item_m)
        quad = at % tiling.quads * tiling.items_n + item_n
        place, n_quad = {kernel.b.var: self.b, kernel.m.var: m}, self._quad(quad)
        elements = [
            place
            | {kernel.n.var: n_quad * LANES + lane, self.reduction.result: lane_of(total, lane)}
            for lane in range(LANES)
        ]
        inside = tirx.all(
            has_row,
            self.first_quad + quad < as_index(ceil_div(kernel.n.size, LANES)),
        )
        if isinstance(kernel.b.size, Size):
            inside = tirx.all(inside, as_index(kernel.b.size) > 0)
        self.code.store(elements, inside)
