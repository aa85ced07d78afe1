"""TFLite's elementwise operators, reductions and matrix products."""

import functools
import math

import numpy as np
from tvm import relax

from flashmem_tvm.frontends.operators.linear import transposed_matrices
from flashmem_tvm.frontends.operators.node import from_front
from flashmem_tvm.frontends.tensor import Tensor, Unsupported, compute_type, require_device_type
from flashmem_tvm.frontends.tflite_format.call import Call, translates

op = relax.op
_AS_IN_ONNX = {
    "ABS": "Abs",
    "ADD": "Add",
    "ADD_N": "Sum",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "FLOOR_MOD": "Mod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RANGE": "Range",
    "RELU": "Relu",
    "ROUND": "Round",
    "SELECT_V2": "Where",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "STABLEHLO_ADD": "Add",
    "STABLEHLO_MAXIMUM": "Max",
    "STABLEHLO_MINIMUM": "Min",
    "STABLEHLO_MULTIPLY": "Mul",
    "SUB": "Sub",
    "TANH": "Tanh",
}
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}


@translates(*_AS_IN_ONNX)
def _as_in_onnx(call: Call) -> Tensor:
    return call.activated(call.onnx(_AS_IN_ONNX[call.op], *call.tensors))


@translates("QUANTIZE", "DEQUANTIZE", "DENSIFY")
def _change_of_storage(call: Call) -> Tensor:
    return call[0]


@translates("CAST")
def _cast(call: Call) -> Tensor:
    require_device_type(compute_type(call.result_type))
    return call.builder.convert(call[0], call.result_type)


@translates("BITCAST")
def _bitcast(call: Call) -> Tensor:
    """Little-endian. A wider type takes in the last axis, and a narrower one adds an axis."""
    b, x, dtype = call.builder, call[0], call.result_type
    if "int" not in x.dtype or "int" not in dtype:
        raise Unsupported(f"{x.dtype} to {dtype} is not supported, only integers")
    old, new = (np.iinfo(each).bits for each in (x.dtype, dtype))
    if old == new:
        return b.cast(x, dtype)
    wide, x = f"uint{max(old, new)}", b.cast(x, f"uint{old}")
    shifts = Tensor.from_array(np.arange(0, max(old, new), min(old, new)), wide)
    if old > new:
        parts = call.onnx("BitShift", b.reshape(x, (*x.shape, 1)), shifts, direction="RIGHT")
        return b.cast(parts, dtype)
    parts = call.onnx("BitShift", b.cast(x, wide), shifts, direction="LEFT")
    bytes_ = (b.select(parts, x.rank - 1, at) for at in range(shifts.size))
    return b.cast(functools.reduce(b.add, bytes_), dtype)


@translates("RIGHT_SHIFT")
def _right_shift(call: Call) -> Tensor:
    b, last_bit = call.builder, np.iinfo(call[0].dtype).bits - 1
    return b.map("shift", lambda x, count: x >> count, call[0], b.clip(call[1], 0, last_bit))


@translates("LOGICAL_AND")
def _logical_and(call: Call) -> Tensor:
    """A constant False decides it, which shows when a loop's counter has ended the loop."""
    if any(x.is_small and not x.array().any() for x in call.tensors):
        shape = call.builder.broadcast_shapes(*(x.shape for x in call.tensors))
        return call.builder.full(shape, False)
    return call.onnx("And", *call.tensors)


@translates("ATAN2")
def _atan2(call: Call) -> Tensor:
    """From the arc tangent of the smaller over the larger. 1 / x tells -0 from 0."""
    b, (y, x) = call.builder, call.tensors
    rise, run = b.apply(op.abs, y), b.apply(op.abs, x)
    slope = b.divide(b.apply(op.minimum, rise, run), b.apply(op.maximum, rise, run))
    level = b.cast(b.apply(op.greater, rise, 0), "float32")
    angle = b.apply(op.atan, b.apply(op.where, b.apply(op.equal, rise, run), level, slope))
    steep = b.apply(op.greater, rise, run)
    left, down = (b.apply(op.less, b.add(v, b.divide(1, v)), 0) for v in (x, y))
    for is_mirrored, turn in ((steep, math.pi / 2), (left, math.pi), (down, 0)):
        angle = b.apply(op.where, is_mirrored, b.subtract(turn, angle), angle)
    return angle


@translates("FAKE_QUANT")
def _fake_quant(call: Call) -> Tensor:
    """The range is moved so that 0 is one of the levels."""
    b, low, high = call.builder, np.float32(call.option("Min")), np.float32(call.option("Max"))
    first, last = int(call.option("NarrowRange")), (1 << call.option("NumBits")) - 1
    scale = (high - low) / np.float32(last - first)
    zero = int(np.clip(np.floor(first - low / scale + 0.5), first, last))
    low, high = (first - zero) * scale, (last - zero) * scale
    shifted = b.subtract(b.clip(call[0], float(low), float(high)), float(low))
    levels = b.apply(op.floor, b.add(b.multiply(shifted, float(1 / scale)), 0.5))
    return b.add(b.multiply(levels, float(scale)), float(low))


@translates(*_CLIPS)
def _clip(call: Call) -> Tensor:
    return call.builder.clip(call[0], *_CLIPS[call.op])


@translates("LEAKY_RELU")
def _leaky_relu(call: Call) -> Tensor:
    return call.onnx("LeakyRelu", call[0], alpha=call.option("Alpha", 0.0))


@translates("GELU")
def _gelu(call: Call) -> Tensor:
    return call.onnx("Gelu", call[0], approximate="tanh" if call.option("Approximate") else "none")


@translates("RSQRT")
def _rsqrt(call: Call) -> Tensor:
    return call.builder.apply(op.rsqrt, call[0])


@translates("SQUARE", "SQUARED_DIFFERENCE")
def _square(call: Call) -> Tensor:
    x = call[0] if call.op == "SQUARE" else call.onnx("Sub", *call.tensors)
    return call.onnx("Mul", x, x)


@translates("NOT_EQUAL")
def _not_equal(call: Call) -> Tensor:
    return call.onnx("Not", call.onnx("Equal", *call.tensors))


@translates("FLOOR_DIV")
def _floor_divide(call: Call) -> Tensor:
    if call[0].dtype == "float32":
        return call.onnx("Floor", call.onnx("Div", *call.tensors))
    return call.onnx("Div", call.onnx("Sub", call[0], call.onnx("Mod", *call.tensors)), call[1])


@translates("SELECT")
def _select(call: Call) -> Tensor:
    """Unlike numpy, this lines a condition with fewer axes up with the first axes."""
    shape = call[0].shape + (1,) * (call[1].rank - call[0].rank)
    return call.onnx("Where", call.builder.reshape(call[0], shape), call[1], call[2])


@translates("SOFTMAX")
def _softmax(call: Call) -> Tensor:
    beta = Tensor.from_array(call.option("Beta"), "float32")
    return call.onnx("Softmax", call.onnx("Mul", call[0], beta))


@translates("L2_NORMALIZATION")
def _l2_normalisation(call: Call) -> Tensor:
    b, norm = call.builder, call.onnx("ReduceL2", call[0], [-1])
    return call.activated(b.divide(call[0], b.apply(op.maximum, norm, 1e-6)))


@translates(*_REDUCTIONS)
def _reduce(call: Call) -> Tensor:
    axes = sorted({from_front(axis, call[0].rank) for axis in call.required(1, "axes")})
    keep = int(call.option("KeepDims"))
    return call.onnx(_REDUCTIONS[call.op], call[0], axes, keepdims=keep, noop_with_empty_axes=1)


@translates("ARG_MAX", "ARG_MIN")
def _arg_extreme(call: Call) -> Tensor:
    name, (axis,) = "ArgMax" if call.op == "ARG_MAX" else "ArgMin", call.required(1, "axis")
    return call.builder.cast(call.onnx(name, call[0], axis=axis, keepdims=0), call.result_type)


@translates("CUMSUM")
def _cumsum(call: Call) -> Tensor:
    flags = {name.lower(): int(call.option(name)) for name in ("Exclusive", "Reverse")}
    return call.onnx("CumSum", *call.tensors, **flags)


@translates("TOPK_V2")
def _top_k(call: Call) -> list[Tensor]:
    values, places = call.onnx_results("TopK", 2, call[0], call.required_sizes(1, "k"))
    return [values, call.builder.cast(places, "int32")]


@translates("FULLY_CONNECTED")
def _fully_connected(call: Call) -> Tensor:
    b, x, weight, bias = call.builder, call[0], call[1], call.optional(2)
    call.choice("WeightsFormat", 0)
    if not call.option("KeepNumDims"):
        x = b.reshape(x, (-1, weight.shape[1]))
    product = b.apply(op.matmul, x, b.transpose(weight, (1, 0)))
    return call.activated(product if bias is None else b.add(product, bias))


@translates("BATCH_MATMUL")
def _batch_matmul(call: Call) -> Tensor:
    b = call.builder
    operands = [
        transposed_matrices(b, x) if call.option(flag) else x
        for x, flag in zip(call.tensors, ("AdjX", "AdjY"), strict=True)
    ]
    return b.apply(op.matmul, *operands)
