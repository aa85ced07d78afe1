"""TFLite's operators that move elements, or that tell of shapes."""

import math
import operator
from collections.abc import Sequence
from itertools import chain

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.limits import MAX_RANK
from flashmem_tvm.frontends.operators.movement import pad_with, split
from flashmem_tvm.frontends.operators.node import from_front, replaced
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.frontends.tflite_format.call import Call, translates


@translates("SHAPE")
def _shape(call: Call) -> Tensor:
    return Tensor.from_sizes(call[0].shape, call.result_type)


@translates("RANK")
def _rank(call: Call) -> Tensor:
    return Tensor.from_array(call[0].rank, "int32")


@translates("RESHAPE")
def _reshape(call: Call) -> Tensor:
    operand = call.optional(1)
    from_options = operand is None or operand.rank != 1
    shape = call.option("NewShape", []) if from_options else call.required_sizes(1, "shape")
    return call.builder.reshape(call[0], shape)


@translates("SQUEEZE")
def _squeeze(call: Call) -> Tensor:
    return call.onnx("Squeeze", call[0], call.option("SqueezeDims") or None)


@translates("EXPAND_DIMS")
def _expand_dims(call: Call) -> Tensor:
    return call.onnx("Unsqueeze", call[0], call.required(1, "axis"))


@translates("TRANSPOSE")
def _transpose(call: Call) -> Tensor:
    return call.onnx("Transpose", call[0], perm=call.required(1, "order"))


@translates("TILE", "BROADCAST_TO")
def _repeat(call: Call) -> Tensor:
    return call.onnx(
        "Tile" if call.op == "TILE" else "Expand", call[0], call.required_sizes(1, "shape")
    )


@translates("FILL")
def _fill(call: Call) -> Tensor:
    return call.onnx("Expand", call[1], call.required_sizes(0, "shape"))


@translates("ZEROS_LIKE")
def _zeros_like(call: Call) -> Tensor:
    return call.builder.full(call[0].shape, 0, call[0].dtype)


@translates("CONCATENATION")
def _concatenation(call: Call) -> Tensor:
    return _noted(
        call, call.activated(call.onnx("Concat", *call.tensors, axis=call.option("Axis")))
    )


def _noted(call: Call, result: Tensor) -> Tensor:
    """Remembers the elements of what may be a position, since only some may come at run time."""
    is_short = result.rank == 1 and isinstance(result.size, int) and result.size <= MAX_RANK
    if is_short and result.var is not None and result.dtype in ("int32", "int64"):
        parts = ([x] if x.rank == 0 else call.elements(at) for at, x in enumerate(call.tensors))
        call.packed[result] = list(chain(*parts))
    return result


@translates("PACK")
def _pack(call: Call) -> Tensor:
    axis = call.option("Axis")
    parts = [call.onnx("Unsqueeze", x, [axis]) for x in call.tensors]
    return _noted(call, call.onnx("Concat", *parts, axis=axis))


@translates("UNPACK")
def _unpack(call: Call) -> list[Tensor]:
    axis = from_front(call.option("Axis"), call[0].rank)
    return [call.builder.select(call[0], axis, i) for i in range(call.output_count)]


@translates("SPLIT")
def _split(call: Call) -> list[Tensor]:
    x, count = call[1], call.output_count
    axis = from_front(call.required(0, "axis")[0], x.rank)
    return split(call.builder, x, axis, [x.shape[axis] // count] * count)


@translates("SPLIT_V")
def _split_by_sizes(call: Call) -> list[Tensor]:
    x, sizes = call[0], call.required_sizes(1, "sizes")
    axis = from_front(call.required(2, "axis")[0], x.rank)
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return split(call.builder, x, axis, [rest if size == -1 else size for size in sizes])


@translates("REVERSE_V2")
def _reverse(call: Call) -> Tensor:
    x = call[0]
    axes = [from_front(axis, x.rank) for axis in call.required(1, "axes")]
    return call.builder.slice(x, {axis: Span.cut(x.shape[axis], None, None, -1) for axis in axes})


@translates("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: Call) -> Tensor:
    pairs = call.required_sizes(1, "padding")
    mode = ("reflect", "symmetric")[call.option("Mode")] if call.op == "MIRROR_PAD" else "constant"
    filler = call.optional(2) or call.zero()
    return call.onnx("Pad", call[0], pairs[::2] + pairs[1::2], filler, mode=mode)


@translates("DILATE")
def _dilate(call: Call) -> Tensor:
    return _dilated(call.builder, call[0], call.required(1, "dilations"), call[2])


@translates("STABLEHLO_PAD")
def _pad_between(call: Call) -> Tensor:
    steps = [gap + 1 for gap in call.option("InteriorPadding", [])]
    pads = call.option("EdgePaddingLow", []) + call.option("EdgePaddingHigh", [])
    return call.onnx("Pad", _dilated(call.builder, call[0], steps, call[1]), pads, call[1])


def _dilated(b: Builder, x: Tensor, steps: Sequence[int], filler: Tensor) -> Tensor:
    for axis, step in enumerate(steps):
        size, widths = x.shape[axis], [(0, 0)] * (x.rank + 1)
        widths[axis + 1] = 0, step - 1
        column = b.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        x = b.reshape(pad_with(b, column, widths, filler), replaced(x.shape, axis, size * step))
        x = b.slice(x, {axis: Span.between(0, (size - 1) * step + 1)})
    return x


@translates("SPACE_TO_BATCH_ND")
def _space_to_batch(call: Call) -> Tensor:
    b, blocks, pairs = call.builder, call.required(1, "block"), call.required_sizes(2, "padding")
    end = len(blocks) + 1
    widths = [(0, 0), *zip(pairs[::2], pairs[1::2], strict=True), *[(0, 0)] * (call[0].rank - end)]
    x = pad_with(b, call[0], widths, call.zero())
    counts = [size // block for size, block in zip(x.shape[1:end], blocks, strict=True)]
    x = b.fit(x, dict(enumerate(map(operator.mul, counts, blocks), 1)))
    cut = b.reshape(x, (x.shape[0], *chain(*zip(counts, blocks, strict=True)), *x.shape[end:]))
    inner, outer = range(2, 2 * end - 1, 2), range(1, 2 * end - 1, 2)
    moved = b.transpose(cut, (*inner, 0, *outer, *range(2 * end - 1, cut.rank)))
    return b.reshape(moved, (x.shape[0] * math.prod(blocks), *counts, *x.shape[end:]))


@translates("BATCH_TO_SPACE_ND")
def _batch_to_space(call: Call) -> Tensor:
    b, x, blocks = call.builder, call[0], call.required(1, "block")
    crops, count = call.required_sizes(2, "crops"), len(blocks)
    batch, rest = x.shape[0] // math.prod(blocks), x.shape[count + 1 :]
    cut = b.reshape(x, (*blocks, batch, *x.shape[1:]))
    pairs = chain(*((count + 1 + at, at) for at in range(count)))
    moved = b.transpose(cut, (count, *pairs, *range(2 * count + 1, cut.rank)))
    sizes = list(map(operator.mul, x.shape[1:], blocks))
    ends = zip(sizes, crops[::2], crops[1::2], strict=True)
    kept = {at: Span(low, size - low - high) for at, (size, low, high) in enumerate(ends, 1)}
    return b.slice(b.reshape(moved, (batch, *sizes, *rest)), kept)


@translates("BROADCAST_ARGS")
def _broadcast_args(call: Call) -> Tensor:
    shapes = (call.required_sizes(at, "shape") for at in (0, 1))
    return Tensor.from_sizes(call.builder.broadcast_shapes(*shapes), call.result_type)
