"""TFLite's convolutions and pools, all with channels last."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tvm import relax, te, tirx

from flashmem_tvm.frontends.builder import Builder, reduction_axis
from flashmem_tvm.frontends.operators.convolution import Window, slide, window_attributes
from flashmem_tvm.frontends.operators.movement import pad_with
from flashmem_tvm.frontends.operators.pooling import lowest
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.ir.size_vars import as_dimension
from flashmem_tvm.ir.sizes import equal, is_fixed, maximum

nn = relax.op.nn
_SAME = 0


def _windows(call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    axes = [
        Window(size, taps, call.option(f"Stride{axis}"), call.option(f"Dilation{axis}Factor", 1))
        for size, taps, axis in zip(sizes, kernel, "DHW"[-len(sizes) :], strict=True)
    ]
    if min(min(axis.kernel, axis.stride, axis.dilation) for axis in axes) < 1:
        raise Unsupported("kernel sizes, strides and dilations must be positive")
    return [axis.padded_same() for axis in axes] if call.option("Padding") == _SAME else axes


def _finished(call: Call, x: Tensor, bias: Tensor | None) -> Tensor:
    return call.activated(x if bias is None else call.builder.add(x, bias))


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(call: Call) -> Tensor:
    x, kernel, depthwise = call[0], call[1], call.op != "CONV_2D"
    groups = int(x.shape[3]) // (1 if depthwise else kernel.shape[3])
    x, axes = slide(call.builder, x, 1, _windows(call, x.shape[1:3], kernel.shape[1:3]))
    result = call.builder.apply(
        nn.conv2d,
        x,
        kernel,
        groups=groups,
        data_layout="NHWC",
        kernel_layout="IHWO" if depthwise else "OHWI",
        **window_attributes(axes),
    )
    return _finished(call, result, call.optional(2))


@translates("CONV_3D")
def _conv_3d(call: Call) -> Tensor:
    b, kernel = call.builder, call[1]
    x, axes = slide(b, call[0], 1, _windows(call, call[0].shape[1:4], kernel.shape[:3]))
    layouts = {"data_layout": "NDHWC", "kernel_layout": "DHWIO"}
    result = b.apply(nn.conv3d, x, kernel, **layouts, **window_attributes(axes))
    return _finished(call, result, call.optional(2))


def _transposed_conv(call: Call, x: Tensor, kernel: Tensor, axes: Sequence[Window]) -> Tensor:
    """`axes` are the windows of the convolution that this one is the transpose of."""
    b = call.builder
    reached = [
        (n - 1) * axis.stride + axis.span for n, axis in zip(x.shape[1:], axes, strict=False)
    ]
    extra = [
        axis.before + axis.size + axis.after - n for axis, n in zip(axes, reached, strict=True)
    ]
    if len(axes) == 2 and all(
        is_fixed((axis.before, axis.after, n)) and 0 <= n < axis.stride
        for axis, n in zip(axes, extra, strict=True)
    ):
        return _spread(b, x, kernel, axes, extra)
    bare = [replace(axis, before=0, after=0) for axis in axes]
    result = _spread(b, x, kernel, bare, [0] * len(axes))
    ends = zip(axes, reached, strict=True)
    widths = [(0, 0), *((-axis.before, axis.before + axis.size - n) for axis, n in ends), (0, 0)]
    if not is_fixed((*result.shape, *chain(*widths))):
        return pad_with(b, result, widths, Tensor.from_array(0, "float32"))
    return call.onnx("Pad", result, [*chain(*zip(*widths, strict=True))])


def _spread(
    b: Builder, x: Tensor, kernel: Tensor, axes: Sequence[Window], extra: Sequence[int]
) -> Tensor:
    attributes = {"output_padding": list(extra), **window_attributes(axes)}
    if len(axes) == 2:
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
        return b.apply(nn.conv2d_transpose, x, kernel, **layouts, **attributes)
    operands = b.transpose(x, (0, 4, 1, 2, 3)), b.transpose(kernel, (4, 3, 0, 1, 2))
    return b.transpose(b.apply(nn.conv3d_transpose, *operands, **attributes), (0, 2, 3, 4, 1))


@translates("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transpose_conv(call: Call) -> Tensor:
    taps = call[1].shape[1:3] if call.op == "TRANSPOSE_CONV" else call[1].shape[:3]
    axes = _windows(call, call.required_sizes(0, "output shape")[1:-1], taps)
    for axis, size in zip(axes, call[2].shape[1:-1], strict=True):
        cause = f"an input of size {size} cannot give a result of size {axis.size}"
        call.builder.require(equal(axis.count, size), cause)
    return _finished(call, _transposed_conv(call, call[2], call[1], axes), call.optional(3))


@translates("Convolution2DTransposeBias")
def _mediapipe_transpose_conv(call: Call) -> Tensor:
    """MediaPipe's custom operator, whose options are a C struct in which 1 means "same"."""
    x, kernel = call[0], call[1]
    padding, stride_x, stride_y = struct.unpack_from("<3i", call.record.custom_options)
    axes = []
    for size, taps, stride in zip(
        x.shape[1:3], kernel.shape[1:3], (stride_y, stride_x), strict=True
    ):
        trimmed = maximum(taps - (size - 1) % stride - 1, 0) if padding == 1 else 0
        resized = (size - 1) * stride + taps - trimmed
        axes.append(Window(resized, taps, stride, 1).padded_by(trimmed, extra_after=True))
    return _finished(call, _transposed_conv(call, x, kernel, axes), call[2])


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(call: Call) -> Tensor:
    kernel = call.option("FilterHeight"), call.option("FilterWidth")
    b, x, is_max = call.builder, call[0], call.op == "MAX_POOL_2D"
    axes = _windows(call, x.shape[1:3], kernel)
    if not is_max and x.dtype != "float32":
        return call.activated(_integer_average(b, x, axes))

    def pooled(values: Tensor) -> Tensor:
        values, bare = slide(b, values, 1, axes, lowest(x.dtype) if is_max else 0)
        operator = nn.max_pool2d if is_max else nn.avg_pool2d
        return b.apply(operator, values, pool_size=kernel, layout="NHWC", **window_attributes(bare))

    result = pooled(b.multiply(x, x) if call.op == "L2_POOL_2D" else x)
    if not is_max and not all(is_fixed((axis.before, axis.after)) for axis in axes):
        # The padding is now part of the tensor, and must not count.
        result = b.divide(result, pooled(b.full((1, *x.shape[1:3], 1), 1, x.dtype)))
    return call.activated(b.apply(relax.op.sqrt, result) if call.op == "L2_POOL_2D" else result)


def _integer_average(b: Builder, x: Tensor, axes: Sequence[Window]) -> Tensor:
    """Exact, with a tie going away from the code 0."""
    for axis in axes:
        axis.require_room(b)
    widths = [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)]
    padded = pad_with(b, b.cast(x, "int32"), widths, Tensor.from_array(0, "int32"))
    shape = (x.shape[0], *(axis.count for axis in axes), x.shape[3])

    def total(index: Any, data: Any) -> Any:
        taps = [reduction_axis(axis.kernel) for axis in axes]
        at = (i * axis.stride + k.var for i, axis, k in zip(index[1:3], axes, taps, strict=True))
        return te.sum(data(index[0], *at, index[3]), axis=taps)

    def inside(at: Any, axis: Window) -> Any:
        start = at * axis.stride - as_dimension(axis.before)
        count = tirx.min(start + axis.kernel, as_dimension(axis.size)) - tirx.max(start, 0)
        return count.astype("int32")

    def mean(index: Any, totals: Any) -> Any:
        count, value = inside(index[1], axes[0]) * inside(index[2], axes[1]), totals(*index)
        half = tirx.truncdiv(count, 2)
        return tirx.truncdiv(value + tirx.Select(value > 0, half, -half), count)

    return b.cast(b.compute("mean", shape, mean, b.compute("total", shape, total, padded)), x.dtype)


@translates("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(call: Call) -> Tensor:
    """ONNX's has the channels second, and divides alpha by the size."""
    b, x, size = call.builder, call[0], 2 * call.option("Radius") + 1
    result = call.onnx(
        "LRN",
        b.transpose(x, (0, 3, 1, 2)),
        size=size,
        alpha=call.option("Alpha", 0.0) * size,
        beta=call.option("Beta", 0.0),
        bias=call.option("Bias", 0.0),
    )
    return b.transpose(result, (0, 2, 3, 1))


@translates("DEPTH_TO_SPACE")
def _depth_to_space(call: Call) -> Tensor:
    b, block, (n, h, w, _) = call.builder, call.option("BlockSize"), call[0].shape
    x = b.transpose(b.reshape(call[0], (n, h, w, block, block, -1)), (0, 1, 3, 2, 4, 5))
    return b.reshape(x, (n, h * block, w * block, -1))


@translates("SPACE_TO_DEPTH")
def _space_to_depth(call: Call) -> Tensor:
    b, block, (n, h, w, c) = call.builder, call.option("BlockSize"), call[0].shape
    x = b.reshape(call[0], (n, h // block, block, w // block, block, c))
    return b.reshape(b.transpose(x, (0, 1, 3, 2, 4, 5)), (n, h // block, w // block, -1))
