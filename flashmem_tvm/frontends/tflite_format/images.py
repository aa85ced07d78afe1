"""TFLite's convolutions, pools and resizes, all with channels last."""

import struct
from collections.abc import Sequence

from tvm import relax

from flashmem_tvm.frontends.operators.convolution import Window, slide, window_attributes
from flashmem_tvm.frontends.operators.pooling import lowest
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.ir.sizes import is_fixed

nn = relax.op.nn
_SAME = 0


def _windows(call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    axes = [
        Window(size, taps, call.option(f"Stride{axis}"), call.option(f"Dilation{axis}Factor", 1))
        for size, taps, axis in zip(sizes, kernel, "HW", strict=True)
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


def _transposed_conv(call: Call, x: Tensor, kernel: Tensor, axes: Sequence[Window]) -> Tensor:
    """`axes` are the windows of the convolution that this one is the transpose of."""
    reached = [
        (size - 1) * axis.stride + axis.span - axis.before - axis.after
        for size, axis in zip(x.shape[1:3], axes, strict=True)
    ]
    return call.builder.apply(
        nn.conv2d_transpose,
        x,
        kernel,
        output_padding=[int(axis.size - size) for axis, size in zip(axes, reached, strict=True)],
        data_layout="NHWC",
        kernel_layout="OHWI",
        **window_attributes(axes),
    )


@translates("TRANSPOSE_CONV")
def _transpose_conv(call: Call) -> Tensor:
    axes = _windows(call, call.required_sizes(0, "output shape")[1:3], call[1].shape[1:3])
    return _finished(call, _transposed_conv(call, call[2], call[1], axes), call.optional(3))


@translates("Convolution2DTransposeBias")
def _mediapipe_transpose_conv(call: Call) -> Tensor:
    """MediaPipe's custom operator, whose options are a C struct in which 1 means "same"."""
    x, kernel = call[0], call[1]
    padding, stride_x, stride_y = struct.unpack_from("<3i", call.custom_options)
    axes = []
    for size, taps, stride in zip(
        x.shape[1:3], kernel.shape[1:3], (stride_y, stride_x), strict=True
    ):
        trimmed = max(taps - (size - 1) % stride - 1, 0) if padding == 1 else 0
        resized = (size - 1) * stride + taps - trimmed
        axes.append(Window(resized, taps, stride, 1).padded_by(trimmed, extra_after=True))
    return _finished(call, _transposed_conv(call, x, kernel, axes), call[2])


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(call: Call) -> Tensor:
    kernel = call.option("FilterHeight"), call.option("FilterWidth")
    b, x, is_max = call.builder, call[0], call.op == "MAX_POOL_2D"
    axes = _windows(call, x.shape[1:3], kernel)

    def pooled(values: Tensor) -> Tensor:
        values, bare = slide(b, values, 1, axes, lowest(x.dtype) if is_max else 0)
        operator = nn.max_pool2d if is_max else nn.avg_pool2d
        return b.apply(operator, values, pool_size=kernel, layout="NHWC", **window_attributes(bare))

    if is_max or all(is_fixed((axis.before, axis.after)) for axis in axes):
        return call.activated(pooled(x))
    # The padding is now part of the tensor, and must not count.
    return call.activated(b.divide(pooled(x), pooled(b.full((1, *x.shape[1:3], 1), 1, x.dtype))))


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(call: Call) -> Tensor:
    linear, transform, rounding = call.op == "RESIZE_BILINEAR", "asymmetric", "floor"
    if call.option("AlignCorners"):
        transform, rounding = "align_corners", "round_prefer_ceil"
    elif call.option("HalfPixelCenters"):
        transform = "half_pixel" if linear else "tf_half_pixel_for_nn"
    return call.onnx(
        "Resize",
        *(call[0], None, None, call.required_sizes(1, "size")),
        axes=[1, 2],
        mode="linear" if linear else "nearest",
        coordinate_transformation_mode=transform,
        nearest_mode=rounding,
    )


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
