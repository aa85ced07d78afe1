"""The kernels that work on each token's row by itself, against numpy."""

import operator

import numpy as np
import pytest

from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.frontends.language.description import Norm
from flashmem_tvm.ir.declared import Angles, Map, MoveRows, Normalise
from flashmem_tvm.tools.check import evaluation
from tests.schedules.declared.launching import (
    GPU,
    assert_close,
    blank,
    each_target,
    launch,
    normal,
    with_gaps,
)


@each_target
@pytest.mark.parametrize(
    "kernel",
    [
        Normalise(1100, 1, 1e-6),
        Normalise(12, 3, 0.1, has_residual=True, scale=0.5, is_gated=True),
        Normalise(128, 2, 1e-5),
    ],
)
def test_each_head_is_normalised(kernel, target):
    x, residual, gate = normal(3, 2, kernel.width * kernel.heads)
    rows = {"x": x, "residual": residual, "gate": gate, "y": blank(*x.shape)}
    rows, gain = {name: with_gaps(each) for name, each in rows.items()}, normal(kernel.width)
    launch(kernel, target, rows | {"gain": gain}, tokens=2)
    y = evaluation.norm(Norm(gain, kernel.epsilon), x)
    y = y * evaluation.ACTIVATIONS["silu"](gate) ** kernel.is_gated + residual * kernel.has_residual
    assert_close(rows["y"], with_gaps(y * kernel.scale))


def test_a_map_takes_rows_of_any_stride():
    (a, b), y = normal(2, 3, 37), with_gaps(blank(3, 37))
    launch(Map(operator.sub, 2, 37), GPU, {"x0": a, "x1": with_gaps(b), "y": y}, tokens=3)
    np.testing.assert_array_equal(y, with_gaps(a - b))


@pytest.mark.parametrize(("start", "is_long"), [(0, 0), (130_000, 1)])
@pytest.mark.parametrize("target", [GPU, TARGETS["mali"]], ids=["gpu", "mali"])
def test_angles_are_those_of_float32_positions(start, is_long, target):
    frequencies, (cos, sin) = np.exp(-abs(3 * normal(2, 7))), blank(2, 11, 7)
    operands = {"frequencies": frequencies, "cos": cos, "sin": sin}
    launch(Angles(7, 1.25), target, operands, start=start, tokens=11, is_long=is_long)
    angles = np.arange(start, start + 11, dtype=np.float32)[:, None] * frequencies[is_long]
    assert_close(cos + 1j * sin, 1.25 * np.exp(1j * np.float64(angles)))


@pytest.mark.parametrize("count", [0, 5])
def test_positions_move_between_rings(count):
    x, (y, expected), positions = normal(5, 268), blank(2, 8, 268), np.arange(13, 13 + count)
    launch(MoveRows(268 * 4, 5, 8), GPU, {"x": x, "y": y}, first=13, count=count)
    expected[positions % 8] = x[positions % 5]
    np.testing.assert_array_equal(y, expected)
