"""TFLite's operators that move elements, or that tell of shapes."""

from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import from_front
from flashmem_tvm.frontends.spans import Span, from_start
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.ir.sizes import Extent, less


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
    return call.activated(call.onnx("Concat", *call.tensors, axis=call.option("Axis")))


@translates("PACK")
def _pack(call: Call) -> Tensor:
    axis = call.option("Axis")
    return call.onnx(
        "Concat", *(call.onnx("Unsqueeze", x, [axis]) for x in call.tensors), axis=axis
    )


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


@translates("SLICE")
def _slice(call: Call) -> Tensor:
    starts, sizes = call.required_sizes(1, "start"), call.required_sizes(2, "size")
    ends = [
        whole if size == -1 else start + size
        for start, size, whole in zip(starts, sizes, call[0].shape, strict=True)
    ]
    return call.onnx("Slice", call[0], starts, ends)


@translates("STRIDED_SLICE")
def _strided_slice(call: Call) -> Tensor:
    """The operands and bit masks spell one numpy subscript."""
    x, columns = call[0], zip(*(call.required_sizes(i, "bounds") for i in (1, 2, 3)), strict=True)
    subscript: list[tuple[str, slice]] = []
    for i, (start, end, step) in enumerate(columns):
        masks = ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
        marks = [name for name in masks if call.option(f"{name}Mask") >> i & 1]
        kind = marks[0] if marks else "Range"
        end = start + end if call.option("Offset") else end
        bounds = slice(None if "Begin" in marks else start, None if "End" in marks else end, step)
        subscript.append((kind, bounds))
    named = sum(kind not in ("Ellipsis", "NewAxis") for kind, _ in subscript)
    ranges, axis = {}, 0
    shape: list[Extent] = []
    for kind, bounds in subscript:
        if kind == "NewAxis":
            shape.append(1)
        elif kind == "Ellipsis":
            shape += x.shape[axis : axis + x.rank - named]
            axis += x.rank - named
        else:
            size, is_dropped = x.shape[axis], kind == "ShrinkAxis"
            if is_dropped:
                first = from_start(0 if bounds.start is None else bounds.start, size)
                call.builder.require(
                    less(-1, first) * less(first, size), f"{first} is not below {size}"
                )
            ranges[axis] = (
                Span(first, 1)
                if is_dropped
                else Span.cut(size, bounds.start, bounds.stop, int(bounds.step))
            )
            shape += [ranges[axis].count] * (not is_dropped)
            axis += 1
    return call.builder.reshape(call.builder.slice(x, ranges), (*shape, *x.shape[axis:]))


@translates("REVERSE_V2")
def _reverse(call: Call) -> Tensor:
    x = call[0]
    axes = [from_front(axis, x.rank) for axis in call.required(1, "axes")]
    return call.builder.slice(x, {axis: Span.cut(x.shape[axis], None, None, -1) for axis in axes})


@translates("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: Call) -> Tensor:
    pairs = call.required_sizes(1, "padding")
    mode = ("reflect", "symmetric")[call.option("Mode")] if call.op == "MIRROR_PAD" else "constant"
    return call.onnx("Pad", call[0], pairs[::2] + pairs[1::2], call.optional(2), mode=mode)


@translates("GATHER")
def _gather(call: Call) -> Tensor:
    if call.option("BatchDims"):
        raise Unsupported("batch_dims is not supported")
    return call.onnx("Gather", *call.tensors, axis=call.option("Axis"))


@translates("GATHER_ND")
def _gather_nd(call: Call) -> Tensor:
    return call.onnx("GatherND", *call.tensors)


@translates("EMBEDDING_LOOKUP")
def _embedding_lookup(call: Call) -> Tensor:
    return call.onnx("Gather", call[1], call[0])
