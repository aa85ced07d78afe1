"""Reduce a batch norm to a scale and a shift, and move the scale into the convolution before it."""

from collections import Counter

import tvm
from tvm import ir, relax

from flashmem_tvm.ir.calls import live_shape, operator_of, tensor_dtype
from flashmem_tvm.ir.expr import nodes_in
from flashmem_tvm.passes.body import Body, Weights


def FoldBatchNorm(weights: Weights) -> tvm.transform.Pass:
    """Leaves arithmetic on weights for `FoldWeights`."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.FoldBatchNorm")
    def fold(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        old = [binding for block in body.main.body.blocks for binding in block.bindings]
        uses = Counter(used for binding in old for used in nodes_in(binding.value, ir.Var))
        uses.update(nodes_in(body.main.body.body, ir.Var))
        used_once: dict[ir.Var, ir.Expr] = {}
        for variable, value in body:
            if operator_of(value) == "nn.batch_norm" and not value.attrs.training:
                normalised = _batch_norm(body, value, used_once)
                body.replace(variable, ir.Tuple([normalised, value.args[3], value.args[4]]))
                continue
            body.keep(variable, value)
            if uses[variable] == 1:
                used_once[body.current(variable)] = value
        return body.finish()

    return fold


def _batch_norm(body: Body, call: ir.Call, used_once: dict[ir.Var, ir.Expr]) -> ir.Var:
    op, emit = relax.op, body.emit
    x, gamma, beta, mean, variance = call.args
    rank = len(live_shape(x))
    axis = call.attrs.axis % rank

    def along(vector: ir.Expr, dim: int) -> ir.Var:
        return emit(op.reshape(vector, [-1 if each == dim else 1 for each in range(rank)]))

    epsilon = relax.const(call.attrs.epsilon, tensor_dtype(variance))
    scale = emit(op.sqrt(emit(op.add(variance, epsilon))))
    scale = emit(op.divide(gamma if call.attrs.scale else relax.const(1, tensor_dtype(x)), scale))
    shift = emit(op.multiply(mean, scale))
    shift = along(emit(op.subtract(beta, shift) if call.attrs.center else op.negative(shift)), axis)

    producer: ir.Expr = used_once.get(x)
    bias = None
    if operator_of(producer) == "add" and body.weight(producer.args[1]) is not None:
        producer, bias = used_once.get(producer.args[0]), producer.args[1]
    if not _can_take_scale(body, producer, axis):
        return emit(op.add(emit(op.multiply(x, along(scale, axis))), shift))
    if bias is not None:
        shift = emit(op.add(emit(op.multiply(bias, along(scale, axis))), shift))
    data, kernel = producer.args
    kernel = emit(op.multiply(kernel, along(scale, producer.attrs.kernel_layout.index("O"))))
    return emit(op.add(emit(ir.Call(producer.op, [data, kernel], producer.attrs)), shift))


def _can_take_scale(body: Body, producer: ir.Expr, axis: int) -> bool:
    if operator_of(producer) not in ("nn.conv1d", "nn.conv2d", "nn.conv3d"):
        return False
    kernel = body.weight(producer.args[1])
    # Scaling a compressed weight would make it float32 again.
    is_plain = kernel is not None and kernel.codes is None and kernel.dtype == "float32"
    return is_plain and producer.attrs.out_layout.index("C") == axis
