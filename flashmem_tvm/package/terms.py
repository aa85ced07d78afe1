"""An entry's terms in plain Python, for tools. The runtime computes the same values."""

import operator
from collections.abc import Callable, Sequence

from flashmem_tvm.package.program import Entry, Operation

_LIMIT = 1 << 63
_BINARY: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda a, b: a // b if b else 0,
    Operation.MIN: min,
    Operation.MAX: max,
    Operation.LESS: lambda a, b: int(a < b),
}


def evaluate(entry: Entry, variables: Sequence[int]) -> list[int]:
    """Every term, given a value for each variable."""
    values: list[int] = []
    for term in entry.terms:
        if term.operation == Operation.CONSTANT:
            value = term.a
        elif term.operation == Operation.VARIABLE:
            value = int(variables[term.a])
        else:
            value = _BINARY[term.operation](values[term.a], values[term.b])
        values.append(min(max(value, -_LIMIT), _LIMIT - 1))
    return values
