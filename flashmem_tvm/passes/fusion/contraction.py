"""Recognising a sum of products: a matmul, or a convolution of any kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.ir.expr import Axis, dtype_of, linear_form, variables_in, volume
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import is_fixed
from flashmem_tvm.ir.stage import Reducer, Stage
from flashmem_tvm.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class Contraction:
    """The sum of left[b, m, k] * right[b, k, n], where each of b, m and n is a list of axes.

    A depthwise convolution has its channels as `n`, although `left` depends on them.
    `weight` is the load that makes up `right`, when that is a weight.
    """

    left: ir.Expr
    right: ir.Expr
    b: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    weight: ir.TensorLoad | None


@dataclass(frozen=True, eq=False)
class Attention(Contraction):
    """A contraction whose left operand comes from a softmax, along the reduction, of `score`.

    `score` uses `product`, the sum over `depth` of query * key. `left` is in proportion to `share`,
    which stands for the softmax. The kernel divides by the softmax's sum, `mass`, at its end, and
    the result is 0 where `is_blank` holds.
    """

    depth: tuple[Axis, ...]
    query: ir.Expr
    key: ir.Expr
    product: ir.Var
    score: ir.Expr
    share: ir.Var
    mass: ir.Var
    is_blank: ir.Expr | None


def find_contraction(stage: Stage, weights: Mapping[ir.Var, Weight]) -> Contraction | None:
    product = stage.value
    if stage.reducer is not Reducer.SUM or not isinstance(product, tirx.Mul):
        return None
    if dtype_of(product) != "float32":
        return None
    axes = [axis for axis in stage.axes if axis.size != 1]

    def weight_load(operand: ir.Expr) -> ir.TensorLoad | None:
        at = operand.value if isinstance(operand, tirx.Cast) else operand
        if not isinstance(at, ir.TensorLoad) or at.source not in weights:
            return None
        is_float = str(at.source.dtype) in ("float32", "float16")
        forms = (linear_form(index, stage.axes + stage.reduce_axes) for index in at.indices)
        used = [*stage.reduce_axes, *(axis for axis in axes if axis.var in variables_in(at))]
        is_whole = is_fixed(axis.size for axis in used) and not sizes_in(at)
        return at if is_float and is_whole and None not in forms else None

    def fitness(operand: ir.Expr) -> tuple[bool, list[bool]]:
        """The weight goes on the right; failing that, the operand with the result's last axis."""
        used = variables_in(operand)
        return weight_load(operand) is not None, [axis.var in used for axis in reversed(axes)]

    left, right = sorted((product.a, product.b), key=fitness)
    in_left, in_right = variables_in(left), variables_in(right)
    b = tuple(axis for axis in axes if axis.var in in_left and axis.var in in_right)
    m = tuple(axis for axis in axes if axis.var not in in_right)
    n = tuple(axis for axis in axes if axis.var not in in_left and axis.var in in_right)
    weight = weight_load(right)
    if n:
        return Contraction(left, right, b, m, n, weight)
    return Contraction(left, right, (), m, b, weight) if b and weight is not None else None


def as_matrices(weight: Weight, at: ir.TensorLoad, dims: Sequence[Sequence[Axis]]) -> Weight:
    """The elements that `at` loads, with each list of axes in `dims` as one dimension."""
    axes = [axis for dim in dims for axis in dim]
    forms = np.array([linear_form(index, axes) for index in at.indices])
    shape = tuple(volume(dim) for dim in dims)

    def move(array: np.ndarray) -> np.ndarray:
        corner = array[tuple(slice(start, None) for start in forms[:, -1])]
        strides = np.array(array.strides) @ forms[:, :-1]
        sizes = [axis.extent for axis in axes]
        view = np.lib.stride_tricks.as_strided(corner, sizes, list(strides), writeable=False)
        return view.reshape(shape)

    return weight.rearranged(shape, move)
