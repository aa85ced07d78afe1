"""Integers that a run computes, as sums, so that the distance between two of them can be told."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from tvm import ir

from flashmem_tvm.frontends import control, shape_arithmetic
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.calls import live_shape, operator_of, tensor_dtype
from flashmem_tvm.ir.sizes import Extent, Variable

_ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}
# How many operators are looked through. Beyond that, a value is an unknown of its own.
_MAX_DEPTH = 12


class Positions:
    """Spells elements in sizes and *unknowns*, which are elements that only a run can compute."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._unknowns: dict[Variable, ir.Var] = {}
        self._elements = functools.cache(self._spelled)
        self._own = functools.cache(self._new_unknowns)
        self._values = {} if builder.is_in_region else builder.input_values

    def of(self, x: Tensor) -> list[Extent]:
        if (known := shape_arithmetic.elements(x)) is not None:
            return list(known.flat)
        return list(self._elements(self._builder.expr(x), 0).flat)

    def is_size(self, position: Extent) -> bool:
        return self._unknowns.keys().isdisjoint(sizes.variables_of(position))

    def without_waiting(self, position: Extent) -> Extent | None:
        """`position` as a size, if its unknowns are inputs of one element, which the host has."""
        inputs = set(self._builder.inputs.values())
        for variable in sizes.variables_of(position):
            var = self._unknowns.get(variable)
            if var is not None and (var not in inputs or math.prod(live_shape(var)) != 1):
                return None
        return sum(
            count * sizes.product(map(self._factor, monomial))
            for monomial, count in sizes.terms_of(position).items()
        )

    def _factor(self, atom: sizes.Atom) -> Extent:
        var = self._unknowns.get(atom) if isinstance(atom, Variable) else None
        if var is None:
            return sizes.of(atom)
        if var not in self._values:
            x = Tensor(live_shape(var), tensor_dtype(var), var=var)
            self._values[var] = control.value_as_size(self._builder, x)
        return self._values[var]

    def _spelled(self, expr: ir.Expr, depth: int) -> np.ndarray:
        if isinstance(expr, ir.GenericConst):
            return np.array(expr.value.numpy().tolist(), object)
        value = self._builder.origin(expr)
        if isinstance(value, np.ndarray):
            return value
        if isinstance(value, ir.Var | ir.GenericConst):
            return self._own(expr) if value.same_as(expr) else self._elements(value, depth)
        operands = _operands(value) if depth < _MAX_DEPTH else ()
        if not operands or not all(map(_is_few_integers, operands)):
            return self._own(expr)
        arrays = [self._elements(each, depth + 1) for each in operands]
        return np.array(_evaluated(value, arrays), object)

    def _new_unknowns(self, var: ir.Var) -> np.ndarray:
        shape, limit = tuple(map(int, live_shape(var))), np.iinfo("int64")
        elements = np.empty(shape, object)
        for index in np.ndindex(shape):
            unknown = Variable(f"unknown {len(self._unknowns)}", int(limit.min), int(limit.max))
            self._unknowns[unknown], elements[index] = var, sizes.of(unknown)
        return elements


def _is_few_integers(expr: ir.Expr) -> bool:
    shape = live_shape(expr)
    is_few = sizes.is_fixed(shape) and sizes.product(shape) <= shape_arithmetic.MAX_ELEMENTS
    return is_few and tensor_dtype(expr) in ("int32", "int64")


def _operands(value: ir.Expr) -> Sequence[ir.Expr]:
    """The tensors that `value` reads, if `_evaluated` knows its operator."""
    operator = operator_of(value)
    if operator in _ARITHMETIC:
        return list(value.args)
    if operator == "concat":
        return list(value.args[0].fields)
    widens = operator == "astype" and tensor_dtype(value) == "int64"
    return [value.args[0]] if widens or operator in ("reshape", "strided_slice") else []


def _evaluated(call: ir.Call, arrays: Sequence[np.ndarray]) -> object:
    operator = operator_of(call)
    if operator in _ARITHMETIC:
        return _ARITHMETIC[operator](*arrays)
    if operator == "concat":
        return np.concatenate(arrays, call.attrs.axis)
    result = arrays[0]
    if operator == "strided_slice":
        for axis, *bounds in zip(*(each.fields for each in call.args[1:]), strict=True):
            result = result.take(range(*map(int, bounds)), int(axis))
    return result.reshape(tuple(map(int, live_shape(call))))
