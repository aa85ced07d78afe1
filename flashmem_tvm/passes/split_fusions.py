"""Adaptive fusion's pass: take the epilogue off chosen contractions, as a kernel of its own.

An elementwise kernel bears far more load than the matmul that it was fused with. The bias stays
with the matmul, and softmax and norms are never split.
"""

import dataclasses
import math
from collections.abc import Collection

import tvm
from tvm import ir, tirx

from flashmem_tvm.ir.expr import (
    load,
    loads_in,
    new_buffer,
    nodes_in,
    replaced,
    shape_of,
    variables_in,
    volume,
)
from flashmem_tvm.ir.kernel import Kernel, Kind
from flashmem_tvm.passes.body import Body, KernelCall, Weights

# What one call, such as erf or exp, costs in plain operations.
_CALL_OPERATIONS = 16


def SplitFusions(weights: Weights, names: Collection[str]) -> tvm.transform.Pass:
    """Takes a fused module, and splits the contractions with the weights that have these names."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.SplitFusions")
    def split_fusions(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not names:
            return module
        body = Body(module, weights)
        for variable, value in body:
            call = body.kernel_call(value)
            parts = split(call.kernel) if call and weight_name(call, weights) in names else None
            if call is None or parts is None:
                body.keep(variable, value)
                continue
            operands = dict(zip(call.kernel.inputs, call.inputs, strict=True))
            name = call.function.name_hint.rstrip("0123456789")
            for part, suffix in zip(parts, ("sums", "epilogue"), strict=True):
                function = body.add_kernel(part, f"{name}_{suffix}")
                inputs = [operands[each] for each in part.inputs]
                operands[part.output] = body.emit_launch(function, inputs)
            body.replace(variable, operands[call.kernel.output])
        return body.finish()

    return split_fusions


def weight_name(call: KernelCall, weights: Weights) -> str | None:
    """The model's name for the weight that a contraction multiplies by."""
    position = call.kernel.tiled_input
    return None if position is None else weights[call.inputs[position].name].name


def epilogue_flops(kernel: Kernel) -> int:
    """The arithmetic on each result, which `Kernel.flops` counts as one operation.

    Where tiles cut the reduction, only the last finishes a result, so this is the mean of them.
    """
    operations = nodes_in(kernel.value, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, ir.Call))
    floats = [each for each in operations if str(each.ty.dtype) == "float32"]
    count = sum(_CALL_OPERATIONS if isinstance(each, ir.Call) else 1 for each in floats)
    parts = math.prod(axis.extent for axis in kernel.tile_axes if axis.var.name == "tile_k")
    return count * volume(kernel.axes) // parts


def split(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """The sums with their bias, and the rest. None if there is no rest."""
    result = kernel.reductions[0].result
    sums = new_buffer("sums", shape_of(kernel.output), "float32")
    biased = (
        each
        for each in nodes_in(kernel.value, tirx.Add)
        for total, bias in ((each.a, each.b), (each.b, each.a))
        if total.same_as(result)
        and isinstance(bias, ir.TensorLoad)
        and kernel.m.var not in variables_in(bias)
    )

    def rest_after(head: ir.Expr) -> ir.Expr:
        return replaced(kernel.value, head, load(sums, [kernel.index]))

    head = next((each for each in biased if result not in variables_in(rest_after(each))), result)
    if isinstance(rest := rest_after(head), ir.TensorLoad):
        return None

    def inputs_of(*expressions: ir.Expr) -> tuple[ir.Var, ...]:
        read = {at.source for each in expressions for at in loads_in(each)}
        return tuple(each for each in (*kernel.inputs, sums) if each in read)

    inputs = inputs_of(head, kernel.reductions[0].value)
    return (
        dataclasses.replace(kernel, inputs=inputs, output=sums, value=head),
        dataclasses.replace(
            kernel, inputs=inputs_of(rest), reductions=(), value=rest, kind=Kind.POINTWISE
        ),
    )
