"""Draws models of one TFLite operator each, over sizes, types and options."""

from collections.abc import Callable

import numpy as np

from tests.frontends.tflite_writer import Writer

SAMPLERS: dict[str, Callable] = {}
CODES = ("int8", "uint8", "int16")
ANY = ("float32", "float32", "int32", *CODES)
REAL = ("float32", "float32", *CODES)
SAME, VALID = 0, 1


def samples(*names: str, types=("float32",)):
    def register(sampler):
        SAMPLERS.update(dict.fromkeys(names, (sampler, types)))
        return sampler

    return register


class Sample:
    """A model being drawn. `steps` is how far a quantised result may be from LiteRT's."""

    def __init__(self, name: str, seed: int) -> None:
        self.name, self.w = name, Writer()
        self.random = np.random.default_rng([seed, *name.encode()])
        self.inputs, self.outputs, self.steps = {}, [], 0
        sampler, types = SAMPLERS[name]
        self.dtype = self.pick(*types)
        self.scaling = self.new_scaling()
        sampler(self)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flag(self) -> bool:
        return self.pick(False, True)

    def size(self, low: int = 1, high: int = 6) -> int:
        return int(self.random.integers(low, high + 1))

    def shape(self, low: int = 1, high: int = 4) -> list[int]:
        return [self.size() for _ in range(self.size(low, high))]

    def axis(self, shape) -> int:
        return self.size(-len(shape), len(shape) - 1)

    def ints(self, low, high, shape=None) -> np.ndarray:
        return np.asarray(self.random.integers(low, high, shape), np.int32)

    def floats(self, *shape: int) -> np.ndarray:
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def new_scaling(self, reach: float = 3) -> dict:
        if self.dtype not in CODES:
            return {}
        limit = np.iinfo(self.dtype)
        zero = 0 if self.dtype == "int16" else self.size(-20, 20) + (limit.min + limit.max + 1) // 2
        return {"scale": reach * self.random.uniform(1.6, 2.4) / 2**limit.bits, "zero": zero}

    def values(self, shape) -> np.ndarray:
        if self.dtype == "float32":
            return self.floats(*shape) * 2
        if self.dtype == "bool":
            return self.ints(0, 2, shape).astype(bool)
        limit = np.iinfo(self.dtype if self.dtype in CODES else "int8")
        return self.ints(limit.min, limit.max + 1, shape).astype(self.dtype)

    def given(self, array: np.ndarray, **scaling) -> int:
        index = self.w.input(array, **scaling)
        self.inputs[f"t{index}"] = array
        return index

    def x(self, shape, change=np.asarray, **scaling) -> int:
        return self.given(change(self.values(shape)), **scaling or self.scaling)

    def either(self, array: np.ndarray, **scaling) -> int:
        return (self.given if self.flag() else self.w.constant)(np.asarray(array), **scaling)

    def weight(self, *shape: int) -> int:
        return self.w.constant(self.floats(*shape) / 2)

    def result(self, reach: float | None = None, **scaling) -> int:
        """With the operands' scale, unless it is given one or the `reach` of one."""
        self.steps = self.steps or int(reach is not None or bool(scaling))
        scaling = scaling or (self.scaling if reach is None else self.new_scaling(reach))
        return self.w.tensor(self.dtype, **scaling)

    def apply(self, operands, options: str = "", results=None, **fields) -> None:
        """An operand is a tensor's index, or else a list or array of constants."""
        operands = [x if isinstance(x, int) else self.w.constant(x) for x in operands]
        results = [self.result()] if results is None else results
        self.outputs = [self.w.tensor(x) if isinstance(x, str) else x for x in results]
        self.w.apply(self.name, operands, self.outputs, options, **fields)

    def broadcastable(self) -> list[list[int]]:
        shape = self.shape(0)
        return [[self.pick(n, n, 1) for n in shape[self.pick(0, 0, 1) :]] for _ in range(3)]

    def fused(self) -> dict:
        return {"fusedActivationFunction": self.size(0, 3)}


def scalar(value, dtype="int32") -> np.ndarray:
    return np.array(value, dtype)


@samples("CEIL", "COS", "ELU", "EXP", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE")
def _of_floats(s):
    s.apply([s.x(s.shape(0), lambda x: np.asarray((x * 4).round() / 4))])


@samples("LOG", "SQRT", "RSQRT")
def _of_positives(s):
    s.apply([s.x(s.shape(), np.abs)])


@samples("ABS", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", types=REAL)
@samples("HARD_SWISH", types=("float32", "int8", "uint8"))
def _activation(s):
    s.apply([s.x(s.shape())], results=[s.result(3)])


@samples("LEAKY_RELU", "GELU", types=("float32", "int8", "uint8"))
def _activation_with_options(s):
    options = ("Gelu", {"approximate": s.flag()})
    if s.name == "LEAKY_RELU":
        options = ("LeakyRelu", {"alpha": s.random.uniform(0, 2)})
    s.apply([s.x(s.shape())], options[0], [s.result(3)], **options[1])


@samples("LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", types=REAL[:-1])
def _with_a_set_scale(s):
    scale, zero = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128)}.get(
        s.name, (1 / 128, 0)
    )
    scale, zero = (1 / 16, 127) if s.name == "LOG_SOFTMAX" else (scale, zero)
    scaling = {"scale": scale, "zero": zero + 128 * (s.dtype == "uint8")} if s.scaling else {}
    fields = {"beta": s.pick(0.5, 1, 2)} if s.name == "SOFTMAX" else {}
    options = {"SOFTMAX": "Softmax", "L2_NORMALIZATION": "L2Norm"}.get(s.name, "")
    s.apply([s.x(s.shape())], options, [s.result(**scaling)], **fields)


@samples("ADD", "SUB", "MUL", types=ANY)
@samples("DIV", types=("float32", "int32"))
def _arithmetic(s):
    (left, right, _), scaling = s.broadcastable(), s.new_scaling()
    other = s.values(right)
    operands = [s.x(left), s.either(other + (other == 0), **scaling)]
    s.apply(operands, s.name.title(), [s.result(5)], **s.fused())


@samples("MAXIMUM", "MINIMUM", types=ANY)
@samples("FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", types=("float32", "int32"))
@samples("BITWISE_XOR", types=("int32", *CODES))
@samples("LOGICAL_AND", "LOGICAL_OR", types=("bool",))
def _binary(s):
    left, right, _ = s.broadcastable()
    other = s.values(right)
    other = other + (other == 0) if "FLOOR" in s.name else other
    s.apply([s.x(left), s.either(other, **s.pick(s.scaling, s.new_scaling()))])


@samples("ATAN2", "ADD_N", *(f"STABLEHLO_{x}" for x in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")))
def _of_one_shape(s):
    shape = s.shape()
    s.apply([s.x(shape, np.round) for _ in range(s.size(2, 4) if s.name == "ADD_N" else 2)])


@samples("POW")
def _pow(s):
    left, right, _ = s.broadcastable()
    base = s.pick(np.abs, np.asarray)
    s.apply([s.x(left, base), s.either(s.values(right).round(base is np.abs))])


@samples("PRELU")
def _prelu(s):
    shape = s.shape()
    s.apply([s.x(shape), s.floats(*(s.pick(n, 1) for n in shape[1:]))])


@samples("RIGHT_SHIFT", types=("int32", *CODES))
def _right_shift(s):
    left, right, _ = s.broadcastable()
    s.apply([s.x(left), s.either(s.ints(0, 40, right).astype(s.dtype))])


@samples("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", types=ANY[:-1])
def _comparison(s):
    left, right = (s.values(shape) // 2 for shape in s.broadcastable()[:2])
    s.apply([s.given(np.asarray(left), **s.scaling), s.either(right, **s.scaling)], "", ["bool"])


@samples("LOGICAL_NOT", types=("bool",))
@samples("ZEROS_LIKE", types=("float32", "int32"))
def _unary(s):
    s.apply([s.x(s.shape(0))])


@samples("CAST", types=(*ANY, "bool"))
def _cast(s):
    dtype = s.pick("float32", "int32", "int64", "bool", "int16")
    scaling = s.new_scaling() if "int" in dtype else {}
    s.apply([s.x(s.shape())], results=[s.w.tensor(dtype, **scaling)])


@samples("BITCAST", types=("int32", *CODES))
def _bitcast(s):
    dtype = s.pick("uint32", "int16", "uint8", "int8")
    ratio = np.dtype(dtype).itemsize // np.dtype(s.dtype).itemsize
    s.apply([s.x(s.shape() + [ratio] * (ratio > 1))], results=[dtype])


@samples("QUANTIZE", types=CODES)
def _quantize(s):
    x = s.x(s.shape()) if s.flag() else s.given(s.floats(*s.shape()) * 2)
    s.apply([x], results=[s.result(3)])


@samples("DEQUANTIZE", types=CODES)
def _dequantize(s):
    scaling = s.pick(s.scaling, s.scaling, {"scale": 0})
    s.apply([s.either(s.values(s.shape()), **scaling)], results=["float32"])


@samples("FAKE_QUANT")
def _fake_quant(s):
    ends = {"min": -s.random.uniform(0, 3), "max": s.random.uniform(0.1, 3)}
    s.apply([s.x(s.shape())], "FakeQuant", numBits=s.size(2, 8), **ends)


@samples("SELECT", "SELECT_V2", types=ANY)
def _select(s):
    shapes = s.broadcastable()
    if s.name == "SELECT":
        shapes = [s.pick(shapes[0], shapes[0][:1], []), shapes[0], shapes[0]]
    s.apply([s.either(s.floats(*shapes[0]) > 0), s.x(shapes[1]), s.x(shapes[2])])
    # If each operand has one element, LiteRT takes the file's word for the result's shape.
    s.w.tensors[s.outputs[0]].shape = np.broadcast_shapes(*shapes[s.name == "SELECT" :])


@samples("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM", types=ANY)
@samples("REDUCE_PROD", types=("float32",))
@samples("REDUCE_ANY", "REDUCE_ALL", types=("bool",))
def _reduction(s):
    shape = s.shape(1, 3)
    axes = np.int32([s.axis(shape) for _ in range(s.size(0, 3))])
    result = s.result({"MEAN": 3, "SUM": 9}.get(s.name))
    s.apply([s.x(shape), axes], "Reducer", [result], keepDims=s.flag())


@samples("ARG_MAX", "ARG_MIN", types=ANY[:-1])
def _arg_extreme(s):
    shape, (dtype, number) = s.shape(), s.pick(("int32", 2), ("int64", 4))
    operands = [s.x(shape, lambda x: x // 2), [s.axis(shape)]]
    s.apply(operands, s.name.title().replace("_", ""), [dtype], outputType=number)


@samples("CUMSUM", types=("float32", "int32"))
def _cumsum(s):
    shape = s.shape()
    s.apply([s.x(shape), scalar(s.axis(shape))], "Cumsum", exclusive=s.flag(), reverse=s.flag())


@samples("TOPK_V2", types=ANY)
def _top_k(s):
    shape = s.shape()
    operands = [s.x(shape, lambda x: x // 2), scalar(s.size(1, shape[-1]))]
    s.apply(operands, results=[s.result(), "int32"])


def kernel_and_bias(s, shape, axis: int) -> list[int]:
    if s.dtype == "float32":
        return [s.weight(*shape), s.weight(shape[axis])]
    scale = s.random.uniform(0.002, 0.004, 1 if s.dtype == "uint8" else s.pick(1, shape[axis]))
    codes, zero = s.ints(-127, 128, shape), 128 * (s.dtype == "uint8")
    codes = (codes + zero).astype("uint8" if zero else "int8")
    bias = s.ints(-3000, 3000, shape[axis]).astype("int64" if s.dtype == "int16" else "int32")
    # LiteRT goes by the scales of the input and the kernel, whatever the bias has.
    own = s.pick(scale * s.scaling["scale"], 0, None)
    return [s.w.constant(codes, scale=scale, zero=zero, axis=axis), s.w.constant(bias, scale=own)]


@samples("FULLY_CONNECTED", types=REAL)
def _fully_connected(s):
    shape = s.shape()
    kernel, bias = kernel_and_bias(s, [s.size(1, 9), shape[-1]], 0)
    operands = [s.x(shape), kernel, s.pick(bias, -1)]
    s.apply(operands, "FullyConnected", [s.result(3)], keepNumDims=s.flag(), **s.fused())


@samples("BATCH_MATMUL", types=("float32", "int8"))
def _batch_matmul(s):
    (left, right, _), inner, flags = s.broadcastable(), s.size(), [s.flag(), s.flag()]
    left = left[-3:] + [s.size(), inner][:: -1 if flags[0] else 1]
    right = right[-3:] + [inner, s.size()][:: -1 if flags[1] else 1]
    operands = [s.x(left), s.either(s.values(right), **s.scaling)]
    s.apply(operands, "BatchMatMul", [s.result(15)], adjX=flags[0], adjY=flags[1])


def windows(s, letters="HW", dilated=True):
    """The sizes of the input, the kernel and the result, and the options."""
    sizes, taps, counts, fields = [], [], [], {"padding": s.pick(SAME, VALID)}
    for letter in letters:
        taps.append(s.size(1, 4))
        stride = fields[f"stride{letter}"] = s.size(1, 3)
        span = taps[-1]
        if dilated:
            fields[f"dilation{letter}Factor"] = s.pick(1, 1, 2)
            span = (span - 1) * fields[f"dilation{letter}Factor"] + 1
        least = 1 if fields["padding"] == SAME else span
        sizes.append(s.size(least, least + 7))
        counts.append((sizes[-1] - least) // stride + 1)
    return sizes, taps, counts, fields


@samples("CONV_2D", "DEPTHWISE_CONV_2D", types=REAL)
def _conv(s):
    (sizes, taps, _, fields), depth, more = windows(s), s.size(), s.size(1, 3)
    if s.name == "CONV_2D":
        groups = s.pick(1, 1, 2)
        depth, options = depth * groups, "Conv2D"
        weights = kernel_and_bias(s, [more * groups, *taps, depth // groups], 0)
    else:
        options, fields["depthMultiplier"] = "DepthwiseConv2D", more
        weights = kernel_and_bias(s, [1, *taps, depth * more], 3)
    x = s.x([s.size(1, 2), *sizes, depth])
    s.apply([x, *weights], options, [s.result(5)], **fields, **s.fused())


@samples("TRANSPOSE_CONV", types=REAL)
def _transpose_conv(s):
    sizes, taps, counts, fields = windows(s, dilated=False)
    batch, depth, width = s.size(1, 2), s.size(), s.size()
    kernel, bias = kernel_and_bias(s, [width, *taps, depth], 0)
    operands = [[batch, *sizes, width], kernel, s.x([batch, *counts, depth]), bias]
    s.apply(operands[: s.size(3, 4)], "TransposeConv", [s.result(5)], **fields, **s.fused())


@samples("CONV_3D", "CONV_3D_TRANSPOSE")
def _conv_3d(s):
    (sizes, taps, counts, fields), wide, narrow = windows(s, "DHW"), s.size(1, 3), s.size(1, 3)
    kernel = s.weight(*taps, wide, narrow)
    if s.name == "CONV_3D":
        operands = [s.x([1, *sizes, wide]), kernel, s.weight(narrow)]
    else:
        operands = [[1, *sizes, wide], kernel, s.x([1, *counts, narrow]), s.weight(wide)]
    s.apply(operands, "Conv3D", **fields, **s.fused())


@samples("AVERAGE_POOL_2D", "MAX_POOL_2D", types=("float32", *CODES))
@samples("L2_POOL_2D")
def _pool(s):
    sizes, taps, _, fields = windows(s, dilated=False)
    fields |= {"filterHeight": taps[0], "filterWidth": taps[1]}
    s.apply([s.x([s.size(1, 2), *sizes, s.size()])], "Pool2D", **fields, **s.fused())


@samples("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(s):
    fields = dict(zip(("bias", "alpha", "beta"), s.random.uniform(0.2, 1.5, 3), strict=True))
    s.apply([s.x(s.shape(4))], "LocalResponseNormalization", radius=s.size(0, 4), **fields)


@samples("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", types=REAL[:-1])
def _resize(s):
    sizes = [s.size(1, 70), s.size(1, 70)]
    resized = s.pick([s.size(1, 70), s.size(1, 70)], [n * s.size(1, 3) for n in sizes])
    flags = s.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    s.steps = int(s.name == "RESIZE_BILINEAR")
    s.apply([s.x([1, *sizes, 2]), resized], s.name.title().replace("_", ""), **flags)


@samples("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", types=ANY[:-1])
def _depth_and_space(s):
    block, (n, h, w, c) = s.size(1, 3), s.shape(4)
    shape = [n, h, w, c * block**2] if s.name[0] == "D" else [n, h * block, w * block, c]
    s.apply([s.x(shape)], s.name.title().replace("_", ""), blockSize=block)


@samples("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", types=ANY)
def _batch_and_space(s):
    batch, *sizes, depth = s.shape(3)
    blocks = [s.size(1, 3) for _ in sizes]
    befores = [s.size(0, 3) for _ in sizes]
    ends = [[a, -(a + n) % block] for a, n, block in zip(befores, sizes, blocks, strict=True)]
    if s.name[0] == "B":
        sizes = [(n + sum(x)) // block for n, x, block in zip(sizes, ends, blocks, strict=True)]
        batch *= int(np.prod(blocks))
    s.apply([s.x([batch, *sizes, depth]), blocks, ends])


@samples("SHAPE", "RANK")
def _shape(s):
    options = ("Shape", {"outType": 2}) if s.name == "SHAPE" else ("", {})
    s.apply([s.x(s.shape())], options[0], ["int32"], **options[1])


@samples("BROADCAST_ARGS")
def _broadcast_args(s):
    s.apply([[*shape, 2] for shape in s.broadcastable()[:2]], results=["int32"])


@samples("RANGE", types=("float32", "int32"))
def _range(s):
    start, step = s.size(-5, 5), s.pick(-3, -1, 1, 2) * (0.75 if s.dtype == "float32" else 1)
    s.apply([scalar(x, s.dtype) for x in (start, start + np.sign(step) * s.size(1, 20), step)])


@samples("RESHAPE", "TRANSPOSE", "EXPAND_DIMS", "TILE", "BROADCAST_TO", "REVERSE_V2", types=ANY)
def _rearrangement(s):
    shape = s.shape()
    operand = {
        "RESHAPE": [*s.random.permutation(shape)[1:], -1],
        "TRANSPOSE": list(s.random.permutation(len(shape))),
        "EXPAND_DIMS": [s.axis([1, *shape])],
        "TILE": [s.size(1, 3) for _ in shape],
        "BROADCAST_TO": [2, *(s.size() if n == 1 else n for n in shape)],
        "REVERSE_V2": [s.axis(shape)],
    }[s.name]
    result = s.w.tensor(s.dtype, **s.pick(s.scaling, s.new_scaling(), {}))
    s.apply([s.either(s.values(shape), **s.scaling), operand], results=[result])


@samples("SQUEEZE", types=ANY)
def _squeeze(s):
    shape = [s.pick(1, n) for n in s.shape()]
    axes = [at - s.pick(0, len(shape)) for at, n in enumerate(shape) if n == 1 and s.flag()]
    s.apply([s.x(shape)], "Squeeze", squeezeDims=axes)


@samples("FILL", types=ANY[:3])
def _fill(s):
    s.apply([s.shape(), s.x([])])


@samples("CONCATENATION", "PACK", types=ANY)
def _join(s):
    shape, count = s.shape(1, 3), s.size(1, 3)
    if s.name == "PACK":
        operands = [s.either(s.values(shape), **s.scaling) for _ in range(count)]
        return s.apply(operands, "Pack", axis=s.axis([1, *shape]), valuesCount=count)
    axis, operands, s.steps = s.axis(shape), [], int(s.dtype == "uint8")
    for _ in range(count):
        shape[axis] = s.size()
        operands.append(s.either(s.values(shape), **s.new_scaling() if s.steps else s.scaling))
    return s.apply(operands, "Concatenation", axis=axis)


@samples("UNPACK", "SPLIT", "SPLIT_V", types=ANY)
def _divide(s):
    shape, parts = s.shape(), s.shape()
    axis, count = s.axis(shape), len(parts)
    results = [s.result() for _ in parts]
    shape[axis] = {"UNPACK": count, "SPLIT": count * parts[0], "SPLIT_V": sum(parts)}[s.name]
    if s.name == "UNPACK":
        s.apply([s.x(shape)], "Unpack", results, axis=axis, num=count)
    elif s.name == "SPLIT":
        s.apply([scalar(axis), s.x(shape)], "Split", results, numSplits=count)
    else:
        parts[0] = s.pick(parts[0], -1)
        s.apply([s.x(shape), parts, scalar(axis)], "SplitV", results, numSplits=count)


@samples("SLICE", types=ANY)
def _slice(s):
    shape = s.shape()
    starts = s.ints(0, shape)
    sizes = [s.size(1, n - start) for n, start in zip(shape, starts, strict=True)]
    if s.flag():
        s.apply([s.x(shape), s.given(starts), sizes])
    else:
        s.apply([s.x(shape), starts, [s.pick(n, -1) for n in sizes]])


@samples("STRIDED_SLICE", types=ANY)
def _strided_slice(s):
    shape = s.shape()
    masks = dict.fromkeys(("ellipsis", "newAxis", "shrinkAxis", "begin", "end"), 0)
    columns, rest = [], list(shape)
    while rest and (not columns or s.size() > 1):
        kind = s.pick("range", "range", "range", "shrinkAxis", "newAxis", "ellipsis")
        is_used = kind == "range" or (masks[kind] and kind != "shrinkAxis")
        marks, column = [kind], [0, 0, 1]
        if is_used:
            size, step = rest.pop(0), s.pick(1, 1, 2, -1, -2)
            low = s.size(0, size - 1)
            ends = [low, s.size(low + 1, size + 2)] if step > 0 else [low, -size - 1]
            column = [ends[0] - s.pick(0, size), ends[1], step]
            marks = [mask for mask in ("begin", "end") if s.flag()]
        elif kind == "shrinkAxis":
            at = s.axis(range(rest.pop(0)))
            column = [at, at + 1, 1]
        elif kind == "ellipsis":
            rest = rest[s.size(1, len(rest)) :]  # LiteRT mistakes an ellipsis of no axes.
        for mask in marks:
            masks[mask] |= 1 << len(columns)
        columns.append(column)
    columns += [[0, n, 1] for n in rest] * bool(masks["ellipsis"])
    fields = {f"{mask}Mask": bits for mask, bits in masks.items()}
    s.apply([s.x(shape), *np.int32(columns).T.copy()], "StridedSlice", **fields)


@samples("PAD", "PADV2", "MIRROR_PAD", types=ANY)
def _pad(s):
    shape, mode = s.shape(), s.size(0, 1)
    pairs = [[s.size(0, n - 1 + mode), s.size(0, n - 1 + mode)] for n in shape]
    if s.name == "MIRROR_PAD":
        return s.apply([s.x(shape), pairs], "MirrorPad", mode=mode)
    filler = [s.either(s.values([1]), **s.scaling)] if s.name == "PADV2" else []
    return s.apply([s.x(shape), pairs, *filler])


@samples("DILATE", "STABLEHLO_PAD", types=ANY[:3])
def _dilate(s):
    shape = s.shape(1, 3)
    steps = s.ints(1, 4, len(shape))
    if s.name == "DILATE":
        return s.apply([s.x(shape), steps, s.x([])])
    edges = {f"edgePadding{end}": s.ints(0, 3, len(shape)).tolist() for end in ("Low", "High")}
    gaps = (steps - 1).tolist()
    return s.apply([s.x(shape), s.x([])], "StablehloPad", interiorPadding=gaps, **edges)


@samples("GATHER", types=ANY)
def _gather(s):
    shape = s.shape()
    axis = s.axis(shape)
    shared = s.size(0, axis % len(shape))
    indices = s.ints(0, shape[axis], shape[:shared] + s.shape(0, 2)).astype(s.pick("i4", "i8"))
    shared -= s.pick(0, indices.ndim) if shared < indices.ndim else 0
    operands = [s.either(s.values(shape), **s.scaling), s.either(indices)]
    s.apply(operands, "Gather", axis=axis, batchDims=shared)


@samples("GATHER_ND", types=ANY)
@samples("SCATTER_ND", types=ANY[:3])
def _by_index_tuples(s):
    shape, front = s.shape(), s.shape(1, 2)
    depth = s.size(1, len(shape))
    indices = s.either(s.ints(0, shape[:depth], [*front, depth]))
    gathers = s.name == "GATHER_ND"
    s.apply([s.x(shape), indices] if gathers else [indices, s.x(front + shape[depth:]), shape])


@samples("EMBEDDING_LOOKUP", types=("float32", "int8", "uint8"))
def _embedding_lookup(s):
    shape = s.shape(2, 3)
    scale = s.random.uniform(0.1, 1, s.pick(1, shape[0])) if s.scaling else None
    table = s.w.constant(s.values(shape), scale=scale)
    s.apply([s.given(s.ints(0, shape[0], s.size())), table], results=["float32"])


@samples("ONE_HOT", types=ANY[:3])
def _one_hot(s):
    shape, depth = s.shape(0, 3), s.size()
    operands = [s.either(s.ints(-2, depth + 2, shape)), scalar(depth)]
    operands += [s.either(s.values([])), s.either(s.values([]))]
    s.apply(operands, "OneHot", axis=s.size(-1, len(shape)))


@samples("DYNAMIC_UPDATE_SLICE", types=("float32", "int32", "int8", "bool"))
def _dynamic_update_slice(s):
    shape = s.shape()
    update = s.either(s.values([s.size(1, n) for n in shape]), **s.scaling)
    s.apply([s.x(shape), update, s.either(s.ints(-2, 7, len(shape)))])


@samples("SPARSE_TO_DENSE", types=ANY[:3])
def _sparse_to_dense(s):
    shape, count = s.shape(), s.size()
    indices = s.either(s.ints(0, shape, [count, len(shape)]))
    s.apply([indices, shape, s.x(s.pick([], [count])), s.x([])], "SparseToDense")


@samples("SEGMENT_SUM", types=ANY[:3])
def _segment_sum(s):
    shape = s.shape()
    s.apply([s.x(shape), np.int32([0, *s.ints(0, 2, shape[0] - 1).cumsum()])])


@samples(*(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")), types=ANY[:3])
def _unsorted_segments(s):
    shape, count = s.shape(1, 3), s.size()
    segments = s.ints(-1, count, shape[: s.size(1, len(shape))])
    s.apply([s.x(shape), s.either(segments), scalar(count)])


@samples("REVERSE_SEQUENCE", types=ANY[:3])
def _reverse_sequence(s):
    shape = s.shape(2)
    batch, time = s.random.permutation(len(shape))[:2].tolist()
    lengths = s.either(s.ints(0, shape[time] + 1, shape[batch]))
    s.apply([s.x(shape), lengths], "ReverseSequence", batchDim=batch, seqDim=time)


@samples("MATRIX_DIAG", "MATRIX_SET_DIAG", types=ANY[:3])
def _diagonal(s):
    shape = s.shape(2)
    diagonal = s.x([*shape[:-2], min(shape[-2:])])
    s.apply([diagonal] if s.name == "MATRIX_DIAG" else [s.x(shape), diagonal])


@samples("BUCKETIZE")
def _bucketize(s):
    boundaries = np.sort(s.floats(s.size()).round()).tolist()
    s.apply([s.x(s.shape(), np.round)], "Bucketize", ["int32"], boundaries=boundaries)


@samples("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG")
def _spectrum(s):
    lengths = s.w.constant([s.pick(1, 4, 8), s.pick(4, 8, 16)])
    x = s.x([s.size(1, 2), s.size(1, 9), s.size(1, 20)])
    spectrum = s.w.apply("RFFT2D", [x, lengths], [s.w.tensor("complex64")])
    if s.name == "RFFT2D":
        spectrum = s.w.apply("RESHAPE", [spectrum, s.w.constant([-1])], [s.w.tensor("complex64")])
        s.name = "COMPLEX_ABS"
    s.apply([spectrum])


def recurrent_input(s):
    """The input, the number of texts and of features, and the options."""
    batch, depth, fields = s.size(1, 3), s.size(), {"fusedActivationFunction": s.pick(4, 4, 1, 3)}
    shape = [batch, depth]
    if "SEQUENCE" in s.name:
        fields["timeMajor"] = s.flag()
        shape.insert(0 if fields["timeMajor"] else 1, s.size(1, 3))
    if s.name.startswith("BI"):
        # LiteRT's merged batch-major LSTM reads past the end of its state.
        fields["mergeOutputs"] = s.flag() and (fields["timeMajor"] or "RNN" in s.name)
    results = ["float32"] * (1 if fields.get("mergeOutputs", True) else 2)
    return shape, batch, depth, fields | {"results": results}


@samples("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(s):
    shape, batch, depth, fields = recurrent_input(s)
    widths, operands = [s.size() for _ in range(1 + s.name.startswith("BI"))], [s.x(shape)]
    for n in widths:
        operands += [s.weight(n, depth), s.weight(n, n), s.weight(n), s.w.variable(batch, n)]
    if len(widths) == 2:
        second = s.pick(False, True) and s.x(shape)
        weights = [s.weight(n, depth) for n in widths] if second and s.flag() else [-1, -1]
        operands += [second or -1, *weights]
    options = {"R": "RNN", "U": "SequenceRNN", "B": "BidirectionalSequenceRNN"}[s.name[0]]
    s.apply(operands, options, **fields)


@samples("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(s):
    shape, batch, depth, fields = recurrent_input(s)
    is_coupled, peeps, projects, width = s.flag(), s.flag(), s.flag(), s.size(2, 6)
    shown, ways = s.size() if projects else width, 1 + s.name.startswith("BI")

    def gates(*sizes, count=4, are_there=True):
        first = int(is_coupled) if are_there else count
        return [-1] * first + [s.weight(*sizes) for _ in range(first, count)]

    operands = [s.x(shape)]
    for _ in range(ways):
        operands += gates(width, depth) + gates(width, shown)
        operands += gates(width, count=3, are_there=peeps) + gates(width)
        operands += [s.weight(shown, width), s.pick(s.weight(shown), -1)] if projects else [-1, -1]
    operands += [s.w.variable(batch, n) for n in (shown, width) * ways]
    if ways == 1:
        operands += gates(width, are_there=s.flag())
    else:
        second = s.flag() and s.x(shape)
        mixes = bool(second) and s.flag()
        operands += [second or -1]
        operands += gates(width, depth, are_there=mixes) + gates(width, depth, are_there=mixes)
    fields |= {"cellClip": s.pick(0, 0.4), "projClip": s.pick(0, 0.3)}
    s.apply(operands, s.name.title().replace("_", "").replace("Lstm", "LSTM"), **fields)


@samples("SVDF")
def _svdf(s):
    (batch, depth, units, length), rank = s.shape(4), s.size(1, 3)
    weights = [s.weight(units * rank, depth), s.weight(units * rank, length)]
    state = s.w.variable(batch, units * rank * length)
    operands = [s.x([batch, depth]), *weights, s.pick(s.weight(units), -1), state]
    s.apply(operands, "SVDF", rank=rank, **s.fused())
