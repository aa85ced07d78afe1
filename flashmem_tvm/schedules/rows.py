"""Softmax, norms and long reductions: a team of work items shares each row.

The team reduces the row once for each statistic and then writes the row's results, all in one
launch. A short row's loops are written out, so that it is loaded only once.
"""

from typing import ClassVar

from tvm import ir, tirx

from flashmem_tvm.ir.expr import as_index, ceil_div, dtype_of
from flashmem_tvm.ir.kernel import LANES, Kind, Reduction, samples
from flashmem_tvm.ir.sizes import Extent, bound
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.code import Code
from flashmem_tvm.schedules.rule import Rule, Setting, power_of_two_above, typical

_MAX_UNROLLED = 3
# How many partial results one work item combines between two barriers.
_FAN_IN = 16


class Rows(Rule):
    kind = Kind.ROWS
    name = "rows"
    knobs: ClassVar = {"team": (1, 2, 4, 8, 16, 32, 64, 128, 256), "items": (32, 64, 128, 256)}

    def operator_class(self) -> OperatorClass:
        return OperatorClass.ROWS

    def _quads(self) -> int:
        lengths = (each.k.extent for each in self.kernel.reductions)
        return ceil_div(max(self.kernel.n.extent, *lengths), LANES)

    def fits(self, setting: Setting) -> bool:
        team, items = setting["team"], setting["items"]
        return team <= items <= self.target.max_group_size and team < 2 * self._quads()

    def default(self) -> Setting:
        kernel = self.kernel
        axes = kernel.all_axes
        b, m, *lengths = typical(samples([axis.size for axis in axes]))
        quads = ceil_div(max(lengths), LANES)
        # Few rows need the widest teams to fill the device; many do better with fewer barriers.
        per_item = 1 if b * m * quads <= self.target.busy_items else _MAX_UNROLLED
        team = min(power_of_two_above(ceil_div(quads, per_item)), self.target.max_group_size)
        return {"team": team, "items": max(team, 64)}

    def write(self, code: Code, setting: Setting) -> None:
        kernel, team, items = self.kernel, setting["team"], setting["items"]
        rows = kernel.b.size * kernel.m.size
        with code.launch(ceil_div(rows, items // team), items) as (group, item):
            number = group * (items // team) + item // team
            row, member = code.clamped("row", number, rows), code.index("member", item % team)
            b, m = map(code.index, "bm", code.digits(row, [kernel.b.size, kernel.m.size]))
            values = {kernel.b.var: b, kernel.m.var: m}
            code.prepare(kernel.expressions, values)
            for each in kernel.reductions:
                partial = _own_share(code, each, values, member, team)
                values[each.result] = _across_team(code, each, partial, item, team)
            quads = ceil_div(kernel.n.size, LANES)
            for step in code.steps(ceil_div(quads, team), _MAX_UNROLLED):
                quad = _quad(code, step, member, team, quads)
                lanes = range(min(LANES, kernel.n.extent))
                elements = [values | {kernel.n.var: quad * LANES + lane} for lane in lanes]
                inside = number < as_index(rows), step * team + member < as_index(quads)
                code.store(elements, tirx.all(*inside))


def _quad(code: Code, step: ir.Expr, member: ir.Expr, team: int, quads: Extent) -> ir.Expr:
    return code.clamped("quad", step * team + member, bound(quads))


def _own_share(
    code: Code, reduction: Reduction, values: dict[ir.Var, ir.Expr], member: ir.Expr, team: int
) -> ir.Expr:
    dtype, length = dtype_of(reduction.value), reduction.k.size
    identity, quads = reduction.reducer.identity(dtype), ceil_div(length, LANES)
    partial = code.filled(1, identity)
    for step in code.steps(ceil_div(quads, team), _MAX_UNROLLED):
        quad, terms = _quad(code, step, member, team, quads), []
        for lane in range(min(LANES, bound(length))):
            term = code.evaluate(reduction.value, values | {reduction.k.var: quad * LANES + lane})
            inside = (step * team + member) * LANES + lane < as_index(length)
            terms.append(code.choose(inside, term, identity))
        code.set(partial, 0, _combined(reduction, [_combined(reduction, terms), partial[0]]))
    return partial[0]


def _across_team(
    code: Code, reduction: Reduction, partial: ir.Expr, item: ir.Expr, team: int
) -> ir.Expr:
    """The whole team's result, in every member."""
    first, count = code.index("first", item // team * team), team
    while count > 1:
        shared = code.local(code.group_size, dtype_of(partial))
        code.set(shared, item, partial)
        code.barrier()
        left = ceil_div(count, _FAN_IN)
        start = code.index("start", first + item % left)
        terms = [shared[start + at * left] for at in range(count // left)]
        partial, count = code.let(_combined(reduction, terms)), left
    return code.let(partial, "reduced")


def _combined(reduction: Reduction, terms: list[ir.Expr]) -> ir.Expr:
    """Pairwise, which keeps both rounding errors and dependency chains short."""
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return reduction.reducer.combine(*(_combined(reduction, half) for half in halves))
