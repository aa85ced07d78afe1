"""Which elements of a buffer a run of a kernel's rows touches."""

import itertools
import math
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.ir.expr import (
    Axis,
    analyzer_for,
    ceil_div,
    loads_in,
    nodes_in,
    shape_of,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.size_vars import sizes_in


@dataclass(frozen=True)
class Reach:
    """The first `period` rows touch elements `low` to `high`, and each further such run `step` on.

    For an image, a period is a line of pixels or a few. Padding may reach outside the buffer.
    """

    period: int
    step: int
    low: int
    high: int

    def start(self, row: int) -> int:
        """How far the elements have moved on by `row`, a multiple of the period."""
        return row // self.period * self.step


def read_reach(kernel: Kernel, rows: Axis, buffer: ir.Var) -> Reach | None:
    """None unless every load from `buffer` is proved to move on steadily with `rows`."""
    loads = (at for each in kernel.expressions for at in loads_in(each))
    return _reach(kernel, rows, [at.indices[0] for at in loads if at.source.same_as(buffer)])


def write_reach(kernel: Kernel, rows: Axis) -> Reach | None:
    """None unless each period of `rows` fills a stretch of the output by itself."""
    found = _reach(kernel, rows, [kernel.index])
    if found is None or found.start(rows.extent) != shape_of(kernel.output)[0]:
        return None
    return (
        None if rows.extent % found.period else Reach(found.period, found.step, 0, found.step - 1)
    )


def _reach(kernel: Kernel, rows: Axis, indices: list[ir.Expr]) -> Reach | None:
    if not indices or any(sizes_in(each) or loads_in(each) for each in indices):
        return None
    divisors = {
        int(node.b.value)
        for each in indices
        for node in nodes_in(each, (tirx.FloorDiv, tirx.FloorMod))
        if isinstance(node.b, tirx.IntImm) and rows.var in variables_in(node.a)
    }
    periods = dict.fromkeys(itertools.accumulate(sorted(divisors), math.lcm, initial=1))
    found = (_with_period(kernel, rows, indices, each) for each in periods if each < rows.extent)
    return next(filter(None, found), None)


def _with_period(kernel: Kernel, rows: Axis, indices: list[ir.Expr], period: int) -> Reach | None:
    turn, within = Axis.new("turn", ceil_div(rows.extent, period)), Axis.new("within", period)
    others = {*kernel.all_axes, *kernel.tile_axes}
    analyzer = analyzer_for([turn, within, *others])
    steps, ends = set(), []
    for index in indices:
        moved = analyzer.simplify(substitute(index, {rows.var: turn.var * period + within.var}))
        first, second = (analyzer.simplify(substitute(moved, {turn.var: at})) for at in (0, 1))
        step = analyzer.simplify(second - first)
        if not isinstance(step, tirx.IntImm) or step.value <= 0:
            return None
        if not analyzer.can_prove_equal(moved, first + turn.var * step):
            return None
        bounds = analyzer.const_int_bound(first)
        steps.add(int(step.value))
        ends += [bounds.min_value, bounds.max_value]
    return Reach(period, steps.pop(), min(ends), max(ends)) if len(steps) == 1 else None
