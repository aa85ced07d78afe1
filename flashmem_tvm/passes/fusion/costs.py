"""What a stage costs when it is computed inside another."""

from tvm import ir, tirx

from flashmem_tvm.ir.expr import dtype_of, nodes_in
from flashmem_tvm.passes.fusion.graph import Node

# Inlining can double an expression at every step, so its size is bounded: in loads and operations.
MAX_COST = 96
# Recomputing this many operations is cheaper than storing a tensor and loading it again.
CHEAP_OPERATIONS = 2
_COSTLY = (ir.Call, tirx.Div)
_OPERATIONS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *_COSTLY)


def operations_of(node: Node) -> int:
    """Arithmetic on values; what is costly counts as more than is ever worth repeating."""
    return sum(
        CHEAP_OPERATIONS + 1 if isinstance(each, _COSTLY) else 1
        for each in nodes_in(node.stage.value, _OPERATIONS)
        if dtype_of(each) != "int32" or nodes_in(each, ir.TensorLoad)
    )


def cost_of(node: Node, inlined: dict[ir.Var, int]) -> int:
    return operations_of(node) + sum(inlined.get(at.source, 1) for at in node.loads)
