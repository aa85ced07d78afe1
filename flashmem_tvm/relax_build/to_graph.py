"""From a Relax function to a `Graph`: flat inputs and outputs, lifted weights, float32 sums."""

from collections.abc import Iterator, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import control
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.shapes import Given
from flashmem_tvm.frontends.tensor import Tensor, Unsupported, compute_type
from flashmem_tvm.ir.arithmetic import HALF_TYPES
from flashmem_tvm.ir.calls import operator_of, tensor_type
from flashmem_tvm.ir.expr import variables_in
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.size_vars import as_dimension, as_dimensions, read_size
from flashmem_tvm.ir.sizes import Extent, NotFixed, Shape, Size, equal, is_fixed
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.relax_build.indices import plain_indices
from flashmem_tvm.relax_build.params import as_weight
from flashmem_tvm.relax_build.symbols import symbol_sizes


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
    module: tvm.IRModule, function: relax.Function, bound: Mapping[ir.Var, Weight], shapes: Given
) -> Graph:
    """`function` has passed `check_function`; `module` holds the TIR functions that it calls."""
    builder = Builder()

    def fill() -> dict[str, Tensor]:
        try:
            outputs = _Copy(module, builder).function(function, bound, shapes)
        except (Unsupported, NotFixed) as refusal:
            raise Error(f"cannot compile {builder.place}: {refusal}") from None
        return {"output" + f"_{at}" * (len(outputs) > 1): x for at, x in enumerate(outputs)}

    return builder.graph(fill)


def _flat(value: Any) -> Iterator[Tensor]:
    for part in value if isinstance(value, tuple) else ():
        yield from _flat(part)
    if isinstance(value, Tensor):
        yield value


def _shaped(kind: ir.Type, tensors: Iterator[Tensor]) -> Any:
    if isinstance(kind, ir.TupleType):
        return tuple(_shaped(field, tensors) for field in kind.fields)
    return next(tensors)


class _Copy:
    """Emits a function's bindings again, with every half-precision tensor widened to float32.

    A copy is a `Tensor`, a tuple of copies, or an expression that holds no tensor.
    """

    def __init__(self, module: tvm.IRModule, builder: Builder) -> None:
        self._module, self._builder = module, builder
        self._copies: dict[Any, Any] = {}
        self._bindings: dict[ir.Var, ir.Expr] = {}
        self._sizes: dict[ir.Var, Extent] = {}

    def function(
        self, function: relax.Function, bound: Mapping[ir.Var, Weight], shapes: Given
    ) -> list[Tensor]:
        inputs = [each for each in function.params if each not in bound]
        self._sizes = symbol_sizes(function, inputs, shapes, self._builder)
        for parameter in function.params:
            if parameter in bound:
                self._copies[parameter] = Tensor.from_weight(bound[parameter])
            else:
                tensors = [self._input(parameter.name, kind) for kind in leaf_types(parameter.ty)]
                self._copies[parameter] = _shaped(parameter.ty, iter(tensors))
        kinds = leaf_types(function.body.body.ty)
        pairs = zip(_flat(self._copy(function.body)), kinds, strict=True)
        return [self._builder.as_output(x, str(kind.dtype)) for x, kind in pairs]

    def _input(self, name: str, kind: relax.TensorType) -> Tensor:
        unique, count = name, 0
        while unique in self._builder.inputs:
            unique = f"{name}_{(count := count + 1)}"
        return self._builder.add_input(unique, self._shape(kind.shape), str(kind.dtype))

    def _shape(self, shape: relax.ShapeExpr) -> Shape:
        return tuple(read_size(size, self._sizes) for size in shape.values)

    def _copy(self, expr: ir.Expr) -> Any:
        if isinstance(expr, ir.Var) and expr in self._copies:
            return self._copies[expr]
        if isinstance(expr, ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor):
            key = expr.value.__chandle__()  # Constants that share a tensor share a weight.
            if key not in self._copies:
                name = f"constant of shape {tuple(expr.value.shape)}"
                self._copies[key] = Tensor.from_weight(as_weight(name, expr.value))
            return self._copies[key]
        if isinstance(expr, relax.SeqExpr):
            for block in expr.blocks:
                for binding in block.bindings:
                    self._bind(binding)
            return self._copy(expr.body)
        if isinstance(expr, ir.Tuple):
            return tuple(map(self._copy, expr.fields))
        if isinstance(expr, ir.TupleGetItem):
            return self._copy(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return relax.ShapeExpr(as_dimensions(self._shape(expr)))
        if ir.is_prim_expr(expr):
            return as_dimension(read_size(expr, self._sizes)) if variables_in(expr) else expr
        if isinstance(expr, relax.If):
            return _shaped(expr.ty, iter(self._branch(expr)))
        if operator_of(expr) == "shape_of":
            return relax.ShapeExpr(as_dimensions(self._copy(expr.args[0]).shape))
        if isinstance(expr, ir.Call):
            b, self._builder.place = self._builder, operator_of(expr)
            widened = (b.cast(x, compute_type(x.dtype)) for x in self._call(expr))
            return _shaped(expr.ty, widened)
        return expr

    def _bind(self, binding: relax.Binding) -> None:
        self._bindings[binding.var] = binding.value
        value = self._copy(binding.value)
        if isinstance(binding, relax.MatchCast) and isinstance(value, Tensor):
            wanted = binding.var.ty.shape.values
            for own, size in zip(wanted, value.shape, strict=True):
                if isinstance(own, ir.Var):
                    self._sizes.setdefault(own, size)
            value = self._builder.fit(value, dict(enumerate(self._shape(binding.var.ty.shape))))
        self._copies[binding.var] = value

    def _branch(self, choice: relax.If) -> list[Tensor]:
        b, self._builder.place = self._builder, "an if"
        condition = self._copy(choice.cond)
        is_tensor = isinstance(condition, Tensor)
        taken = control.value_as_size(b, condition) if is_tensor else read_size(condition)
        then, otherwise = (
            lambda side=side: list(_flat(self._copy(side)))
            for side in (choice.true_branch, choice.false_branch)
        )
        if not isinstance(taken, Size):
            return (then if taken else otherwise)()
        return control.branch(b, 1 - equal(taken, 0), then, otherwise)

    def _operand(self, value: Any) -> ir.Expr:
        if isinstance(value, tuple):
            return ir.Tuple(list(map(self._operand, value)))
        return self._builder.expr(value) if isinstance(value, Tensor) else value

    def _call(self, call: ir.Call) -> list[Tensor]:
        b, operator = self._builder, operator_of(call)
        if operator == "call_tir":
            # A TIR function keeps its types. Its name is dropped, like every name from the model.
            kernel = b.add_function(self._module[call.args[0]].without_attr("global_symbol"))
            operands = [self._as_type(self._copy(each), each.ty) for each in call.args[1].fields]
            kinds = [tensor_type(self._shape(k.shape), str(k.dtype)) for k in leaf_types(call.ty)]
            return b.emit_all(relax.call_tir(kernel, ir.Tuple(operands), kinds))
        arguments = list(map(self._copy, call.args))
        # Relax leaves these to fail, or to go wrong, at run time.
        if operator == "matmul":
            arguments = b.aligned_matrices(*arguments)
        elif operator == "take":
            arguments[1] = self._copy(plain_indices(call, self._bindings))
        elif operator == "reshape" and not is_fixed(arguments[0].shape):
            return [b.reshape(arguments[0], map(read_size, arguments[1].values))]
        elif operator == "astype" and str(call.attrs.dtype) in HALF_TYPES:
            return [b.convert(arguments[0], str(call.attrs.dtype))]
        operands = list(map(self._operand, arguments))
        return b.emit_all(ir.Call(call.op, operands, _wide(call.attrs), call.ty_args))

    def _as_type(self, value: Any, kind: ir.Type) -> ir.Expr:
        operand = self._operand(value)
        if isinstance(value, Tensor) and value.dtype != str(kind.dtype):
            return self._builder.emit(relax.op.astype(operand, kind.dtype)).var
        return operand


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
