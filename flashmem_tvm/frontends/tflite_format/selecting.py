"""Operators whose results depend on chance, or have as many elements as their operands decide."""

import numpy as np
from tvm import relax

from flashmem_tvm.frontends.operators.selecting import picked, suppressed
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, translates

op = relax.op


@translates("WHERE")
def _where(call: Call) -> Tensor:
    return call.builder.transpose(call.onnx("NonZero", call[0]), (1, 0))


@translates("UNIQUE")
def _unique(call: Call) -> list[Tensor]:
    values, _, groups, _ = call.onnx_results("Unique", 4, call[0], sorted=0)
    return [values, call.builder.cast(groups, call.record.outputs[1].dtype)]


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(call: Call) -> list[Tensor]:
    """The picks, their scores in the later version, and their number. After them come zeros."""
    b, scores, (most,) = call.builder, call[1], call.required(2, "largest number of boxes")
    if call.op.endswith("V5") and call.required(5, "sigma") != [0]:
        raise Unsupported("soft suppression is not supported")
    one, other = (b.slice(call[0], {1: range(at, at + 2)}) for at in (0, 2))
    corners = b.concat([b.apply(each, one, other) for each in (op.minimum, op.maximum)], 1)
    sure = b.apply(op.where, b.apply(op.greater, scores, b.reshape(call[4], ())), scores, -np.inf)
    rows = b.reshape(corners, (1, *corners.shape)), b.reshape(sure, (1, 1, scores.size))
    picks = b.reshape(suppressed(b, *rows, most, call[3]), (most,))
    exists, places = b.apply(op.greater_equal, picks, 0), b.apply(op.maximum, picks, 0)
    count = b.apply(op.sum, b.cast(exists, "int32"))
    if call.op.endswith("V4"):
        return [places, count]
    return [places, b.apply(op.where, exists, picked(b, scores, places), 0), count]


@translates("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _random(call: Call) -> Tensor:
    like = call.builder.full(call.required_sizes(0, "shape"), 0, "float32")
    return call.onnx("RandomUniformLike" if "UNIFORM" in call.op else "RandomNormalLike", like)


@translates("MULTINOMIAL")
def _multinomial(call: Call) -> Tensor:
    (count,) = call.required(1, "number of samples")
    return call.builder.cast(call.onnx("Multinomial", call[0], sample_size=count), call.result_type)
