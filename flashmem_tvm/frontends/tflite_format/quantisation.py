"""Between a tensor's stored integers and the values that they stand for, by LiteRT's rules.

LiteRT's kernels do not all heed a tensor's scale, and some go by another tensor's.
"""

from dataclasses import replace

import numpy as np

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.quantised import dequantise, quantise
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.frontends.tflite_format.records import OperatorRecord, Quantisation, TensorRecord

# These work on the stored integers, whatever the scales.
_ON_CODES = {"CAST", "BITCAST", "ZEROS_LIKE", "BITWISE_XOR", "RIGHT_SHIFT", "AVERAGE_POOL_2D"}
# So do these, which comes to the same as working on values if all the scales agree.
_COPYING = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "BROADCAST_TO", "FILL", "UNPACK"),
    *("SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE", "REVERSE_V2", "REVERSE_SEQUENCE", "PAD"),
    *("MIRROR_PAD", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE", "SELECT"),
    *("SELECT_V2", "MAXIMUM", "MINIMUM", "TOPK_V2", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
    *("RESIZE_BILINEAR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "BATCH_TO_SPACE_ND"),
    "SPACE_TO_BATCH_ND",
}
# The positions of the input, the kernel and the bias.
_PRODUCTS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
_WITH_STATE = ("LSTM", "RNN", "SVDF")
_WIDE = ("int32", "uint32", "int64", "uint64")
# Above float32's error in an 8-bit result, and far below a step.
_NUDGE_STEPS = 2**-12


def works_on_codes(operator: OperatorRecord) -> bool:
    if operator.name not in _COPYING:
        return operator.name in _ON_CODES
    result = operator.outputs[0]
    data = [x.quantisation for x in operator.inputs if x and x.dtype == result.dtype]
    own = result.quantisation
    return bool(data) and (own is None or not all(map(own.equals, data)))


def heeded(operator: OperatorRecord, record: TensorRecord) -> Quantisation | None:
    """The quantisation that `operator` applies to one of its operands or results."""
    name, own = operator.name, record.quantisation
    if name in _PRODUCTS:
        x, kernel, bias = ((*operator.inputs, None)[at] for at in _PRODUCTS[name])
        if record is bias and record.dtype in _WIDE and x and x.quantisation and kernel:
            scales = kernel.quantisation.scale.read() if kernel.quantisation else 0
            return Quantisation.of(x.quantisation.scale.read() * scales)
        return Quantisation.of(0) if record is kernel and _has_no_scale(record) else own
    if name == "DEQUANTIZE" or (name == "EMBEDDING_LOOKUP" and record is operator.inputs[1]):
        return Quantisation.of(0) if _has_no_scale(record) else own
    is_sum = name.endswith((*_WITH_STATE, "QUANTIZE", "BATCH_MATMUL"))
    return None if record.dtype in _WIDE and not is_sum else own


def _has_no_scale(record: TensorRecord) -> bool:
    return record.quantisation is None and "int" in record.dtype


def is_signed_in_disguise(operator: OperatorRecord, record: TensorRecord) -> bool:
    """Early converters wrote the int8 weights of an operator on floats as uint8."""
    return (
        record.dtype == "uint8"
        and record.weight is not None
        and operator.outputs[0].dtype == "float32"
        and operator.name.endswith((*_WITH_STATE, "FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP"))
    )


def as_signed(stored: Tensor) -> Tensor:
    assert stored.weight is not None
    read = stored.weight.read
    return Tensor.from_weight(
        replace(stored.weight, dtype="int8", read=lambda: read().view(np.int8))
    )


def real_values(b: Builder, stored: Tensor, by: Quantisation | None) -> Tensor:
    if by is None or stored.dtype == "float32":
        return stored
    scale, zero = Tensor(by.scale.shape, "float32", by.scale), Tensor.from_weight(by.zero)
    if by.block:
        blocks = (*stored.shape[:-1], -1)
        scale, zero = (x if x.size == 1 else b.reshape(x, blocks) for x in (scale, zero))
    return dequantise(b, stored, scale, zero, by.axis, by.block)


def codes(b: Builder, real: Tensor, by: Quantisation | None, dtype: str) -> Tensor:
    if by is None or real.dtype != "float32":
        return real
    scale, zero = Tensor.from_array(by.scale.read()), by.zero.read().astype(dtype)
    return quantise(b, real, scale, Tensor.from_array(zero), by.axis)


def result_codes(
    b: Builder, real: Tensor, operator: OperatorRecord, record: TensorRecord
) -> Tensor:
    """Where scales that are in a simple ratio make many ties, they go up, as in LiteRT."""
    by = heeded(operator, record)
    if by is not None and real.dtype == "float32" and _has_many_ties(operator, by):
        real = b.add(real, by.scale.read().item() * _NUDGE_STEPS)
    return codes(b, real, by, record.dtype)


def _has_many_ties(operator: OperatorRecord, result: Quantisation) -> bool:
    if operator.name not in ("QUANTIZE", "ADD", "SUB") or result.scale.shape != (1,):
        return operator.name == "RESIZE_BILINEAR"
    given = (x.quantisation for x in operator.inputs if x and x.quantisation)
    ratios = np.array([each.scale.read().flat[0] for each in given]) / result.scale.read()
    return bool((ratios % 1).any() and not (ratios * 16 % 1).any())


def rounded(b: Builder, real: Tensor, record: TensorRecord) -> Tensor:
    """The nearest values that the tensor can hold."""
    by = record.quantisation
    return real_values(b, codes(b, real, by, record.dtype), by)
