"""Cutting a reduction into *runs*: steps whose addresses and bounds tests are found only once.

For a convolution a run is some of the channels under one tap, and for codes some of a scale's rows.
"""

import math
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    analyzer_for,
    as_index,
    ceil_div,
    dtype_of,
    linear_form,
    load,
    loads_in,
    nodes_in,
    shape_of,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.kernel import LANES, Kernel
from flashmem_tvm.schedules.code import Code, Values
from flashmem_tvm.schedules.indexing import COMPARISONS, is_about_indices
from flashmem_tvm.schedules.operands import decoded

_VALUES = (ir.TensorLoad, ir.Call, tirx.Select, tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)


def period_of(kernel: Kernel) -> int:
    """What a run's length should divide, or 0 if any length will do."""
    k, product = kernel.reductions[0].k, kernel.reductions[0].value
    axes = [k, *kernel.tile_axes]

    def starts(index: ir.Expr) -> list[int]:
        """Of an index that is `k` plus a constant and a tile's place."""
        form = linear_form(index, axes)
        return [each for each in form[1:] if isinstance(each, int)] if form else []

    period = 0
    for node in nodes_in(product, (tirx.FloorDiv, tirx.FloorMod)):
        # A quotient stays the same throughout a run, whatever is done to it afterwards.
        moving = tvm_ffi.structural_map(node.a, (tirx.FloorDiv, lambda _: as_index(0)))
        if k.var in variables_in(moving) and isinstance(node.b, tirx.IntImm):
            period = math.gcd(period, node.b.value, *starts(node.a))
    groups = [each.codes.group for each in kernel.operands if each.codes]
    edges = [[each] for each in groups if each < k.extent]
    for node in nodes_in(product, (tirx.LT, tirx.LE)):
        if is_about_indices(node) and k.var in variables_in(node):
            edges.append(starts(node.a - node.b - int(isinstance(node, tirx.LE))))
    for each in edges:
        if (shorter := math.gcd(period, *each)) % LANES == 0:
            period = shorter
    return 0 if period == 1 else period


class Runs:
    """A contraction's factors, with the number of a run and a `step` within it in place of `k`."""

    def __init__(self, code: Code, length: int) -> None:
        kernel, k = code.kernel, code.kernel.reductions[0].k
        self._code, self._length = code, length
        self.run, self.step = Axis.new("run", ceil_div(k.size, length)), Axis.new("step", length)
        self._simplifier = Simplifier([*kernel.axes, *kernel.tile_axes, self.run, self.step])
        product = kernel.reductions[0].value
        place = {k.var: self.run.var * length + self.step.var}
        self.left, self.right = (
            self._simplified(substitute(decoded(kernel, each), place))
            for each in (product.a, product.b)
        )

    def varies(self, expr: ir.Expr) -> bool:
        return self.step.var in variables_in(expr)

    def hoisted(self, factor: ir.Expr, values: Values) -> ir.Expr:
        """Computes here all that the steps of a run share. What it gives needs only `step`."""
        tests = filter(is_about_indices, nodes_in(factor, COMPARISONS))
        # A load is then needed at every step or at none, so one clamp serves for the whole run.
        is_uniform = not any(map(self.varies, tests))

        def visit(node: ir.Expr, mutator: tvm_ffi.structural.StructuralMutator) -> ir.Expr:
            if not self.varies(node) and dtype_of(node) in ("bool", "float32"):
                return self._code.shared(self._code.evaluate(node, values))
            if isinstance(node, COMPARISONS) and is_about_indices(node):
                return type(node)(*(self._rebased(each, values) for each in (node.a, node.b)))
            if not isinstance(node, ir.TensorLoad):
                return mutator.default_mutate(node)
            size, (first, *others) = shape_of(node.source)[0] if is_uniform else None, node.indices
            return load(node.source, [self._rebased(first, values, size), *others])

        kinds = (*_VALUES, *COMPARISONS, tirx.And, tirx.Or)
        self._code.prepare([factor], values)
        return substitute(tvm_ffi.structural_mutate(factor, [(kinds, visit)]), values)

    def _rebased(self, index: ir.Expr, values: Values, size: int | None = None) -> ir.Expr:
        """With a variable for its start, if it moves alike in all runs. It is below any `size`."""
        if not is_about_indices(index) or not self.varies(index):
            return index
        first = substitute(index, {self.step.var: 0})
        moved = self._simplifier.simplify(index - first)
        reach = analyzer_for([self.step]).const_int_bound(moved)
        if variables_in(moved) - {self.step.var} or reach.min_value < 0:
            return index
        return self._code.start_of(first, values, reach.max_value, size) + moved

    def _simplified(self, expr: ir.Expr) -> ir.Expr:
        simplify, length, step = self._simplifier.simplify, self._length, self.step.var
        analyzer = analyzer_for([])

        def divided(node: ir.Expr) -> ir.Expr:
            """TVM does not see that a step cannot carry a sum of whole runs past such a divisor."""
            if not (self.varies(node.a) and is_about_indices(node)):
                return node
            if not isinstance(node.b, tirx.IntImm) or node.b.value % length:
                return node
            known = analyzer.modular_set(start := simplify(node.a - step))
            if self.varies(start) or known.coeff % length or known.base % length:
                return node
            runs = type(node)(simplify(start // length), as_index(node.b.value // length))
            return runs if isinstance(node, tirx.FloorDiv) else runs * length + step

        def visit(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.TensorLoad):
                return load(node.source, map(simplify, node.indices))
            if not is_about_indices(node):
                return node
            return simplify(type(node)(simplify(node.a), simplify(node.b)))

        rewrites = [
            ((tirx.FloorDiv, tirx.FloorMod), divided),
            ((ir.TensorLoad, *COMPARISONS), visit),
        ]
        return tvm_ffi.structural_map(expr, rewrites)


def factored(right: ir.Expr, runs: Runs) -> Sequence[ir.Expr] | None:
    """The code, the zero and the scale of a weight whose run shares the last two."""
    if not isinstance(right, tirx.Mul) or runs.varies(right.b) or not loads_in(right.b):
        return None
    if isinstance(right.a, tirx.Sub) and not runs.varies(right.a.b):
        return right.a.a, right.a.b, right.b
    return right.a, tirx.const(0, "float32"), right.b
