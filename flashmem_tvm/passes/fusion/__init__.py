"""Fusion: from one function per operator to one kernel per group of operators.

`graph` takes the operators apart into stages, `attention` makes one node of each attention,
`groups` decides which nodes share a kernel, and `kernels` writes each group as one kernel and
chooses how its result is laid out in memory.
"""

from collections import deque

import tvm
from tvm import ir

from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.fusion.attention import fuse_attention
from flashmem_tvm.passes.fusion.graph import read_graph
from flashmem_tvm.passes.fusion.groups import find_groups
from flashmem_tvm.passes.fusion.kernels import KernelBuilder

# For each of the model's tensors that is stored, by its number in `LAYERS`: its shape and strides.
LAYER_LAYOUTS = "flashmem.layer_layouts"


def Fuse(weights: Weights, bare_operands: bool = False) -> tvm.transform.Pass:
    """Takes a legalised module. Tensors come out flat; inputs and outputs are row-major."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.Fuse")
    def fuse(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        graph = read_graph(body)
        fuse_attention(graph)
        groups = find_groups(graph, bare_operands)
        builder = KernelBuilder(body, graph, groups)
        controls = deque(graph.controls)
        for group in groups:
            while controls and controls[0].position <= group.end.position:
                builder.emit_control(controls.popleft())
            builder.emit(group)
        for control in controls:
            builder.emit_control(control)
        outputs: list[ir.Expr] = [builder.operand(buffer) for buffer in graph.outputs]
        body.attributes[LAYER_LAYOUTS] = builder.layer_layouts
        return body.finish(outputs)

    return fuse
