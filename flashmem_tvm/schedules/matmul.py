"""Sums of products: matmul, matrix-vector, batched matmul, and convolution as an implicit matmul.

A work item keeps `rows` by `quads` vectors of sums in registers, and advances four steps of the
reduction at a time. A work group is `items_m` by `items_n` such items, repeated `items_k` times
over different parts of the reduction: a streamed tile is small, and only that split fills a large
GPU. With `staged`, the group loads its operands into local memory together, a round ahead of use.

No one tiling suits both few rows and many. So where a run chooses the sizes, the default may be
`paired`: the kernel holds a second tiling, with as many items, for the smaller runs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    analyzer_for,
    as_index,
    ceil_div,
    live_volume,
    loads_in,
    nodes_in,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.kernel import LANES, Kind, samples
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import Extent, Shape
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules import matmul_cost, phone_cost
from flashmem_tvm.schedules.code import Code
from flashmem_tvm.schedules.expressions import HALF_QUAD, QUAD
from flashmem_tvm.schedules.matmul_cost import QUAD_BYTES, UNROLLED, Problem, Sizes, Tiling
from flashmem_tvm.schedules.matmul_group import Group
from flashmem_tvm.schedules.matmul_phone import PhoneGroup
from flashmem_tvm.schedules.matmul_staged import StagedGroup
from flashmem_tvm.schedules.rule import TEXTURED, Rule, Setting, without_textures
from flashmem_tvm.schedules.runs import period_of

_PAIRED = "paired"
# A second tiling doubles the code that the driver must compile, and small runs keep the larger
# tiling's registers. So the estimate must promise this much, and more on a phone, which has less of
# both to spare.
_MIN_PAIRING_GAIN, _MIN_PHONE_PAIRING_GAIN = 1.05, 1.18


class Matmul(Rule):
    kind = Kind.CONTRACTION
    name = "matmul"
    knobs: ClassVar = {
        "rows": (1, 2, 3, 4, 5, 6, 7, 8),
        "quads": (1, 2, 3),
        "items_m": (1, 2, 4, 8, 16, 32),
        "items_n": (1, 2, 4, 8, 16, 32),
        "items_k": (1, 2, 4, 8, 16, 32, 64),
        "depth": (1, 2, 4, 8),
        "staged": (0, 1, UNROLLED),
    }

    def operator_class(self) -> OperatorClass:
        return OperatorClass.CONTRACTION

    @functools.cached_property
    def _sizes(self) -> Sizes:
        kernel = self.kernel
        return kernel.b.extent, kernel.m.extent, kernel.n.extent, kernel.reductions[0].k.extent

    @functools.cached_property
    def _problems(self) -> tuple[Problem, ...]:
        """One for each sample of the sizes."""
        left, k = self.kernel.reductions[0].value.a, self.kernel.reductions[0].k
        quad = Axis.new("quad", ceil_div(k.extent, LANES))
        axes = [*self.kernel.axes, *self.kernel.tile_axes, quad]

        def is_adjacent(index: ir.Expr) -> bool:
            first, second = (substitute(index, {k.var: quad.var * LANES + at}) for at in (0, 1))
            if sizes_in(index):
                step = Simplifier(axes).simplify(second - first)
                return isinstance(step, tirx.IntImm) and step.value == 1
            return bool(analyzer_for(axes).can_prove_equal(first + 1, second))

        is_scattered = not all(is_adjacent(at.indices[0]) for at in loads_in(left))
        problem = Problem(self._sizes, bool(nodes_in(left, tirx.Select)), is_scattered)
        if self.target.is_phone:
            bits = max((each.codes.bits for each in self.kernel.operands if each.codes), default=0)
            is_sized, m = isinstance(k.size, sizes.Size), self.kernel.m
            divided = nodes_in(left, (tirx.FloorDiv, tirx.FloorMod))
            is_irregular = bool(sizes_in(left)) or isinstance(m.size, sizes.Size)
            is_irregular |= any(m.var in variables_in(each) for each in divided)
            problem = replace(
                problem,
                code_bits=bits,
                period=period_of(self.kernel),
                is_sized=is_sized,
                is_irregular=is_irregular,
            )
        extents = [axis.size for axis in (*self.kernel.axes, k)]
        return tuple(replace(problem, sizes=(b, m, n, k)) for b, m, n, k in samples(extents))

    def fits(self, setting: Setting) -> bool:
        tiling = _tiling(setting)
        return tiling.fits(self.target) and tiling.suits(self._sizes)

    def accepts(self, setting: Setting) -> bool:
        if setting.get(TEXTURED) == 1 and self._viewable:
            setting = without_textures(setting)
        knobs = {knob: value for knob, value in setting.items() if knob != _PAIRED}
        return super().accepts(knobs) and (knobs == setting or setting == self.default())

    def settings(self) -> list[Setting]:
        plain: list[Setting] = [vars(each).copy() for each in _suited(self._sizes, self.target)]
        plain += [self.default()] * (_PAIRED in self.default())
        return plain + [{**each, TEXTURED: 1} for each in plain if self._viewable]

    def viewed(self, setting: Setting) -> tuple[int, ...]:
        return self._viewable if TEXTURED in setting else ()

    @functools.cached_property
    def _viewable(self) -> tuple[int, ...]:
        """A phone's nearest cache may serve only textures. A texel brings four steps of a row."""
        sources = {at.source for at in loads_in(self.kernel.reductions[0].value.a)}
        if not self.target.is_phone or self._problems[0].is_scattered:
            return ()
        inputs = enumerate(self.kernel.inputs)
        return tuple(at for at, x in inputs if x in sources and str(x.dtype).startswith("float"))

    def default(self) -> Setting:
        choice = _choice(self._sizes, self._problems, self.target)
        return vars(choice.large) | ({_PAIRED: 1} if choice.small else {})

    def estimate(self, setting: Setting) -> float:
        """With sizes, the worst ratio over their samples to the best estimate there."""
        if len(self._problems) == 1:
            return estimate(_tiling(setting), self._problems[0], self.target)
        if _PAIRED in setting:
            return _choice(self._sizes, self._problems, self.target).worst_ratio
        return max(_ratios(self._sizes, self._problems, self.target)[_tiling(setting)])

    def write(self, code: Code, setting: Setting) -> None:
        cases: list[tuple[Extent, Tiling]] = [(1, _tiling(setting))]
        if _PAIRED in setting:
            choice, kernel = _choice(self._sizes, self._problems, self.target), self.kernel
            assert choice.small is not None
            work = live_volume([*kernel.axes, kernel.reductions[0].k])
            is_small = sizes.less(work, choice.large_from)
            cases = [(is_small, choice.small), (1 - is_small, choice.large)]
        groups = sum(applies * sizes.product(self._grid(tiling)) for applies, tiling in cases)
        with code.launch(groups, cases[0][1].items) as (group, item):
            local_quads = max(tiling.local_quads(self.target) for _, tiling in cases)
            local = code.local(local_quads) if local_quads else None
            for applies, tiling in cases:
                with code.when(as_index(applies) > 0):
                    self._write_group(code, tiling, group, item, local)
                    if len(cases) > 1:
                        # PoCL miscompiles a test that follows the last barrier of a branch.
                        code.barrier()

    def _grid(self, tiling: Tiling) -> Shape:
        return tiling.grid(*(axis.size for axis in self.kernel.axes))

    def _write_group(
        self, code: Code, tiling: Tiling, group: ir.Expr, item: ir.Expr, local: ir.Var | None
    ) -> None:
        batches, groups_m, groups_n = self._grid(tiling)
        # Neighbouring groups share the larger operand, and sweep the smaller.
        if self.kernel.m.extent > self.kernel.n.extent:
            b, group_m, group_n = code.digits(group, [batches, groups_m, groups_n])
        else:
            b, group_n, group_m = code.digits(group, [batches, groups_n, groups_m])
        is_half = self.target.capabilities.half_arithmetic
        make: Callable[..., Group] = StagedGroup if tiling.staged else Group
        if self.target.is_phone and not tiling.staged:
            inner = phone_cost.inner_of(tiling, self._problems[-1], self.target)
            make, is_half = functools.partial(PhoneGroup, inner=inner), False
        make(
            code,
            tiling,
            b=code.index("b", b),
            first_row=code.index("group_m", group_m) * tiling.group_rows,
            first_quad=code.index("group_n", group_n) * tiling.group_quads,
            item=item,
            sums=code.private(tiling.sums, HALF_QUAD if is_half else QUAD),
            local=local,
        ).write()


@dataclass(frozen=True)
class _Choice:
    """A run with fewer products than `large_from` takes `small`."""

    worst_ratio: float
    large: Tiling
    small: Tiling | None = None
    large_from: int = 0


# Finding one weighs thousands of tilings, and kernels often differ only in their epilogue.
@functools.cache
def _choice(bounds: Sizes, problems: tuple[Problem, ...], target: Target) -> _Choice:
    """What is least slow at its worst, over `problems`, which grow."""
    ratios = _ratios(bounds, problems, target)

    def best(tilings: Iterable[Tiling], samples: slice) -> tuple[float, Tiling]:
        return min(((max(ratios[t][samples]), t) for t in tilings), key=operator.itemgetter(0))

    choices = [_Choice(*best(ratios, slice(None)))]
    least_gain = _MIN_PHONE_PAIRING_GAIN if target.is_phone else _MIN_PAIRING_GAIN
    for first in range(1, len(problems)):
        large_from = math.isqrt(math.prod(problems[first - 1].sizes + problems[first].sizes)) + 1
        for items in sorted({each.items for each in ratios}):
            alike = [each for each in ratios if each.items == items]
            large_ratio, large = best(alike, slice(first, None))
            # The kernel has the needs of both, which must not leave large runs fewer groups a core.
            room = max(large.local_quads(target), target.local_bytes // 2 // QUAD_BYTES)
            modest = (t for t in alike if t.sums <= large.sums and t.local_quads(target) <= room)
            small_ratio, small = best(modest, slice(first))
            worst = max(small_ratio, large_ratio)
            if worst * least_gain < choices[0].worst_ratio:
                choices.append(_Choice(worst, large, small, large_from))
    return min(choices, key=lambda each: each.worst_ratio)


@functools.lru_cache(maxsize=4)
def _ratios(
    bounds: Sizes, problems: tuple[Problem, ...], target: Target
) -> dict[Tiling, list[float]]:
    """Each tiling's estimate for each problem, over the best one's."""
    times = {t: [estimate(t, each, target) for each in problems] for t in _suited(bounds, target)}
    least = [min(column) for column in zip(*times.values(), strict=True)]
    return {tiling: list(map(operator.truediv, row, least)) for tiling, row in times.items()}


def estimate(tiling: Tiling, problem: Problem, target: Target) -> float:
    return (phone_cost if target.is_phone else matmul_cost).estimate(tiling, problem, target)


def _tiling(setting: Setting) -> Tiling:
    return Tiling(*(setting[knob] for knob in Matmul.knobs))


def _suited(bounds: Sizes, target: Target) -> list[Tiling]:
    return [each for each in _tilings(target) if each.suits(bounds)]


@functools.cache
def _tilings(target: Target) -> list[Tiling]:
    grid = itertools.starmap(Tiling, itertools.product(*Matmul.knobs.values()))
    fitting = [each for each in grid if each.fits(target)]
    return [e for e in fitting if not target.is_phone or phone_cost.keeps_occupancy(e, target)]
