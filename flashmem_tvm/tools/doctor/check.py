"""One of the doctor's checks: a small package that holds its inputs and its right answer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Check:
    """`needs` is "-", "fp16" or "int8". The one named "routes" is for timing reads and uploads."""

    name: str
    kernels: tuple[str, ...]
    package: bytes
    needs: str = "-"
    tolerance: float = 1e-4


def attachments(
    inputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> dict[str, bytes]:
    """Both are in the entry's order. Answers are stored as float64, and NaN stands for any."""
    return {
        "inputs": b"".join(each.tobytes() for each in inputs.values()),
        "expected": b"".join(np.array(each, np.float64).tobytes() for each in expected.values()),
    }
