"""Made-up inputs for a package, for when the user gives none."""

import os

import numpy as np

from flashmem_tvm.package.file import read_program


def sample_inputs(package: str | os.PathLike[str], seed: int = 0) -> dict[str, np.ndarray]:
    """Floats are normal, and ids range over their table. Other integers are 1, as in a mask."""
    program, random = read_program(package), np.random.default_rng(seed)
    entry, inputs = program.entries[0], {}
    for number, tensor in enumerate(entry.inputs):
        rows = [program.tables[each.table].rows for each in entry.lookups if each.input == number]
        values: np.ndarray
        if rows:
            values = random.integers(min(rows), size=tensor.shape)
        elif tensor.dtype.startswith("float"):
            values = random.standard_normal(tensor.shape)
        else:
            values = np.ones(tensor.shape)
        inputs[tensor.name] = np.asarray(values, tensor.dtype)
    return inputs
