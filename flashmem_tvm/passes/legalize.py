"""Give every operator its TIR definition: TVM's, or ours where that one does not serve."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import ir, relax, te, tirx

from flashmem_tvm.ir.calls import live_shape, operator_of, tensor_dtype, with_type
from flashmem_tvm.ir.expr import cast
from flashmem_tvm.ir.size_vars import as_dimension, as_dimensions, sizes_in
from flashmem_tvm.ir.sizes import product

# Each input of a kernel is two of its arguments, and OpenCL promises only 1 KiB of those.
_MAX_CONCAT_INPUTS = 16
_READING_CONSTANTS = ("power", "multiply", "divide", "floor_divide", "mod", "floor_mod")

Definition = Callable[[relax.BlockBuilder, ir.Call], ir.Expr]


def Legalize() -> tvm.transform.Pass:
    definitions: dict[str, Definition] = {
        "relax.nn.layer_norm": _layer_norm,
        "relax.nn.group_norm": _group_norm,
        "relax.nn.instance_norm": _instance_norm,
        "relax.concat": _concat,
        "relax.take": _take,
    }
    for rank in "123":
        definitions[f"relax.nn.conv{rank}d"] = _convolution
        definitions[f"relax.nn.conv{rank}d_transpose"] = _convolution
    for name in ir.Op.list_op_names():
        if define := definitions.get(name) or ir.Op.get(name).get_attr("FLegalize"):
            definitions[name] = functools.partial(_with_own_type, define)
    return relax.transform.LegalizeOps(definitions)


def _with_own_type(define: Definition, builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A definition spells its result's sizes anew, and TVM cannot tell that they are the same."""
    call = _with_constants_hidden(builder, call)
    if not any(sizes_in(each.ty) for each in (call, *call.args)):
        return define(builder, call)
    result = (_reshape if operator_of(call) == "reshape" else define)(builder, call)
    return with_type(result, call.ty) if operator_of(result) == "call_tir" else result


def _with_constants_hidden(builder: relax.BlockBuilder, call: ir.Call) -> ir.Call:
    """TVM takes `x * 0` and `0 / x` for 0 even if `x` is NaN, refuses `x / 0`, and warns of `x**5`.

    Fusion writes the constant into the kernel all the same.
    """
    operator = operator_of(call)

    def hidden(operand: ir.Expr) -> ir.Expr:
        if not isinstance(operand, ir.GenericConst) or operand.ty.ndim != 0:
            return operand
        value = operand.value.numpy()
        return (
            builder.emit(operand)
            if (value >= 3 if operator == "power" else value == 0)
            else operand
        )

    if operator not in _READING_CONSTANTS:
        return call
    return ir.Call(call.op, list(map(hidden, call.args)), call.attrs, call.ty_args, ret_ty=call.ty)


def _reshape(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """In runs of axes that have equal volumes, so that only a merge costs a division."""
    old, new = live_shape(call.args[0]), live_shape(call)
    ends = {product(old[:dim]): dim for dim in range(len(old) + 1)}
    pairs = [(ends[front], dim) for dim in range(len(new)) if (front := product(new[:dim])) in ends]
    cuts = [(0, 0), *pairs, (len(old), len(new))]

    def compute(x: te.Tensor) -> te.Tensor:
        def element(*at: ir.Var) -> ir.Expr:
            places = []
            for (first, start), (last, stop) in itertools.pairwise(cuts):
                position = as_dimension(0)
                for dim in range(start, stop):
                    position = position * as_dimension(new[dim]) + at[dim]
                for dim in range(first, last):
                    place = position // as_dimension(product(old[dim + 1 : last]))
                    places.append(place % as_dimension(old[dim]) if dim > first else place)
            return x(*places)

        return te.compute(as_dimensions(new), element, "reshape")

    return builder.call_te(compute, call.args[0], primfunc_name_hint="reshape")


def _convolution(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """With the group as an axis of its own, so that every convolution is a batched matmul."""
    attrs, groups = call.attrs, int(call.attrs.groups)
    transposed = operator_of(call).endswith("_transpose")
    data_layout, kernel_layout, out_layout = (
        attrs.data_layout,
        attrs.kernel_layout,
        attrs.out_layout,
    )
    spatial = [letter for letter in "DHW" if letter in data_layout]
    data_size = dict(zip(data_layout, live_shape(call.args[0]), strict=True))
    kernel_size = dict(zip(kernel_layout, map(int, live_shape(call.args[1])), strict=True))
    out_size = dict(zip(out_layout, live_shape(call), strict=True))
    ins, outs = int(data_size["C"]) // groups, int(out_size["C"]) // groups

    def compute(data: te.Tensor, kernel: te.Tensor) -> te.Tensor:
        taps = [te.reduce_axis((0, kernel_size[letter]), "tap") for letter in spatial]
        channel = te.reduce_axis((0, ins), "channel")

        def element(batch: ir.Var, group: ir.Var, out: ir.Var, *place: ir.Var) -> ir.Expr:
            at, inside = {"N": batch, "C": group * ins + channel}, []
            for dim, letter in enumerate(spatial):
                stride, size = int(attrs.strides[dim]), data_size[letter]
                reach = taps[dim] * int(attrs.dilation[dim]) - int(attrs.padding[dim])
                if transposed:
                    at[letter] = (place[dim] - reach) // stride
                    inside.append(tirx.EQ((place[dim] - reach) % stride, tirx.const(0, "int64")))
                else:
                    at[letter] = place[dim] * stride + reach
                if transposed or int(attrs.padding[dim]) or int(attrs.padding[dim + len(spatial)]):
                    inside += [at[letter] >= 0, at[letter] < as_dimension(size)]
            x = data(*(at[letter] for letter in data_layout))
            if inside:
                x = tirx.if_then_else(tirx.all(*inside), x, tirx.const(0, data.dtype))
            at = dict(zip(spatial, taps, strict=True))
            if transposed:
                at |= {"I": group * ins + channel, "O": out}
            else:
                at |= {"I": channel, "O": group * outs + out}
            w, dtype = kernel(*(at[letter] for letter in kernel_layout)), tensor_dtype(call)
            return te.sum(cast(x, dtype) * cast(w, dtype), [*taps, channel])

        places = [out_size[letter] for letter in spatial]
        grouped = te.compute(
            as_dimensions([out_size["N"], groups, outs, *places]), element, "grouped"
        )

        def merged(*indices: ir.Var) -> ir.Expr:
            at = dict(zip(out_layout, indices, strict=True))
            return grouped(at["N"], at["C"] // outs, at["C"] % outs, *(at[x] for x in spatial))

        return te.compute(as_dimensions(live_shape(call)), merged, "convolution")

    return builder.call_te(compute, *call.args, primfunc_name_hint="convolution")


def _normalised(x: te.Tensor, axes: Sequence[int], epsilon: float) -> te.Tensor:
    """In two passes: TVM's mean of squares less squared mean cancels when the mean is large."""
    topi, count = tvm.topi, math.prod(x.shape[axis] for axis in axes) * as_dimension(1)
    count = (
        tirx.const(count.value, x.dtype)
        if isinstance(count, tirx.IntImm)
        else count.astype(x.dtype)
    )
    centred = x - topi.sum(x, list(axes), keepdims=True) / count
    variance = topi.sum(centred * centred, list(axes), keepdims=True) / count
    return centred * topi.rsqrt(variance + tirx.const(epsilon, x.dtype))


def _norm(
    builder: relax.BlockBuilder,
    call: ir.Call,
    normalise: Callable[[te.Tensor], te.Tensor],
    scaled_axes: Sequence[int],
) -> ir.Expr:
    def compute(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
        normalised = normalise(x)

        def element(*indices: ir.Var) -> ir.Expr:
            at, value = [indices[axis] for axis in scaled_axes], normalised(*indices)
            value = value * gamma(*at) if call.attrs.scale else value
            return value + beta(*at) if call.attrs.center else value

        return te.compute(x.shape, element, "norm")

    return builder.call_te(compute, *call.args, primfunc_name_hint="norm")


def _layer_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    axes = [int(axis) for axis in call.attrs.axes]
    return _norm(builder, call, lambda x: _normalised(x, axes, call.attrs.epsilon), axes)


def _instance_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    axes, channel = [int(axis) for axis in call.attrs.axes], int(call.attrs.channel_axis)
    return _norm(builder, call, lambda x: _normalised(x, axes, call.attrs.epsilon), [channel])


def _group_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    shape, groups = live_shape(call), int(call.attrs.num_groups)
    channel = int(call.attrs.channel_axis) % len(shape)
    split = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    axes = [int(axis) % len(shape) for axis in call.attrs.axes]
    axes = sorted([channel + 1, *(axis + (axis > channel) for axis in axes)])

    def normalise(x: te.Tensor) -> te.Tensor:
        grouped = _normalised(tvm.topi.reshape(x, as_dimensions(split)), axes, call.attrs.epsilon)
        return tvm.topi.reshape(grouped, x.shape)

    return _norm(builder, call, normalise, [channel])


def _concat(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    def compute(*parts: te.Tensor) -> te.Tensor:
        while len(parts) > 1:
            runs = [
                parts[at : at + _MAX_CONCAT_INPUTS]
                for at in range(0, len(parts), _MAX_CONCAT_INPUTS)
            ]
            parts = tuple(tvm.topi.concatenate(run, int(call.attrs.axis)) for run in runs)
        return tvm.topi.identity(parts[0])

    whole = call.args[0]
    parts = whole.fields if isinstance(whole, ir.Tuple) else builder.lookup_binding(whole).fields
    return builder.call_te(compute, *parts, primfunc_name_hint="concat")


def _take(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A negative index counts from the end. `ReadRows` guards against one out of range."""
    mode, shape = call.attrs.mode, live_shape(call.args[0])
    axis = int(call.attrs.axis or 0) % len(shape)

    def compute(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        if mode != "fast":
            return tvm.topi.take(data, indices, axis, mode=mode)
        end = axis + len(indices.shape)

        def element(*at: ir.Var) -> ir.Expr:
            row = indices(*at[axis:end]).astype("int64")
            return data(*at[:axis], tirx.Select(row < 0, row + data.shape[axis], row), *at[end:])

        return te.compute(as_dimensions(live_shape(call)), element, "take")

    return builder.call_te(compute, *call.args, primfunc_name_hint="take")
