"""A kernel's main work as text, for naming it in tuning records.

Stored records depend on this text, so it uses neither TVM's printer nor any name from a model.
"""

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import function_of
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import as_index, dtype_of
from flashmem_tvm.ir.kernel import Kernel, samples
from flashmem_tvm.ir.operands import Operand
from flashmem_tvm.ir.size_vars import size_of


def describe(kernel: Kernel) -> str:
    """It leaves out an epilogue, which is a small part of a kernel that has a reduction."""
    axes = kernel.all_axes
    variables = [*(each.var for each in (*axes, *kernel.tile_axes))]
    variables += (each.result for each in kernel.reductions)
    names = {variable: f"v{at}" for at, variable in enumerate(variables)}
    operands = {each.elements: _encoding(kernel, each) for each in kernel.operands}

    def text(node: ir.Expr) -> str:
        head, parts = type(node).__name__, []
        match node:
            case ir.Var() if (size := size_of(node)) is not None:
                return f"size{sizes.bounds(size)}{samples([size])}"
            case ir.Var():
                return names[node]
            case tirx.IntImm() | tirx.FloatImm():
                return repr(node.value)
            case ir.TensorLoad():
                head, parts = operands.get(node.source, "load"), node.indices
            case ir.Call():
                head, parts = function_of(node), node.args
            case tirx.Select():
                parts = [node.condition, node.true_value, node.false_value]
            case tirx.Cast():
                parts = [node.value]
            case tirx.Not() | tirx.BitwiseNot():
                parts = [node.a]
            case _:
                parts = [node.a, node.b]
        return f"{head}:{dtype_of(node)}({','.join(map(text, parts))})"

    values = [each.value for each in kernel.reductions] or [kernel.value]
    return " ".join(map(text, (*(as_index(axis.size) for axis in axes), *values)))


def _encoding(kernel: Kernel, operand: Operand) -> str:
    parts: list[object] = [operand.storage and operand.storage.value]
    parts.append(kernel.inputs[operand.position].dtype)
    if (codes := operand.codes) is not None:
        parts += [codes.bits, codes.group, kernel.inputs[codes.scales].dtype, codes.zeros is None]
    return "/".join(map(str, parts))
