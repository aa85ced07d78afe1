"""A kernel: what one launch computes, before it is scheduled."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from tvm import ir, s_tir, tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import (
    Axis,
    as_index,
    cast,
    dtype_of,
    load,
    map_loads,
    new_buffer,
    shape_of,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.operands import Operand
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import Extent, Size
from flashmem_tvm.ir.stage import Reducer, Stage, blocks_in, read_block, write_block

LANES = 4  # the channels of a texel, and so the width of every vector access
TEXTURE_SCOPE = "global.texture-weight"
VIEW_SCOPE = "global.texture-view"  # of a buffer that is read as one row of texels
# A multiple of the 64 texels that phones want in a row, and a power of two for cheap addressing.
PAGE_WIDTH_TEXELS = 256
# A page of integers is this wide, so that one of 32 MiB is 4,096 texels high.
INTEGER_PAGE_WIDTH_TEXELS = 2 * PAGE_WIDTH_TEXELS
_TILE_COUNTS = "flashmem.tile_counts"
_KIND = "flashmem.kind"
_OPERANDS = "flashmem.operands"
_SIZES = "flashmem.sizes"
# Defaults are chosen for these shares of every variable's bound.
_SAMPLE_DIVISORS = (4, 2, 1)


class Kind(Enum):
    """What a kernel promises about its form. Each kind has one rule in `schedules`."""

    CONTRACTION = "contraction"  # one sum of left[b, m, k] * right[b, k, n], in float32
    # Four reductions, in float32. The first is a sum of query[b, m, d] * key[b, j, d] for each j.
    # The others share the axis j: the peak of a score that uses that sum, the sum of
    # exp(score - peak), and the sum of something in proportion to that, times value[b, j, n].
    ATTENTION = "attention"
    ROWS = "rows"  # reductions that all the columns of a row share
    POINTWISE = "pointwise"  # no promise: each result is computed by itself


@dataclass(frozen=True, eq=False)
class Reduction:
    """`result` is `value` reduced over `k`. Later reductions and the kernel's value may use it."""

    result: ir.Var
    reducer: Reducer
    k: Axis
    value: ir.Expr


@dataclass(frozen=True, eq=False)
class Kernel:
    """For every batch `b`, row `m` and column `n` where `predicate` holds: output[index] = value.

    Buffers are flat, apart from a weight that is, or will be, cut into tiles. A load outside its
    buffer gives an arbitrary value, so the expression must discard it. `tile_axes` are arguments
    of each launch and say which tile it computes. Buffers have their bound's size, and what lies
    in them beyond the live sizes is arbitrary too.
    """

    inputs: tuple[ir.Var, ...]
    output: ir.Var
    b: Axis
    m: Axis
    n: Axis
    reductions: tuple[Reduction, ...]
    index: ir.Expr
    value: ir.Expr
    predicate: ir.Expr | None = None
    tile_axes: tuple[Axis, ...] = ()
    kind: Kind = Kind.POINTWISE
    # The inputs that are encoded or laid out. Any other is a plain buffer of its own type.
    operands: tuple[Operand, ...] = ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.b, self.m, self.n)

    @property
    def tiled_input(self) -> int | None:
        """The position of the input that is not flat."""
        return next((at for at, each in enumerate(self.inputs) if len(each.shape) > 1), None)

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        """Those of its results, and then those that it reduces."""
        return *self.axes, *(each.k for each in self.reductions)

    @property
    def expressions(self) -> list[ir.Expr]:
        tests = [] if self.predicate is None else [self.predicate]
        return [*(each.value for each in self.reductions), self.value, self.index, *tests]

    @functools.cached_property
    def sizes(self) -> tuple[Size, ...]:
        """What the size variables of its axes and expressions stand for, in order of first use."""
        parts = (*(as_index(axis.size) for axis in self.all_axes), *self.expressions)
        return tuple(dict.fromkeys(size for each in parts for size in sizes_in(each).values()))

    @property
    def flops(self) -> int:
        """At the bounds."""
        return sizes.bound(self.live_flops)

    @functools.cached_property
    def live_flops(self) -> Extent:
        def columns(reduction: Reduction) -> Extent:
            return self.n.size if self.n.var in variables_in(reduction.value) else 1

        steps = sum(2 * each.k.size * columns(each) for each in self.reductions)
        if self.kind is Kind.ATTENTION:
            steps += 2 * self.reductions[0].k.size * (self.reductions[1].k.size - 1)
        return self.b.size * self.m.size * (self.n.size + steps)

    def classified(self) -> "Kernel":
        """With the kind that promises most, of those that maps and reductions can have."""
        m, n, values = self.m.var, self.n.var, [each.value for each in self.reductions]
        kind = Kind.POINTWISE
        if values and self.tiled_input is None and all(n not in variables_in(e) for e in values):
            kind = Kind.ROWS
        elif [each.reducer for each in self.reductions] == [Reducer.SUM]:
            product = values[0]
            if isinstance(product, tirx.Mul) and dtype_of(product) == "float32":
                left, right = variables_in(product.a), variables_in(product.b)
                kind = Kind.CONTRACTION if n in right - left and m not in right else kind
        return dataclasses.replace(self, kind=kind)

    def map_expressions(self, rewrite: Callable[[ir.Expr], ir.Expr]) -> "Kernel":
        return dataclasses.replace(
            self,
            reductions=tuple(
                dataclasses.replace(each, value=rewrite(each.value)) for each in self.reductions
            ),
            index=rewrite(self.index),
            value=rewrite(self.value),
            predicate=None if self.predicate is None else rewrite(self.predicate),
        )

    def with_input(self, position: int, buffer: ir.Var) -> "Kernel":
        """Put `buffer` in the place of an input, leaving the expressions as they are."""
        inputs = (*self.inputs[:position], buffer, *self.inputs[position + 1 :])
        return dataclasses.replace(self, inputs=inputs)

    def with_loads(self, old: ir.Var, read: Callable[[list[ir.Expr]], ir.Expr]) -> "Kernel":
        """Put `read(indices)` in the place of each load from `old`."""
        return self.map_expressions(
            lambda expr: map_loads(
                expr, lambda at: read(list(at.indices)) if at.source.same_as(old) else at
            )
        )

    def with_input_type(self, position: int, dtype: str) -> "Kernel":
        """Read a float32 input from a buffer that stores it as `dtype`.

        No kernel takes bfloat16, so uint16 stands for its bits.
        """
        old = self.inputs[position]
        if str(old.dtype) == dtype:
            return self
        new = new_buffer(old.name, shape_of(old), dtype)

        def read(at: list[ir.Expr]) -> ir.Expr:
            if dtype != "uint16":
                return cast(load(new, at), "float32")
            bits = cast(load(new, at), "uint32") << tirx.const(16, "uint32")
            return tirx.reinterpret("float32", bits)

        return self.with_loads(old, read).with_input(position, new)


def samples(extents: Sequence[Extent]) -> list[tuple[int, ...]]:
    """`extents` in runs from small to large, for choices that must serve every run."""
    variables = [each for extent in extents for each in sizes.variables_of(extent)]
    found = []
    for divisor in _SAMPLE_DIVISORS if variables else (1,):
        values = {each: max(each.low, -(-each.high // divisor)) for each in variables}
        found.append(tuple(max(int(sizes.evaluate(each, values)), 1) for each in extents))
    return found


def write_kernel(kernel: Kernel) -> tirx.PrimFunc:
    """An ordinary PrimFunc of the inputs, the tile numbers and the output, with a block a stage.

    An operand's elements are a buffer that no block writes, and an attribute says where they lie.
    """
    statements = []
    partials: list[ir.Var] = []
    results: dict[ir.Var, ir.Expr] = {}

    def block(stage: Stage) -> None:
        # Every block needs variables of its own.
        fresh = {a.var: Axis.new(a.var.name, a.size) for a in stage.axes + stage.reduce_axes}
        renamed = {old: axis.var for old, axis in fresh.items()}
        predicate = None if stage.predicate is None else substitute(stage.predicate, renamed)
        statements.append(
            write_block(
                Stage(
                    stage.output,
                    tuple(substitute(index, renamed) for index in stage.index),
                    substitute(substitute(stage.value, results), renamed),
                    tuple(fresh[axis.var] for axis in stage.axes),
                    tuple(fresh[axis.var] for axis in stage.reduce_axes),
                    stage.reducer,
                    predicate,
                )
            )
        )

    for each in kernel.reductions:
        per_column = kernel.n.var in variables_in(substitute(each.value, results))
        axes = kernel.axes if per_column else kernel.axes[:2]
        if kernel.kind is Kind.ATTENTION and not partials:
            axes += (kernel.reductions[1].k,)
        partial = new_buffer(each.result.name, [a.extent for a in axes], dtype_of(each.value))
        index = tuple(axis.var for axis in axes)
        block(Stage(partial, index, each.value, axes, (each.k,), each.reducer))
        partials.append(partial)
        results[each.result] = load(partial, index)
    block(
        Stage(kernel.output, (kernel.index,), kernel.value, kernel.axes, (), None, kernel.predicate)
    )

    own = [*(each.elements for each in kernel.operands), *partials]
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*statements), alloc_buffers=own)
    parameters = [*kernel.inputs, *(axis.var for axis in kernel.tile_axes), kernel.output]
    function = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root))
    counts = [as_index(axis.extent) for axis in kernel.tile_axes]
    attributes = {"s_tir": True, "tirx.noalias": True, _TILE_COUNTS: counts}
    attributes |= {_KIND: kernel.kind.value, _OPERANDS: [e.to_json() for e in kernel.operands]}
    if kernel.sizes:  # TVM may take functions that differ only in free variables to be equal.
        attributes[_SIZES] = [size.key for size in kernel.sizes]
    return function.with_attr(attributes)


def read_kernel(function: tirx.PrimFunc) -> Kernel:
    """The inverse of `write_kernel`."""
    *earlier, last = (read_block(realize) for realize in blocks_in(function.body))
    results = {stage.output: ir.Var(stage.output.name, dtype_of(stage.value)) for stage in earlier}

    kind, ks = Kind(function.attrs[_KIND]), [stage.reduce_axes[0] for stage in earlier]
    if kind is Kind.ATTENTION:
        ks[2:] = ks[1], ks[1]

    def value_of(stage: Stage, *k: Axis) -> ir.Expr:
        value = map_loads(stage.value, lambda at: results.get(at.source, at))
        is_by_position = kind is Kind.ATTENTION and stage is earlier[0]
        axes = (*last.axes[:2], ks[1]) if is_by_position else last.axes
        pairs = (*zip(stage.axes, axes, strict=False), *zip(stage.reduce_axes, k, strict=True))
        return substitute(value, {own.var: shared.var for own, shared in pairs})

    reductions = tuple(
        Reduction(results[stage.output], stage.reducer, k, value_of(stage, k))
        for stage, k in zip(earlier, ks, strict=True)
        if stage.reducer is not None
    )
    counts = [int(count) for count in function.attrs[_TILE_COUNTS]]
    *parameters, output = function.params
    inputs = tuple(parameters[: len(parameters) - len(counts)])
    tile_axes = tuple(map(Axis, parameters[len(inputs) :], counts))
    b, m, n = last.axes
    return Kernel(
        inputs,
        output,
        b,
        m,
        n,
        reductions,
        last.index[0],
        value_of(last),
        last.predicate,
        tile_axes,
        kind,
        tuple(map(Operand.from_json, function.body.block.alloc_buffers, function.attrs[_OPERANDS])),
    )
