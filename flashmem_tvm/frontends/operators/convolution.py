"""Convolutions, and the window arithmetic that pooling shares with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.movement import pad_with
from flashmem_tvm.frontends.operators.node import Node, along, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent, Size, is_fixed, less, maximum

nn = relax.op.nn


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis of `size` elements."""

    size: Any  # a number or a `Size`, like the two pads
    kernel: int
    stride: int
    dilation: int
    before: Any = 0
    after: Any = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Extent:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    def require_room(self, b: Builder) -> None:
        b.require(less(0, self.count), f"the size {self.size} is too small for its window")

    def padded_same(self, extra_after: bool = True) -> "Window":
        """Padded so that there is one result for every `stride` elements."""
        total = maximum((self.size - 1) // self.stride * self.stride + self.span - self.size, 0)
        padded = self.padded_by(total, extra_after)
        if not isinstance(total, Size):
            return padded
        # The far end may then be negative, which drops what no window reaches.
        covered = (self.size - 1) // self.stride * self.stride + self.span
        return replace(padded, after=covered - self.size - padded.before)

    def padded_by(self, total: Extent, extra_after: bool) -> "Window":
        before = total // 2 if extra_after else total - total // 2
        return Window(self.size, self.kernel, self.stride, self.dilation, before, total - before)


def explicit_windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    rank = len(kernel)
    strides, dilations = (node.attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attrs.get("pads") or [0] * 2 * rank
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Unsupported(
            "kernel sizes, strides and dilations must be positive, and pads not negative"
        )
    columns = zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*column) for column in columns]


def windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    """The windows that the attributes of a convolution or pooling describe."""
    mode = _auto_pad(node)
    explicit = explicit_windows(node, sizes, kernel)
    if mode == "NOTSET":
        return explicit
    if mode == "VALID":
        return [window.padded_by(0, True) for window in explicit]
    return [window.padded_same(mode == "SAME_UPPER") for window in explicit]


def window_attributes(axes: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "strides": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [axis.before for axis in axes] + [axis.after for axis in axes],
    }


def slide(
    b: Builder, x: Tensor, first_axis: int, axes: Sequence[Window], filler: float = 0
) -> tuple[Tensor, list[Window]]:
    """`x` and its windows, with padding of a fixed width. Other padding is added to `x`."""
    for axis in axes:
        if isinstance(axis.size, Size):
            axis.require_room(b)
    if all(is_fixed((axis.before, axis.after)) for axis in axes):
        return x, list(axes)
    # Exactly what the windows cover, so that the result's size is the plain `count`.
    covered = [(axis.count - 1) * axis.stride + axis.span for axis in axes]
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * x.rank
    for at, (axis, size) in enumerate(zip(axes, covered, strict=True), first_axis):
        widths[at] = axis.before, size - axis.before - axis.size
    bare = [Window(n, a.kernel, a.stride, a.dilation) for a, n in zip(axes, covered, strict=True)]
    return pad_with(b, x, widths, Tensor.from_array(filler, x.dtype)), bare


def _auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def _spatial_rank(x: Tensor) -> int:
    if x.rank not in (3, 4, 5):
        raise Unsupported(f"{x.rank - 2} spatial axes are not supported, only 1 to 3")
    return x.rank - 2


def convolve(node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    operator = (nn.conv1d, nn.conv2d, nn.conv3d)[_spatial_rank(x) - 1]
    b, groups = node.builder, node.attrs["group"]
    x = b.fit(x, {1: kernel.shape[1] * groups})
    x, axes = slide(b, x, 2, windows(node, x.shape[2:], kernel.shape[2:]))
    return b.apply(operator, x, kernel, groups=groups, **window_attributes(axes))


def channels_first(b: Builder, x: Tensor) -> Tensor:
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def channels_last(b: Builder, x: Tensor) -> Tensor:
    return b.transpose(x, (0, *range(2, x.rank), 1))


def add_bias(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    b = node.builder
    return x if bias is None else b.add(x, b.reshape(bias, along(1, x.rank)))


@converts("Conv")
def _conv(node: Node) -> Tensor:
    return add_bias(node, convolve(node, node[0], node[1]), node.optional(2))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    b, x, kernel = node.builder, node[0], node[1]
    x = b.fit(x, {1: kernel.shape[0]})
    rank, mode = _spatial_rank(x), _auto_pad(node)
    axes = explicit_windows(node, x.shape[2:], kernel.shape[2:])
    extra = node.attrs.get("output_padding") or [0] * rank
    wanted = node.attrs.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [axis.size * axis.stride for axis in axes]
    for i, size in enumerate(wanted):
        excess = (axes[i].size - 1) * axes[i].stride + axes[i].span + extra[i] - size
        axes[i] = axes[i].padded_by(max(excess, 0), mode == "SAME_UPPER")
        extra = [*extra[:i], extra[i] + max(-excess, 0), *extra[i + 1 :]]

    # Relax wants output padding below the stride. Beyond that it first undoes the trimming of the
    # far end, and then adds positions that no input reaches.
    attributes, zeros = window_attributes(axes), [(0, 0)] * x.rank
    attributes["output_padding"] = list(extra)
    for i, axis in enumerate(axes):
        if extra[i] >= axis.stride:
            attributes["output_padding"][i] = 0
            attributes["padding"][rank + i] = max(axis.after - extra[i], 0)
            zeros[2 + i] = (0, max(extra[i] - axis.after, 0))
    operator = (nn.conv1d_transpose, nn.conv2d_transpose, nn.conv3d_transpose)[rank - 1]
    result = b.apply(operator, x, kernel, groups=node.attrs["group"], **attributes)
    result = pad_with(b, result, zeros, Tensor.from_array(0, x.dtype))
    return add_bias(node, result, node.optional(2))
