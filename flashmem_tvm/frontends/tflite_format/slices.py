"""TFLite's slices. A start may come at run time, as long as it does not decide a size."""

from collections.abc import Mapping

from flashmem_tvm.frontends import shape_arithmetic
from flashmem_tvm.frontends.operators.gather import take
from flashmem_tvm.frontends.spans import Span, from_start
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.ir.sizes import Extent, less

_MASKS = ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")


def _positions(call: Call, operand: int) -> list[Extent | Tensor]:
    """A tensor for each that only the device knows."""
    if (known := shape_arithmetic.elements(call[operand])) is not None:
        return list(known.flat)
    parts = [(x, shape_arithmetic.elements(x)) for x in call.elements(operand)]
    return [x if value is None else value.item() for x, value in parts]


def _known(call: Call, position: Extent | Tensor, what: str) -> Extent:
    return call.known(position, what).item() if isinstance(position, Tensor) else position


def _sliced(call: Call, spans: Mapping[int, Span], indices: Mapping[int, Tensor]) -> Tensor:
    x = call.builder.slice(call[0], spans)
    for axis, places in indices.items():
        x = take(call.builder, x, call.builder.reshape(places, (-1,)), axis)
    return x


@translates("SLICE")
def _slice(call: Call) -> Tensor:
    b, spans, indices = call.builder, {}, {}
    columns = zip(_positions(call, 1), call.required_sizes(2, "size"), call[0].shape, strict=True)
    for axis, (start, size, whole) in enumerate(columns):
        if isinstance(start, Tensor) and size != -1:
            indices[axis] = b.add(start, b.arange(size, start.dtype))
        else:
            start = _known(call, start, "start (as its size is -1)")
            spans[axis] = Span.cut(whole, start, None if size == -1 else start + size)
    return _sliced(call, spans, indices)


@translates("STRIDED_SLICE")
def _strided_slice(call: Call) -> Tensor:
    """The operands and bit masks spell one numpy subscript."""
    b, x, steps = call.builder, call[0], call.required(3, "steps")
    marks = [[m for m in _MASKS if call.option(f"{m}Mask") >> i & 1] for i in range(len(steps))]
    named = sum(not {"Ellipsis", "NewAxis"}.intersection(each) for each in marks)
    spans, indices, axis = {}, {}, 0
    shape: list[Extent] = []
    columns = zip(marks, _positions(call, 1), _positions(call, 2), steps, strict=True)
    for own, start, end, step in columns:
        if "Ellipsis" in own:
            shape += x.shape[axis : axis + x.rank - named]
            axis += x.rank - named
            continue
        if "NewAxis" in own:
            shape.append(1)
            continue
        size = x.shape[axis]
        if "ShrinkAxis" not in own:
            first = None if "Begin" in own else _known(call, start, "start")
            stop = None if "End" in own else _known(call, end, "end")
            if stop is not None and call.option("Offset"):
                stop += _known(call, start, "start")
            spans[axis] = Span.cut(size, first, stop, step)
            shape.append(spans[axis].count)
        elif isinstance(start, Tensor) and "Begin" not in own:
            indices[axis] = start
        else:
            first = 0 if "Begin" in own else from_start(_known(call, start, "start"), size)
            b.require(less(-1, first) * less(first, size), f"{first} is not below {size}")
            spans[axis] = Span(first, 1)
        axis += 1
    return b.reshape(_sliced(call, spans, indices), (*shape, *x.shape[axis:]))
