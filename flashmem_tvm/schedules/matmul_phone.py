"""The code of a matmul's work group on a phone, which stages nothing and goes a run at a time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.ir.expr import as_index, cast, ceil_div, dtype_of
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Size, bound
from flashmem_tvm.schedules.code import pack
from flashmem_tvm.schedules.expressions import QUAD, real, spread
from flashmem_tvm.schedules.matmul_group import Group
from flashmem_tvm.schedules.phone_cost import Inner
from flashmem_tvm.schedules.runs import Runs, factored

Places = Sequence[dict[ir.Var, ir.Expr]]


@dataclass
class PhoneGroup(Group):
    """A run's products may be added up apart: as halves, or as codes that are scaled afterwards.

    The sums of the runs are always float32, so a long reduction neither overflows nor drifts.
    """

    inner: Inner

    def _sum(self) -> None:
        code, tiling = self.code, self.tiling
        k, product = self.reduction.k, self.reduction.value
        count = k.size // self.inner.length
        if bound(count):
            runs = Runs(code, self.inner.length)
            with code.loop(ceil_div(count, tiling.items_k), unroll=1) as turn:
                number = turn * tiling.items_k + self.item_k
                with code.when(number < as_index(count)):
                    run = {runs.run.var: code.clamped("run", number, bound(count))}
                    self._add_run(runs, *self._places(run))
        if (rest := k.size % self.inner.length) != 0:
            with code.loop(ceil_div(rest, tiling.items_k), unroll=1) as turn:
                number = as_index(k.size - rest) + turn * tiling.items_k + self.item_k
                with code.when(number < as_index(k.size)):
                    lefts, rights = self._places({k.var: code.clamped("k", number, k.extent)})
                    self._add_step(
                        self.sums,
                        [code.evaluate(product.a, each) for each in lefts],
                        [code.evaluate(product.b, each) for each in rights],
                    )

    def _own_row(self, number: ir.Expr | int, item_m: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """Its rows are neighbours. The last item's move back, so that none needs a clamp."""
        rows, size = self.tiling.rows, self.code.kernel.m.size
        first = self.first_row + item_m * rows
        if isinstance(size, Size) or size < rows:
            return self._row(item_m * rows + number), first + number < as_index(size)
        m = self.code.clamped("m", first, size - rows + 1) + number
        return m, first < size if size % rows == 0 else m >= first

    def _places(self, at: dict[ir.Var, ir.Expr]) -> tuple[Places, Places]:
        """The item's rows and columns. Found anew for each run, they take no register meanwhile."""
        kernel, (rows, quads) = self.code.kernel, self._own_places()
        at, lanes = at | {kernel.b.var: self.b}, itertools.product(quads, range(LANES))
        columns = [at | {kernel.n.var: quad * LANES + lane} for quad, lane in lanes]
        return [at | {kernel.m.var: m} for m in rows], columns

    def _add_run(self, runs: Runs, rows: Places, columns: Places) -> None:
        code, inner, quads = self.code, self.inner, self.tiling.quads
        right, parts = runs.right, factored(runs.right, runs)
        if parts and inner.scales_sums:
            right = parts[0]
        elif parts:  # One multiply-add a weight
            right, parts = tirx.Add(tirx.Mul(parts[0], parts[2]), -parts[1] * parts[2]), None
        lefts = [runs.hoisted(runs.left, each) for each in rows]
        rights = [runs.hoisted(right, each) for each in columns]
        is_apart = parts is not None or inner.is_half
        zero = tirx.const(0, "float16" if inner.is_half else "float32")
        sums = code.filled(self.tiling.sums, spread(zero)) if is_apart else self.sums
        # Times the zero, a row's total corrects all its columns at once.
        totals = code.filled(len(rows), real(0)) if parts else []
        evaluate = code.evaluate_half if inner.is_half else code.evaluate

        def add(step: ir.Expr) -> None:
            own, shared = ([evaluate(e, {runs.step.var: step}) for e in x] for x in (lefts, rights))
            own = list(map(code.shared, own))
            self._add_step(sums, own, shared)
            for at, left in enumerate(own if parts else ()):
                code.set(totals, at, totals[at] + left)

        self._for_steps(add)
        if parts:
            zeros, scales = (self._quads([code.evaluate(e, x) for x in columns]) for e in parts[1:])
            for at in range(self.tiling.sums):
                own = sums[at] - spread(totals[at // quads]) * zeros[at % quads]
                code.set(self.sums, at, self.sums[at] + own * scales[at % quads])
        elif is_apart:
            for at in range(self.tiling.sums):
                code.set(self.sums, at, self.sums[at] + cast(sums[at], QUAD))

    def _for_steps(self, add: Callable[[ir.Expr], None]) -> None:
        together = self.inner.together
        turns, rest = divmod(self.inner.length, together)
        with self.code.loop(turns, unroll=1) as turn:
            for at in range(together):
                add(turn * together + at)
        for at in range(rest):
            add(as_index(turns * together + at))

    def _quads(self, values: Sequence[ir.Expr]) -> list[ir.Expr]:
        starts = range(0, len(values), LANES)
        return [self.code.let(pack(values[at : at + LANES]), "right") for at in starts]

    def _add_step(self, sums: ir.Var, lefts: Sequence[ir.Expr], rights: Sequence[ir.Expr]) -> None:
        assert f"{dtype_of(lefts[0])}x{LANES}" == str(sums.dtype)
        pairs = itertools.product(map(self.code.shared, lefts), self._quads(rights))
        for at, (left, right) in enumerate(pairs):
            self.code.set(sums, at, sums[at] + spread(left) * right)
