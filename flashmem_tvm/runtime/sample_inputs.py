"""Made-up inputs for a package, for when the user gives none."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import Origin
from flashmem_tvm.package.terms import evaluate
from flashmem_tvm.runtime.engine import inspect
from flashmem_tvm.runtime.inputs import entry_for_shapes
from flashmem_tvm.runtime.sample_sizes import choose_variables


def sample_inputs(
    package: str | os.PathLike[str],
    seed: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, np.ndarray]:
    """Floats are normal, and ids range over their table. Other integers are 1, as in a mask.

    They are for the first entry that takes `shapes`, which need not name every input. A size that
    does not follow from those is the largest that the entry takes.
    """
    program, random, shapes = read_program(package), np.random.default_rng(seed), shapes or {}
    entry = program.entries[entry_for_shapes(inspect(package).entries, shapes) if shapes else 0]
    variables = choose_variables(entry, shapes)
    terms, inputs = evaluate(entry, variables), {}
    scalars = {
        variable.input: value
        for variable, value in zip(entry.variables, variables, strict=True)
        if variable.origin == Origin.VALUE
    }
    for number, tensor in enumerate(entry.inputs):
        live = tuple(max(terms[term], 0) for term in tensor.sizes) or tensor.shape
        shape = tuple(shapes.get(tensor.name, live))
        rows = [program.tables[each.table].rows for each in entry.lookups if each.input == number]
        values: np.ndarray
        if rows and number not in scalars:
            values = random.integers(min(rows), size=shape)
        elif tensor.dtype.startswith("float"):
            values = random.standard_normal(shape)
        else:
            values = np.full(shape, scalars.get(number, 1))
        inputs[tensor.name] = np.asarray(values, tensor.dtype)
    return inputs
