"""A Hypothesis strategy for small ONNX graphs, with awkward sizes and every kind of kernel.

Some have sizes in a range, which the sketch follows as `Size`s, and some have branches.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import strategies as st
from onnx import helper

from flashmem_tvm.ir import sizes as algebra
from flashmem_tvm.ir.sizes import Size, Variable, bound_shape, is_fixed
from tests.frontends.harness import floats, ints, make_model

SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 33])
WIDTHS = st.sampled_from([1, 3, 4, 10, 32, 67, 130, 260])
MAX_ELEMENTS = 20_000


@dataclass
class Sketch:
    draw: object
    shapes: dict = field(default_factory=dict)
    nodes: list = field(default_factory=list)
    constants: dict = field(default_factory=dict)
    numbers: object = field(default_factory=itertools.count)

    def choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def weight(self, *shape, fan_in=1):
        return self.constant(floats(*shape, seed=len(self.constants)) / np.float32(fan_in**0.5))

    def node(self, operator, inputs, shape, **attributes):
        name = f"t{next(self.numbers)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        self.shapes[name] = tuple(shape)
        return name

    def helper_node(self, operator, inputs, **attributes):
        """Its result is no tensor to go on from."""
        name = self.node(operator, inputs, (), **attributes)
        del self.shapes[name]
        return name

    def axis(self, shape):
        return self.choose(range(len(shape)))


def least(size):
    return algebra.bounds(size)[0]


def unary(s, x, shape):
    return s.node(s.choose(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Gelu"]), [x], shape)


def binary(s, x, shape):
    operator = s.choose(["Add", "Sub", "Mul", "Max"])
    partners = [name for name, its in s.shapes.items() if its == shape]
    sizes = [s.choose([1, size]) if is_fixed([size]) else 1 for size in shape[s.axis(shape) :]]
    other = s.choose(partners) if s.choose([True, False]) else s.weight(*sizes)
    return s.node(operator, s.choose([[x, other], [other, x]]), shape)


def matmul(s, x, shape):
    if not is_fixed(shape[-1:]):
        return transpose(s, x, shape)
    width, batch = s.draw(WIDTHS), s.choose([(), shape[:-2] * is_fixed(shape[:-2])])
    weight = s.weight(*batch, shape[-1], width, fan_in=shape[-1])
    return s.node("MatMul", [x, weight], (*shape[:-1], width))


def weight_first(s, x, shape):
    if not is_fixed(shape[-2:-1]):
        return matmul(s, x, shape)
    height = s.draw(SIZES)
    weight = s.weight(height, shape[-2], fan_in=shape[-2])
    return s.node("MatMul", [weight, x], (*shape[:-2], height, shape[-1]))


def attention(s, x, shape):
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    keys = s.node("Transpose", [s.node("Tanh", [x], shape)], [shape[i] for i in order], perm=order)
    scores = s.node("MatMul", [s.node("Sigmoid", [x], shape), keys], (*shape[:-1], shape[-2]))
    return s.node("MatMul", [s.node("Softmax", [scores], s.shapes[scores]), x], shape)


def convolution(s, x, shape):
    if len(shape) < 3 or not is_fixed(shape[1:2]):
        return unary(s, x, shape)
    groups = s.choose([g for g in (1, 2, shape[1]) if shape[1] % g == 0])
    outs, size = groups * s.choose([1, 2, 5, 16]), s.choose([1, 2, 3])
    stride, dilation, rank = s.choose([1, 2]), s.choose([1, 2]), len(shape) - 2
    reach, ins = dilation * (size - 1), shape[1] // groups
    common = {"group": groups, "strides": [stride] * rank, "dilations": [dilation] * rank}
    if s.choose([False, False, True]):
        weight = s.weight(shape[1], outs // groups, *[size] * rank, fan_in=ins * size)
        sides = [(side - 1) * stride + reach + 1 for side in shape[2:]]
        return s.node("ConvTranspose", [x, weight], (shape[0], outs, *sides), **common)
    before = s.choose(range(reach + 1))
    weights = [s.weight(outs, ins, *[size] * rank, fan_in=ins * size**rank), s.weight(outs)]
    sides = [(side - 1) // stride + 1 for side in shape[2:]]
    pads = [before] * rank + [reach - before] * rank
    return s.node("Conv", [x, *weights], (shape[0], outs, *sides), pads=pads, **common)


def pool(s, x, shape):
    if len(shape) < 3:
        return unary(s, x, shape)
    rank, sides = len(shape) - 2, [(side + 1) // 2 for side in shape[2:]]
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    return s.node(s.choose(["MaxPool", "AveragePool"]), [x], (*shape[:2], *sides), **window)


def norm(s, x, shape):
    axis = s.axis(shape)
    if not is_fixed(shape[axis:]) or s.choose([True, False]):
        return s.node("Softmax", [x], shape, axis=axis)
    # A large epsilon, since a row that is nearly constant would magnify rounding errors.
    scale, bias = s.weight(*shape[axis:]), s.weight(*shape[axis:])
    return s.node("LayerNormalization", [x, scale, bias], shape, axis=axis, epsilon=0.1)


def reduce(s, x, shape):
    axes = {s.axis(shape), s.axis(shape)}
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    operator = s.choose(["ReduceMean", "ReduceMax", "ReduceMin"])
    result = s.node(operator, [x, s.constant(ints(*sorted(axes)))], kept)
    return s.node("Sub", [x, result], shape) if s.choose([True, False]) else result


def transpose(s, x, shape):
    order = s.draw(st.permutations(range(len(shape))))
    return s.node("Transpose", [x], [shape[axis] for axis in order], perm=order)


def reshape(s, x, shape):
    if not is_fixed(shape):
        axis, whole = s.axis(shape), s.helper_node("Shape", [x])
        if len(shape) > 2 and s.choose([True, False]):
            front = s.helper_node("Slice", [whole, s.constant(ints(0)), s.constant(ints(axis))])
            wanted = s.helper_node("Concat", [front, s.constant(ints(-1, 1))], axis=0)
            if axis < 3:
                return s.node("Reshape", [x, wanted], (*shape[:axis], math.prod(shape[axis:]), 1))
        order = s.draw(st.permutations(range(len(shape))))
        wanted = s.helper_node("Gather", [whole, s.constant(ints(*order))])
        return s.node("Reshape", [x, wanted], [shape[at] for at in order])
    left, sizes = math.prod(shape), []
    for _ in range(s.choose([1, 2, 3])):
        sizes.append(s.choose([d for d in range(1, 40) if left % d == 0]))
        left //= sizes[-1]
    return s.node("Reshape", [x, s.constant(ints(*sizes, left))], (*sizes, left))


def cut(s, x, shape):
    axis, step = s.axis(shape), s.choose([1, 2, -1])
    start = s.choose(range(least(shape[axis])))
    end = 2**31 if step > 0 else -(2**31)
    size = (shape[axis] - start + step - 1) // step if step > 0 else start + 1
    bounds = [s.constant(ints(each)) for each in (start, end, axis, step)]
    return s.node("Slice", [x, *bounds], (*shape[:axis], size, *shape[axis + 1 :]))


def join(s, x, shape):
    axis, other = s.axis(shape), s.choose(n for n, its in s.shapes.items() if its == shape)
    joined = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
    return s.node("Concat", [x, other], joined, axis=axis)


def gather(s, x, shape):
    axis = s.axis(shape)
    rows = [s.choose(range(-least(shape[axis]), least(shape[axis]))) for _ in range(3)]
    result = (*shape[:axis], 3, *shape[axis + 1 :])
    return s.node("Gather", [x, s.constant(ints(*rows))], result, axis=axis)


def pad(s, x, shape):
    pads = [s.choose([0, 0, 1, 3]) for _ in 2 * shape]
    padded = [size + pads[axis] + pads[axis + len(shape)] for axis, size in enumerate(shape)]
    mode = s.choose(["constant", "edge"])
    return s.node("Pad", [x, s.constant(ints(*pads))], padded, mode=mode)


def branch(s, x, shape):
    """Each side is a few steps of its own, and the two may end in different shapes."""
    total = s.helper_node("ReduceSum", [s.helper_node("Sign", ["x"])], keepdims=0)
    condition = s.helper_node("Greater", [total, s.constant(np.float32(0))])
    sides, ends = [], []
    for _ in range(2):
        inner, last = replace(s, shapes=dict(s.shapes), nodes=[]), x
        for _ in range(s.choose([1, 2])):
            made = step(inner, last, [*STEPS[:-1], unary])
            last = made if len(inner.shapes[made]) == len(shape) else last
        last = unary(inner, last, inner.shapes[last])
        sides.append(
            helper.make_graph(inner.nodes, last, [], [helper.make_empty_tensor_value_info(last)])
        )
        ends.append(inner.shapes[last])
    taken = algebra.of(Variable(condition, 0, 1))
    merged = [algebra.choose(taken, *pair) for pair in zip(*ends, strict=True)]
    return s.node("If", [condition], merged, then_branch=sides[0], else_branch=sides[1])


def step(s, x, steps):
    most = bound_shape(s.shapes[x])
    is_small = math.prod(most) <= MAX_ELEMENTS and max(most) <= 600
    return s.choose(steps)(s, x, s.shapes[x]) if is_small else x


STEPS = [matmul, convolution, binary, unary, norm, reduce, transpose, reshape, attention]
STEPS += [matmul, convolution, binary, weight_first, pool, cut, join, gather, pad, branch]


@st.composite
def graphs(draw):
    """A model, the shape to compile it for, and the inputs of a few runs."""
    most = (draw(st.sampled_from([1, 1, 2])), *draw(st.lists(SIZES, min_size=1, max_size=3)))
    ranges = [range(draw(st.integers(1, n)) if draw(st.booleans()) else n, n + 1) for n in most]
    shape = [
        algebra.of(Variable(f"n{axis}", each[0], each[-1])) if len(each) > 1 else each[0]
        for axis, each in enumerate(ranges)
    ]
    sketch, last = Sketch(draw, {"x": tuple(shape)}), "x"
    for _ in range(draw(st.integers(2, 8))):
        last = step(sketch, sketch.choose([last, last, last, sketch.choose(sketch.shapes)]), STEPS)
    if last == "x":
        last = unary(sketch, "x", shape)
    outputs = sorted({last, sketch.choose(name for name in sketch.shapes if name != "x")})
    model = make_model(sketch.nodes, {"x": floats(*most)}, sketch.constants, outputs)
    for size, own in zip(shape, model.graph.input[0].type.tensor_type.shape.dim, strict=True):
        if isinstance(size, Size):
            own.dim_param = str(size)
    live = [[each[0] for each in ranges], [sketch.choose(each) for each in ranges], most]
    # With the opposite signs, every branch goes the other way.
    runs = [{"x": floats(*sizes) * sign} for sizes, sign in zip(live, (1, 1, -1), strict=True)]
    return model, {"x": ranges}, runs
