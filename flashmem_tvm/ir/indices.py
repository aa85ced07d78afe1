"""Simplifying index arithmetic that has sizes in it.

TVM's simplifier cancels a merge of axes against their split only where the factors are constants.
Here an index is a polynomial like any size, with the axes as further atoms.
"""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.size_vars import OPERATIONS, as_factor, size_of
from flashmem_tvm.ir.sizes import Atom, Extent, Operation, Size

_SPELLINGS = {"div": tirx.floordiv, "mod": tirx.floormod, "min": tirx.min, "max": tirx.max}
_INT32 = -(1 << 31), (1 << 31) - 1


@dataclass(frozen=True, eq=False)
class Position(Atom):
    """An axis of `size` positions; or with no size, anything else, such as a load."""

    key: str
    expr: ir.Expr
    size: Extent | None
    is_size = False

    def ends(self) -> tuple[Extent, Extent] | None:
        return None if self.size is None else (0, self.size - 1)

    def bounds(self) -> tuple[int, int]:
        return _INT32 if self.size is None else (0, sizes.bound(self.size) - 1)


class Indices:
    """Reads and writes int32 expressions over `axes`, which gives the size of each."""

    def __init__(self, axes: Mapping[ir.Var, Extent]) -> None:
        self._axes, self._positions = axes, dict[ir.Expr, Position]()
        for variable in axes:
            self.position(variable)

    def position(self, expr: ir.Expr) -> Position:
        if expr not in self._positions:
            size = self._axes.get(expr)
            # Bounds are cached by key, so the key tells the range.
            key = f"#{len(self._positions):04}<{getattr(size, 'key', size)}>"
            self._positions[expr] = Position(key, expr, size)
        return self._positions[expr]

    def read(self, expr: ir.Expr) -> Extent:
        if isinstance(expr, tirx.IntImm):
            return int(expr.value)
        if isinstance(expr, ir.Var) and (size := size_of(expr)) is not None:
            return size
        if isinstance(expr, ir.Var) and self._axes.get(expr) == 1:
            return 0
        if type(expr) in OPERATIONS:
            a, b = self.read(expr.a), self.read(expr.b)
            divides = isinstance(expr, tirx.FloorDiv | tirx.FloorMod)
            b = _without_floor(b) if divides else b
            if not divides or (sizes.is_size(b) and sizes.bound(b) > 0):
                return _rejoined(OPERATIONS[type(expr)](a, b))
        return sizes.of(self.position(expr))

    def write(self, index: Extent) -> ir.Expr:
        total: list[ir.Expr] = []
        for monomial, factor in sizes.by_element(index).items():
            constant = 0 if monomial else sizes.terms_of(factor).get((), 0)
            product = functools.reduce(operator.mul, map(self._atom, monomial), as_factor(1))
            total += [product * as_factor(factor - constant), as_factor(constant)]
        return functools.reduce(operator.add, total, as_factor(0))

    def _atom(self, atom: Atom) -> ir.Expr:
        if isinstance(atom, Position):
            return atom.expr
        assert isinstance(atom, Operation)
        a, b = atom.operands
        if atom.kind in ("div", "mod"):
            return _SPELLINGS[atom.kind](self.write(a), as_divisor(b))
        return _SPELLINGS[atom.kind](self.write(a), self.write(b))


def as_divisor(size: Extent) -> ir.Expr:
    """Never 0, since a kernel may compute an element of an empty tensor, and then discard it."""
    return as_factor(sizes.maximum(size, 1))


def _without_floor(divisor: Extent) -> Extent:
    """The inverse of `as_divisor`."""
    atom = sizes.as_atom(divisor)
    if isinstance(atom, Operation) and atom.kind == "max" and 1 in atom.operands:
        size = atom.operands[atom.operands[0] == 1]
        return size if sizes.bounds(size)[0] >= 0 else divisor
    return divisor


def _rejoined(index: Extent) -> Extent:
    """With `x // d * d + x % d` as `x`, wherever that leaves fewer divisions."""
    while isinstance(index, Size):
        divisions = _divisions(index)
        for atom in divisions:
            if atom.kind == "mod" and len(divisions) > 1:
                a, b = atom.operands
                joined = _with(index, atom, a - a // b * b)
                if len(_divisions(joined)) < len(divisions):
                    index = joined
                    break
        else:
            break
    return index


def _divisions(index: Extent) -> list[Operation]:
    atoms = dict.fromkeys(atom for monomial in sizes.terms_of(index) for atom in monomial)
    return [atom for atom in atoms if isinstance(atom, Operation) and not atom.is_size]


def _with(index: Size, old: Atom, new: Extent) -> Extent:
    return sum(
        count * sizes.product(new if atom == old else sizes.of(atom) for atom in monomial)
        for monomial, count in index.terms.items()
    )
