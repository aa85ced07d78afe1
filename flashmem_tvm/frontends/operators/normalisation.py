"""Softmax and the normalisations."""

import math
from collections.abc import Sequence

from tvm import relax

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.movement import pad_with
from flashmem_tvm.frontends.operators.node import Node, along, converts, from_front
from flashmem_tvm.frontends.operators.reduction import arg_extreme
from flashmem_tvm.frontends.tensor import Tensor, Unsupported

op = relax.op


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Tensor:
    b, x, axis = node.builder, node[0], node.axis()
    if node.opset < 13:
        # These opsets normalise over `axis` and every later axis together.
        x = b.reshape(x, (*x.shape[:axis], -1))
    if node.op == "Hardmax":
        steps = b.reshape(b.arange(x.shape[axis]), along(axis, x.rank))
        result = b.cast(b.apply(op.equal, arg_extreme(b, x, axis, largest=True), steps), x.dtype)
    else:
        result = b.apply(op.nn.softmax if node.op == "Softmax" else op.nn.log_softmax, x, axis=axis)
    return b.reshape(result, node[0].shape)


def _mean(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.apply(op.mean, x, axis=list(axes), keepdims=True)


def _moments(b: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = _mean(b, x, axes)
    centred = b.subtract(x, mean)
    return mean, _mean(b, b.multiply(centred, centred), axes)


def layer_norm(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float
) -> Tensor:
    shape = x.shape[axis:]
    bias = bias or b.full(shape, 0, "float32")
    attributes = {"axes": list(range(axis, x.rank)), "epsilon": epsilon}
    if scale.shape == bias.shape == shape:
        return b.apply(op.nn.layer_norm, x, scale, bias, **attributes)
    plain = b.apply(
        op.nn.layer_norm, x, b.full(shape, 1, "float32"), b.full(shape, 0, "float32"), **attributes
    )
    return b.add(b.multiply(plain, scale), bias)


def rms_norm(b: Builder, x: Tensor, scale: Tensor, axis: int, epsilon: float) -> Tensor:
    if axis == 0:
        # Relax's operator needs an axis that it does not reduce.
        return b.reshape(rms_norm(b, b.reshape(x, (1, *x.shape)), scale, 1, epsilon), x.shape)
    attributes = {"axes": list(range(axis, x.rank)), "epsilon": epsilon}
    if scale.shape == x.shape[axis:]:
        return b.apply(op.nn.rms_norm, x, scale, **attributes)
    return b.multiply(
        b.apply(op.nn.rms_norm, x, b.full(x.shape[axis:], 1, "float32"), **attributes), scale
    )


@converts("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    # onnxruntime also writes this operator into models of opsets that have no defaults for it.
    b, x, epsilon = node.builder, node[0], node.attrs.get("epsilon", 1e-5)
    axis = from_front(node.attrs.get("axis", -1), x.rank)
    result = layer_norm(b, x, node[1], node.optional(2), axis, epsilon)
    if node.output_count == 1:
        return [result]
    mean, variance = _moments(b, x, range(axis, x.rank))
    return [result, mean, b.apply(op.rsqrt, b.add(variance, epsilon))]


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    return rms_norm(node.builder, node[0], node[1], node.axis(), node.attrs["epsilon"])


@converts("BatchNormalization")
def _batch_norm(node: Node) -> list[Tensor]:
    b, (x, scale, bias, mean, variance) = node.builder, node.tensors
    node.choice("spatial", 1)
    if x.rank == 1:
        x = b.reshape(x, (-1, 1))
    x, running = b.fit(x, {1: scale.size}), []
    if node.attrs.get("training_mode"):
        momentum, old = node.attrs["momentum"], (mean, variance)
        moments = _moments(b, x, [0, *range(2, x.rank)])
        mean, variance = (b.reshape(moment, (-1,)) for moment in moments)
        running = [
            b.add(b.multiply(before, momentum), b.multiply(now, 1 - momentum))
            for before, now in zip(old, (mean, variance), strict=True)
        ]
    operands = [b.expr(operand) for operand in (x, scale, bias, mean, variance)]
    results = op.nn.batch_norm(*operands, axis=1, epsilon=node.attrs["epsilon"], training=False)
    return [b.reshape(b.emit(relax.TupleGetItem(results, 0)), node[0].shape), *running]


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    return node.builder.apply(
        op.nn.instance_norm,
        node.builder.fit(node[0], {1: node[1].size}),
        *node.tensors[1:],
        channel_axis=1,
        axes=list(range(2, node[0].rank)),
        epsilon=node.attrs["epsilon"],
    )


@converts("GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    b, x, groups = node.builder, node[0], node.attrs["num_groups"]
    channels = x.shape[1]
    # Opset 18 has one scale and bias for each group, and later opsets one for each channel.
    scale, bias = (
        b.reshape(b.broadcast(b.reshape(t, (-1, 1)), (t.size, channels // t.size)), (channels,))
        for t in (node[1], node[2])
    )
    spatial = x if x.rank > 2 else b.reshape(x, (*x.shape, 1))
    result = b.apply(
        op.nn.group_norm,
        spatial,
        scale,
        bias,
        num_groups=groups,
        channel_axis=1,
        axes=list(range(2, spatial.rank)),
        epsilon=node.attrs["epsilon"],
    )
    return b.reshape(result, x.shape)


@converts("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    b, x, euclidean = node.builder, node[0], node.choice("p", 2, 1) == 2
    sizes = b.multiply(x, x) if euclidean else b.apply(op.abs, x)
    norm = b.apply(op.sum, sizes, axis=[node.axis()], keepdims=True)
    norm = b.apply(op.sqrt, norm) if euclidean else norm
    return b.apply(op.where, b.apply(op.equal, norm, 0), 0, b.divide(x, norm))


@converts("LRN")
def _local_response_norm(node: Node) -> Tensor:
    b, x, size = node.builder, node[0], node.attrs["size"]
    if size < 1:
        raise Unsupported(f"size={size} is not positive")
    squares = b.reshape(b.multiply(x, x), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    widths = [(0, 0), (0, 0), ((size - 1) // 2, size // 2), (0, 0)]
    padded = pad_with(b, squares, widths, Tensor.from_array(0, "float32"))
    mean = b.reshape(b.apply(op.nn.avg_pool2d, padded, pool_size=(size, 1)), x.shape)
    energy = b.add(b.multiply(mean, node.attrs["alpha"]), node.attrs["bias"])
    return b.divide(x, b.apply(op.power, energy, node.attrs["beta"]))
