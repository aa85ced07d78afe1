"""Writing a group of stages as one kernel, and choosing the layout of its result.

A tensor keeps its logical shape, and has strides of its own in a flat buffer. A contraction stores
its columns side by side, which makes a convolution's result channels-last; every other kernel
follows the layout of what it reads. So a model gets the layouts that vector loads need without
a transpose, whatever layout it was written in.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, relax, tirx

from flashmem_tvm.ir.calls import packed_name, tensor_dtype, tensor_shape
from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    as_index,
    cast,
    dtype_of,
    linear_form,
    live_volume,
    load,
    loads_in,
    map_loads,
    new_buffer,
    offset_of,
    round_up,
    row_major_strides,
    shape_of,
    simplify_indices,
    substitute,
    unravel,
    variables_in,
    volume,
)
from flashmem_tvm.ir.graph import LAUNCH
from flashmem_tvm.ir.indices import as_divisor
from flashmem_tvm.ir.kernel import LANES, Kernel, Kind, Reduction
from flashmem_tvm.ir.narrow import compute_dtype
from flashmem_tvm.ir.size_vars import as_dimensions
from flashmem_tvm.ir.sizes import Extent, Shape, bound, bound_shape, product
from flashmem_tvm.ir.stage import Reducer
from flashmem_tvm.passes.body import Body
from flashmem_tvm.passes.fusion.contraction import Attention, Contraction, as_matrices
from flashmem_tvm.passes.fusion.graph import ControlCall, Node, StageGraph, flat_type
from flashmem_tvm.passes.fusion.groups import Group, Steps

# Rows at least this long are padded to whole vectors; shorter ones would waste too much.
_MIN_PADDED_ROW = 16
# A reduction at least this long, over adjacent elements, is shared out over a work group.
_MIN_SHARED_REDUCTION = 16

Axes = Sequence[Axis]


@dataclass(frozen=True)
class _Layout:
    """Strides follow the live sizes, so a tensor is as dense in a small run as at its bounds."""

    strides: Shape
    size: Extent


@dataclass(frozen=True, eq=False)
class _Reduced:
    """A `Reduction` over natural axes."""

    result: ir.Var
    reducer: Reducer
    axes: tuple[Axis, ...]
    value: ir.Expr


@dataclass(frozen=True, eq=False)
class _Draft:
    """A group's expressions over its natural axes, and how those make up the kernel's."""

    dims: tuple[Axes, Axes, Axes]
    reductions: Sequence[_Reduced]
    indices: list[ir.Expr]
    value: ir.Expr
    layout: _Layout


class KernelBuilder:
    def __init__(self, body: Body, graph: StageGraph, groups: list[Group]) -> None:
        self._body, self._graph = body, graph
        self._stored = {group.end.stage.output for group in groups}
        self._layouts: dict[ir.Var, _Layout] = {}
        self._operands: dict[ir.Var, ir.Expr] = dict(graph.supplied)
        self._matrices: dict[tuple[ir.Var, str], ir.Var] = {}
        self._results: dict[ir.Var, ir.Expr] = {}
        # Inputs that a control may write. Another name for one would not say when it was read.
        launches = (each for each in graph.controls if packed_name(each.call) == LAUNCH)
        operands = (graph.supplied.get(x) for each in launches for x in each.operands)
        self._written = set(body.inputs).intersection(operands)
        self.layer_layouts: dict[str, list[list[ir.Expr]]] = {}

    def operand(self, buffer: ir.Var) -> ir.Expr:
        """The flat tensor that holds `buffer`."""
        if buffer not in self._operands:
            weight = self._graph.weights[buffer]
            flat = weight.rearranged((math.prod(weight.shape),), lambda array: array.reshape(-1))
            self._operands[buffer] = self._body.add_weight(flat, str(buffer.dtype))
        return self._operands[buffer]

    def emit(self, group: Group) -> None:
        self._results = {
            node.stage.output: ir.Var("reduced", dtype_of(node.stage.value))
            for node in group.reductions
        }
        draft = self._contraction(group) if group.contraction else self._map(group)
        kernel, operands = self._kernel(group, draft)
        output = group.end.stage.output
        self._layouts[output] = draft.layout
        source = operands[0] if _is_copy(kernel) else None
        if source is not None and self._body.weight(source) is None and source not in self._written:
            self._operands[output] = source
            return
        name = (group.reductions or [group.end])[0].operator
        name = "".join(letter for letter in name if letter.isascii() and letter.isidentifier())
        function = self._body.add_kernel(kernel, f"fused_{name}")
        self._operands[output] = self._body.emit_launch(function, operands)
        variable = self._graph.variables.get(output)
        if variable is not None and (layer := self._body.layer(variable)) is not None:
            self._body.replace(variable, self._operands[output])
            self.layer_layouts[str(layer)] = list(
                map(as_dimensions, (self._graph.shapes[output], draft.layout.strides))
            )

    def emit_control(self, control: ControlCall) -> None:
        function, number = control.call.args[0], control.call.args[1]
        kinds = [flat_type(self._graph.shapes[each], str(each.dtype)) for each in control.results]
        operands = map(self.operand, control.operands)
        call = relax.call_pure_packed(function, number, *operands, ty_args=ir.TupleType(kinds))
        whole = self._body.emit(call)
        for at, buffer in enumerate(control.results):
            self._operands[buffer] = self._body.emit(ir.TupleGetItem(whole, at))
            self._graph.supplied[buffer] = self._operands[buffer]

    def _contraction(self, group: Group) -> _Draft:
        assert group.contraction is not None
        product, (first,), end = group.contraction, group.reductions, group.end.stage
        axes = first.stage.axes + first.stage.reduce_axes
        if isinstance(product, Attention):
            reductions = self._attention(first, product)
        else:
            reductions = [self._sum_of_products(first, product)]
        position = offset_of([axis.var for axis in first.stage.axes], group.steps[first])
        indices = _indices_at(position, group.end, group.steps[group.end], axes)
        value = self._inline(self._element(group.end, indices), axes)

        # With the batch inside the rows, attention's heads and a convolution's groups are adjacent.
        stored = [*product.m, *product.b, *product.n]

        def depth(dim: int) -> tuple[int, int]:
            used = variables_in(indices[dim])
            deepest = max((at for at, axis in enumerate(stored) if axis.var in used), default=-1)
            return deepest, -bound(group.steps[group.end][dim])

        order = [end.axes[dim] for dim in sorted(range(len(end.axes)), key=depth)]
        dims = (product.b, product.m, product.n)
        return _Draft(dims, reductions, indices, value, self._layout_for(group.end, order))

    def _sum_of_products(self, node: Node, product: Contraction) -> _Reduced:
        axes = node.stage.axes + node.stage.reduce_axes
        left = self._inline(product.left, axes)
        k = tuple(self._memory_order(node.stage.reduce_axes, [left]))
        if product.weight is None:
            right = self._inline(product.right, axes)
        else:
            right = self._weight_operand(product.weight, (product.b, k, product.n))
        return _Reduced(self._results[node.stage.output], Reducer.SUM, k, tirx.Mul(left, right))

    def _attention(self, node: Node, found: Attention) -> list[_Reduced]:
        """As `Kind.ATTENTION` promises them. The node's result becomes their quotient."""
        positions = node.stage.reduce_axes
        query, key, score, left, right = (
            self._inline(each, node.stage.axes + positions + found.depth)
            for each in (found.query, found.key, found.score, found.left, found.right)
        )
        depth = tuple(self._memory_order(found.depth, [query]))
        peak, sums = ir.Var("peak", "float32"), self._results[node.stage.output]
        power, result = tirx.exp(tirx.Sub(score, peak)), tirx.Div(sums, found.mass)
        if found.is_blank is not None:
            result = tirx.Select(found.is_blank, tirx.const(0, "float32"), result)
        self._results[node.stage.output] = result
        weighted = tirx.Mul(substitute(left, {found.share: power}), right)
        return [
            _Reduced(found.product, Reducer.SUM, depth, tirx.Mul(query, key)),
            _Reduced(peak, Reducer.MAX, positions, score),
            _Reduced(found.mass, Reducer.SUM, positions, power),
            _Reduced(sums, Reducer.SUM, positions, weighted),
        ]

    def _map(self, group: Group) -> _Draft:
        end = group.end.stage
        axes = tuple(Axis.new("e", axis.size) for axis in end.axes)
        indices = [axis.var if axis.size != 1 else as_index(0) for axis in axes]
        steps = group.steps.get(group.end, (1,) * len(axes))
        reductions = []
        for node in group.reductions:
            row = _indices_at(offset_of(indices, steps), node, group.steps[node], axes)
            value = self._inline(node.stage.at(row), axes + node.stage.reduce_axes)
            k = tuple(self._memory_order(node.stage.reduce_axes, [value]))
            assert node.stage.reducer is not None
            reductions.append(
                _Reduced(self._results[node.stage.output], node.stage.reducer, k, value)
            )
        value = self._inline(self._element(group.end, indices), axes)

        read = [value, *(each.value for each in reductions)]
        order = self._memory_order(axes, read)
        own = dict(zip(axes, end.axes, strict=True))
        layout = self._layout_for(group.end, [own[axis] for axis in order])
        if end.output in self._graph.exposed:
            order = list(axes)
        order = [axis for axis in order if axis.size != 1]
        columns = [axis for axis in order if steps[axes.index(axis)] == 0]
        if not columns and not (reductions and self._is_long(reductions[0], axes)):
            is_ragged = order and order[-1].size % LANES != 0 and layout.size == live_volume(axes)
            columns = order if is_ragged else order[-1:]
        rows = [axis for axis in order if axis not in columns]
        return _Draft(((), rows, columns), reductions, indices, value, layout)

    def _is_long(self, reduced: _Reduced, axes: Axes) -> bool:
        """Whether a work group per result serves a reduction better than a work item per result."""
        k = reduced.axes
        is_adjacent = self._memory_order([*axes, *k], [reduced.value])[-1] in k
        return volume(k) >= (_MIN_SHARED_REDUCTION if is_adjacent else max(volume(axes), 64))

    def _element(self, node: Node, indices: Sequence[ir.Expr]) -> ir.Expr:
        return self._results[node.stage.output] if node.stage.reducer else node.stage.at(indices)

    def _inline(self, expr: ir.Expr, axes: Axes) -> ir.Expr:
        """Expand `expr` until it reads only stored tensors and this group's reductions."""
        analyzer = Simplifier(axes)

        def expand(at: ir.TensorLoad) -> ir.Expr:
            if at.source in self._results:
                return self._results[at.source]
            indices = [analyzer.simplify(index) for index in at.indices]
            if at.source in self._stored or at.source not in self._graph.nodes:
                return load(at.source, indices)
            stage = self._graph.nodes[at.source].stage
            # Expand the body before putting in the indices, whose own loads are expanded already.
            if any(loads_in(index) for index in indices):
                return substitute(
                    self._inline(stage.value, stage.axes),
                    {axis.var: index for axis, index in zip(stage.axes, indices, strict=True)},
                )
            return map_loads(stage.at(indices), expand)

        return map_loads(expr, expand)

    def _weight_operand(self, at: ir.TensorLoad, dims: Sequence[Axes]) -> ir.Expr:
        """A load from the weight as matrices, [b, k, n]; equal uses of one weight share them."""
        axes = [axis for dim in dims for axis in dim]
        forms = [linear_form(index, axes) for index in at.indices]
        key = (at.source, repr((forms, [[axis.extent for axis in dim] for dim in dims])))
        if key not in self._matrices:
            matrices = as_matrices(self._graph.weights[at.source], at, dims)
            buffer = self._matrices[key] = new_buffer("w", matrices.shape, "float32")
            self._operands[buffer] = self._body.add_weight(matrices, "float32")
        strides = (row_major_strides([axis.extent for axis in dim]) for dim in dims)
        indices = map(offset_of, ([axis.var for axis in dim] for dim in dims), strides)
        return load(self._matrices[key], indices)

    def _layout(self, buffer: ir.Var) -> _Layout:
        shape = self._graph.shapes[buffer]
        return self._layouts.get(buffer) or _Layout(row_major_strides(shape), product(shape))

    def _layout_for(self, node: Node, order: Axes) -> _Layout:
        """Strides that put the axes of `node` in `order`, outermost first."""
        if node.stage.output in self._graph.exposed:
            return self._layout(node.stage.output)
        strides: dict[Axis, Extent] = {}
        size: Extent = 1
        for axis in reversed(order):
            strides[axis] = size
            is_padded = size == 1 and axis.extent >= _MIN_PADDED_ROW
            size *= round_up(axis.size, LANES) if is_padded else axis.size
        return _Layout(tuple(strides[axis] for axis in node.stage.axes), size)

    def _memory_order(self, axes: Axes, expressions: Sequence[ir.Expr]) -> list[Axis]:
        """`axes` from far to near, as they lie in the largest activation that has them all."""
        loads = [at for each in expressions for at in loads_in(each)]
        loads = [
            at for at in loads if at.source in self._stored or at.source in self._graph.supplied
        ]
        for at in sorted(loads, key=lambda at: -math.prod(shape_of(at.source))):
            strides: dict[ir.Var, int] = {}
            for index, stride in zip(
                at.indices, bound_shape(self._layout(at.source).strides), strict=True
            ):
                for variable in variables_in(index):
                    strides[variable] = min(stride, strides.get(variable, stride))
            if all(axis.var in strides or axis.size == 1 for axis in axes):
                return sorted(axes, key=lambda axis: -strides.get(axis.var, math.inf))
        return list(axes)

    def _kernel(self, group: Group, draft: _Draft) -> tuple[Kernel, list[ir.Expr]]:
        b, m, n = (
            Axis.new(name, live_volume(dim)) for name, dim in zip("bmn", draft.dims, strict=True)
        )
        inputs: dict[ir.Var, ir.Var] = {}

        def flat_load(at: ir.TensorLoad) -> ir.Expr:
            operand = self.operand(at.source)
            if operand not in inputs:
                inputs[operand] = new_buffer("x", tensor_shape(operand), tensor_dtype(operand))
            if len(inputs[operand].shape) > 1:
                return load(inputs[operand], at.indices)
            return load(inputs[operand], [offset_of(at.indices, self._layout(at.source).strides)])

        def values_of(merged: Mapping[Axis, Axes]) -> dict[ir.Var, ir.Expr]:
            return {v: e for axis, dim in merged.items() for v, e in unravel(axis.var, dim).items()}

        spatial = dict(zip((b, m, n), draft.dims, strict=True))

        def rewritten(expr: ir.Expr, merged: Mapping[Axis, Axes]) -> ir.Expr:
            natural = Simplifier(axis for dim in merged.values() for axis in dim)
            expr = simplify_indices(map_loads(expr, flat_load), natural)
            return simplify_indices(substitute(expr, values_of(merged)), Simplifier(merged))

        is_attention = isinstance(group.contraction, Attention)
        reductions: list[Reduction] = []
        ks = {each.axes: Axis.new("k", live_volume(each.axes)) for each in draft.reductions}
        for each in draft.reductions:
            # Attention's first reduction is computed for each position of the others.
            merged = {k: axes for axes, k in ks.items() if is_attention or axes == each.axes}
            value = rewritten(each.value, spatial | merged)
            reductions.append(Reduction(each.result, each.reducer, ks[each.axes], value))
        dtype = str(group.end.stage.output.dtype)
        if group.end.stage.output not in self._graph.exposed:
            dtype = compute_dtype(dtype)
        value = cast(rewritten(draft.value, spatial), dtype)
        index = offset_of(draft.indices, draft.layout.strides)
        index = Simplifier(axis for dim in draft.dims for axis in dim).simplify(index)
        index = Simplifier(spatial).simplify(substitute(index, values_of(spatial)))
        output = new_buffer("y", [bound(draft.layout.size)], dtype)
        kernel = Kernel(tuple(inputs.values()), output, b, m, n, tuple(reductions), index, value)
        kernel = replace(kernel, kind=Kind.ATTENTION) if is_attention else kernel.classified()
        return kernel, list(inputs)


def _indices_at(position: ir.Expr, node: Node, steps: Steps, axes: Axes) -> list[ir.Expr]:
    """The element of `node` that belongs to a position in its group's first reduction."""
    analyzer = Simplifier(axes)
    return [
        as_index(0)
        if step == 0
        else analyzer.simplify(position // as_divisor(step) % as_divisor(axis.size))
        for step, axis in zip(steps, node.stage.axes, strict=True)
    ]


def _is_copy(kernel: Kernel) -> bool:
    value = kernel.value
    return (
        isinstance(value, ir.TensorLoad)
        and shape_of(value.source) == shape_of(kernel.output)
        and tvm_ffi.structural_equal(value.indices[0], kernel.index)
    )
