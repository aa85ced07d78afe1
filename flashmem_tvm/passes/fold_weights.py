"""Turn operators whose inputs are all weights into new weights, computed when they are packed."""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm import ir, relax

from flashmem_tvm.ir.arithmetic import HALF_TYPES
from flashmem_tvm.ir.calls import RESHAPES, is_control, operator_of, tensor_dtype, tensor_shape
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import bound_shape
from flashmem_tvm.ir.weights import Codes, Weight
from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.on_host import run_on_host

# A result may outgrow its inputs only up to this size; a larger broadcast is free on the device.
_MAX_GROWN_ELEMENTS = 1 << 16
# A result this small is computed at once and held. Otherwise a recurrence, in which each step reads
# the one before it twice, would compute its first step exponentially often.
_MAX_HELD_ELEMENTS = 1 << 14
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "astype": lambda array: array,
}


def FoldWeights(weights: Weights) -> tvm.transform.Pass:
    @tvm.transform.module_pass(opt_level=0, name="flashmem.FoldWeights")
    def fold(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        for variable, value in body:
            sources = [body.weight(operand) for operand in _tensor_operands(value)]
            if not isinstance(value, ir.Call) or None in sources or _needs_a_run(module, value):
                body.keep(variable, value)
                continue
            is_tuple = isinstance(value.ty, ir.TupleType)
            types = list(value.ty.fields) if is_tuple else [value.ty]
            results = [relax.Var("result", each) for each in types]
            known = [source for source in sources if source is not None]
            room = max(sum(math.prod(source.shape) for source in known), _MAX_GROWN_ELEMENTS)
            if any(math.prod(tensor_shape(result)) > room for result in results):
                body.keep(variable, value)
                continue
            folded = [
                _as_operand(body, _derive(module, value, known, result, at), tensor_dtype(result))
                for at, result in enumerate(results)
            ]
            body.replace(variable, ir.Tuple(folded) if is_tuple else folded[0])
        return body.finish()

    return fold


def folded_outputs(graph: Graph) -> list[np.ndarray] | None:
    """The outputs of a graph that has no inputs, or None if a part of it is left for a run."""
    weights = dict(graph.weights)
    body = Body(FoldWeights(weights)(graph.module), weights)
    if list(body):
        return None
    arrays = (weight.read() for weight in map(body.weight, body.outputs()) if weight is not None)
    return [
        np.empty(bound_shape(graph.empty_outputs[name]), x.dtype)
        if name in graph.empty_outputs
        else x
        for name, x in zip(graph.output_names, arrays, strict=False)
    ]


def _needs_a_run(module: tvm.IRModule, call: ir.Call) -> bool:
    function = module[call.args[0]] if operator_of(call) == "call_tir" else None
    return is_control(call) or any(map(sizes_in, (call, call.ty, function)))


def _as_operand(body: Body, weight: Weight, dtype: str) -> ir.Expr:
    if math.prod(weight.shape) == 1:
        return relax.const(np.asarray(weight.read()).astype(dtype), dtype)
    return body.add_weight(weight, dtype)


def _tensor_operands(value: ir.Expr) -> list[ir.Expr]:
    if isinstance(value, ir.Call | ir.Tuple):
        parts = value.args if isinstance(value, ir.Call) else value.fields
        return [operand for part in parts for operand in _tensor_operands(part)]
    return [value] if isinstance(value.ty, relax.TensorType) else []


def _derive(
    module: tvm.IRModule, call: ir.Call, sources: list[Weight], result: ir.Var, position: int
) -> Weight:
    operator, shape, dtype = operator_of(call), tensor_shape(result), tensor_dtype(result)
    if (move := _movement(call, sources, shape)) is not None:
        return sources[0].rearranged(shape, move)
    if operator == "astype" and dtype == "float32" and sources[0].dtype in HALF_TYPES:
        return sources[0]  # Kernels read half-precision storage as float32.
    if operator == "concat" and len({source.dtype for source in sources}) == 1:
        return _concatenated(sources, shape, call.attrs.axis)
    dtypes = [tensor_dtype(operand) for operand in _tensor_operands(call)]

    def read() -> np.ndarray:
        arrays = [s.read().astype(d, copy=False) for s, d in zip(sources, dtypes, strict=True)]
        if operator in _ARITHMETIC and dtype == "float32":
            with np.errstate(all="ignore"):
                return np.asarray(_ARITHMETIC[operator](*arrays)).astype(dtype, copy=False)
        return run_on_host(module, call, arrays)[position]

    name = sources[0].name if sources else "constant"
    if math.prod(shape) <= _MAX_HELD_ELEMENTS:
        return Weight.from_array(name, read())
    return Weight(name, shape, dtype, read)


def _movement(
    call: ir.Call, sources: list[Weight], shape: tuple[int, ...]
) -> Callable[[np.ndarray], np.ndarray] | None:
    """The numpy form of an operator that only moves elements, so that views stay views."""
    operator = operator_of(call)
    if operator in RESHAPES or (operator == "astype" and tensor_dtype(call) == sources[0].dtype):
        return lambda array: array.reshape(shape)
    if operator == "permute_dims":
        axes = None if call.attrs.axes is None else [int(axis) for axis in call.attrs.axes]
        return lambda array: array.transpose(axes)
    if operator == "broadcast_to":
        return lambda array: np.broadcast_to(array, shape)
    if operator == "take" and call.attrs.mode == "fast":
        axis = call.attrs.axis
        return lambda array: np.take(array, sources[1].read(), axis)
    return None


def _concatenated(sources: list[Weight], shape: tuple[int, ...], axis: int) -> Weight:
    name = " + ".join(dict.fromkeys(source.name for source in sources))
    codes = [source.codes for source in sources if source.codes is not None]
    if len(codes) == len(sources):
        parts = zip(*((each.values, each.scale, each.zero) for each in codes), strict=True)
        joined = (_concatenated(list(part), shape, axis) for part in parts)
        return Weight.from_codes(name, Codes(max(c.bits for c in codes), *joined))
    return Weight(
        name,
        shape,
        sources[0].dtype,
        lambda: np.concatenate([source.read() for source in sources], axis),
    )
