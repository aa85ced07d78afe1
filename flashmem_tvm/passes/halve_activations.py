"""Store large intermediate tensors as float16, which halves the arena. Sums stay float32."""

import dataclasses
import math

import tvm
from tvm import ir, tirx

from flashmem_tvm.ir.calls import control_operands, tensor_dtype, tensor_shape
from flashmem_tvm.ir.expr import cast, load, map_loads, new_buffer, shape_of
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.passes.body import Body, Weights

# Smaller tensors do not decide the arena's size, so they keep their precision.
_MIN_ELEMENTS = 1 << 16
_LARGEST = 65504.0


def HalveActivations(weights: Weights) -> tvm.transform.Pass:
    """Takes a module whose weights are cut. Values beyond float16's range stop at its ends.

    That keeps a masked attention score finite, and so a fully masked row from becoming NaN.
    """

    @tvm.transform.module_pass(opt_level=0, name="flashmem.HalveActivations")
    def halve(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        halved, body = _halved(Body(module, weights)), Body(module, weights)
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


def _halved(body: Body) -> set[ir.Var]:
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
        and math.prod(tensor_shape(variable)) >= _MIN_ELEMENTS
    }


def _with_half_output(kernel: Kernel) -> Kernel:
    old = kernel.output
    new = new_buffer(old.name, shape_of(old), "float16")

    def sums_so_far(at: ir.TensorLoad) -> ir.Expr:
        return cast(load(new, at.indices), "float32") if at.source.same_as(old) else at

    low, high = (tirx.const(end, "float32") for end in (-_LARGEST, _LARGEST))
    value = tirx.Min(tirx.Max(map_loads(kernel.value, sums_so_far), low), high)
    return dataclasses.replace(kernel, output=new, value=cast(value, "float16"))
