"""Converters from ONNX operators to Relax. The other front ends express theirs through these."""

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
    resize,
    roi_align,
    scatter,
    selecting,
    sequences,
    slicing,
    spectra,
)
from flashmem_tvm.frontends.operators.node import CONVERTERS, convert

__all__ = ["CONVERTERS", "convert"]
