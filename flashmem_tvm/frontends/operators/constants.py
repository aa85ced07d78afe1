"""Operators whose results are known at compile time, because every shape is."""

import math

import numpy as np

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Tensor, Unsupported, compute_type
from flashmem_tvm.frontends.operators.node import Node, converts, numpy_type
from flashmem_tvm.ir.weights import Weight

_LITERAL_TYPES = {"float": "float32", "int": "int64", "string": "object"}


@converts("Constant")
def _constant(node: Node) -> Tensor:
    ((name, value),) = node.attrs.items()
    if isinstance(value, Tensor):
        return value
    return Tensor.from_array(value, _LITERAL_TYPES[name.removeprefix("value_").removesuffix("s")])


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    shape = node.required(0, "shape")
    limits.check_shape("the result of ConstantOfShape", shape)
    value = node.attrs["value"].array() if "value" in node.attrs else np.float32(0)
    return Tensor.from_array(np.broadcast_to(value.reshape(()), shape))


@converts("Shape")
def _shape(node: Node) -> Tensor:
    return Tensor.from_array(
        node[0].shape[node.attrs.get("start") : node.attrs.get("end")], "int64"
    )


@converts("Size")
def _size(node: Node) -> Tensor:
    return Tensor.from_array(node[0].size, "int64")


@converts("Range")
def _range(node: Node) -> Tensor:
    start, limit, delta = (node.known(x, "range").item() for x in node.tensors)
    if delta == 0:
        raise Unsupported("its step is zero")
    count, dtype = max(math.ceil((limit - start) / delta), 0), node[0].dtype
    limits.check_shape("the result of Range", (count,))
    return Tensor.from_weight(
        Weight("range", (count,), dtype, lambda: (start + np.arange(count) * delta).astype(dtype))
    )


@converts("EyeLike")
def _eye_like(node: Node) -> Tensor:
    (rows, columns), diagonal = node[0].shape, node.attrs["k"]
    dtype = numpy_type(node.attrs["dtype"]).name if "dtype" in node.attrs else node[0].dtype
    dtype = compute_type(dtype)
    return Tensor.from_weight(
        Weight("eye", (rows, columns), dtype, lambda: np.eye(rows, columns, diagonal, dtype))
    )
