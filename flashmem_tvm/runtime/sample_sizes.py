"""Sizes at which an entry can run, for when the user names none or only some."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Entry, LookUp, Operation, Origin, Require
from flashmem_tvm.package.terms import evaluate

_MOST_TRIES = 20_000


def choose_variables(entry: Entry, shapes: Mapping[str, Sequence[int]]) -> list[int]:
    """Sizes follow `shapes`, or are the largest that the entry's leading requirements allow.

    An input's value is 1, or the nearest to 1 in its range.
    """
    given: dict[int, int] = {}
    for number, tensor in enumerate(entry.inputs):
        for axis, size in enumerate(shapes.get(tensor.name, ()) if tensor.sizes else ()):
            if (term := entry.terms[tensor.sizes[axis]]).operation == Operation.VARIABLE:
                given.setdefault(term.a, size)
            for index, variable in enumerate(entry.variables):
                if (variable.origin, variable.input, variable.axis) == (Origin.SHAPE, number, axis):
                    given[index] = size
    values = [
        given.get(index, {Origin.SHAPE: each.high, Origin.VALUE: 1}.get(each.origin, each.low))
        for index, each in enumerate(entry.variables)
    ]
    for index, each in enumerate(entry.variables):
        if index not in given:
            values[index] = min(max(values[index], each.low), each.high)
    leading = itertools.takewhile(lambda step: isinstance(step, Require | LookUp), entry.steps)
    needs = [step for step in leading if isinstance(step, Require)]
    for count, need in enumerate(needs, 1):
        free = [
            index
            for index in _variables_of(entry, need.term)
            if index not in given and entry.variables[index].origin == Origin.SHAPE
        ]
        values = _lower_until_met(entry, values, free, needs[:count])
    return values


def _variables_of(entry: Entry, term: int) -> list[int]:
    used, found = {term}, set()
    for number in range(term, -1, -1):
        if number not in used:
            continue
        if (each := entry.terms[number]).operation == Operation.VARIABLE:
            found.add(each.a)
        elif each.operation != Operation.CONSTANT:
            used.update((each.a, each.b))
    return sorted(found)


def _lower_until_met(
    entry: Entry, values: list[int], free: list[int], needs: list[Require]
) -> list[int]:
    entry = dataclasses.replace(entry, terms=entry.terms[: max(need.term for need in needs) + 1])
    spans = [values[index] - entry.variables[index].low for index in free]
    for drops in itertools.islice(_drops(spans), _MOST_TRIES):
        trial = list(values)
        for index, drop, span in zip(free, drops, spans, strict=True):
            trial[index] -= min(drop, span)
        terms = evaluate(entry, trial)
        if all(terms[need.term] for need in needs):
            return trial
    raise Error(f"{needs[-1].message}; no sizes were found that suit the model, so name them")


def _drops(spans: list[int]) -> Iterator[tuple[int, ...]]:
    """Small drops in every combination, beside ever larger drops of one size or of all."""
    near = (
        tuple(chosen.count(index) for index in range(len(spans)))
        for total in range(sum(spans) + 1)
        for chosen in itertools.combinations_with_replacement(range(len(spans)), total)
    )
    far = (
        tuple(drop * (alone in (None, index)) for index in range(len(spans)))
        for drop in range(1, max(spans, default=0) + 1)
        for alone in (None, *range(len(spans)))
    )
    pairs = itertools.zip_longest(near, far if len(spans) > 1 else ())
    return (drops for pair in pairs for drops in pair if drops is not None)
