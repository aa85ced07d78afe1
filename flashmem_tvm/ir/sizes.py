"""Sizes that a run chooses: polynomials over bounded variables, in one canonical form.

A size is an `int` or a `Size`. Arithmetic on either gives either, and two that are written alike
after simplifying are equal. A question that only a run can answer, such as `size < 3` where the
range has both answers, raises `NotFixed`, so code that was written for numbers cannot go wrong
silently. `==` asks whether two sizes are always equal.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from flashmem_tvm.errors import Error

# Up to this many combinations of its variables, a size's bounds are found by trying them all.
_MAX_TRIED = 1 << 16
_MAX_CORNER_ATOMS = 8


class NotFixed(Error):
    """A number was needed at compile time, and only a run can give it."""


class Atom:
    """A factor that arithmetic cannot take apart. Atoms are equal if their `key` is."""

    key: str
    # False for what differs from one element of a tensor to the next; see `ir.indices`.
    is_size = True

    def ends(self) -> tuple[Extent, Extent] | None:
        """The least and greatest value as sizes, if there are any. For a size, that is itself."""
        return of(self), of(self)

    def bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    """An integer from `low` to `high`, both included. Its name is unique within an entry."""

    name: str
    low: int
    high: int

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        return f"{self.name!r}:{self.low}:{self.high}"

    def bounds(self) -> tuple[int, int]:
        return self.low, self.high

    def __str__(self) -> str:
        return self.name


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "div": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "mod": lambda a, b: a % (b + (b == 0)),
    "min": np.minimum,
    "max": np.maximum,
    "less": lambda a, b: (a < b) * 1,
    "choose": np.where,
}


@dataclass(frozen=True, eq=False)
class Operation(Atom):
    """One of `_FUNCTIONS`. Division floors, and its divisor is not negative."""

    kind: str
    operands: tuple[Extent, ...]

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        keys = (each.key if isinstance(each, Size) else str(each) for each in self.operands)
        return f"{self.kind}({','.join(keys)})"

    @functools.cached_property
    def is_size(self) -> bool:  # type: ignore[override]
        return all(map(is_size, self.operands))

    def ends(self) -> tuple[Extent, Extent] | None:
        if self.is_size:
            return super().ends()
        if self.kind == "mod" and is_size(self.operands[1]):
            return 0, self.operands[1] - 1
        a, b = (ends(each) for each in self.operands[-2:])
        if a is None or b is None:
            return None
        if self.kind == "div":
            return (a[0] // b[0], a[1] // b[0]) if b[0] == b[1] else None
        pick = {"min": minimum, "max": maximum}.get(self.kind)
        return None if pick is None else (pick(a[0], b[0]), pick(a[1], b[1]))

    def bounds(self) -> tuple[int, int]:
        a, b = (bounds(each) for each in self.operands[-2:])
        match self.kind:
            case "div":
                found = [x // max(y, 1) for x in a for y in b] + [0] * (b[0] < 1)
                return min(found), max(found)
            case "mod":
                return 0, max(b[1] - 1, 0)
            case "min":
                return min(a[0], b[0]), min(a[1], b[1])
            case "max":
                return max(a[0], b[0]), max(a[1], b[1])
            case "less":
                return 0, 1
        return min(a[0], b[0]), max(a[1], b[1])

    def __str__(self) -> str:
        if self.kind != "div":
            return f"{self.kind}({', '.join(map(str, self.operands))})"
        a, b = (f"({each})" if " " in str(each) else each for each in self.operands)
        return f"({a} // {b})"


Monomial = tuple[Atom, ...]


class Size:
    """A sum of products of atoms, each with an integer coefficient. It is never a constant."""

    __array_ufunc__ = None  # so that a numpy number on the left leaves the arithmetic to us

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        products = (f"{c}*{'*'.join(atom.key for atom in m)}" for m, c in self.terms.items())
        self.key = "+".join(products)

    def __add__(self, other: Extent) -> Extent:
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        return _sum([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Extent) -> Extent:
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        pairs = itertools.product(self.terms.items(), terms_of(other).items())
        return _sum((_sorted(a + b), x * y) for (a, x), (b, y) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + other * -1

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _divide(int(other), self)[0]

    def __mod__(self, other: Extent) -> Extent:
        return _divide(self, other)[1]

    def __rmod__(self, other: Extent) -> Extent:
        return _divide(int(other), self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Extent) -> bool:
        return _decided(less(self, other), self)

    def __gt__(self, other: Extent) -> bool:
        return _decided(less(other, self), self)

    def __le__(self, other: Extent) -> bool:
        return not self > other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> NoReturn:
        raise NotFixed(f"it needs a fixed size where there is {self}; give that input one shape")

    __int__ = __float__ = __truediv__ = __rtruediv__ = lambda self, *_: self.__index__()

    def __repr__(self) -> str:
        def product(monomial: Monomial, count: int) -> str:
            factors = [str(count)] * (count != 1 or not monomial) + [*map(str, monomial)]
            return " * ".join(factors)

        text = "".join(f" {'+-'[c < 0]} {product(m, abs(c))}" for m, c in self.terms.items())
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Extent = int | Size
Shape = tuple[Extent, ...]


def of(atom: Atom) -> Size:
    return Size({(atom,): 1})


def terms_of(size: Extent) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): int(size)} if size else {}


def atoms_in(size: Extent) -> Iterator[Atom]:
    """Each occurrence, operands before their operation."""
    for atom in itertools.chain.from_iterable(terms_of(size)):
        for operand in atom.operands if isinstance(atom, Operation) else ():
            yield from atoms_in(operand)
        yield atom


def variables_of(size: Extent) -> list[Variable]:
    return list(dict.fromkeys(each for each in atoms_in(size) if isinstance(each, Variable)))


def is_size(size: Extent) -> bool:
    return all(atom.is_size for monomial in terms_of(size) for atom in monomial)


def is_fixed(sizes: Iterable[Extent]) -> bool:
    return not any(isinstance(each, Size) for each in sizes)


def product(sizes: Iterable[Extent]) -> Extent:
    return math.prod(sizes)  # type: ignore[type-var]


def evaluate(size: Extent, values: Mapping[Variable, Any]) -> Any:
    """`values` has a number for each variable, or arrays that broadcast together."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Variable):
            return values[atom]
        assert isinstance(atom, Operation)
        return _FUNCTIONS[atom.kind](*(evaluate(each, values) for each in atom.operands))

    return sum(count * math.prod(map(value_of, m)) for m, count in terms_of(size).items())


def substitute(size: Extent, values: Mapping[Variable, Extent]) -> Extent:
    """With other sizes in the place of some variables."""
    functions: dict[str, Callable[..., Extent]] = {"div": operator.floordiv, "mod": operator.mod}
    functions |= {"min": minimum, "max": maximum, "less": less, "choose": choose}

    def value_of(atom: Atom) -> Extent:
        if isinstance(atom, Operation):
            return functions[atom.kind](*(substitute(each, values) for each in atom.operands))
        assert isinstance(atom, Variable)
        return values.get(atom, of(atom))

    return sum(count * product(map(value_of, m)) for m, count in terms_of(size).items())


def bound(size: Extent) -> int:
    """No run makes `size` larger than this."""
    return bounds(size)[1]


def bound_shape(shape: Iterable[Extent]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def bounds(size: Extent) -> tuple[int, int]:
    """A range that holds every value of `size`, and few others."""
    return _bounds(size) if isinstance(size, Size) else (int(size), int(size))


@functools.lru_cache(maxsize=1 << 14)
def _bounds(size: Size) -> tuple[int, int]:
    atoms = list(dict.fromkeys(itertools.chain.from_iterable(size.terms)))
    ranges = {atom: atom.bounds() for atom in atoms}
    if len(atoms) <= _MAX_CORNER_ATOMS and all(len(set(m)) == len(m) for m in size.terms):
        corners = (dict(zip(atoms, at, strict=True)) for at in itertools.product(*ranges.values()))
        sums = [
            sum(c * math.prod(map(at.__getitem__, m)) for m, c in size.terms.items())
            for at in corners
        ]
        low, high = min(sums), max(sums)
    else:
        products = [
            [count * math.prod(at) for at in itertools.product(*map(ranges.__getitem__, monomial))]
            for monomial, count in size.terms.items()
        ]
        low, high = sum(map(min, products)), sum(map(max, products))
    variables = variables_of(size)
    is_exact = len(size.terms) - (() in size.terms) == 1 and atoms == variables
    tries = math.prod(each.high - each.low + 1 for each in variables)
    if is_exact or not is_size(size) or tries > _MAX_TRIED or max(-low, high) >> 60:
        return low, high
    grid = np.ix_(*(np.arange(each.low, each.high + 1) for each in variables))
    values = evaluate(size, dict(zip(variables, grid, strict=True)))
    return int(values.min()), int(values.max())


def by_element(size: Extent) -> dict[Monomial, Extent]:
    """`size` as a sum of products of the atoms that are no sizes, with sizes as coefficients."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, count in terms_of(size).items():
        own = tuple(atom for atom in monomial if not atom.is_size)
        groups.setdefault(own, []).append((tuple(a for a in monomial if a.is_size), count))
    return {monomial: _sum(terms) for monomial, terms in groups.items()}


def ends(size: Extent) -> tuple[Extent, Extent] | None:
    """The least and greatest value over a tensor's elements, as sizes, where they can be told."""
    low: Extent = 0
    high: Extent = 0
    for monomial, factor in by_element(size).items():
        pairs = [pair for atom in monomial if (pair := atom.ends()) is not None]
        signs = bounds(factor)
        if len(pairs) != len(monomial) or (monomial and signs[0] < 0 < signs[1]):
            return None
        if len(pairs) > 1 and any(bounds(least)[0] < 0 for least, _ in pairs):
            return None
        least, most = (factor * product(pair[side] for pair in pairs) for side in (0, 1))
        low, high = (low + least, high + most) if signs[0] >= 0 else (low + most, high + least)
    return low, high


def is_at_most(a: Extent, b: Extent) -> bool:
    """True only if `a <= b` in every run."""
    found = ends(b - a)
    return found is not None and bounds(found[0])[0] >= 0


def minimum(a: Extent, b: Extent) -> Extent:
    return a if is_at_most(a, b) else b if is_at_most(b, a) else _extreme("min", a, b)


def maximum(a: Extent, b: Extent) -> Extent:
    return b if is_at_most(a, b) else a if is_at_most(b, a) else _extreme("max", a, b)


def less(a: Extent, b: Extent) -> Extent:
    """1 or 0. Products of such conditions are their conjunction."""
    if is_at_most(a + 1, b) or is_at_most(b, a):
        return int(is_at_most(a + 1, b))
    return of(Operation("less", (a - b, 0)))


def equal(a: Extent, b: Extent) -> Extent:
    return 1 - less(a, b) - less(b, a)


def choose(condition: Extent, yes: Extent, no: Extent) -> Extent:
    if yes == no or not isinstance(condition, Size):
        return yes if isinstance(condition, Size) or condition else no
    return of(Operation("choose", (condition, yes, no)))


def _extreme(kind: str, a: Extent, b: Extent) -> Extent:
    for whole, part in ((a, b), (b, a)):
        atom = as_atom(whole)
        if isinstance(atom, Operation) and atom.kind == kind and part in atom.operands:
            return whole
    return of(Operation(kind, tuple(sorted((a, b), key=str))))


def _decided(answer: Extent, size: Size) -> bool:
    return size.__index__() if isinstance(answer, Size) else bool(answer)


def as_atom(size: Extent) -> Atom | None:
    ((monomial, count), *others) = terms_of(size).items() or [((), 0)]
    return monomial[0] if (len(monomial), count, others) == (1, 1, []) else None


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.key, reverse=True))


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """An order that multiplying keeps, so that long division ends."""
    return len(monomial), [atom.key for atom in monomial]


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    total: dict[Monomial, int] = {}
    for monomial, count in terms:
        total[monomial] = total.get(monomial, 0) + count
    total = {monomial: count for monomial, count in total.items() if count}
    return Size(total) if total.keys() - {()} else total.get((), 0)


def _long_division(size: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """`size` is the first result times `divisor`, plus the second."""
    if not isinstance(divisor, Size):
        whole = _sum(
            (monomial, count // divisor)
            for monomial, count in terms_of(size).items()
            if count % divisor == 0 or all(atom.is_size for atom in monomial)
        )
        return whole, size - whole * divisor
    (lead, step), whole = next(iter(divisor.terms.items())), 0
    while True:
        for monomial, count in terms_of(size).items():
            if count % step == 0 and all(monomial.count(a) >= lead.count(a) for a in lead):
                rest = list(monomial)
                for atom in lead:
                    rest.remove(atom)
                part = _sum([(tuple(rest), count // step)])
                whole, size = whole + part, size - part * divisor
                break
        else:
            return whole, size


def _factors(size: Extent, divisor: Extent) -> Iterator[Extent]:
    """Proper factors of `divisor` that terms of `size` may share."""
    content = math.gcd(*terms_of(divisor).values())
    shared = {math.gcd(count, content) for monomial, count in terms_of(size).items() if monomial}
    found: list[Extent] = [*sorted(shared, reverse=True)]
    common = set.intersection(*map(set, terms_of(divisor)))
    found += (of(atom) for atom in _sorted(common))
    return (each for each in found if each not in (1, divisor))


def _divide(size: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """The floor of the quotient, and the remainder. A divisor that may be 0 is taken not to be."""
    if not isinstance(divisor, Size):
        divisor = int(divisor)
        if not isinstance(size, Size):
            return divmod(size, divisor)
    if bound(divisor) < 0:
        whole, rest = _divide(-size, -divisor)
        return whole, -rest
    whole, rest = _long_division(size, divisor)
    if rest == 0 or (is_at_most(0, rest) and is_at_most(rest, divisor - 1)):
        return whole, rest
    if rest == -1 or (is_at_most(rest, -1) and is_at_most(-divisor, rest)):
        return whole - 1, rest + divisor
    for factor in _factors(rest, divisor):
        upper, lower = _long_division(rest, factor)
        if lower == 0 or (is_at_most(0, lower) and is_at_most(lower, factor - 1)):
            inner, left = _divide(upper, _long_division(divisor, factor)[0])
            return whole + inner, left * factor + lower
    offset = terms_of(rest).get((), 0)
    atom = as_atom(rest - offset)
    if isinstance(atom, Operation) and atom.kind == "div":
        above, below = atom.operands
        quotient = (above + offset * below) // (below * divisor)
    else:
        quotient = of(Operation("div", (rest, divisor)))
        low, high = bounds(quotient)
        quotient = low if low == high else quotient
    if is_size(rest) and is_size(divisor):
        return whole + quotient, rest - quotient * divisor
    if isinstance(atom, Operation) and atom.kind == "mod" and atom.operands[1] % divisor == 0:
        return whole + quotient, (atom.operands[0] + offset) % divisor
    return whole + quotient, of(Operation("mod", (rest, divisor)))
