"""Writes the Relax function of a graph and of each region in it, and keeps their bookkeeping."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from flashmem_tvm.frontends import limits, shape_arithmetic
from flashmem_tvm.frontends.tensor import (
    INLINE_BYTES,
    Misfit,
    Tensor,
    Unsupported,
    compute_type,
    half_type,
    require_device_type,
)
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.calls import live_shape, tensor_type, with_plain_sizes
from flashmem_tvm.ir.declared import Declared
from flashmem_tvm.ir.graph import (
    GIVEN,
    GUARDS,
    LAUNCH,
    LAYERS,
    STATE_VOLUMES,
    STATES,
    Control,
    Graph,
    Launch,
    Requirement,
)
from flashmem_tvm.ir.size_vars import as_dimensions
from flashmem_tvm.ir.sizes import Extent, Shape, Variable
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.package.program import SEED_INPUT


@dataclass(eq=False)
class Frame:
    """One function in the writing. A region's parameters are made as it uses outer tensors."""

    outer: Frame | None
    blocks: relax.BlockBuilder = field(default_factory=relax.BlockBuilder)
    # By what it stands for outside.
    captured: dict[relax.Var, relax.Var] = field(default_factory=dict)
    weights: dict[relax.Var, Weight] = field(default_factory=dict)
    constants: dict[object, relax.Expr] = field(default_factory=dict)
    requirements: dict[Extent, str] = field(default_factory=dict)
    controls: list[Control] = field(default_factory=list)


class Emitter:
    """The part of `Builder` that knows no operator. `max_extent` is the user's, if any."""

    def __init__(self, max_extent: int | None = None) -> None:
        self.max_extent = max_extent
        self.inputs: dict[str, relax.Var] = {}
        self.layers: dict[relax.Var, str] = {}
        # The input that holds each state, and the value that it has after a run.
        self.states: dict[relax.Var, Tensor | None] = {}
        self.guards: dict[str, Tensor] = {}
        # The operator being converted, for the messages of runs that fail in it.
        self.place = "an input"
        self._frame = self._outermost = Frame(None)
        self._homes: dict[relax.Var, Frame] = {}
        self._weights: dict[str, Weight] = {}
        self._empties: set[relax.Var] = set()
        self._sizes: dict[relax.Var, np.ndarray] = {}
        self.variables: list[Variable] = []  # those that steps set

    def add_input(self, name: str, shape: Shape, dtype: str) -> Tensor:
        """Declares a model input.

        numpy has no bfloat16, so callers pass those as float32. An input with no elements, such
        as an empty cache, is left out, unless it has a size to pass.
        """
        require_device_type(compute_type(dtype))
        limits.check_shape(f"input {name!r}", shape)
        if 0 in shape and sizes.is_fixed(shape):
            return replace(Tensor.empty(shape, compute_type(dtype)), half_type=half_type(dtype))
        passed = "float32" if dtype == "bfloat16" else dtype
        x = self.placeholder(f"input{len(self.inputs)}", shape, passed)
        self.inputs[name] = x.var
        x = Tensor.empty(shape, compute_type(dtype)) if 0 in shape else self._widened(x)
        return replace(x, half_type=half_type(dtype))

    def seed(self) -> Tensor:
        """The input that random operators share. Any region may be the first to ask for it."""
        if SEED_INPUT not in self.inputs:
            var = self.inputs[SEED_INPUT] = self.placeholder("seed", (), "int64").var
            self._homes[var] = self._outermost
        return Tensor((), "int64", var=self.inputs[SEED_INPUT])

    def add_state(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A tensor that starts as zeros and stays on the device. `update_state` must follow."""
        limits.check_shape("a state", shape)
        x = self.placeholder(f"state{len(self.states)}", shape, dtype)
        self.states[x.var], self._homes[x.var] = None, self._outermost
        return x

    def placeholder(self, name: str, shape: Shape, dtype: str) -> Tensor:
        """A tensor of the current function that no binding gives."""
        var = relax.Var(name, tensor_type(shape, dtype))
        self._homes[var] = self._frame
        return Tensor(shape, dtype, var=var)

    def new_variable(self, kind: str, low: int, high: int) -> Variable:
        self.variables.append(Variable(f"{kind} {len(self.variables)}", low, high))
        return self.variables[-1]

    @property
    def is_in_region(self) -> bool:
        return self._frame.outer is not None

    def name_layer(self, name: str, value: object) -> None:
        """Notes the model's own name for a result, by which `flashmem check` reports it."""
        var = value.var if isinstance(value, Tensor) else None
        if isinstance(var, relax.DataflowVar) and not self.is_in_region:
            self.layers.setdefault(var, name)

    def inputs_behind(self, tensor: Tensor) -> list[str]:
        """The model inputs on whose values `tensor` depends."""
        seen: set[relax.Var] = set()
        pending = [] if tensor.var is None else [tensor.var]
        while pending:
            var = pending.pop()
            if var not in seen and var in self._homes:
                seen.add(var)
                frame = self._homes[var]
                pending.extend(outer for outer, own in frame.captured.items() if own.same_as(var))
                if (value := frame.blocks.lookup_binding(var)) is not None:
                    pending.extend(relax.analysis.free_vars(value))
        return [name for name, var in self.inputs.items() if var in seen]

    def origin(self, var: relax.Var) -> relax.Expr | np.ndarray:
        """What gives `var` its value: shape arithmetic, a call, an outer variable, or itself."""
        if var in self._sizes:
            return self._sizes[var]
        frame = self._homes[var]
        outer = next((outer for outer, own in frame.captured.items() if own.same_as(var)), var)
        value = frame.blocks.lookup_binding(var)
        return outer if value is None else value

    def require(self, condition: Extent, cause: str, message: str = "") -> None:
        """A run in which `condition` is 0 fails before it gets here, with `message` if any."""
        low, high = sizes.bounds(condition)
        if low == high == 0:
            raise Misfit(cause)
        if low < 1:
            message = message or (
                f"these sizes do not suit {self.place}: {cause}; give inputs that fit the model"
            )
            self._frame.requirements.setdefault(condition, message)

    def expr(self, tensor: Tensor) -> relax.Expr:
        """`tensor` as the operand of a Relax operator."""
        if tensor.var is not None:
            return self._capture(tensor.var, self._frame)
        require_device_type(tensor.dtype)
        if tensor.size == 0:
            # It serves only to infer the types of results that have no elements either.
            zeros = relax.op.zeros(as_dimensions(tensor.shape), tensor.dtype)
            self._empties.add(var := self._frame.blocks.emit(zeros))
            return var
        if tensor.weight is None:
            return self._sizes_on_device(tensor).var
        if tensor.size * np.dtype(tensor.dtype).itemsize <= INLINE_BYTES:
            return relax.const(np.array(tensor.array(), order="C"), tensor.dtype)
        key, weight = _identity(tensor), tensor.weight
        if key not in self._frame.constants:
            x = self.placeholder(f"weight{len(self._weights)}", weight.shape, weight.dtype)
            self._weights[x.var.name] = self._frame.weights[x.var] = weight  # type: ignore[union-attr]
            self._frame.constants[key] = self._widened(x).var
        return self._frame.constants[key]

    def emit(self, expr: relax.Expr) -> Tensor:
        blocks = self._frame.blocks
        value = with_plain_sizes(blocks.normalize(expr))
        shape, dtype = self.type_of(value)
        if 0 in shape:
            return Tensor.empty(shape, dtype)
        if self._empties and not self._empties.isdisjoint(relax.analysis.free_vars(value)):
            raise Misfit("an operand has no elements, which leaves its result undefined")
        var = blocks.emit(value)
        self._homes[var] = self._frame
        return Tensor(shape, dtype, var=var)

    def type_of(self, expr: relax.Expr) -> tuple[Shape, str]:
        value = self._frame.blocks.normalize(expr)
        if not isinstance(value.ty.shape, relax.ShapeExpr):
            raise Unsupported("the shape of its result cannot be told from those of its operands")
        self.check_result(shape := live_shape(value))
        return shape, str(value.ty.dtype)

    def emit_all(self, expr: relax.Expr) -> list[Tensor]:
        """Like `emit`, for a call that may return a tuple of tensors."""
        expr = with_plain_sizes(self._frame.blocks.normalize(expr))
        if not isinstance(expr.ty, relax.TupleType):
            return [self.emit(expr)]
        whole = self._frame.blocks.emit(expr)
        self._homes[whole] = self._frame
        return [self.emit(relax.TupleGetItem(whole, at)) for at in range(len(expr.ty.fields))]

    def add_function(self, function: tirx.PrimFunc) -> relax.GlobalVar:
        return self._frame.blocks.add_func(function, "kernel")

    def check_result(self, shape: Sequence[Extent]) -> None:
        for size in shape:
            self.require(1 - sizes.less(size, 0), f"its result would have the size {size}")
        limits.check_shape("a result", shape)

    def compute(
        self, name: str, shape: Sequence[Extent], element: Callable[..., Any], *operands: Tensor
    ) -> Tensor:
        """An operator that Relax lacks: `element(index, *operands)` is one element of it."""
        self.check_result(shape)

        def define(*tensors: te.Tensor) -> te.Tensor:
            extents = as_dimensions(shape)
            return te.compute(extents, lambda *index: element(index, *tensors), name=name)

        if 0 in shape:
            stand_ins = (te.placeholder(as_dimensions(x.shape), x.dtype) for x in operands)
            return Tensor.empty(shape, str(define(*stand_ins).dtype))
        exprs = [self.expr(x) for x in operands]
        return self.emit(self._frame.blocks.call_te(define, *exprs, primfunc_name_hint=name))

    def emit_control(
        self,
        function: str,
        control: Control,
        operands: Sequence[Tensor],
        results: Sequence[tuple[Shape, str]] = (),
    ) -> list[Tensor]:
        for shape, _ in results:
            limits.check_shape("a result", shape)
        arguments = [relax.prim_value(len(self._frame.controls)), *map(self.expr, operands)]
        self._frame.controls.append(control)
        kind = relax.TupleType([tensor_type(*each) for each in results])
        return self.emit_all(relax.call_pure_packed(function, *arguments, ty_args=kind))

    def launch(
        self,
        kernel: Declared,
        operands: Mapping[str, Tensor],
        result: str,
        shape: Shape,
        live: Mapping[str, Extent],
        offsets: Mapping[str, int] | None = None,
        dtype: str = "float32",
    ) -> Tensor:
        """The operand `result` of a declared kernel, whose other operands are dense.

        `live` has the kernel's sizes, and `offsets` the elements that come before an operand's own.
        """
        if 0 in shape:
            return Tensor.empty(shape, dtype)
        tensors = list(dict.fromkeys(operands.values()))
        places = {
            name: (tensors.index(x), (offsets or {}).get(name, 0)) for name, x in operands.items()
        }
        control = Launch(kernel, places | {result: (len(tensors), 0)}, live)
        return self.emit_control(LAUNCH, control, tensors, [(shape, dtype)])[0]

    def graph(self, fill: Callable[[], Mapping[str, Tensor]]) -> Graph:
        """The model's own graph. `fill` returns its outputs, by name and in order."""
        outputs: dict[str, Tensor] = {}
        empty: dict[str, Shape] = {}

        def results() -> list[Tensor]:
            outputs.update(fill())
            empty.update({name: x.shape for name, x in outputs.items() if x.size == 0})
            for name in empty:
                stand_in = relax.const([0], outputs[name].dtype)
                outputs[name] = self.emit(stand_in)
            return [*outputs.values(), *filter(None, self.states.values()), *self.guards.values()]

        frame = self._frame
        module = self._write(results, lambda: [*self.inputs.values(), *self.states])
        layers = {var.name: number for number, var in enumerate(self.layers)}
        attributes = {STATES: len(self.states), GUARDS: list(self.guards), LAYERS: layers}
        volumes = [
            sizes.minimum(x.size, sizes.product(live_shape(state)))
            for state, x in self.states.items()
            if x is not None
        ]
        if volumes:  # Tuning records of version 1 find a model by its printed text.
            attributes[STATE_VOLUMES] = as_dimensions(volumes)
        module["main"] = module["main"].with_attr(attributes)
        unused = {var.name for var in frame.weights} - {var.name for var in module["main"].params}
        return Graph(
            module,
            {name: weight for name, weight in self._weights.items() if name not in unused},
            tuple(self.inputs),
            tuple(outputs),
            tuple(self.layers.values()),
            *_steps_of(frame),
            empty_outputs=empty,
        )

    def region(self, fill: Callable[[], Sequence[Tensor]]) -> tuple[Graph, list[Tensor]]:
        """The graph that `fill` emits, and its inputs as seen outside. `fill` gives its outputs."""
        outer, place = self._frame, self.place
        frame = self._frame = Frame(outer)
        try:
            module = self._write(fill, lambda: list(frame.captured.values()))
        finally:
            self._frame, self.place = outer, place
        given = [at for at, var in enumerate(frame.captured) if self._is_input(var)]
        module["main"] = module["main"].with_attr({GUARDS: [], GIVEN: given})
        inputs = [Tensor(live_shape(var), str(var.ty.dtype), var=var) for var in frame.captured]
        return Graph(module, {}, (), (), (), *_steps_of(frame)), inputs

    def _write(
        self, fill: Callable[[], Sequence[Tensor]], inputs: Callable[[], list[relax.Var]]
    ) -> Any:
        frame, blocks = self._frame, self._frame.blocks
        with blocks.function("main"):
            result = relax.Tuple([])
            try:
                with blocks.dataflow():
                    result = blocks.emit_output(relax.Tuple([self.expr(x) for x in fill()]))
            finally:
                # TVM prints a warning when a function is left unfinished, even by an exception.
                blocks.emit_func_output(result, [*inputs(), *frame.weights])
        module = blocks.get()
        # A control may be needed only for the variables that it sets, which TVM cannot see.
        main = (
            module["main"] if frame.controls else relax.analysis.remove_all_unused(module["main"])
        )
        used = set(relax.analysis.free_vars(main.body))
        weights = [var for var in frame.weights if var in used]
        main = relax.Function([*inputs(), *weights], main.body, main.ret_ty, attrs=main.attrs)
        module["main"] = main.with_attr("num_input", len(inputs()))
        return module if frame.controls else relax.transform.DeadCodeElimination()(module)

    def _is_input(self, var: relax.Var) -> bool:
        outer = next((a for a, b in self._homes[var].captured.items() if b.same_as(var)), None)
        return var in set(self.inputs.values()) if outer is None else self._is_input(outer)

    def _capture(self, var: relax.Var, frame: Frame) -> relax.Var:
        if self._homes[var] is frame:
            return var
        assert frame.outer is not None
        outer = self._capture(var, frame.outer)
        if outer not in frame.captured:
            frame.captured[outer] = relax.Var(f"input{len(frame.captured)}", outer.ty)
            self._homes[frame.captured[outer]] = frame
        return frame.captured[outer]

    def _widened(self, x: Tensor) -> Tensor:
        dtype = compute_type(x.dtype)
        return x if dtype == x.dtype else self.emit(relax.op.astype(x.var, dtype))

    def _sizes_on_device(self, x: Tensor) -> Tensor:
        assert x.sizes is not None
        values = [shape_arithmetic.on_device(value, x.dtype) for value in x.sizes.flat]

        def element(index: Sequence[Any]) -> Any:
            at = functools.reduce(lambda a, b: a * b[0] + b[1], zip(x.shape, index, strict=True), 0)
            chosen = values[0]
            for number, value in enumerate(values[1:], 1):
                chosen = tirx.Select(at >= number, value, chosen)
            return chosen

        result = self.compute("sizes", x.shape, element)
        self._sizes[result.var] = x.sizes
        return result


def _steps_of(frame: Frame) -> tuple[tuple[Requirement, ...], tuple[Control, ...]]:
    return tuple(itertools.starmap(Requirement, frame.requirements.items())), tuple(frame.controls)


def _identity(constant: Tensor) -> object:
    """Exporters recompute one mask or table in every layer; equal ones share a parameter."""
    assert constant.weight is not None
    if constant.stored or constant.size > limits.MAX_FOLDED_ELEMENTS:
        return constant.weight
    digest = hashlib.blake2b(np.ascontiguousarray(constant.array()).data).digest()
    return constant.shape, constant.dtype, digest
