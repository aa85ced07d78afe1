"""Copy each state's next value over its old one, as soon as nothing needs the old one."""

from collections import defaultdict

import tvm
from tvm import ir

from flashmem_tvm.ir.calls import tensor_dtype, tensor_shape
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.copies import copy_kernel


def StoreState(weights: Weights) -> tvm.transform.Pass:
    """Takes a fused module. The outputs that were next values become in-place writes to state."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.StoreState")
    def store_state(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        if not body.state_count:
            return module
        due, stored = _stores(Body(module, weights)), {}
        for position, (variable, value) in enumerate(body):
            body.keep(variable, value)
            for state, next_value in due[position]:
                function = body.add_kernel(_copy(state), "store_state")
                stored[state] = body.emit_launch(function, [body.current(next_value)], (), state)
        outputs = body.outputs()
        outputs[body.next_states()] = [stored[each] for each in body.inputs[-body.state_count :]]
        return body.finish(outputs)

    return store_state


def _stores(body: Body) -> dict[int, list[tuple[ir.Var, ir.Var]]]:
    """By binding, the states that can be given their next value after it."""
    made: dict[ir.Var, int] = {}
    read: dict[ir.Var, int] = {}
    for position, (variable, value) in enumerate(body):
        made[variable] = position
        read |= dict.fromkeys(body.reads(value), position)
    due = defaultdict(list)
    states, next_values = body.inputs[-body.state_count :], body.outputs()[body.next_states()]
    for state, next_value in zip(states, next_values, strict=True):
        due[max(made[next_value], read.get(state, 0))].append((state, next_value))
    return due


def _copy(state: ir.Var) -> Kernel:
    (size,) = tensor_shape(state)
    return copy_kernel(size, size, tensor_dtype(state), size)
