"""The fallback: each work item computes four neighbouring results, in one or more rows.

That serves elementwise operators and gathers, and with a short loop for each reduction, pooling
and depthwise convolution, where the rows of a work item share each texel of the weight.
"""

from typing import ClassVar

from tvm import ir

from flashmem_tvm.ir.expr import as_index, ceil_div, dtype_of
from flashmem_tvm.ir.kernel import LANES, Kind, samples
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.sizes import bound
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.code import Code, Values
from flashmem_tvm.schedules.rule import Rule, Setting, typical

# A 3x3 window is written out, so that its offsets and most of its bounds tests are constants.
_MAX_UNROLLED = 9


class Pointwise(Rule):
    kind = Kind.POINTWISE
    name = "pointwise"
    knobs: ClassVar = {"items": (32, 64, 128, 256), "rows": (1, 2, 4)}

    def operator_class(self) -> OperatorClass:
        if self.kernel.operands:
            return OperatorClass.CONTRACTION
        return OperatorClass.ROWS if self.kernel.reductions else OperatorClass.ELEMENTWISE

    def fits(self, setting: Setting) -> bool:
        return (
            setting["items"] <= self.target.max_group_size
            and setting["rows"] <= self.kernel.m.extent
        )

    def default(self) -> Setting:
        kernel = self.kernel
        b, m, n = typical(samples([axis.size for axis in kernel.axes]))
        quads = b * m * ceil_div(n, LANES)
        has_texture = any(each.storage is Storage.TEXTURE for each in kernel.operands)
        shares_texels = has_texture and quads >= 2 * self.target.busy_items
        # A large group could get wide waves for halves, and so fewer.
        is_narrow = self.target.is_phone and self.target.capabilities.half_arithmetic
        return {
            "items": min(64 if is_narrow else 128, self.target.max_group_size),
            "rows": 2 if shares_texels and m > 1 else 1,
        }

    def write(self, code: Code, setting: Setting) -> None:
        kernel, rows = self.kernel, setting["rows"]
        quads, blocks = ceil_div(kernel.n.size, LANES), ceil_div(kernel.m.size, rows)
        total, lanes = kernel.b.size * blocks * quads, min(LANES, kernel.n.extent)
        with code.launch(ceil_div(total, setting["items"]), setting["items"]) as (group, item):
            number = group * setting["items"] + item
            with code.when(number < as_index(total)):
                number = code.clamped("number", number, bound(total))
                digits = code.digits(number, [kernel.b.size, blocks, quads])
                b, block, quad = map(code.index, ("b", "block", "quad"), digits)
                elements: list[dict[ir.Var, ir.Expr]] = []
                for row in range(rows):
                    m = block if rows == 1 else code.clamped("m", block * rows + row, kernel.m.size)
                    place = {kernel.b.var: b, kernel.m.var: m}
                    elements += [place | {kernel.n.var: quad * LANES + i} for i in range(lanes)]
                self._reduce(code, elements)
                for row in range(rows):
                    own: list[Values] = list(elements[row * lanes : (row + 1) * lanes])
                    code.store(own, block * rows + row < as_index(kernel.m.size))

    def _reduce(self, code: Code, elements: list[dict[ir.Var, ir.Expr]]) -> None:
        """Adds each reduction's result to the values of each element."""
        for each in self.kernel.reductions:
            for element in elements:
                code.prepare([each.value], element)
            results = code.filled(len(elements), each.reducer.identity(dtype_of(each.value)))
            for k in code.steps(each.k.size, _MAX_UNROLLED):
                for at, element in enumerate(elements):
                    term = code.evaluate(each.value, element | {each.k.var: k})
                    code.set(results, at, each.reducer.combine(results[at], term))
            for at, element in enumerate(elements):
                element[each.result] = code.let(results[at], "reduced")
