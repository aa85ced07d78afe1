"""Runs one of ONNX's own node test cases through the backend adapter, and judges the result."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

from flashmem_tvm import onnx_backend
from flashmem_tvm.frontends.refusals import UnsupportedModel
from tests.frontends.harness import run_on_constants

PINNED = Path(__file__).with_name("passing_cases.txt")
_OTHER_DRAWS = "it runs, but the case expects numpy's random numbers"
# The cases allow 1e-7, less than one float32 rounding of the values near 1 that they sum.
_ABSOLUTE = 1e-6
# The expected values round every step to half precision, whereas we compute in float32.
_HALF_RELATIVE = {"float16": 2**-8, "bfloat16": 2**-6}


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["passed", "refused", "wrong", "crashed"]
    details: tuple[str, ...] = ()


def pinned_names() -> list[str]:
    """The cases that have passed, and so must always pass."""
    return PINNED.read_text().split()


def load_cases() -> list[TestCase]:
    # Some cases draw from numpy's global generator, and some overflow on purpose.
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def judge(case: TestCase, on_constants: bool = False) -> Outcome:
    try:
        for inputs, expected in case.data_sets:
            if on_constants:
                names = (entry.name for entry in case.model.graph.input)
                arrays = (np.asarray(_array(x)) for x in inputs)
                actual = run_on_constants(case.model, dict(zip(names, arrays, strict=False)))
                actual = actual.values()
            else:
                actual = onnx_backend.prepare(case.model).run([_plain(x) for x in inputs])
            for result, wanted in zip(actual, expected, strict=True):
                if case.name.startswith("test_bernoulli"):
                    return Outcome("refused", (_OTHER_DRAWS,))
                _compare(result, wanted, case)
    except UnsupportedModel as refusal:
        causes = (_without_names(line) for line in str(refusal).splitlines()[1:-1])
        return Outcome("refused", tuple(dict.fromkeys(causes)))
    except AssertionError as mismatch:
        return Outcome("wrong", (" ".join(str(mismatch).split())[:300],))
    except Exception as failure:
        return Outcome("crashed", (" ".join(repr(failure).split())[-300:],))
    return Outcome("passed")


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _plain(value: Any) -> Any:
    """A package takes and gives bfloat16 values as float32."""
    value = _array(value)
    is_bfloat = hasattr(value, "dtype") and value.dtype.name == "bfloat16"
    return value.astype(np.float32) if is_bfloat else value


def _compare(actual: np.ndarray, expected: Any, case: TestCase) -> None:
    relative = max(case.rtol, _HALF_RELATIVE.get(np.asarray(_array(expected)).dtype.name, 0))
    wanted = np.asarray(_plain(expected))
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(actual, wanted, relative, max(case.atol, _ABSOLUTE), strict=True)
    else:
        np.testing.assert_array_equal(actual, wanted, strict=True)


def _without_names(line: str) -> str:
    cause = line.strip().partition(": ")[2]
    return re.sub(r" \((at '|shape ).*\)", "", cause)
