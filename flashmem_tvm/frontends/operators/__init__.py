"""Converters from ONNX operators to Relax. The other front ends express theirs through these."""

from collections.abc import Sequence

from flashmem_tvm.frontends.operators import (  # noqa: F401 (importing registers the converters)
    columns,
    constants,
    control_flow,
    convolution,
    elementwise,
    gather,
    grid_sample,
    grouped_attention,
    linear,
    movement,
    normalisation,
    onnxruntime_attention,
    onnxruntime_experts,
    onnxruntime_fused,
    onnxruntime_ordered,
    onnxruntime_quantised,
    pooling,
    quantised,
    random,
    recurrent,
    reduction,
    regions,
    resize,
    scatter,
    selecting,
    sequences,
    slicing,
    spectra,
)
from flashmem_tvm.frontends.operators.node import CONVERTERS, Node, Value
from flashmem_tvm.frontends.tensor import Tensor

__all__ = ["CONVERTERS", "convert"]


def convert(node: Node) -> Sequence[Value]:
    results = CONVERTERS[node.domain, node.op](node)
    return [results] if isinstance(results, Tensor) else results
