"""Finds the body of an operator that is defined by other operators."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from flashmem_tvm.frontends.operators.node import Node, tensor_type
from flashmem_tvm.frontends.tensor import Tensor

# onnx.defs.OpSchema, whose type stubs lack its function bodies.
Schema = Any


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def find_schema(op: str, domain: str, opset: int) -> Schema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_standard_body(schema: Schema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_body(schema: Schema, proto: onnx.NodeProto, node: Node) -> onnx.FunctionProto:
    """The body that the ONNX standard gives for `node`, which may depend on its operands."""
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.opset)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [
        tensor_type(x.shape, x.dtype) if isinstance(x, Tensor) else onnx.TypeProto()
        for x in node.inputs
    ]
    body = schema.get_context_dependent_function_with_opset_version(
        _nearest(schema.context_dependent_function_opset_versions, node.opset),
        proto.SerializeToString(),
        [entry.SerializeToString() for entry in types],
    )
    return onnx.FunctionProto.FromString(body)


def with_arguments(
    proto: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """`proto`, a node of a function body, with the caller's attributes filled in."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    bound = onnx.NodeProto()
    bound.CopyFrom(proto)
    del bound.attribute[:]
    for attribute in proto.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
