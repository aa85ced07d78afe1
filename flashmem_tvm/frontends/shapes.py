"""Gives each input its shape, from what the model declares and what the user gives."""

import operator
from collections.abc import Mapping, Sequence

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.emitter import Emitter
from flashmem_tvm.ir import sizes as algebra
from flashmem_tvm.ir.sizes import Extent, Shape, Variable
from flashmem_tvm.support.wording import listed

# A size is a number, the name of a symbol that inputs may share, or None when nothing is known.
Declared = Sequence[int | str | None] | None
Given = Mapping[str, Sequence[int | range]]


class InputShapes(dict[str, Shape]):
    """A shape for every input. A named size given for one input carries over to the others."""

    def __init__(self, declared: Mapping[str, Declared], given: Given) -> None:
        if strangers := [name for name in given if name not in declared]:
            raise Error(
                f"a shape was given for {_listed(strangers)}, but the model's inputs are "
                f"{_listed(list(declared)) or 'none'}; correct the name"
            )
        self._ranges: dict[Variable, range] = {}
        symbols: dict[str, Extent] = {}
        shapes: dict[str, Shape] = {}
        for name, shape in given.items():
            checked = checked_shape(name, shape)
            check_fit(name, declared[name], checked)
            own = declared[name] or [None] * len(checked)
            shapes[name] = tuple(
                self._size(f"{name}[{axis}]", symbol, size, symbols)
                for axis, (symbol, size) in enumerate(zip(own, checked, strict=True))
            )
        missing = []
        for name, sizes in declared.items():
            known = [symbols.get(size) if isinstance(size, str) else size for size in sizes or ()]
            if name not in given and (sizes is None or None in known):
                missing.append(name)
            self[name] = shapes.get(name, tuple(size for size in known if size is not None))
        if missing:
            raise Error(_ask_for_shapes(declared, missing, set(symbols)))

    def require_steps(self, emitter: Emitter) -> None:
        """A variable knows only the ends of its range."""
        for variable, sizes in self._ranges.items():
            rest = (algebra.of(variable) - sizes.start) % sizes.step
            cause = f"{variable} must be one of {sizes.start}, {sizes[1]}, ..., {sizes[-1]}"
            emitter.require(algebra.equal(rest, 0), cause)

    def _size(
        self, place: str, symbol: int | str | None, size: int | range, symbols: dict[str, Extent]
    ) -> Extent:
        """Inputs share a variable if the model names their sizes alike, and their ranges agree."""
        result: Extent
        if isinstance(size, range):
            variable = Variable(symbol if isinstance(symbol, str) else place, size[0], size[-1])
            if symbols.get(variable.name, algebra.of(variable)) != algebra.of(variable):
                variable = Variable(place, size[0], size[-1])
            self._ranges[variable], result = size, algebra.of(variable)
        else:
            result = size
        if isinstance(symbol, str):
            symbols.setdefault(symbol, result)
        return result


def checked_shape(name: str, shape: Sequence[int | range]) -> tuple[int | range, ...]:
    """With each range rising, and one of a single size as that size."""

    def checked(size: int | range) -> int | range:
        if not isinstance(size, range):
            return operator.index(size)
        if not size:
            raise Error(f"the {size} given for {name!r} is empty; write it like range(1, 513)")
        return size[0] if size[0] == size[-1] else size[:: 1 if size.step > 0 else -1]

    try:
        sizes = tuple(map(checked, shape))
    except TypeError:
        raise Error(
            f"cannot read the shape {shape!r} given for {name!r}; write it like (1, 128) or "
            "(1, range(1, 513))"
        ) from None
    if any((size[0] if isinstance(size, range) else size) < 0 for size in sizes):
        raise Error(f"the shape {tuple(shape)} given for {name!r} is negative; give real sizes")
    return sizes


def size_text(size: int | range | str | None) -> str:
    """As the command line spells it."""
    if isinstance(size, range):
        return f"{size[0]}..{size[-1]}" + f":{size.step}" * (size.step != 1)
    return "?" if size is None else str(size)


def _ask_for_shapes(declared: Mapping[str, Declared], missing: list[str], known: set[str]) -> str:
    """Asks only for inputs whose sizes do not follow from those before them."""
    needed = []
    for name in missing:
        sizes = declared[name]
        symbols = {size for size in sizes or () if isinstance(size, str)}
        if sizes is None or None in sizes or not symbols <= known:
            needed.append(name)
        known |= symbols
    causes = listed((f"{name!r} has shape {_shown(declared[name])}" for name in needed), 3)
    options = listed((f"--shape {name}={_template(declared[name])}" for name in needed), 3, " ")
    remedy = f"give {options}, where N is like 128 or 1..512 (in Python, shapes=)"
    if any(name.startswith("past") for name in missing):
        remedy += ". For a decoder, --max-length TOKENS and the shape of its tokens are enough"
    return f"every input size needs a value or a range at compile time, but {causes}; {remedy}"


def fits(sizes: Declared, shape: Sequence[int | range]) -> bool:
    return sizes is None or (
        len(sizes) == len(shape)
        and all(own == n or not isinstance(own, int) for own, n in zip(sizes, shape, strict=True))
    )


def check_fit(name: str, sizes: Declared, shape: Sequence[int | range]) -> None:
    if not fits(sizes, shape):
        raise Error(
            f"the shape {_shown(shape)} given for {name!r} does not fit the model's "
            f"{_shown(sizes)}; change only the unknown sizes, or export the model again"
        )


def _listed(names: Sequence[str]) -> str:
    return listed(map(repr, names))


def _shown(sizes: Sequence[int | range | str | None] | None) -> str:
    return "unknown" if sizes is None else f"[{', '.join(map(size_text, sizes))}]"


def _template(sizes: Declared) -> str:
    return "x".join(str(size) if isinstance(size, int) else "N" for size in sizes or (None, None))
