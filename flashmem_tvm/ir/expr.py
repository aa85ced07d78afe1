"""Walking, rewriting and simplifying TIR expressions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import tvm_ffi
from tvm import ir, sym, tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.indices import Indices, as_divisor
from flashmem_tvm.ir.size_vars import as_factor, sizes_in
from flashmem_tvm.ir.sizes import Extent, Shape, Size, bound

E = TypeVar("E", bound=Extent)


@dataclass(frozen=True, eq=False)
class Axis:
    """An int32 variable that ranges over [0, size). A size that a run chooses may be 0."""

    var: ir.Var
    size: Extent

    @staticmethod
    def new(name: str, size: Extent) -> "Axis":
        return Axis(ir.Var(name, "int32"), size)

    @property
    def extent(self) -> int:
        """The size at its bound."""
        return bound(self.size)


def dtype_of(expr: ir.Expr) -> str:
    return str(expr.ty.dtype)


def shape_of(buffer: ir.Var) -> tuple[int, ...]:
    return tuple(int(size) for size in buffer.shape)


def new_buffer(name: str, shape: Sequence[int], dtype: str, scope: str = "") -> ir.Var:
    return tirx.decl_buffer(tuple(shape), dtype, name, scope=scope, layout=None)


def as_index(value: ir.Expr | Extent) -> ir.Expr:
    return as_factor(value) if isinstance(value, int | Size) else value


def cast(expr: ir.Expr, dtype: str) -> ir.Expr:
    """As a kernel converts. TVM refuses a constant that would wrap, and takes 0.5 to be false."""
    if dtype_of(expr) == dtype:
        return expr
    if not isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return expr.astype(dtype)
    with np.errstate(all="ignore"):
        return tirx.const(np.array(expr.value, dtype_of(expr)).astype(dtype).item(), dtype)


def load(buffer: ir.Var, indices: Iterable[ir.Expr | int]) -> ir.Expr:
    return tirx.BufferLoad(buffer, [as_index(index) for index in indices])


def substitute(expr: ir.Expr, values: Mapping[ir.Var, ir.Expr | int]) -> ir.Expr:
    """Replace variables, or buffers, all at once."""
    return tvm_ffi.structural_map(expr, (ir.Var, lambda var: as_index(values.get(var, var))))


def map_loads(expr: ir.Expr, replace: Callable[[ir.TensorLoad], ir.Expr]) -> ir.Expr:
    """Replace every load, innermost first."""
    return tvm_ffi.structural_map(expr, (ir.TensorLoad, replace))


def replaced(expr: ir.Expr, old: ir.Expr, new: ir.Expr) -> ir.Expr:
    """With `new` for every part that is written like `old`."""
    return tvm_ffi.structural_map(
        expr, (type(old), lambda part: new if tvm_ffi.structural_equal(part, old) else part)
    )


def nodes_in(expr: ir.Expr, kind: type | tuple[type, ...]) -> list[ir.Expr]:
    """Every occurrence of a kind of node, innermost first."""
    found: list[ir.Expr] = []
    tvm_ffi.structural_walk(expr, [(kind, found.append)])
    return found


def loads_in(expr: ir.Expr) -> list[ir.TensorLoad]:
    return nodes_in(expr, ir.TensorLoad)


def variables_in(expr: ir.Expr) -> set[ir.Var]:
    return set(nodes_in(expr, ir.Var))


def analyzer_for(axes: Iterable[Axis]) -> sym.Analyzer:
    analyzer = sym.Analyzer()
    for axis in axes:
        analyzer.bind(axis.var, ir.Range(0, axis.extent))
    return analyzer


class Simplifier:
    """For indices over some axes: TVM's simplifier, or ours where an index has sizes in it."""

    def __init__(self, axes: Iterable[Axis]) -> None:
        self._axes = tuple(axes)
        self._analyzer = analyzer_for(self._axes)

    def simplify(self, index: ir.Expr) -> ir.Expr:
        if not sizes_in(index) or dtype_of(index) != "int32":
            return simplify_index(index, self._analyzer)
        indices = Indices({axis.var: axis.size for axis in self._axes})
        return indices.write(indices.read(index))


def simplify_index(index: ir.Expr, analyzer: sym.Analyzer) -> ir.Expr:
    """Leaves as it is any part that comes from data, which may wrap, round or be NaN."""
    if not _is_data(index):
        return analyzer.simplify(index)
    hidden: dict[tvm_ffi.StructuralKey, ir.Var] = {}

    def hide(part: ir.Expr, mutator: tvm_ffi.structural.StructuralMutator) -> ir.Expr:
        if not _is_data(part):
            return part
        if isinstance(part, tirx.Select) and not _is_data(part.condition):
            return mutator.default_mutate(part)
        return hidden.setdefault(tvm_ffi.StructuralKey(part), ir.Var("data", part.ty))

    kinds = (tirx.Cast, tirx.Select, ir.TensorLoad)
    plain = analyzer.simplify(tvm_ffi.structural_mutate(index, [(kinds, hide)]))
    return substitute(plain, {variable: part.key for part, variable in hidden.items()})


def _is_data(expr: ir.Expr) -> bool:
    """Indices are never unsigned."""
    parts = nodes_in(expr, (ir.TensorLoad, tirx.Cast))
    return any(isinstance(part, ir.TensorLoad) or "uint" in dtype_of(part) for part in parts)


def simplify_indices(expr: ir.Expr, analyzer: Simplifier) -> ir.Expr:
    """Simplify where loads read and leave the arithmetic on values, which is not associative."""
    return map_loads(
        expr, lambda at: load(at.source, [analyzer.simplify(index) for index in at.indices])
    )


def row_major_strides(shape: Sequence[Extent]) -> Shape:
    return tuple(sizes.product(shape[dim + 1 :]) for dim in range(len(shape)))


def offset_of(indices: Iterable[ir.Expr | int], strides: Sequence[Extent]) -> ir.Expr:
    terms = (as_index(at) * as_index(stride) for at, stride in zip(indices, strides, strict=True))
    return sum(terms, as_index(0))


def unravel(position: ir.Expr, axes: Sequence[Axis]) -> dict[ir.Var, ir.Expr]:
    """The value of each axis at a row-major position among them."""
    strides = map(as_divisor, row_major_strides([axis.size for axis in axes]))
    return {
        axis.var: position // stride % as_divisor(axis.size) if dim else position // stride
        for dim, (axis, stride) in enumerate(zip(axes, strides, strict=True))
    }


def live_volume(axes: Iterable[Axis]) -> Extent:
    return sizes.product(axis.size for axis in axes)


def volume(axes: Iterable[Axis]) -> int:
    """At the bounds."""
    return bound(live_volume(axes))


def linear_form(expr: ir.Expr, axes: Sequence[Axis]) -> list[Extent] | None:
    """The coefficient of each axis and then the constant, or None if `expr` is not affine."""
    if sizes_in(expr):
        indices = Indices({axis.var: axis.size for axis in axes})
        factors = sizes.by_element(indices.read(expr))
        form = [factors.pop((indices.position(axis.var),), 0) for axis in axes]
        return None if factors.keys() - {()} else [*form, factors.get((), 0)]
    if not axes:
        return [expr.value] if isinstance(expr, tirx.IntImm) else None
    analyzer = sym.Analyzer()
    terms = [
        analyzer.simplify(term)
        for term in sym.detect_linear_equation(expr, [axis.var for axis in axes])
    ]
    if not terms or not all(isinstance(term, tirx.IntImm) for term in terms):
        return None
    return [term.value for term in terms]


def ceil_div(a: E, b: int) -> E:
    return (a + b - 1) // b  # type: ignore[return-value]


def round_up(a: E, multiple: int) -> E:
    return ceil_div(a, multiple) * multiple  # type: ignore[return-value]
