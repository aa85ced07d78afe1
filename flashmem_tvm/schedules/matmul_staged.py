"""A matmul's work group that loads its operands into local memory together, a round ahead."""

import itertools

import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.ir.expr import as_index, ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Size, bound
from flashmem_tvm.schedules.code import lane_of, pack
from flashmem_tvm.schedules.expressions import spread
from flashmem_tvm.schedules.indexing import is_about_indices
from flashmem_tvm.schedules.matmul_cost import UNROLLED
from flashmem_tvm.schedules.matmul_group import Group


class StagedGroup(Group):
    """Local memory holds the left operand as [k quad][row], then the right as [step][quad].

    A *job* is the loading of one vector of the left, or four of the right.
    """

    def _place(self) -> tuple[ir.Expr, ir.Expr]:
        """Unrolled, neighbours form squares: NVIDIA then serves two of them in one local read."""
        t, item = self.tiling, self.item
        if t.staged != UNROLLED or 1 in (t.items_m, t.items_n):
            return super()._place()
        square, across = item % t.plane // 4, t.items_n // 2
        return square % across * 2 + item % 2, square // across * 2 + item // 2 % 2

    def _sum(self) -> None:
        code, t, length = self.code, self.tiling, self.reduction.k.size
        self._lefts, self._rights = t.group_rows * t.round_quads, t.group_quads * t.round_quads
        self._left_jobs, self._right_jobs = (
            [at * t.items + self.item for at in range(ceil_div(count, t.items))]
            for count in (self._lefts, self._rights)
        )
        self._rows, self._quads = self._operand_places(
            (self._row(job // t.round_quads) for job in self._left_jobs),
            (job % t.group_quads for job in self._right_jobs),
        )
        self._fetched = code.private(len(self._left_jobs) + LANES * len(self._right_jobs))
        rounds = ceil_div(self.k_quads, t.round_quads)
        is_ragged = isinstance(length, Size) or length % (LANES * t.round_quads) != 0
        if bound(rounds) == 1:
            self._fetch(as_index(0))
            self._publish(as_index(0), is_ragged)
            code.barrier()
            self._multiply_round()
            code.barrier()
            return
        # One turn more than there are rounds, so that the code that fetches stands only once.
        with code.loop(rounds + 1, unroll=1) as number:
            with code.when(number < as_index(rounds)):
                self._fetch(code.clamped("next", number, bound(rounds)) * t.round_quads)
            with code.when(number > 0):
                self._multiply_round()
            code.barrier()
            self._publish(number, is_ragged)
            code.barrier()

    def _left_at(self, k_quad: ir.Expr, row: ir.Expr) -> ir.Expr:
        return k_quad * self.tiling.staged_pitch + row

    def _right_at(self, k_quad: ir.Expr, step: int, quad: ir.Expr) -> ir.Expr:
        t = self.tiling
        return t.round_quads * t.staged_pitch + (k_quad * LANES + step) * t.group_quads + quad

    def _right_register(self, job: int, step: int) -> int:
        return len(self._left_jobs) + job * LANES + step

    def _fetch(self, first: ir.Expr) -> None:
        """Whatever is done here to a loaded value waits for it, ahead of the round's products."""
        code, t = self.code, self.tiling
        for at, (job, m) in enumerate(zip(self._left_jobs, self._rows, strict=True)):
            with code.when(job < self._lefts):
                k_quad = first + job % t.round_quads
                is_loaded, factor = self._without_mask(m, k_quad)
                if not factor.same_as(self.reduction.value.a):
                    code.set(self._fetched, at, spread(0))
                with code.when(is_loaded):
                    code.set(self._fetched, at, self._left(m, k_quad, False, factor))
        for at, (job, n) in enumerate(zip(self._right_jobs, self._quads, strict=True)):
            with code.when(job < self._rights):
                k_quad = first + job // t.group_quads % t.round_quads
                for step, vector in enumerate(self._right(n, k_quad, mask=False)):
                    code.set(self._fetched, self._right_register(at, step), vector)

    def _without_mask(self, m: ir.Expr, k_quad: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The bounds tests that four steps of the left factor share, and what they leave of it."""
        factor, holds = self.reduction.value.a, tirx.const(True)
        places = [self._at({self.code.kernel.m.var: m}, k_quad, step) for step in range(LANES)]
        while isinstance(factor, tirx.Select) and is_about_indices(factor.condition):
            other = factor.false_value
            first, *rest = (self.code.evaluate(factor.condition, at) for at in places)
            is_shared = all(tvm_ffi.structural_equal(first, each) for each in rest)
            if not (is_shared and isinstance(other, tirx.FloatImm) and other.value == 0):
                break
            factor, holds = factor.true_value, tirx.all(holds, first)
        return holds, factor

    def _mask_last(self, number: ir.Expr) -> None:
        """The length is tested in the one round that it ends in, after the loads arrive."""
        code, t, fetched = self.code, self.tiling, self._fetched
        first = number * t.round_quads
        with code.when(number >= as_index(self.reduction.k.size // (LANES * t.round_quads))):
            for at, job in enumerate(self._left_jobs):
                k_quad, left = first + job % t.round_quads, code.let(fetched[at], "left")
                terms = [self._masked(lane_of(left, i), k_quad, i) for i in range(LANES)]
                code.set(fetched, at, pack(terms))
            for (at, job), step in itertools.product(enumerate(self._right_jobs), range(LANES)):
                k_quad = first + job // t.group_quads % t.round_quads
                right = code.let(fetched[self._right_register(at, step)], "right")
                terms = [self._masked(lane_of(right, i), k_quad, step) for i in range(LANES)]
                code.set(fetched, self._right_register(at, step), pack(terms))

    def _publish(self, number: ir.Expr, is_ragged: bool) -> None:
        code, t = self.code, self.tiling
        if is_ragged:
            self._mask_last(number)
        for at, job in enumerate(self._left_jobs):
            with code.when(job < self._lefts):
                place = self._left_at(job % t.round_quads, job // t.round_quads)
                code.set(self.local, place, self._fetched[at])
        for at, job in enumerate(self._right_jobs):
            with code.when(job < self._rights):
                for step in range(LANES):
                    place = self._right_at(job // t.group_quads, step, job % t.group_quads)
                    code.set(self.local, place, self._fetched[self._right_register(at, step)])

    def _multiply_round(self) -> None:
        code, t, local = self.code, self.tiling, self.local
        with code.loop(t.depth, unroll=t.copies) as at:
            k_quad = at * t.items_k + self.item_k
            rows = (i * t.items_m + self.item_m for i in range(t.rows))
            quads = (i * t.items_n + self.item_n for i in range(t.quads))
            self._multiply(
                [code.let(local[self._left_at(k_quad, row)], "left") for row in rows],
                [
                    [
                        code.let(local[self._right_at(k_quad, i, quad)], "right")
                        for i in range(LANES)
                    ]
                    for quad in quads
                ],
            )
