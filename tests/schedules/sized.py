"""Runs kernels whose sizes a run chooses, at ragged live sizes, against numpy.

Memory beyond the live sizes holds NaN, and the output must keep its marks there.
test_sized.py runs this under Oclgrind: python -m tests.schedules.sized FOLDER
"""

import dataclasses
import itertools
import math
import random
import sys
from pathlib import Path

import numpy as np
from tvm import ir, tirx

import flashmem_tvm as flashmem
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    as_index,
    cast,
    load,
    new_buffer,
    offset_of,
    round_up,
    row_major_strides,
    shape_of,
    simplify_indices,
)
from flashmem_tvm.ir.kernel import Kernel, Kind, Reduction, read_kernel, write_kernel
from flashmem_tvm.ir.stage import Reducer
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.tuning.trial_package import write_trial
from tests.schedules.sweep import is_small

SMALL_GPU = dataclasses.replace(TARGETS["gpu"], cores=2, busy_items=256, max_group_size=64)
MARK = -7.0
ZERO = tirx.const(0, "float32")


def size(name, low, high):
    return sizes.of(sizes.Variable(name, low, high))


ROWS, LENGTH, COLUMNS = size("rows", 0, 9), size("length", 0, 70), size("columns", 0, 10)


class Tensor:
    """With `padded`, its rows are whole vectors."""

    def __init__(self, *shape, padded=False):
        self.shape = shape
        self.stored = (*shape[:-1], round_up(shape[-1], 4) if padded else shape[-1])
        self.buffer = new_buffer("x", [sizes.bound(sizes.product(self.stored))], "float32")

    def offset(self, *indices):
        return offset_of(indices, row_major_strides(self.stored))

    def __getitem__(self, indices):
        return load(self.buffer, [self.offset(*indices)])

    def filled(self, at, content, rest):
        """The buffer, with `content(shape)` at the live sizes, and that content."""
        shape, stored = ([int(sizes.evaluate(s, at)) for s in e] for e in (self.shape, self.stored))
        flat = np.full(shape_of(self.buffer), rest, np.float32)
        live = flat[: math.prod(stored)].reshape(stored)[..., : shape[-1]]
        live[...] = content(shape)
        return flat, live


@dataclasses.dataclass
class Case:
    inputs: list
    output: Tensor
    kernel: Kernel
    reference: object


def case(inputs, output, axes, reductions, indices, value, reference, kind=None):
    kernel = Kernel(
        tuple(each.buffer for each in inputs),
        output.buffer,
        *axes,
        tuple(reductions),
        output.offset(*indices),
        value,
    )
    simplifier = Simplifier([*axes, *dict.fromkeys(each.k for each in reductions)])
    kernel = kernel.map_expressions(lambda expr: simplify_indices(expr, simplifier))
    kernel = dataclasses.replace(kernel, index=simplifier.simplify(kernel.index))
    kernel = dataclasses.replace(kernel, kind=kind) if kind else kernel.classified()
    return Case(inputs, output, read_kernel(write_kernel(kernel)), reference)


def axes_of(*extents):
    axes = [Axis.new(name, extent) for name, extent in zip("bmnk", extents, strict=True)]
    return axes[:3], axes[3], [each.var for each in axes]


def reduced(reducer, k, value):
    return Reduction(ir.Var("reduced", "float32"), reducer, k, value)


def product(rows=ROWS, length=LENGTH, columns=COLUMNS, batches=2):
    """Attention's two products are this, with sized columns or a sized reduction."""
    x, w = Tensor(batches, rows, length, padded=True), Tensor(batches, length, columns)
    y = Tensor(batches, rows, columns, padded=True)
    axes, k_axis, (b, m, n, k) = axes_of(batches, rows, columns, length)
    total = reduced(Reducer.SUM, k_axis, tirx.Mul(x[b, m, k], w[b, k, n]))
    return case([x, w], y, axes, [total], (b, m, n), total.result, np.matmul)


def batches():
    return product(3, 5, 6, size("batches", 0, 3))


def convolution(high=7, channels=4, filters=6, low=0):
    height, width = size("height", low, high), size("width", low, high)
    x, w = Tensor(height, width, channels), Tensor(9 * channels, filters, padded=True)
    y = Tensor(height * width, filters, padded=True)
    axes, k_axis, (_, m, n, k) = axes_of(1, height * width, filters, 9 * channels)
    row = m // as_index(width) + k // (3 * channels) - 1
    column = m % as_index(width) + k // channels % 3 - 1
    inside = tirx.all(row >= 0, row < as_index(height), column >= 0, column < as_index(width))
    left = tirx.Select(inside, x[row, column, k % channels], ZERO)
    total = reduced(Reducer.SUM, k_axis, tirx.Mul(left, w[k, n]))

    def reference(x, w):
        padded, (rows, columns, _) = np.pad(x, ((1, 1), (1, 1), (0, 0))), x.shape
        windows = [padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
        return np.concatenate(windows, 2).reshape(rows * columns, len(w)) @ w

    return case([x, w], y, axes, [total], (m, n), total.result, reference)


def softmax():
    rows, length = size("rows", 0, 5), size("length", 0, 43)
    x, y = Tensor(2, rows, length, padded=True), Tensor(2, rows, length)
    axes, k_axis, (b, m, n, k) = axes_of(2, rows, length, length)
    peak = reduced(Reducer.MAX, k_axis, x[b, m, k])
    total = reduced(Reducer.SUM, k_axis, tirx.exp(x[b, m, k] - peak.result))
    value = tirx.exp(x[b, m, n] - peak.result) / total.result

    def reference(x):
        return np.exp(x) / np.exp(x).sum(2, keepdims=True)

    return case([x], y, axes, [peak, total], (b, m, n), value, reference)


def attention():
    length = size("length", 1, 21)
    queries, keys = Tensor(2, ROWS, 7), Tensor(2, length, 7)
    values, y = Tensor(2, length, 6), Tensor(2, ROWS, 6)
    axes, k_axis, (b, m, n, k) = axes_of(2, ROWS, 6, length)
    depth = Axis.new("d", 7)
    score = reduced(Reducer.SUM, depth, tirx.Mul(queries[b, m, depth.var], keys[b, k, depth.var]))
    peak = reduced(Reducer.MAX, k_axis, score.result)
    total = reduced(Reducer.SUM, k_axis, tirx.exp(score.result - peak.result))
    mixed = reduced(Reducer.SUM, k_axis, tirx.Mul(total.value, values[b, k, n]))

    def reference(queries, keys, values):
        shares = np.exp(queries @ keys.transpose(0, 2, 1))
        return shares / shares.sum(2, keepdims=True) @ values

    inputs, reductions = [queries, keys, values], [score, peak, total, mixed]
    value = mixed.result / total.result
    return case(inputs, y, axes, reductions, (b, m, n), value, reference, Kind.ATTENTION)


def row_maximum():
    length = size("length", 0, 21)
    x, y = Tensor(3, length), Tensor(3, 1)
    axes, k_axis, (_, m, n, k) = axes_of(1, 3, 1, length)
    peak = reduced(Reducer.MAX, k_axis, x[m, k])
    return case([x], y, axes, [peak], (m, n), peak.result, lambda x: x.max(1, None, True, -np.inf))


def column_sums():
    """The size is a value too."""
    rows, columns = size("rows", 0, 6), size("columns", 0, 9)
    x, y = Tensor(2, rows, columns, padded=True), Tensor(2, columns, padded=True)
    axes, k_axis, (_, m, n, k) = axes_of(1, 2, columns, rows)
    total = reduced(Reducer.SUM, k_axis, x[m, k, n])
    value = total.result + cast(as_index(rows), "float32")
    return case([x], y, axes, [total], (m, n), value, lambda x: x.sum(1) + x.shape[1])


def transpose(high=9, depth=4):
    rows, columns = size("rows", 0, high), size("columns", 0, high)
    x, y = Tensor(columns, rows, depth), Tensor(rows, columns * depth)
    axes, _, (_, _, n, _) = axes_of(1, 1, rows * columns * depth, 1)
    row, rest = n // as_index(columns * depth), n % as_index(columns * depth)

    def reference(x):
        return x.transpose(1, 0, 2).reshape(x.shape[1], len(x) * depth)

    return case([x], y, axes, [], (row, rest), x[rest // depth, row, rest % depth], reference)


def large_transpose():
    """Its divisions are too large for a reciprocal."""
    return transpose(1100, 1)


def paired():
    """A case whose default, on a small GPU, has a tiling for small runs and one for large."""
    return convolution(16, 16, 8)


CASES = [product, batches, convolution, softmax, attention, row_maximum, column_sums, transpose]


def live_sizes(kernel):
    """Each variable at 0, 1, an odd size and its bound, beside the others' odd sizes."""
    variables = list(dict.fromkeys(v for each in kernel.sizes for v in sizes.variables_of(each)))
    odd = {each: each.high // 2 | 1 for each in variables}
    ends = [odd | {each: value} for each in variables for value in {each.low, 1, each.high}]
    return [odd, {each: each.high for each in variables}, *ends]


def settings_for(rule):
    small, chance = list(filter(is_small, rule.settings())), random.Random(0)
    kinds = itertools.groupby(sorted(small, key=kind_of), kind_of)
    return [chance.choice(list(each)) for _, each in kinds]


def kind_of(setting):
    is_shared = setting.get("items_k", setting.get("team", setting.get("rows"))) > 1
    return setting.get("staged", 0), is_shared


def check(case, folder, runs=None, settings=settings_for, target=TARGETS["gpu"]):
    chance = np.random.default_rng(0)
    rule, runs = rule_for(case.kernel, target), runs or live_sizes(case.kernel)
    trials = list(itertools.product([schedule(rule, each) for each in settings(rule)], runs))
    arrays = [np.zeros(shape_of(each.buffer), np.float32) for each in (*case.inputs, case.output)]
    with open(path := Path(folder, "sized.fmem"), "wb") as file:
        names = list(write_trial(file, target, trials, arrays, repeats=1))
    with flashmem.load(path) as model:
        for number, (_, at) in enumerate(trials):
            given = [each.filled(at, chance.standard_normal, np.nan) for each in case.inputs]
            answer = case.reference(*(live for _, live in given))
            expected, _ = case.output.filled(at, answer.reshape, MARK)
            buffers = [*(flat for flat, _ in given), np.full_like(expected, MARK)]
            result = model.run(dict(zip(names, buffers, strict=True)), entry=str(number))["y"]
            limit = 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(result, expected, atol=limit, err_msg=str((number, at)))
        return model.device_name, rule.name


if __name__ == "__main__":
    for each in CASES:
        print(*check(each(), sys.argv[1]))
    check(paired(), sys.argv[1], settings=lambda rule: [rule.default()], target=SMALL_GPU)
