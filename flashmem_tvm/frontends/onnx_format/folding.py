"""Evaluates the nodes that compute shapes, masks and tables from small constants."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.operators.node import Node, tensor_type
from flashmem_tvm.frontends.tensor import Tensor

# Shape inference reads the values of operands up to this size.
_MAX_SHAPE_OPERAND = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# These are lazy in our converters, or have older forms that the reference evaluator gets wrong.
_LEFT_TO_CONVERTER = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Size", "ConstantOfShape"}
    | {"Softmax", "LogSoftmax", "Hardmax", "Resize", "Upsample", "BatchNormalization"}
    | {"Slice", "Gather", "DequantizeLinear"}
)
# Their results' shapes depend on values, and are at most a small multiple of their operands'.
_UNPREDICTABLE = frozenset({"NonZero", "Compress", "Unique"})


def fold(
    proto: onnx.NodeProto, node: Node, max_elements: int = limits.MAX_FOLDED_ELEMENTS
) -> list[Tensor] | None:
    """The results of `node` as constants, or None when it has to be converted instead."""
    if node.domain or node.op in _LEFT_TO_CONVERTER or node.op.startswith(_RANDOM):
        return None
    operands = {name: x for name, x in zip(proto.input, node.inputs, strict=True) if name}
    small = {name: x for name, x in operands.items() if isinstance(x, Tensor) and x.is_small}
    if len(small) != len(operands):
        return None
    arrays = {name: x.array() for name, x in small.items()}
    names = [name for name in proto.output if name]
    try:
        if not _largest_result(proto, node.opset, arrays) <= max_elements:
            return None
        graph = helper.make_graph([proto], "", _untyped(list(arrays)), _untyped(names))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, arrays)
    except Exception:
        # The converter then either handles the node or says what is wrong with it.
        return None
    by_name = dict(zip(names, results, strict=True))
    return [Tensor.from_array(by_name.get(name, ()), name=name) for name in proto.output]


def _largest_result(proto: onnx.NodeProto, opset: int, arrays: dict[str, np.ndarray]) -> float:
    """In elements, and before any is computed."""
    if proto.op_type in _UNPREDICTABLE:
        return max(array.size for array in arrays.values())
    types = shape_inference.infer_node_outputs(
        onnx.defs.get_schema(proto.op_type, opset),
        proto,
        {name: tensor_type(array.shape, array.dtype.name) for name, array in arrays.items()},
        {
            name: numpy_helper.from_array(array, name)
            for name, array in arrays.items()
            if array.size <= _MAX_SHAPE_OPERAND
        },
        opset_imports=[helper.make_opsetid("", opset)],
    )
    results = [types[name].tensor_type for name in proto.output if name]
    return max(
        math.prod(n.dim_value if n.HasField("dim_value") else math.inf for n in result.shape.dim)
        if result.HasField("shape")
        else math.inf
        for result in results
    )


def _untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(name) for name in names]
