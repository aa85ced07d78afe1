"""Builds a `Graph` one operator at a time, and decides which constants become weights."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.ir.graph import GUARDS, LAYERS, STATES, Graph
from flashmem_tvm.ir.weights import Weight

INLINE_BYTES = 1024
# Constants this small are cheap to copy, however many there are.
SCANT_ELEMENTS = 4096
HALF_TYPES = ("float16", "bfloat16")
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DEVICE_TYPES = ("float32", "bool", *INTEGER_TYPES)


class Unsupported(Error):
    """One reason why an operator cannot be compiled. Front ends collect these into one error."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the model: a constant (`weight`) or the result of a Relax binding (`var`).

    `dtype` is the type in which we compute, so it is float32 for a float16 or bfloat16 weight.
    `stored` marks a constant that comes straight from the model file.
    """

    shape: tuple[int, ...]
    dtype: str
    weight: Weight | None = None
    var: relax.Var | None = None
    stored: bool = False

    @staticmethod
    def from_weight(weight: Weight) -> Tensor:
        return Tensor(weight.shape, compute_type(weight.dtype), weight, stored=True)

    @staticmethod
    def from_array(array: Any, dtype: str | None = None, name: str = "constant") -> Tensor:
        weight = Weight.from_array(name, np.asarray(array, dtype))
        return Tensor(weight.shape, compute_type(weight.dtype), weight)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.weight is not None

    @property
    def is_small(self) -> bool:
        """Whether this is a constant to compute with now.

        Work on real weights is left in the graph, for the compiler to do a tensor at a time.
        """
        stored_floats = self.stored and self.dtype == "float32"
        limit = SCANT_ELEMENTS if stored_floats else limits.MAX_FOLDED_ELEMENTS
        return self.is_constant and self.size <= limit

    def array(self) -> np.ndarray:
        assert self.weight is not None
        array = np.asarray(self.weight.read())
        return array.astype(np.float32) if self.weight.dtype in HALF_TYPES else array


Operand = Tensor | float | int | bool


def compute_type(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else dtype


def require_device_type(dtype: str) -> None:
    if dtype not in DEVICE_TYPES:
        raise Unsupported(f"type {'string' if dtype == 'object' else dtype} is not supported")


class Builder:
    """Emits into the one dataflow block of `main`. `build_graph` makes one."""

    def __init__(self, blocks: relax.BlockBuilder) -> None:
        self._blocks = blocks
        self.inputs: dict[str, relax.Var] = {}
        self.weights: dict[relax.Var, Weight] = {}
        # The table, indices and axis of each result that was gathered from a constant.
        self.lookups: dict[Tensor, tuple[Tensor, Tensor, int]] = {}
        self.layers: dict[relax.Var, str] = {}
        # The input that holds each state, and the value that it has after a run.
        self.states: dict[relax.Var, Tensor | None] = {}
        self.guards: dict[str, Tensor] = {}
        self._constants: dict[object, relax.Expr] = {}

    def add_input(self, name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Declares a model input.

        numpy has no bfloat16, so callers pass those as float32. An input with no elements, such
        as an empty cache, has nothing to pass, and is left out.
        """
        require_device_type(compute_type(dtype))
        limits.check_shape(f"input {name!r}", shape)
        if 0 in shape:
            return Tensor.from_array(np.empty(shape, compute_type(dtype)))
        dtype = "float32" if dtype == "bfloat16" else dtype
        var = relax.Var(f"input{len(self.inputs)}", relax.TensorType(shape, dtype))
        self.inputs[name] = var
        return self.cast(Tensor(shape, dtype, var=var), compute_type(dtype))

    def add_state(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A tensor that starts as zeros and stays on the device. `update_state` must follow."""
        limits.check_shape("a state", shape)
        var = relax.Var(f"state{len(self.states)}", relax.TensorType(shape, dtype))
        self.states[var] = None
        return Tensor(shape, dtype, var=var)

    def update_state(self, state: Tensor, value: Tensor) -> None:
        self.states[state.var] = self.cast(value, state.dtype)

    def name_layer(self, name: str, value: object) -> None:
        """Notes the model's own name for a result, by which `flashmem check` reports it."""
        if isinstance(value, Tensor) and isinstance(value.var, relax.DataflowVar):
            self.layers.setdefault(value.var, name)

    def as_output(self, tensor: Tensor, declared_type: str) -> Tensor:
        """`tensor` as a model output, which is float16 if the model declares it so."""
        if declared_type == "float16":
            tensor = self.cast(tensor, declared_type)
        return self.emit(self.expr(tensor)) if tensor.is_constant else tensor

    def inputs_behind(self, tensor: Tensor) -> list[str]:
        """The model inputs on whose values `tensor` depends."""
        seen: set[relax.Var] = set()
        pending = [] if tensor.var is None else [tensor.var]
        while pending:
            var = pending.pop()
            if var not in seen:
                seen.add(var)
                if (value := self._blocks.lookup_binding(var)) is not None:
                    pending.extend(relax.analysis.free_vars(value))
        return [name for name, var in self.inputs.items() if var in seen]

    def expr(self, tensor: Tensor) -> relax.Expr:
        """`tensor` as the operand of a Relax operator."""
        if tensor.weight is None:
            return tensor.var
        require_device_type(tensor.dtype)
        if tensor.size == 0:
            raise Unsupported(f"a tensor with no elements (shape {tensor.shape}) is not supported")
        if tensor.size * np.dtype(tensor.dtype).itemsize <= INLINE_BYTES:
            return relax.const(np.array(tensor.array(), order="C"), tensor.dtype)
        key = _identity(tensor)
        if key not in self._constants:
            weight = tensor.weight
            var = relax.Var(
                f"weight{len(self.weights)}", relax.TensorType(weight.shape, weight.dtype)
            )
            self.weights[var] = weight
            self._constants[key] = self.cast(
                Tensor(weight.shape, weight.dtype, var=var), tensor.dtype
            ).var
        return self._constants[key]

    def emit(self, expr: relax.Expr) -> Tensor:
        var = self._blocks.emit(expr)
        shape = tuple(int(size) for size in var.ty.shape.values)
        limits.check_shape("a result", shape)
        if 0 in shape:
            return Tensor.from_array(np.empty(shape, str(var.ty.dtype)))
        return Tensor(shape, str(var.ty.dtype), var=var)

    def apply(
        self, operator: Callable[..., relax.Expr], *operands: Operand, **attrs: Any
    ) -> Tensor:
        """Calls a Relax operator. A number takes the type of the last tensor among `operands`."""
        dtype = [x.dtype for x in operands if isinstance(x, Tensor)][-1]
        tensors = [x if isinstance(x, Tensor) else Tensor.from_array(x, dtype) for x in operands]
        return self.emit(operator(*map(self.expr, tensors), **attrs))

    def compute(
        self, name: str, shape: Sequence[int], element: Callable[..., Any], *operands: Tensor
    ) -> Tensor:
        """An operator that Relax lacks: `element(index, *operands)` is one element of it."""
        limits.check_shape("a result", shape)
        if 0 in shape:
            raise Unsupported(f"a result with no elements (shape {tuple(shape)}) is not supported")
        extents = [tvm.tirx.const(size, "int64") for size in shape]

        def define(*tensors: te.Tensor) -> te.Tensor:
            return te.compute(extents, lambda *index: element(index, *tensors), name=name)

        exprs = [self.expr(x) for x in operands]
        return self.emit(self._blocks.call_te(define, *exprs, primfunc_name_hint=name))

    def map(self, name: str, function: Callable[..., Any], *operands: Tensor) -> Tensor:
        """An elementwise operator that Relax lacks, with broadcasting."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))

        def element(index: Sequence[Any], *tensors: te.Tensor) -> Any:
            return function(*(broadcast_element(tensor, index) for tensor in tensors))

        return self.compute(name, shape, element, *operands)

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(relax.op.add, a, b)

    def subtract(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(relax.op.subtract, a, b)

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(relax.op.multiply, a, b)

    def divide(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(relax.op.divide, a, b)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self.apply(relax.op.minimum, self.apply(relax.op.maximum, x, low), high)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.is_constant and x.size <= SCANT_ELEMENTS and dtype in DEVICE_TYPES:
            return Tensor.from_array(x.array().astype(dtype))
        return self.apply(relax.op.astype, x, dtype=dtype)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """`shape` may hold one -1."""
        wanted = tuple(shape)
        known = math.prod(size for size in wanted if size != -1)
        target = tuple(x.size // max(known, 1) if size == -1 else size for size in wanted)
        if math.prod(target) != x.size or min(target, default=0) < 0:
            raise Unsupported(f"shape {x.shape} cannot be reshaped to {wanted}")
        if target == x.shape:
            return x
        if x.weight is not None:
            weight = x.weight.rearranged(target, lambda array: array.reshape(target))
            return Tensor(target, x.dtype, weight, stored=x.stored)
        return self.apply(relax.op.reshape, x, shape=target)

    def transpose(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        order = list(axes)
        if sorted(order) != list(range(x.rank)):
            raise Unsupported(f"{order} is not an order of the axes of shape {x.shape}")
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved) or x.size == 0:
            return self.reshape(x, (x.shape[axis] for axis in order))
        return self.apply(relax.op.permute_dims, x, axes=order)

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if 0 in shape:
            return Tensor.from_array(np.empty(shape, x.dtype))
        if math.prod(shape) == x.size:
            return self.reshape(x, shape)
        return self.apply(relax.op.broadcast_to, x, shape=tuple(shape))

    def slice(self, x: Tensor, ranges: Mapping[int, range]) -> Tensor:
        """Keeps the positions `ranges[axis]`, all within bounds, along each given axis."""
        shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(x.shape)]
        if 0 in shape:
            return Tensor.from_array(np.empty(shape, x.dtype))
        if x.weight is not None and x.is_small:
            spans = (ranges.get(axis, range(size)) for axis, size in enumerate(x.shape))
            window = tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in spans)
            return Tensor.from_array(x.array()[window], name=x.weight.name)
        forward = {axis: kept[::-1] if kept.step < 0 else kept for axis, kept in ranges.items()}
        cut = {axis: kept for axis, kept in forward.items() if len(kept) != x.shape[axis]}
        if cut:
            x = self.apply(
                relax.op.strided_slice,
                x,
                axes=list(cut),
                begin=[kept[0] for kept in cut.values()],
                end=[kept[-1] + 1 for kept in cut.values()],
                strides=[kept.step if len(kept) > 1 else 1 for kept in cut.values()],
            )
        for axis, kept in ranges.items():
            if kept.step < 0 and len(kept) > 1:
                x = self.apply(relax.op.flip, x, axis=axis)
        return x

    def select(self, x: Tensor, axis: int, position: int) -> Tensor:
        """One position along `axis`, which is dropped."""
        kept = self.slice(x, {axis: range(position, position + 1)})
        return self.reshape(kept, x.shape[:axis] + x.shape[axis + 1 :])

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        filled = [part for part in parts if part.size] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return self.emit(relax.op.concat([self.expr(part) for part in filled], axis))

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.concat([self.reshape(part, shape) for part in parts], axis)


def reduction_axis(size: int) -> Any:
    """int64 like every index: TVM would widen an int32 one, and with it the reduction's type."""
    return te.reduce_axis((tvm.tirx.const(0, "int64"), tvm.tirx.const(size, "int64")), "k")


def broadcast_element(tensor: te.Tensor, index: Sequence[Any]) -> Any:
    """The element of `tensor` that numpy's broadcasting puts at `index`."""
    own = index[len(index) - len(tensor.shape) :]
    return tensor(*(0 if int(size) == 1 else i for i, size in zip(own, tensor.shape, strict=True)))


def _identity(constant: Tensor) -> object:
    """Exporters recompute one mask or table in every layer; equal ones share a parameter."""
    assert constant.weight is not None
    if constant.stored or constant.size > limits.MAX_FOLDED_ELEMENTS:
        return constant.weight
    digest = hashlib.blake2b(np.ascontiguousarray(constant.array()).data).digest()
    return constant.shape, constant.dtype, digest


def build_graph(fill: Callable[[Builder], Mapping[str, Tensor]]) -> Graph:
    """The graph that `fill` emits. `fill` returns the outputs, by name and in order."""
    blocks = relax.BlockBuilder()
    builder = Builder(blocks)
    with blocks.function("main"):
        result = relax.Tuple([])
        try:
            with blocks.dataflow():
                outputs = fill(builder)
                results = [*outputs.values(), *builder.states.values(), *builder.guards.values()]
                result = blocks.emit_output(relax.Tuple([builder.expr(x) for x in results if x]))
        finally:
            # TVM prints a warning when a function is left unfinished, even by an exception.
            inputs = [*builder.inputs.values(), *builder.states]
            blocks.emit_func_output(result, [*inputs, *builder.weights])
    module = blocks.get()
    main = relax.analysis.remove_all_unused(module["main"])
    used = set(relax.analysis.free_vars(main.body))
    weights = {var: weight for var, weight in builder.weights.items() if var in used}
    attributes = {
        "num_input": len(inputs),
        STATES: len(builder.states),
        GUARDS: list(builder.guards),
        LAYERS: {var.name: number for number, var in enumerate(builder.layers)},
    }
    main = relax.Function([*inputs, *weights], main.body, main.ret_ty, attrs=main.attrs)
    module["main"] = main.with_attr(attributes)
    return Graph(
        relax.transform.DeadCodeElimination()(module),
        {var.name: weight for var, weight in weights.items()},
        tuple(builder.inputs),
        tuple(outputs),
        tuple(builder.layers.values()),
    )
