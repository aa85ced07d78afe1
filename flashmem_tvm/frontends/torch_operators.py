"""The PyTorch operators that its exporter lowers with another meaning, or not at all.

Each function is traced by the exporter in place of its own. Importing this needs PyTorch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset18
from onnxscript.function_libs.torch_lib.ops import core
from onnxscript.function_libs.torch_lib.ops import nn as stock

aten = torch.ops.aten
op: Any = opset18
# By `torch.onnx.export`'s `custom_translation_table`.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
# Up to this height plus width, PyTorch's nearest resize of an image takes a kernel of its own.
_SMALL_IMAGE = 128


def _translates(*overloads: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        TRANSLATIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def _constant(value: Any, dtype: Any = np.float32) -> Any:
    return op.Constant(value=ir.tensor(np.array(value, dtype)))


@_translates(aten.scaled_dot_product_attention.default)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query whose keys are all masked gives zeros."""
    rank = len(key.shape)
    if attn_mask is None and rank == 4 and (scale is None or scale > 0):
        return stock.aten_scaled_dot_product_attention(
            query, key, value, None, dropout_p, is_causal, scale, enable_gqa
        )
    if dropout_p:
        raise ValueError("attention with dropout is random; pass dropout_p=0")
    if enable_gqa:
        key, value = (_with_heads(x, query.shape[-3]) for x in (key, value))
    if scale is None:
        width = op.Cast(op.Shape(query, start=-1), to=ir.DataType.FLOAT)
        factor = op.Reciprocal(op.Sqrt(width))
    else:
        factor = _constant(scale)
    keys = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.Mul(op.MatMul(query, keys), factor)
    seen = attn_mask
    if is_causal:
        shape = op.Concat(*(op.Shape(x, start=-2, end=-1) for x in (query, key)), axis=0)
        seen = op.Trilu(op.Expand(_constant(True, bool), shape), upper=0)
    elif attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if is_causal or attn_mask.dtype == ir.DataType.BOOL:
        bias = op.Where(seen, _constant(0), _constant(np.finfo(np.float32).min))
    else:
        bias, seen = attn_mask, op.Not(op.Equal(attn_mask, _constant(-np.inf)))
    weights = op.Softmax(op.Add(scores, bias), axis=-1)
    return op.MatMul(op.Where(seen, weights, _constant(0)), value)


def _with_heads(x: Any, heads: int) -> Any:
    if heads == x.shape[-3]:
        return x
    spread = op.Expand(op.Unsqueeze(x, [-3]), [heads // x.shape[-3], 1, 1])
    front, back = op.Shape(x, end=-3), op.Shape(x, start=-2)
    return op.Reshape(spread, op.Concat(front, _constant([heads], np.int64), back, axis=0))


@_translates(aten.sign.default)
def _sign(x: Any) -> Any:
    """That of NaN is 0."""
    above, below = (op.CastLike(test(x, 0), x) for test in (op.Greater, op.Less))
    return op.Sub(above, below)


@_translates(aten.signbit.default, torch.ops.prims.signbit.default)
def _signbit(x: Any) -> Any:
    x, zero = op.Cast(x, to=ir.DataType.FLOAT), _constant(0)
    return op.Or(op.Less(x, zero), op.Less(op.Reciprocal(x), zero))


@_translates(aten.atan2.default)
def _atan2(y: Any, x: Any) -> Any:
    """On the negative axis, the angle has the sign of the zero."""
    is_diagonal = op.Equal(op.Abs(y), op.Abs(x))  # as are 0 / 0 and inf / inf
    angle = op.Atan(op.Where(is_diagonal, op.Mul(op.Sign(y), op.Sign(x)), op.Div(y, x)))
    turn = op.Where(_signbit(y), _constant(-np.pi), _constant(np.pi))
    return op.Where(_signbit(x), op.Add(angle, turn), angle)


@_translates(aten.sort.stable)
def _stable_sort(
    x: Any, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> Any:
    """TopK puts equal elements in their order."""
    return op.TopK(x, op.Gather(op.Shape(x), [dim]), axis=dim, largest=descending)


@_translates(aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Any, dim: int | Sequence[int]) -> Any:
    """An axis whose size is not 1 stays."""
    axes = [at for at in np.ravel(dim).tolist() if len(x.shape) and x.shape[at] == 1]
    return op.Squeeze(x, axes) if axes else op.Identity(x)


@_translates(aten.conv3d.default)
def _convolution(x: Any, weight: Any, bias: Any = None, *window: Any, **named: Any) -> Any:
    """The exporter's own stand-in for an absent bias has the wrong shape."""
    bias = _constant(np.zeros(weight.shape[0])) if bias is None else bias
    return core.aten_conv3d(x, weight, bias, *window, **named)


@_translates(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True
) -> Any:
    """ONNX has no mean among its reductions."""
    if reduce != "mean":
        return core.aten_scatter_reduce(x, dim, index, src, reduce, include_self)
    if not x.dtype.is_floating_point():
        raise ValueError("scatter_reduce takes the mean only of floats")
    total = core.aten_scatter_reduce(x, dim, index, src, "sum", include_self)
    start = op.Expand(_constant(include_self), op.Shape(x))
    ones = op.Expand(_constant(1), op.Shape(index))
    count = op.ScatterElements(start, index, ones, axis=dim, reduction="add")
    return op.Div(total, op.Max(count, _constant(1)))


def _average_pool(
    rank: int,
    x: Any,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    pool = getattr(stock, f"aten_avg_pool{rank}d")
    kernel, steps, pads = (
        np.broadcast_to(each, rank).tolist()
        for each in (kernel_size, stride or kernel_size, padding)
    )
    if divisor_override is None:
        return pool(x, kernel, steps, pads, ceil_mode, count_include_pad)
    # With every window whole, the sum is a fixed multiple of the mean.
    extra = [step - 1 if ceil_mode else 0 for step in steps]
    after = np.minimum(np.add(pads, extra), np.subtract(kernel, 1)).tolist()
    front = [0] * (len(x.shape) - rank)
    padded = op.Pad(x, [*front, *pads, *front, *after])
    padded.type, padded.shape = x.type, ir.Shape([None] * len(x.shape))
    mean = pool(padded, kernel, steps, [0] * rank, False, True)
    return op.Mul(mean, _constant(math.prod(kernel) / divisor_override))


TRANSLATIONS[aten.avg_pool2d.default] = lambda *a, **k: _average_pool(2, *a, **k)
TRANSLATIONS[aten.avg_pool3d.default] = lambda *a, **k: _average_pool(3, *a, **k)


def _resize(
    attributes: dict[str, Any],
    x: Any,
    size: Sequence[Any] | None,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> Any:
    """Our Resize takes float64 scales, and takes sizes beside them, as ONNX's does not."""
    old, mode = list(x.shape)[2:], attributes["mode"]
    if align_corners and not attributes.get("antialias"):
        attributes = attributes | {"coordinate_transformation_mode": "align_corners"}
    if all(isinstance(each, int) for each in (*old, *(size or ()))):
        size = size or [math.floor(n * scale) for n, scale in zip(old, scales or (), strict=True)]
        ratios = [new / n for new, n in zip(size, old, strict=True)]
        # Some kernels disregard the scale where a size stays as it is, or doubles.
        exact = [1] if mode == "linear" or attributes.get("antialias") else []
        if attributes["coordinate_transformation_mode"] == "torch_nearest":
            exact = [1, 2] if len(size) == 2 and sum(size) <= _SMALL_IMAGE else []
        if align_corners and attributes.get("antialias"):
            pairs = zip(size, old, strict=True)
            scales = [(new - 1) / (n - 1) if min(new, n) > 1 else math.inf for new, n in pairs]
        elif align_corners:
            scales = None
        scales = [r if r in exact else s for r, s in zip(ratios, scales or ratios, strict=True)]
    sizes = size and op.Concat(op.Shape(x, end=2), op.Cast(size, to=ir.DataType.INT64), axis=0)
    return op.Resize(x, None, scales and _constant([1, 1, *scales], float), sizes, **attributes)


def _add_resize(name: str, mode: str, transform: str = "half_pixel", **attributes: Any) -> None:
    attributes |= {"mode": mode, "coordinate_transformation_mode": transform}
    resize = functools.partial(_resize, attributes | {"nearest_mode": "floor"})

    def nearest(x: Any, size: Any, scales: Any) -> Any:
        return resize(x, size, False, scales)

    def smooth(x: Any, size: Any, align_corners: bool, scales: Any) -> Any:
        return resize(x, size, align_corners, scales)

    def nearest_by_axis(x: Any, size: Any, *scales: Any) -> Any:
        return smooth_by_axis(x, size, False, *scales)

    def smooth_by_axis(x: Any, size: Any, align_corners: bool, *scales: Any) -> Any:
        return resize(x, size, align_corners, scales if scales and all(scales) else None)

    packet, is_nearest = getattr(aten, name), mode == "nearest"
    TRANSLATIONS[packet.vec] = nearest if is_nearest else smooth
    TRANSLATIONS[packet.default] = nearest_by_axis if is_nearest else smooth_by_axis


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _add_resize(f"upsample_nearest{_rank}d", "nearest", "torch_nearest")
    _add_resize(f"_upsample_nearest_exact{_rank}d", "nearest", "torch_nearest_exact")
    _add_resize(f"upsample_{_linear}{_rank}d", "linear")
_add_resize("upsample_bicubic2d", "cubic")
_add_resize("_upsample_bilinear2d_aa", "linear", antialias=1, exclude_outside=1)
_add_resize("_upsample_bicubic2d_aa", "cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
