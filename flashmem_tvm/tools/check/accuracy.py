"""Comparing a package's outputs with those of the model's own runtime."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.support.wording import listed


@dataclass(frozen=True)
class Agreement:
    """`error` is max |y - reference| / max |reference|; infinite if sizes, NaNs or infinities
    differ.
    """

    name: str
    error: float
    cosine: float


def compare(
    outputs: Mapping[str, np.ndarray],
    references: Mapping[str, np.ndarray],
    varying: Collection[str] = (),
) -> list[Agreement]:
    """The `varying` outputs get their sizes from the run, so other sizes are a wrong answer."""
    shapes, expected = (
        {name: a.shape for name, a in each.items()} for each in (outputs, references)
    )
    if shapes.keys() != expected.keys() or any(
        shapes[name] != expected[name] for name in shapes if name not in varying
    ):
        ours, theirs = (
            listed((f"{n!r} {list(shape)}" for n, shape in a.items() if b.get(n) != shape), 3)
            for a, b in ((shapes, expected), (expected, shapes))
        )
        raise Error(
            f"the package's outputs are {ours or 'fewer'} and the model's are {theirs or 'fewer'}; "
            "check against the model that the package was compiled from"
        )
    return [_agreement(name, outputs[name], references[name]) for name in outputs]


def _agreement(name: str, output: np.ndarray, reference: np.ndarray) -> Agreement:
    if output.shape != reference.shape:
        return Agreement(name, math.inf, 0.0)
    output, reference = (np.ravel(each).astype(np.float64) for each in (output, reference))
    finite = np.isfinite(reference)
    if not np.isfinite(output[finite]).all() or not np.array_equal(
        output[~finite], reference[~finite], equal_nan=True
    ):
        return Agreement(name, math.inf, 0.0)
    output, reference = output[finite], reference[finite]
    difference, scale = (np.abs(each).max(initial=0) for each in (output - reference, reference))
    norms = np.linalg.norm(output) * np.linalg.norm(reference)
    cosine = output @ reference / norms if norms else float(difference == 0)
    return Agreement(name, float(difference / (scale or 1)), float(cosine))
