"""Computing an operator at compile time, from the very stages that its kernel would be made of."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from flashmem_tvm.ir.calls import operator_of
from flashmem_tvm.ir.expr import dtype_of, shape_of, variables_in
from flashmem_tvm.ir.narrow import UnsupportedTir
from flashmem_tvm.ir.stage import Reducer, Stage, read_operator
from flashmem_tvm.passes.body import Body
from flashmem_tvm.passes.legalize import Legalize

Arrays = Mapping[ir.Var, np.ndarray]

# A stage is computed in pieces, none of which needs a temporary array larger than this.
_MAX_PIECE_ELEMENTS = 1 << 21
# Pages are packed on several threads, and a virtual machine runs on one at a time.
_LOCK = threading.Lock()


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_BINARY: dict[type, Any] = {
    **{tirx.Add: np.add, tirx.Sub: np.subtract, tirx.Mul: np.multiply, tirx.Div: _divide},
    **{tirx.Mod: np.fmod, tirx.FloorDiv: np.floor_divide, tirx.FloorMod: np.mod},
    **{tirx.Min: np.minimum, tirx.Max: np.maximum, tirx.And: np.logical_and},
    **{tirx.Or: np.logical_or, tirx.LShift: np.left_shift, tirx.RShift: np.right_shift},
    **{tirx.BitwiseAnd: np.bitwise_and, tirx.BitwiseOr: np.bitwise_or},
    **{tirx.BitwiseXor: np.bitwise_xor, tirx.EQ: np.equal, tirx.NE: np.not_equal},
    **{tirx.LT: np.less, tirx.LE: np.less_equal, tirx.GT: np.greater, tirx.GE: np.greater_equal},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "hypot", "fmod"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "fabs"),
            *("isnan", "isinf", "isfinite", "copysign"),
        )
    },
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "pow": np.power,
    "round": np.rint,
    "nearbyint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, [np.float32]),
}


def run_on_host(
    module: tvm.IRModule, call: ir.Call, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The results of a call in `module`, given the values of its tensor operands in order."""
    with _LOCK:
        alone = tvm_ffi.StructuralKey(_as_module(module, call))
        try:
            with np.errstate(all="ignore"):
                return _interpret(_legalised(alone), arrays)
        except UnsupportedTir:
            # No kernel can compute this, as it is a sort, say, or in float64. A processor can.
            operands = (tvm.runtime.tensor(np.array(array, order="C")) for array in arrays)
            result = _machine(alone)["main"](*operands)
            return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]


def _as_module(module: tvm.IRModule, call: ir.Call) -> tvm.IRModule:
    parameters: list[ir.Var] = []

    def with_parameters(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Tuple):
            return ir.Tuple([with_parameters(field) for field in expr.fields])
        if isinstance(expr, ir.GlobalVar):
            return builder.add_func(module[expr], "operator")
        if isinstance(expr.ty, relax.TensorType):
            parameters.append(relax.Var(f"x{len(parameters)}", expr.ty))
            return parameters[-1]
        return expr

    builder = relax.BlockBuilder()
    arguments = [with_parameters(argument) for argument in call.args]
    with builder.function("main", parameters):
        builder.emit_func_output(ir.Call(call.op, arguments, call.attrs, call.ty_args))
    return builder.get()


@functools.lru_cache(maxsize=32)
def _machine(module: tvm_ffi.StructuralKey) -> relax.VirtualMachine:
    return relax.VirtualMachine(relax.build(module.key, "llvm"), tvm.cpu())


@functools.lru_cache(maxsize=64)
def _legalised(module: tvm_ffi.StructuralKey) -> tvm.IRModule:
    return Legalize()(module.key)


def _interpret(module: tvm.IRModule, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    body = Body(module, {})
    values = {each: [array] for each, array in zip(body.inputs, arrays, strict=True)}

    def results(expr: ir.Expr) -> list[np.ndarray]:
        constant = body.weight(expr)
        return values[expr] if constant is None else [constant.read()]

    for variable, value in body:
        if isinstance(value, ir.TupleGetItem):
            values[variable] = [values[value.tuple_value][value.index]]
            continue
        if operator_of(value) != "call_tir":
            raise UnsupportedTir("it has no definition")
        function, operands = module[value.args[0]], value.args[1].fields
        if not all(isinstance(each.ty, relax.TensorType) for each in operands):
            raise UnsupportedTir("it takes a number")
        buffers = dict(zip(function.params, (results(x)[0] for x in operands), strict=False))
        for stage in read_operator(function, {}):
            buffers[stage.output] = _stage(stage, buffers)
        values[variable] = [buffers[each] for each in function.params[len(operands) :]]
    return [array for output in body.outputs() for array in results(output)]


def _stage(stage: Stage, buffers: Arrays) -> np.ndarray:
    result = np.empty(shape_of(stage.output), dtype_of(stage.value))
    variables = [axis.var for axis in stage.axes + stage.reduce_axes]
    is_contraction = stage.reducer is Reducer.SUM and isinstance(stage.value, tirx.Mul)
    factors = [stage.value.a, stage.value.b] if is_contraction else [stage.value]
    used = [
        [at for at, each in enumerate(variables) if each in variables_in(factor)]
        for factor in factors
    ]
    kept = len(stage.axes)
    pieces = [[range(axis.extent) for axis in stage.axes + stage.reduce_axes]]
    while pieces:
        piece = pieces.pop()
        largest = max(used, key=lambda dims: math.prod(len(piece[dim]) for dim in dims))
        cut = next((dim for dim in largest if dim < kept and len(piece[dim]) > 1), None)
        if cut is not None and math.prod(len(piece[d]) for d in largest) > _MAX_PIECE_ELEMENTS:
            middle = len(piece[cut]) // 2
            halves = piece[cut][:middle], piece[cut][middle:]
            pieces += ([*piece[:cut], half, *piece[cut + 1 :]] for half in halves)
            continue
        grid = np.ix_(*(np.arange(each.start, each.stop, dtype=np.int32) for each in piece))
        known = {**buffers, **dict(zip(variables, grid, strict=True))}
        shape, dims = tuple(map(len, piece)), range(len(piece))
        terms = [np.array(_value(each, known), copy=None, ndmin=len(piece)) for each in factors]
        if stage.reducer is None:
            found = terms[0]
        elif is_contraction and all(any(t.shape[d] > 1 for t in terms) for d in dims[kept:]):
            found = np.einsum(terms[0], dims, terms[1], dims, dims[:kept], optimize=True)
        else:
            whole = np.broadcast_to(functools.reduce(np.multiply, terms), shape)
            found = _BINARY[stage.reducer.value].reduce(whole, tuple(dims[kept:]), whole.dtype)
        result[tuple(slice(each.start, each.stop) for each in piece[:kept])] = found
    return result.astype(str(stage.output.dtype), copy=False)


def _value(expr: ir.Expr, known: Arrays) -> np.ndarray:
    def each(*parts: ir.Expr) -> list[np.ndarray]:
        return [_value(part, known) for part in parts]

    if isinstance(expr, ir.Var):
        return known[expr]
    dtype = dtype_of(expr)
    if type(expr) in _BINARY:
        return np.asarray(_BINARY[type(expr)](*each(expr.a, expr.b)))
    match expr:
        case tirx.IntImm() | tirx.FloatImm():
            return np.array(expr.value, dtype)
        case ir.TensorLoad():
            # A load outside its buffer is discarded, here as in a kernel.
            array = np.asarray(known[expr.source])
            places = zip(each(*expr.indices), array.shape, strict=False)
            return np.asarray(array[tuple(np.clip(at, 0, size - 1) for at, size in places)])
        case tirx.Cast():
            return _value(expr.value, known).astype(dtype)
        case tirx.Select():
            return np.where(*each(expr.condition, expr.true_value, expr.false_value))
        case tirx.Not() | tirx.BitwiseNot():
            return np.asarray(np.invert(*each(expr.a)))
        case ir.Call() if (name := expr.op.name.rpartition(".")[2]) in _FUNCTIONS:
            return np.asarray(_FUNCTIONS[name](*each(*expr.args)), dtype)
    raise UnsupportedTir("numpy has no such function")
