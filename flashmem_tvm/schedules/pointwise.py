"""The fallback: each work item computes four neighbouring results, in one or more rows.

That serves elementwise operators and gathers, and with a short loop for each reduction, pooling
and depthwise convolution, where the rows of a work item share each texel of the weight.
"""

from typing import ClassVar

from tvm import ir

from flashmem_tvm.ir.expr import ceil_div, dtype_of
from flashmem_tvm.ir.kernel import LANES, Kernel
from flashmem_tvm.schedules.code import Code, Values
from flashmem_tvm.schedules.rule import Rule, Setting

# A 3x3 window is written out, so that its offsets and most of its bounds tests are constants.
_MAX_UNROLLED = 9


class Pointwise(Rule):
    name = "pointwise"
    knobs: ClassVar = {"items": (32, 64, 128, 256), "rows": (1, 2, 4)}

    @staticmethod
    def applies_to(kernel: Kernel) -> bool:
        return True

    def fits(self, setting: Setting) -> bool:
        return (
            setting["items"] <= self.target.max_group_size
            and setting["rows"] <= self.kernel.m.extent
        )

    def default(self) -> Setting:
        kernel = self.kernel
        quads = kernel.b.extent * kernel.m.extent * ceil_div(kernel.n.extent, LANES)
        shares_texels = kernel.tiled_input is not None and quads >= 2 * self.target.busy_items
        return {
            "items": min(128, self.target.max_group_size),
            "rows": 2 if shares_texels and kernel.m.extent > 1 else 1,
        }

    def write(self, code: Code, setting: Setting) -> None:
        kernel, rows = self.kernel, setting["rows"]
        quads, blocks = ceil_div(kernel.n.extent, LANES), ceil_div(kernel.m.extent, rows)
        total, lanes = kernel.b.extent * blocks * quads, min(LANES, kernel.n.extent)
        with code.launch(ceil_div(total, setting["items"]), setting["items"]) as (group, item):
            number = group * setting["items"] + item
            with code.when(number < total):
                number = code.clamped("number", number, total)
                b = code.index("b", number // (blocks * quads))
                block = code.index("block", number // quads % blocks)
                quad = code.index("quad", number % quads)
                elements: list[dict[ir.Var, ir.Expr]] = []
                for row in range(rows):
                    m = code.clamped("m", block * rows + row, kernel.m.extent)
                    place = {kernel.b.var: b, kernel.m.var: m}
                    elements += [place | {kernel.n.var: quad * LANES + i} for i in range(lanes)]
                self._reduce(code, elements)
                for row in range(rows):
                    own: list[Values] = list(elements[row * lanes : (row + 1) * lanes])
                    code.store(own, block * rows + row < kernel.m.extent)

    def _reduce(self, code: Code, elements: list[dict[ir.Var, ir.Expr]]) -> None:
        """Adds each reduction's result to the values of each element."""
        for each in self.kernel.reductions:
            dtype = dtype_of(each.value)
            results = code.private(len(elements), dtype)
            for at in range(len(elements)):
                code.set(results, at, each.reducer.identity(dtype))
            for k in code.steps(each.k.extent, _MAX_UNROLLED):
                for at, element in enumerate(elements):
                    term = code.evaluate(each.value, element | {each.k.var: k})
                    code.set(
                        results, at, code.lower_operation(each.reducer.combine(results[at], term))
                    )
            for at, element in enumerate(elements):
                element[each.result] = code.let(results[at], "reduced")
