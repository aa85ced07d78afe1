"""Builds a `Graph` one operator at a time: on constants, on sizes, or on the device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import relax, te, tirx

from flashmem_tvm.frontends import shape_arithmetic
from flashmem_tvm.frontends.emitter import Emitter
from flashmem_tvm.frontends.index_ranges import IndexRanges
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import (
    DEVICE_TYPES,
    SCANT_ELEMENTS,
    Misfit,
    Tensor,
    require_device_type,
)
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.arithmetic import HALF_TYPES, rounding
from flashmem_tvm.ir.size_vars import as_dimension, as_dimensions
from flashmem_tvm.ir.sizes import Extent, Shape, Size, bound_shape, is_fixed
from flashmem_tvm.ir.weights import Weight

if TYPE_CHECKING:
    from flashmem_tvm.frontends.cache import Past

op = relax.op
Operand = Tensor | Size | float | int | bool
_BROADCASTING = {
    *(op.add, op.subtract, op.multiply, op.divide, op.power, op.floor_mod, op.minimum, op.maximum),
    *(op.equal, op.less, op.less_equal, op.greater, op.greater_equal, op.where),
    *(op.logical_and, op.logical_or, op.logical_xor, op.bitwise_and, op.bitwise_or, op.bitwise_xor),
}
# Their results are sums, which are 0 where there is nothing to add.
_SUMS = {
    *(op.sum, op.matmul, op.nn.conv1d, op.nn.conv2d, op.nn.conv3d),
    *(op.nn.conv1d_transpose, op.nn.conv2d_transpose, op.nn.conv3d_transpose),
}


class Builder(Emitter):
    """Where sizes that a run chooses must agree, each method adds that requirement."""

    def __init__(self, max_extent: int | None = None) -> None:
        super().__init__(max_extent)
        # The table, indices and axis of each result that was gathered from a constant.
        self.lookups: dict[Tensor, tuple[Tensor, Tensor, int]] = {}
        self.index_ranges = IndexRanges()
        self._spread_from: dict[Extent, frozenset[Extent]] = {}
        # The inputs whose values decide the size of a slice.
        self.sizing_inputs: set[str] = set()
        # The size that stands for the value of such an input, outside regions.
        self.input_values: dict[relax.Var, Extent] = {}
        self._pasts: dict[relax.Var | Tensor, Past] = {}
        # For random operators: a number for each, and the steps of the loops around this place.
        self.streams = itertools.count()
        self.loop_steps: list[Extent] = []

    def note_past(self, x: Tensor, past: Past) -> None:
        self._pasts[x if x.var is None else x.var] = past

    def past_of(self, x: Tensor) -> Past | None:
        """The decoder's cache that `x` stands for, if any."""
        return self._pasts.get(x if x.var is None else x.var)

    def update_state(self, state: Tensor, value: Tensor) -> None:
        self.states[state.var] = self.cast(value, state.dtype)

    def guard(self, message: str, failed: Tensor) -> None:
        """A run in which the one bool `failed` is true ends in an error. Not for a region."""
        flag, earlier = self.reshape(self.cast(failed, "int32"), ()), self.guards.get(message)
        self.guards[message] = flag if earlier is None else self.apply(op.maximum, earlier, flag)

    def as_output(self, tensor: Tensor, declared_type: str) -> Tensor:
        """`tensor` as a model output, which is float16 if the model declares it so."""
        if tensor.size == 0:
            require_device_type(tensor.dtype)
            return Tensor(tensor.shape, declared_type)
        if declared_type == "float16":
            tensor = self.cast(tensor, declared_type)
        return self.emit(self.expr(tensor)) if tensor.var is None else tensor

    def apply(
        self, operator: Callable[..., relax.Expr], *operands: Operand, **attrs: Any
    ) -> Tensor:
        """Calls a Relax operator. A number takes the type of the last tensor among `operands`."""
        dtype = [x.dtype for x in operands if isinstance(x, Tensor)][-1]
        tensors = [self._as_tensor(x, dtype) for x in operands]
        if (known := shape_arithmetic.evaluate(operator, *tensors, **attrs)) is not None:
            return known
        if not all(is_fixed(x.shape) for x in tensors):
            if operator in _BROADCASTING:
                tensors = self._aligned(tensors)
            elif operator is op.matmul:
                tensors = self.aligned_matrices(*tensors)
        call = operator(*map(self.expr, tensors), **attrs)
        if any(x.size == 0 for x in tensors):
            shape, dtype = self.type_of(call)
            if 0 not in shape and (value := _of_nothing(operator, dtype)) is not None:
                return self.full(shape, value, dtype)
        return self.index_ranges.applied(self.emit(call), operator, tensors)

    def map(self, name: str, function: Callable[..., Any], *operands: Tensor) -> Tensor:
        """An elementwise operator that Relax lacks, with broadcasting."""

        def element(index: Sequence[Any], *tensors: te.Tensor) -> Any:
            return function(*(broadcast_element(tensor, index) for tensor in tensors))

        shape = self.broadcast_shapes(*(x.shape for x in operands))
        return self.compute(name, shape, element, *self._aligned(operands))

    def view(
        self, name: str, x: Tensor, shape: Sequence[Extent], source: Callable[[Any], Iterable[Any]]
    ) -> Tensor:
        """The tensor whose element at each index is that of `x` at `source(index)`."""
        result = self.compute(name, shape, lambda at, data: data(*source(at)), x)
        return self.index_ranges.moved(result, x)

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(op.add, a, b)

    def subtract(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(op.subtract, a, b)

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(op.multiply, a, b)

    def divide(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(op.divide, a, b)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self.apply(op.minimum, self.apply(op.maximum, x, low), high)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.is_constant and x.size <= SCANT_ELEMENTS and dtype in DEVICE_TYPES:
            return Tensor.from_array(x.array().astype(dtype))
        return self.apply(op.astype, x, dtype=dtype)

    def convert(self, x: Tensor, dtype: str) -> Tensor:
        """A cast that the model asks for. One to a half type rounds, and stays float32."""
        if dtype not in HALF_TYPES:
            x = self.cast(x, dtype)
            return replace(x, half_type=None) if x.half_type else x
        x = self.cast(x, "float32")
        if (weight := x.weight) is None:
            x = self.map("round", lambda value: rounding(value, dtype), x)
        elif weight.dtype != dtype:
            read = np.errstate(over="ignore")(lambda: weight.read().astype(dtype))
            x = replace(x, weight=Weight(weight.name, weight.shape, dtype, read))
        return replace(x, half_type=dtype)

    def full(self, shape: Sequence[Extent], value: Any, dtype: str | None = None) -> Tensor:
        if is_fixed(shape):
            return Tensor.from_array(np.broadcast_to(np.asarray(value, dtype), bound_shape(shape)))
        return self.broadcast(Tensor.from_array(value, dtype), shape)

    def arange(self, count: Extent, dtype: str = "int64") -> Tensor:
        if not isinstance(count, Size):
            return Tensor.from_array(np.arange(count), dtype)
        steps = self.compute("arange", (count,), lambda index: index[0].astype(dtype))
        return self.index_ranges.note(steps, 0, count - 1)

    def reshape(self, x: Tensor, shape: Iterable[Extent]) -> Tensor:
        """`shape` may hold one -1."""
        wanted = tuple(shape)
        known = sizes.product(size for size in wanted if size != -1)
        target = tuple(x.size // (known if known != 0 else 1) if n == -1 else n for n in wanted)
        misfit = f"shape {x.shape} cannot be reshaped to {wanted}"
        if any(sizes.bound(size) < 0 for size in target):
            raise Misfit(misfit)
        self.require(sizes.equal(sizes.product(target), x.size), misfit)
        if target == x.shape:
            return x
        if 0 in target or x.size == 0:
            return Tensor.empty(target, x.dtype)
        if x.weight is not None and is_fixed(target):
            fixed = tuple(map(int, target))
            weight = x.weight.rearranged(fixed, lambda array: array.reshape(fixed))
            return Tensor(target, x.dtype, weight, stored=x.stored)
        if x.sizes is not None and is_fixed(target):
            return Tensor.from_sizes(x.sizes.reshape(tuple(map(int, target))), x.dtype)
        return self.apply(op.reshape, x, shape=as_dimensions(target))

    def transpose(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        order = list(axes)
        if sorted(order) != list(range(x.rank)):
            raise Misfit(f"{order} is not an order of the axes of shape {x.shape}")
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved) or x.size == 0:
            return self.reshape(x, (x.shape[axis] for axis in order))
        known = shape_arithmetic.move(lambda array: array.transpose(order), x)
        return known or self.apply(op.permute_dims, x, axes=order)

    def broadcast_shapes(self, *shapes: Sequence[Extent]) -> Shape:
        def joined(a: Extent, b: Extent) -> Extent:
            if a == b or 1 in (a, b):
                return b if a == 1 else a
            # A run must make them agree, so the one that cannot spread is the result.
            firm = [n for n in (a, b) if not isinstance(n, Size) or sizes.bounds(n)[0] > 1]
            size = _simplest(firm) if firm else self._spread(a, b)
            for own in (a, b):
                fits = sizes.maximum(sizes.equal(own, size), sizes.equal(own, 1))
                self.require(fits, f"the sizes {a} and {b} must be equal, or one of them 1")
            return size

        rank = max(map(len, shapes))
        padded = ((*[1] * (rank - len(shape)), *shape) for shape in shapes)
        return tuple(functools.reduce(joined, column) for column in zip(*padded, strict=True))

    def broadcast(self, x: Tensor, shape: Sequence[Extent]) -> Tensor:
        if 0 in shape:
            return Tensor.empty(shape, x.dtype)
        if is_fixed((*x.shape, *shape)):
            if math.prod(shape) == x.size:  # type: ignore[type-var]
                return self.reshape(x, shape)
            fixed = tuple(map(int, shape))
            known = shape_arithmetic.move(lambda array: np.broadcast_to(array, fixed), x)
            return known or self.apply(op.broadcast_to, x, shape=fixed)
        x = self.reshape(x, (*[1] * (len(shape) - x.rank), *x.shape))
        for own, size in zip(x.shape, shape, strict=True):
            fits = sizes.maximum(sizes.equal(own, size), sizes.equal(own, 1))
            self.require(fits, f"the size {own} must be {size} or 1")
        if x.shape == tuple(shape):
            return x

        def place(at: Any, own: Extent, size: Extent) -> Any:
            if own == size or sizes.bounds(own)[0] > 1:
                return at
            return 0 if own == 1 else tirx.min(at, as_dimension(own - 1))

        return self.view("broadcast", x, shape, lambda at: map(place, at, x.shape, shape))

    def fit(self, x: Tensor, wanted: Mapping[int, Extent]) -> Tensor:
        """`x`, whose axes must have the `wanted` sizes in a run, with those sizes."""
        shape = tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))
        for own, size in zip(x.shape, shape, strict=True):
            self.require(sizes.equal(own, size), f"shape {x.shape} must be {shape}")
        return x if shape == x.shape else self.view("fit", x, shape, lambda at: at)

    def slice(self, x: Tensor, ranges: Mapping[int, range | Span]) -> Tensor:
        """Keeps the positions `ranges[axis]`, which must exist, along each given axis."""
        spans = {axis: Span.of(kept) for axis, kept in ranges.items()}
        shape = [spans[axis].count if axis in spans else size for axis, size in enumerate(x.shape)]
        if 0 in shape:
            return Tensor.empty(shape, x.dtype)
        if not is_fixed(x.shape) or not all(span.is_fixed for span in spans.values()):
            return self._live_slice(x, spans, shape)
        kept = {axis: span.as_range() for axis, span in spans.items()}
        whole = (kept.get(axis, range(size)) for axis, size in enumerate(x.shape))
        window = tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in whole)
        if x.weight is not None and x.is_small:
            return Tensor.from_array(x.array()[window], name=x.weight.name)
        if x.weight is not None and x.weight.codes is not None:
            return Tensor.from_weight(x.weight.rearranged(bound_shape(shape), lambda a: a[window]))
        if x.sizes is not None:
            return Tensor.from_sizes(x.sizes[window], x.dtype)
        forward = {axis: each[::-1] if each.step < 0 else each for axis, each in kept.items()}
        cut = {axis: each for axis, each in forward.items() if len(each) != x.shape[axis]}
        if cut:
            x = self.apply(
                op.strided_slice,
                x,
                axes=list(cut),
                begin=[each[0] for each in cut.values()],
                end=[each[-1] + 1 for each in cut.values()],
                strides=[each.step if len(each) > 1 else 1 for each in cut.values()],
            )
        for axis, each in kept.items():
            if each.step < 0 and len(each) > 1:
                x = self.apply(op.flip, x, axis=axis)
        return x

    def select(self, x: Tensor, axis: int, position: Extent) -> Tensor:
        """One position along `axis`, which is dropped."""
        kept = self.slice(x, {axis: Span(position, 1)})
        return self.reshape(kept, x.shape[:axis] + x.shape[axis + 1 :])

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        past = self.past_of(parts[0]) if len(parts) == 2 else None
        if past is not None and (present := past.joined(parts[1], axis)) is not None:
            return present
        filled = [part for part in parts if part.size != 0]
        if not filled:
            shape = list(max(parts, key=lambda part: part.rank).shape)
            shape[axis] = sum(part.shape[axis] for part in parts if part.rank == len(shape))
            return Tensor.empty(shape, parts[0].dtype)
        if len(filled) == 1:
            return filled[0]
        if known := shape_arithmetic.move(lambda *arrays: np.concatenate(arrays, axis), *filled):
            return known
        if not all(is_fixed(part.shape) for part in filled):
            columns = enumerate(zip(*(part.shape for part in filled), strict=True))
            shared = {at: _simplest(column) for at, column in columns if at != axis}
            filled = [self.fit(part, shared) for part in filled]
        return self.emit(op.concat([self.expr(part) for part in filled], axis))

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.concat([self.reshape(part, shape) for part in parts], axis)

    def _spread(self, a: Extent, b: Extent) -> Extent:
        """Two sizes of which either may be 1, broadcast. Equal sets of such give one expression."""
        parts = frozenset().union(*(self._spread_from.get(n, {n}) for n in (a, b)))
        size = functools.reduce(sizes.maximum, sorted(parts, key=str))
        size = sizes.choose(sizes.product(sizes.less(0, part) for part in parts), size, 0)
        self._spread_from[size] = parts
        return size

    def _as_tensor(self, x: Operand, dtype: str) -> Tensor:
        if isinstance(x, Size):
            return self.cast(Tensor.from_sizes(x), dtype)
        return x if isinstance(x, Tensor) else Tensor.from_array(x, dtype)

    def _aligned(self, tensors: Sequence[Tensor], kept_axes: int = 0) -> list[Tensor]:
        """With every size but the last `kept_axes` either 1 or the very same as the others'."""
        fronts = [x.shape[: max(x.rank - kept_axes, 0)] for x in tensors]
        shape, aligned = self.broadcast_shapes(*fronts), []
        for x, front in zip(tensors, fronts, strict=True):
            pairs = zip(front, shape[len(shape) - len(front) :], strict=True)
            own = (*(1 if size == 1 else joined for size, joined in pairs), *x.shape[len(front) :])
            aligned.append(x if own == x.shape else self.broadcast(x, own))
        return aligned

    def aligned_matrices(self, left: Tensor, right: Tensor) -> list[Tensor]:
        inner = max(right.rank - 2, 0)
        size = _simplest([left.shape[-1], right.shape[inner]])
        fitted = self.fit(left, {left.rank - 1: size}), self.fit(right, {inner: size})
        return self._aligned(fitted, 2)

    def _live_slice(self, x: Tensor, spans: Mapping[int, Span], shape: Sequence[Extent]) -> Tensor:
        cut = {axis: span for axis, span in spans.items() if span != Span(0, x.shape[axis])}
        for axis, span in cut.items():
            low, high = (span.start, span.last)[:: 1 if span.step > 0 else -1]
            inside = sizes.minimum(sizes.less(-1, low), sizes.less(high, x.shape[axis]))
            self.require(
                sizes.maximum(inside, sizes.less(span.count, 1)),
                f"positions {low} to {high} must lie in a size of {x.shape[axis]}",
            )

        def place(axis: int, at: Any) -> Any:
            return as_dimension(cut[axis].start) + at * cut[axis].step if axis in cut else at

        if not cut:
            return x
        return self.view("slice", x, shape, lambda at: map(place, range(x.rank), at))


def _of_nothing(operator: Callable[..., Any], dtype: str) -> Any:
    """What a reduction or a product gives for no elements. Other operators give None."""
    if operator in _SUMS:
        return 0
    if dtype == "float32":
        return {op.prod: 1, op.max: -np.inf, op.min: np.inf, op.mean: np.nan}.get(operator)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {op.prod: 1, op.max: low, op.min: high, op.mean: 0}.get(operator)


def _simplest(equals: Sequence[Extent]) -> Extent:
    return min(equals, key=lambda size: len(size.key) if isinstance(size, Size) else 0)


def reduction_axis(size: Extent) -> Any:
    """int64 like every index: TVM would widen an int32 one, and with it the reduction's type."""
    return te.reduce_axis((as_dimension(0), as_dimension(size)), "k")


def broadcast_element(tensor: te.Tensor, index: Sequence[Any]) -> Any:
    """The element of `tensor` that numpy's broadcasting puts at `index`."""
    own = index[len(index) - len(tensor.shape) :]
    spread = [isinstance(size, tirx.IntImm) and size.value == 1 for size in tensor.shape]
    return tensor(*(0 if is_one else at for at, is_one in zip(own, spread, strict=True)))
