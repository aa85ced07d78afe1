"""From a Relax function to a `Graph`: flat inputs and outputs, lifted weights, float32 sums."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from flashmem_tvm.frontends.builder import HALF_TYPES, INLINE_BYTES, compute_type
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import operator_of, tensor_dtype
from flashmem_tvm.relax_build.params import as_weight


def leaves(expr: ir.Expr, builder: relax.BlockBuilder) -> Iterator[ir.Expr]:
    """The tensors in a tensor or a nested tuple, in order."""
    if isinstance(expr, ir.Tuple):
        for field in expr.fields:
            yield from leaves(field, builder)
    elif isinstance(expr.ty, ir.TupleType):
        for at in range(len(expr.ty.fields)):
            yield from leaves(builder.emit(ir.TupleGetItem(expr, at)), builder)
    else:
        yield expr


def leaf_types(kind: ir.Type) -> list[relax.TensorType]:
    if isinstance(kind, ir.TupleType):
        return [leaf for field in kind.fields for leaf in leaf_types(field)]
    return [kind]


def nested(kind: ir.Type, tensors: Iterator[ir.Expr]) -> ir.Expr:
    """The reverse of `leaves`."""
    if isinstance(kind, ir.TupleType):
        return ir.Tuple([nested(field, tensors) for field in kind.fields])
    return next(tensors)


def to_graph(
    module: tvm.IRModule, function: relax.Function, bound: Mapping[ir.Var, Weight]
) -> Graph:
    """`function` has passed `check_function`; `module` holds the TIR functions that it calls."""
    builder = relax.BlockBuilder()
    copy = _Copy(module, builder)
    with builder.function("main"):
        result = ir.Tuple([])
        try:
            with builder.dataflow():
                outputs = copy.function(function, bound)
                result = builder.emit_output(ir.Tuple(outputs))
        finally:
            # TVM prints a warning when a function is left unfinished, even by an exception.
            builder.emit_func_output(result, [*copy.inputs.values(), *copy.weights])
    built = builder.get()
    built["main"] = built["main"].with_attr("num_input", len(copy.inputs))
    return Graph(
        built,
        {parameter.name: weight for parameter, weight in copy.weights.items()},
        tuple(copy.inputs),
        ("output",) if len(outputs) == 1 else tuple(f"output_{at}" for at in range(len(outputs))),
    )


class _Copy:
    """Emits a function's bindings again, with every half-precision tensor widened to float32."""

    def __init__(self, module: tvm.IRModule, builder: relax.BlockBuilder) -> None:
        self._module, self._builder = module, builder
        self.inputs: dict[str, ir.Var] = {}
        self.weights: dict[ir.Var, Weight] = {}
        self._copies: dict[Any, ir.Expr] = {}

    def function(self, function: relax.Function, bound: Mapping[ir.Var, Weight]) -> list[ir.Expr]:
        for parameter in function.params:
            if parameter in bound:
                self._copies[parameter] = self._constant(bound[parameter])
            else:
                tensors = [self._input(parameter.name, kind) for kind in leaf_types(parameter.ty)]
                self._copies[parameter] = nested(parameter.ty, iter(tensors))
        for block in function.body.blocks:
            for binding in block.bindings:
                self._copies[binding.var] = self._copy(binding.value)
        returned = function.body.body
        return self._with_types(self._copy(returned), returned.ty)

    def _input(self, name: str, kind: relax.TensorType) -> ir.Expr:
        unique, count = name, 0
        while unique in self.inputs:
            unique = f"{name}_{(count := count + 1)}"
        variable = relax.Var(f"input{len(self.inputs)}", relax.TensorType(kind.shape, kind.dtype))
        self.inputs[unique] = variable
        return self._widened(variable)

    def _constant(self, weight: Weight) -> ir.Expr:
        dtype = compute_type(weight.dtype)
        if math.prod(weight.shape) * np.dtype(dtype).itemsize <= INLINE_BYTES:
            return relax.const(np.array(weight.read(), dtype, order="C"), dtype)
        kind = relax.TensorType(weight.shape, weight.dtype)
        parameter = relax.Var(f"weight{len(self.weights)}", kind)
        self.weights[parameter] = weight
        return self._widened(parameter)

    def _copy(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return self._copies[expr]
        if isinstance(expr, ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor):
            key = expr.value.__chandle__()  # Constants that share a tensor share a weight.
            if key not in self._copies:
                name = f"constant of shape {tuple(expr.value.shape)}"
                self._copies[key] = self._constant(as_weight(name, expr.value))
            return self._copies[key]
        if isinstance(expr, ir.Tuple):
            return ir.Tuple([self._copy(field) for field in expr.fields])
        if isinstance(expr, ir.TupleGetItem):
            return self._copy(expr.tuple_value).fields[expr.index]
        if operator_of(expr) == "shape_of":
            return expr.args[0].ty.shape
        if isinstance(expr, ir.Call):
            tensors = leaves(self._call(expr), self._builder)
            return nested(expr.ty, map(self._widened, tensors))
        return expr

    def _call(self, call: ir.Call) -> ir.Var:
        if operator_of(call) != "call_tir":
            arguments = [self._copy(argument) for argument in call.args]
            return self._builder.emit(ir.Call(call.op, arguments, _wide(call.attrs), call.ty_args))
        # A TIR function keeps its types. Its name is dropped, like every name from the model.
        kernel = self._module[call.args[0]].without_attr("global_symbol")
        operands = [
            self._with_types(self._copy(each), each.ty)[0]
            if isinstance(each.ty, relax.TensorType)
            else self._copy(each)
            for each in call.args[1].fields
        ]
        arguments = [self._builder.add_func(kernel, "kernel"), ir.Tuple(operands), *call.args[2:]]
        return self._builder.emit(ir.Call(call.op, arguments, call.attrs, call.ty_args))

    def _widened(self, tensor: ir.Expr) -> ir.Expr:
        return self._cast(tensor, compute_type(tensor_dtype(tensor)))

    def _with_types(self, expr: ir.Expr, kind: ir.Type) -> list[ir.Expr]:
        pairs = zip(leaves(expr, self._builder), leaf_types(kind), strict=True)
        return [self._cast(tensor, str(leaf.dtype)) for tensor, leaf in pairs]

    def _cast(self, tensor: ir.Expr, dtype: str) -> ir.Expr:
        if tensor_dtype(tensor) == dtype:
            return tensor
        return self._builder.emit(relax.op.astype(tensor, dtype))


def _wide(attrs: ir.Attrs | None) -> ir.Attrs | None:
    """An operator's attributes, with float32 wherever they ask for a half-precision result."""
    halves = [
        name for name in ("dtype", "out_dtype") if str(getattr(attrs, name, "")) in HALF_TYPES
    ]
    if attrs is None or not halves:
        return attrs
    info = attrs.__tvm_ffi_type_info__
    fields = {field.name: getattr(attrs, field.name) for field in info.fields}
    return ir.make_node(info.type_key, **fields | dict.fromkeys(halves, tvm_ffi.dtype("float32")))
