"""Store large intermediate tensors as float16, which halves the arena. Sums stay float32."""

import dataclasses
import math

import tvm
from tvm import ir, tirx

from flashmem_tvm.ir.arithmetic import rounding
from flashmem_tvm.ir.calls import control_operands, tensor_dtype, tensor_shape
from flashmem_tvm.ir.expr import cast, loads_in, new_buffer, shape_of
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.passes.body import Body, Weights

# Smaller tensors do not decide the arena's size, so they keep their precision.
_MIN_ELEMENTS = 1 << 16
_MIN_MULTIPLIED_ELEMENTS = 1 << 12
_LARGEST = 65504.0


def HalveActivations(weights: Weights, for_arithmetic: bool = False) -> tvm.transform.Pass:
    """Takes a module whose weights are cut. Values beyond float16's range stop at its ends.

    That keeps a masked attention score finite, and so a fully masked row from becoming NaN.
    `for_arithmetic` takes small tensors too, so that a matmul need not round what it loads.
    """
    least = _MIN_MULTIPLIED_ELEMENTS if for_arithmetic else _MIN_ELEMENTS

    @tvm.transform.module_pass(opt_level=0, name="flashmem.HalveActivations")
    def halve(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        halved, body = _halved(Body(module, weights), least), Body(module, weights)
        functions: dict[tuple[ir.GlobalVar, tuple[str, ...], bool], ir.GlobalVar] = {}
        for variable, value in body:
            if (call := body.kernel_call(value)) is None:
                body.keep(variable, value)
                continue
            key = (call.function, tuple(map(tensor_dtype, call.inputs)), variable in halved)
            if key not in functions:
                kernel = _with_half_output(call.kernel) if variable in halved else call.kernel
                for position, dtype in enumerate(key[1]):
                    kernel = kernel.with_input_type(position, dtype)
                functions[key] = body.add_kernel(kernel, f"{call.function.name_hint}_half")
            launch = body.emit_launch(functions[key], call.inputs, call.tile, call.previous)
            body.replace(variable, launch)
        return body.finish()

    return halve


def _halved(body: Body, least_elements: int) -> set[ir.Var]:
    """The results to store as float16. The tiles of one result go together."""
    firsts: dict[ir.Var, ir.Var] = {}
    handed_on: list[ir.Expr] = []
    for variable, value in body:
        handed_on += control_operands(value)
        if (call := body.kernel_call(value)) is not None:
            firsts[variable] = variable if call.previous is None else firsts[call.previous]
    returned = {firsts.get(output) for output in (*body.outputs(), *handed_on)}
    return {
        variable
        for variable, first in firsts.items()
        if first not in returned
        and tensor_dtype(variable) == "float32"
        and math.prod(tensor_shape(variable)) >= least_elements
    }


def _with_half_output(kernel: Kernel) -> Kernel:
    old, value = kernel.output, kernel.value
    if not any(at.source.same_as(old) for at in loads_in(value)):
        new = new_buffer(old.name, shape_of(old), "float16")
        return dataclasses.replace(kernel, output=new, value=cast(_clamped(value), "float16"))
    # The reduction is cut, and the output holds its sums until the last tile, so it stays float32.
    # The result is rounded all the same, so that the size of a page does not change it.
    finished = rounding(_clamped(value.false_value), "float16")
    return dataclasses.replace(
        kernel, value=tirx.Select(value.condition, value.true_value, finished)
    )


def _clamped(value: ir.Expr) -> ir.Expr:
    low, high = (tirx.const(end, "float32") for end in (-_LARGEST, _LARGEST))
    return tirx.Min(tirx.Max(value, low), high)
