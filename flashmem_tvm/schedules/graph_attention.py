"""Attention that fusion has found. It keeps a running softmax, and never stores its scores.

A work group takes some queries through all the positions, a *stretch* at a time. Each work item has
`rows` queries. It scores four positions of the stretch for them, shares the weights through local
memory, and adds the whole stretch's values to its own columns. With `staged` 1 the group loads the
keys into local memory together, a *slice* of their depth at a time, and with 2 the values too.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import as_index, ceil_div, replaced
from flashmem_tvm.ir.kernel import LANES, Kind, samples
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.code import Code, lane_of, pack
from flashmem_tvm.schedules.expressions import QUAD, lanes, largest, real, spread, total
from flashmem_tvm.schedules.graph_attention_cost import Tiling, estimate
from flashmem_tvm.schedules.rule import Rule, Setting, power_of_two_above

_MIN_ITEMS = 32
_MAX_SLICE_QUADS = 16


class Attention(Rule):
    kind = Kind.ATTENTION
    name = "attention"
    knobs: ClassVar = {
        "rows": (1, 2, 4),
        "items_m": (1, 2, 4, 8, 16, 32),
        "items_n": (4, 8, 16, 32),
        "staged": (0, 1, 2),
    }

    def operator_class(self) -> OperatorClass:
        return OperatorClass.CONTRACTION

    def _tiling(self, setting: Setting) -> Tiling:
        rows, items_m, items_n, staged = (setting[knob] for knob in self.knobs)
        needed = ceil_div(self.kernel.n.extent, LANES * items_n)
        parts = ceil_div(needed, max(self.target.register_quads // rows, 1))
        depth = ceil_div(self.kernel.reductions[0].k.extent, LANES)
        slices = ceil_div(depth, _MAX_SLICE_QUADS) if staged else 1
        return Tiling(
            rows, items_m, items_n, staged, ceil_div(needed, parts), slices, ceil_div(depth, slices)
        )

    def fits(self, setting: Setting) -> bool:
        t, target = self._tiling(setting), self.target
        is_smallest = t.items == _MIN_ITEMS and t.rows == 1
        return (
            _MIN_ITEMS <= t.items <= target.max_group_size
            and 2 * t.rows <= target.register_quads
            and t.local_bytes <= target.local_bytes
            and (is_smallest or t.group_rows <= power_of_two_above(self.kernel.m.extent))
        )

    def settings(self) -> list[Setting]:
        """On a phone, only those that stage nothing and keep its occupancy."""
        found, target = super().settings(), self.target
        if not target.is_phone:
            return found
        tilings = ((each, self._tiling(each)) for each in found if not each["staged"])
        return [each for each, t in tilings if t.local_bytes <= target.local_room(t.items)]

    def default(self) -> Setting:
        settings = self.settings()
        times = np.array([self._estimates(each) for each in settings])
        return settings[int((times / times.min(0)).max(1).argmin())]

    def estimate(self, setting: Setting) -> float:
        return self._estimates(setting)[-1]

    def _estimates(self, setting: Setting) -> list[float]:
        kernel, tiling = self.kernel, self._tiling(setting)
        axes = (*kernel.axes[:3], kernel.reductions[1].k)
        return [estimate(tiling, each, self.target) for each in samples([a.size for a in axes])]

    def write(self, code: Code, setting: Setting) -> None:
        tiling = self._tiling(setting)
        grid = tiling.grid(*(axis.size for axis in self.kernel.axes))
        with code.launch(sizes.product(grid), tiling.items) as (group, item):
            place = map(code.index, ("b", "group_m", "group_n"), code.digits(group, grid))
            _Group(code, tiling, self.target.is_phone, item, *place).write()


def _unscaled(factor: ir.Expr) -> tuple[ir.Expr, float]:
    """A constant is better applied once to the sum than to each term."""
    if isinstance(factor, tirx.Mul) and isinstance(factor.a, tirx.FloatImm):
        factor = tirx.Mul(factor.b, factor.a)
    if isinstance(factor, tirx.Mul | tirx.Div) and isinstance(factor.b, tirx.FloatImm):
        by = factor.b.value
        if 1e-4 < abs(by) < 1e4:
            rest, scale = _unscaled(factor.a)
            return rest, scale * by if isinstance(factor, tirx.Mul) else scale / by
    return factor, 1.0


class _Group:
    """An item's rows and quads are interleaved with its neighbours'."""

    def __init__(
        self,
        code: Code,
        t: Tiling,
        is_phone: bool,
        item: ir.Expr,
        b: ir.Expr,
        group_m: ir.Expr,
        group_n: ir.Expr,
    ) -> None:
        self._code, self._t, self._item, kernel = code, t, item, code.kernel
        self._is_phone = is_phone
        self._products, self._peak, self._mass, self._sums = kernel.reductions
        self._depth, self._positions = self._products.k, self._peak.k
        self._x, self._y = code.index("x", item % t.items_n), code.index("y", item // t.items_n)
        self._batch, self._first_quad = {kernel.b.var: b}, group_n * t.group_quads
        self._within = [at * t.items_m + self._y for at in range(t.rows)]
        self._numbers = [group_m * t.group_rows + each for each in self._within]
        self._rows = [
            self._batch | {kernel.m.var: code.clamped("m", each, kernel.m.size)}
            for each in self._numbers
        ]
        self._stage, self._shared = code.local(t.stage_quads), code.local(t.items)
        self._totals = code.filled(t.rows * t.quads, spread(0))
        # These two have a lane for each row. The peak starts at the least float, since minus
        # infinity less itself would be NaN.
        self._peaks = code.filled(1, spread(float(np.finfo(np.float32).min)))
        self._masses = code.filled(1, spread(0))

    def _copies(self, wanted: int) -> int:
        """Of a loop's body. A phone has no registers for the operands of several."""
        return 1 if self._is_phone else wanted

    def write(self) -> None:
        code, t = self._code, self._t
        for row in self._rows:
            code.prepare([self._products.value, self._peak.value], row)
        with code.loop(ceil_div(self._positions.size, t.stretch), unroll=1) as stretch:
            first = stretch * t.items_n
            self._weigh(first, self._multiply(first))
            self._add_values(first)
        self._store()

    def _position_quad(self, quad: ir.Expr) -> list[dict[ir.Var, ir.Expr]]:
        inside = self._code.clamped("j_quad", quad, ceil_div(self._positions.size, LANES))
        return [{self._positions.var: inside * LANES + lane} for lane in range(LANES)]

    def _terms(self, factor: ir.Expr, at: dict[ir.Var, ir.Expr], quad: ir.Expr) -> list[ir.Expr]:
        """A query or a key at four steps of the depth, and 0 beyond its end."""
        code, depth = self._code, self._depth
        inside = code.clamped("d_quad", quad, ceil_div(depth.extent, LANES))
        return [
            code.choose(
                quad * LANES + step < as_index(depth.size),
                code.evaluate(factor, at | {depth.var: inside * LANES + step}),
                real(0),
            )
            for step in range(LANES)
        ]

    def _keys(self, key: ir.Expr, j_quad: ir.Expr, d_quad: ir.Expr) -> list[ir.Expr]:
        """Four positions, as a vector a step."""
        keys = [self._terms(key, self._batch | at, d_quad) for at in self._position_quad(j_quad)]
        return [self._code.let(pack(step), "keys") for step in zip(*keys, strict=True)]

    def _jobs(self, count: int) -> Iterator[ir.Expr]:
        """Each number below `count`, in one of the group's items."""
        turns = ceil_div(count, self._t.items)
        with self._code.loop(turns, unroll=min(turns, 2)) as turn:
            job = turn * self._t.items + self._item
            with self._code.when(job < count):
                yield self._code.clamped("job", job, count)

    def _multiply(self, first: ir.Expr) -> list[ir.Expr]:
        """For each row, its products with the item's four positions."""
        code, t = self._code, self._t
        (query, scale), (key, other) = map(
            _unscaled, (self._products.value.a, self._products.value.b)
        )
        sums = code.filled(t.rows, spread(0))

        def key_at(step: int, d_quad: ir.Expr, j_quad: ir.Expr) -> ir.Expr:
            return (step * t.slice_quads + d_quad) * t.pitch + j_quad

        with code.loop(t.slices, unroll=1) as number:
            start = number * t.slice_quads
            if t.staged:
                code.barrier()
                for job in self._jobs(t.slice_quads * t.items_n):
                    d_quad, j_quad = job % t.slice_quads, job // t.slice_quads
                    for step, keys in enumerate(self._keys(key, first + j_quad, start + d_quad)):
                        code.set(self._stage, key_at(step, d_quad, j_quad), keys)
                code.barrier()
            with code.loop(t.slice_quads, unroll=self._copies(min(t.slice_quads, 4))) as d_quad:
                if t.staged:
                    places = (key_at(step, d_quad, self._x) for step in range(LANES))
                    steps = [code.let(self._stage[at], "keys") for at in places]
                else:
                    steps = self._keys(key, first + self._x, start + d_quad)
                for at, row in enumerate(self._rows):
                    left = code.let(pack(self._terms(query, row, start + d_quad)), "query")
                    code.set(sums, at, Intrinsic.ADD_PRODUCTS(QUAD, sums[at], left, *steps))
        return [code.let(sums[at] * spread(scale * other), "products") for at in range(t.rows)]

    def _by_row(self, values: Sequence[ir.Expr]) -> ir.Expr:
        return self._code.let(pack([*values, *[real(0)] * (LANES - len(values))]))

    def _gathered(self, own: ir.Expr, join: Callable[[list[ir.Expr]], ir.Expr]) -> list[ir.Expr]:
        """The values of all items with the same rows. A phone has room only for their `join`."""
        code, count, first = self._code, self._t.items_n, self._y * self._t.items_n
        code.set(self._shared, self._item, own)
        code.barrier()
        if not self._is_phone:
            return [self._shared[first + x] for x in range(count)]
        joined = code.filled(1, self._shared[first])
        with code.loop(count - 1, unroll=1) as x:
            code.set(joined, 0, join([joined[0], self._shared[first + x + 1]]))
        return [joined[0]]

    def _weigh(self, first: ir.Expr, products: Sequence[ir.Expr]) -> None:
        """Shares the weights, and brings what has been added up so far to their peak."""
        code, t, quad = self._code, self._t, first + self._x
        positions, share = self._position_quad(quad), ir.Var("share", "float32")
        exists = [quad * LANES + lane < as_index(self._positions.size) for lane in range(LANES)]

        def by_lane(
            expr: ir.Expr, row: int, name: ir.Var, given: ir.Expr, beyond: float
        ) -> ir.Expr:
            values = (
                code.evaluate(expr, self._rows[row] | at | {name: lane})
                for at, lane in zip(positions, lanes(given), strict=True)
            )
            pairs = zip(exists, values, strict=True)
            return code.let(pack([code.choose(is_in, x, real(beyond)) for is_in, x in pairs]))

        scores = [
            by_lane(self._peak.value, row, self._products.result, each, -math.inf)
            for row, each in enumerate(products)
        ]
        others = self._gathered(self._by_row([largest(lanes(each)) for each in scores]), largest)
        peak = code.let(largest([self._peaks[0], *others]), "peak")
        factor = code.let(tirx.exp(self._peaks[0] - peak), "factor")
        code.set(self._peaks, 0, peak)
        weight, masses = replaced(self._sums.value.a, self._mass.value, share), []
        for row, score in enumerate(scores):
            shares = code.let(tirx.exp(score - spread(lane_of(peak, row))), "shares")
            masses.append(total(lanes(shares)))
            weights = shares if weight.same_as(share) else by_lane(weight, row, share, shares, 0)
            code.set(self._stage, self._weight_at(row, self._x), weights)
            for at in range(row * t.quads, (row + 1) * t.quads):
                code.set(self._totals, at, self._totals[at] * spread(lane_of(factor, row)))
        code.set(self._masses, 0, self._masses[0] * factor + self._by_row(masses))

    def _weight_at(self, row: int, quad: ir.Expr) -> ir.Expr:
        return self._t.weights_start + self._within[row] * self._t.pitch + quad

    def _values(self, position: ir.Expr, quad: ir.Expr) -> ir.Expr:
        """Four columns. Beyond the last position they are its own, and have no weight."""
        code, n = self._code, self._code.kernel.n
        at = {self._positions.var: code.clamped("j", position, self._positions.size)}
        quad = code.clamped("n_quad", self._first_quad + quad, ceil_div(n.size, LANES))
        columns = (self._batch | at | {n.var: quad * LANES + lane} for lane in range(LANES))
        return code.let(
            pack([code.evaluate(self._sums.value.b, each) for each in columns]), "values"
        )

    def _add_values(self, first: ir.Expr) -> None:
        code, t = self._code, self._t
        if t.staged == 2:
            for job in self._jobs(t.items_n * t.group_quads):
                j_quad, quad = job // t.group_quads, job % t.group_quads
                steps = [self._values((first + j_quad) * LANES + at, quad) for at in range(LANES)]
                for at, values in enumerate(steps):
                    code.set(self._stage, (j_quad * LANES + at) * t.group_quads + quad, values)
        code.barrier()

        def values_at(position: ir.Expr, quad: ir.Expr) -> ir.Expr:
            if t.staged == 2:
                return code.let(self._stage[position * t.group_quads + quad], "values")
            return self._values(first * LANES + position, quad)

        with code.loop(t.items_n, unroll=self._copies(2)) as j_quad:
            places = (self._weight_at(row, j_quad) for row in range(t.rows))
            weights = [code.let(self._stage[at], "weights") for at in places]
            values = [
                [values_at(j_quad * LANES + at, quad * t.items_n + self._x) for at in range(LANES)]
                for quad in range(t.quads)
            ]
            for at, (left, steps) in enumerate(itertools.product(weights, values)):
                code.set(
                    self._totals, at, Intrinsic.ADD_PRODUCTS(QUAD, self._totals[at], left, *steps)
                )

    def _store(self) -> None:
        code, t, kernel = self._code, self._t, self._code.kernel
        mass = code.let(total(self._gathered(self._masses[0], total)), "mass")
        own = [[self._totals[at], lane_of(mass, at // t.quads)] for at in range(t.rows * t.quads)]
        for at, (sums, own_mass) in code.one_by_one(own):
            row = self._numbers[0] + at // t.quads * t.items_m
            quad = self._first_quad + at % t.quads * t.items_n + self._x
            quads = ceil_div(kernel.n.size, LANES)
            place = self._batch | {
                kernel.m.var: code.clamped("m", row, kernel.m.size),
                self._mass.result: own_mass,
            }
            n_quad = code.clamped("n_quad", quad, quads)
            elements = [
                place
                | {kernel.n.var: n_quad * LANES + lane, self._sums.result: lane_of(sums, lane)}
                for lane in range(LANES)
            ]
            inside = (
                row < as_index(kernel.m.size),
                quad < as_index(quads),
                as_index(kernel.b.size) > 0,
            )
            code.store(elements, tirx.all(*inside))
