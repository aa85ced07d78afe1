"""A stage: one block of a PrimFunc, seen as a map or as a single reduction."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, tirx

from flashmem_tvm.ir.arithmetic import WRAPPING, wrapping
from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    as_index,
    cast,
    dtype_of,
    load,
    loads_in,
    shape_of,
    simplify_indices,
    substitute,
)
from flashmem_tvm.ir.narrow import UnsupportedTir, compute_dtype, narrow
from flashmem_tvm.ir.size_vars import read_size, sizes_in
from flashmem_tvm.ir.sizes import Extent, NotFixed

# The sizes that a function's own variables stand for.
Known = Mapping[ir.Var, Extent]


class Reducer(Enum):
    SUM = tirx.Add
    PRODUCT = tirx.Mul
    MAX = tirx.Max
    MIN = tirx.Min
    ANY = tirx.Or
    ALL = tirx.And

    def combine(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return wrapping(self.value, a, b) if self.value in WRAPPING else self.value(a, b)

    def identity(self, dtype: str) -> ir.Expr:
        if self not in (Reducer.MAX, Reducer.MIN) or dtype == "bool":
            return tirx.const(int(self in (Reducer.PRODUCT, Reducer.ALL, Reducer.MIN)), dtype)
        if dtype == "float32":
            return tirx.const(math.inf if self is Reducer.MIN else -math.inf, dtype)
        limits = np.iinfo(dtype)
        return tirx.const(limits.max if self is Reducer.MIN else limits.min, dtype)


@dataclass(frozen=True, eq=False)
class Stage:
    """output[index] = value, or its reduction over `reduce_axes`, where `predicate` holds."""

    output: ir.Var
    index: tuple[ir.Expr, ...]
    value: ir.Expr
    axes: tuple[Axis, ...]
    reduce_axes: tuple[Axis, ...] = ()
    reducer: Reducer | None = None
    predicate: ir.Expr | None = None

    def at(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        """The value of one element, for a stage whose axes are its output's."""
        return substitute(self.value, dict(zip((a.var for a in self.axes), indices, strict=True)))


def blocks_in(statement: tirx.Stmt) -> Iterator[s_tir.SBlockRealize]:
    """The innermost blocks, in order."""
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from blocks_in(part)
    elif isinstance(statement, tirx.For):
        yield from blocks_in(statement.body)
    elif not isinstance(statement, s_tir.SBlockRealize):
        raise UnsupportedTir("it is a sequential loop, not a map or a reduction")
    elif isinstance(statement.block.body, tirx.BufferStore):
        yield statement
    elif statement.block.name_hint == "root":
        yield from blocks_in(statement.block.body)
    else:
        raise UnsupportedTir("it is a scan, a sort or a reduction with several results")


def read_block(realize: s_tir.SBlockRealize, known: Known | None = None) -> Stage:
    block, store = realize.block, realize.block.body
    axes: tuple[list[Axis], list[Axis]] = ([], [])
    for variable in block.iter_vars:
        start, extent = variable.dom.min, variable.dom.extent
        try:
            axis = Axis(variable.var, read_size(extent, known))
            if read_size(start, known) != 0:
                raise NotFixed
        except NotFixed:
            raise UnsupportedTir("the range of one of its loops is not constant") from None
        axes[variable.iter_type == tirx.IterVar.CommReduce].append(axis)
    value, reducer = store.value, None
    if block.init is not None:
        so_far = tirx.BufferLoad(store.buffer, store.indices)
        reducer = next((each for each in Reducer if isinstance(value, each.value)), None)
        if reducer is None or not tvm_ffi.structural_equal(value.a, so_far):
            raise UnsupportedTir("its reduction is not a sum, product, minimum or maximum")
        value = value.b
    predicate = None
    if not isinstance(realize.predicate, tirx.IntImm):
        loops = zip(realize.iter_values, block.iter_vars, strict=True)
        predicate = substitute(realize.predicate, {loop: each.var for loop, each in loops})
    index = tuple(store.indices)
    return Stage(store.buffer, index, value, tuple(axes[0]), tuple(axes[1]), reducer, predicate)


def write_block(stage: Stage) -> tirx.Stmt:
    value, init = stage.value, None
    if stage.reducer is not None:
        init = tirx.BufferStore(stage.output, stage.reducer.identity(dtype_of(value)), stage.index)
        value = stage.reducer.value(load(stage.output, stage.index), value)
    kinds = (tirx.IterVar.DataPar, stage.axes), (tirx.IterVar.CommReduce, stage.reduce_axes)
    variables = [
        tirx.IterVar((0, as_index(a.size)), a.var, kind) for kind, axes in kinds for a in axes
    ]
    loops = {each.var: ir.Var(f"i_{each.var.name}", "int32") for each in variables}

    def whole(buffer: ir.Var) -> ir.TensorRegion:
        return tirx.BufferRegion(buffer, [ir.Range(0, size) for size in shape_of(buffer)])

    reads = [whole(buffer) for buffer in dict.fromkeys(at.source for at in loads_in(stage.value))]
    store = tirx.BufferStore(stage.output, value, stage.index)
    block = s_tir.SBlock(variables, reads, [whole(stage.output)], stage.output.name, store, init)
    predicate = True if stage.predicate is None else substitute(stage.predicate, loops)
    body = s_tir.SBlockRealize(list(loops.values()), predicate, block)
    for each in reversed(variables):
        body = tirx.For(loops[each.var], 0, each.dom.extent, tirx.ForKind.SERIAL, body)
    return body


def read_operator(function: tirx.PrimFunc, known: Known) -> list[Stage]:
    """The stages of a legalised operator, in compute types, each writing all of its output."""
    stages = [_narrowed(read_block(each, known), known) for each in blocks_in(function.body)]
    if len({stage.output for stage in stages}) != len(stages):
        raise UnsupportedTir("it writes a tensor more than once")
    return stages


def _narrowed(stage: Stage, known: Known) -> Stage:
    if not stage.output.shape:  # TE gives a scalar result one axis of extent 1.
        order: list[Axis] = []
    else:
        by_variable = {axis.var: axis for axis in stage.axes}
        order = [by_variable[index] for index in stage.index if index in by_variable]
    shape = [read_size(size, known) for size in stage.output.shape]
    if [axis.size for axis in order] != shape or stage.predicate is not None:
        raise UnsupportedTir("it does not write each element of its result once")
    axes = tuple(Axis.new(f"i{dim}", axis.size) for dim, axis in enumerate(order))
    reduce_axes = tuple(Axis.new(f"r{dim}", a.size) for dim, a in enumerate(stage.reduce_axes))
    values: dict[ir.Var, ir.Expr] = {axis.var: as_index(0) for axis in stage.axes}
    for variable, size in (*sizes_in(stage.value).items(), *known.items()):
        values[variable] = as_index(size)
    for old, new in zip((*order, *stage.reduce_axes), axes + reduce_axes, strict=True):
        values[old.var] = new.var if new.size != 1 else as_index(0)
    value = cast(narrow(stage.value, values), compute_dtype(str(stage.output.dtype)))
    value = simplify_indices(value, Simplifier(axes + reduce_axes))
    reduce_axes = tuple(axis for axis in reduce_axes if axis.size != 1)
    index = tuple(axis.var for axis in axes)
    return Stage(
        stage.output, index, value, axes, reduce_axes, stage.reducer if reduce_axes else None
    )


def rebound(stage: Stage, buffers: Mapping[ir.Var, ir.Var]) -> Stage:
    return dataclasses.replace(
        stage, output=buffers[stage.output], value=substitute(stage.value, buffers)
    )
