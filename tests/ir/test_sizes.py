"""The algebra of sizes and the index simplifier, against plain integer arithmetic."""

import itertools
import operator
import random

import numpy as np
import pytest
from tvm import tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import Axis, Simplifier, as_index, offset_of, row_major_strides, unravel
from flashmem_tvm.ir.size_vars import read_size
from flashmem_tvm.ir.sizes import NotFixed, Variable
from flashmem_tvm.lowering.terms import Terms
from flashmem_tvm.package.program import Entry
from flashmem_tvm.package.terms import evaluate

H, W = Variable("h", 1, 9), Variable("w", 2, 7)
h, w = sizes.of(H), sizes.of(W)
GRID = list(itertools.product(range(1, 10), range(2, 8)))
OPERATIONS = [
    *[(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2],
    *[(sizes.minimum, min), (sizes.maximum, max), (sizes.less, operator.lt)],
    (sizes.equal, operator.eq),
]


def drawn(rng, depth):
    """A size, and its value at each point of the grid."""
    if depth == 0:
        constant = rng.randint(-3, 8)
        return rng.choice(
            [
                (h, [a for a, _ in GRID]),
                (w, [b for _, b in GRID]),
                (constant, [constant] * len(GRID)),
            ]
        )
    (a, xs), (b, ys) = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    dividing = [(operator.floordiv,) * 2, (operator.mod,) * 2] * 3 * (min(ys) > 0)
    ours, theirs = rng.choice(OPERATIONS + dividing)
    return ours(a, b), list(map(theirs, xs, ys))


def test_a_size_its_bounds_and_its_terms_agree_with_integers():
    rng = random.Random(0)
    for _ in range(400):
        size, values = drawn(rng, 4)
        terms = Terms()
        terms.declare(H), terms.declare(W)
        number = terms.term(size)
        entry = Entry("", 0, (), (), (), (), (), (), terms.variables, terms.terms)
        assert [sizes.evaluate(size, {H: a, W: b}) for a, b in GRID] == values
        assert [evaluate(entry, at)[number] for at in GRID] == values
        assert sizes.bounds(size) == (min(values), max(values))


def test_sizes_that_are_spelled_differently_are_equal():
    assert (h - 1) // 2 + 1 == (h + 1) // 2
    assert ((h + 1) // 2 + 1) // 2 == (h + 3) // 4
    assert h * (w - 1) * 768 // (12 * (w - 1)) == h * 64
    assert sizes.minimum(h, 2**63 - 1) == h


def test_a_question_that_only_a_run_can_answer_is_refused():
    assert h < 10
    for ask in (lambda: h < 5, lambda: range(h), lambda: np.zeros(h), lambda: bool(h - 1)):
        with pytest.raises((NotFixed, TypeError)):
            ask()


def value_of(index, axes, at, variables):
    return sizes.evaluate(
        read_size(index, dict(zip((a.var for a in axes), at, strict=True))), variables
    )


def test_splitting_and_merging_axes_cancel():
    axes = [Axis.new("i", size) for size in (3, (h + 1) // 2, w - 1, 8)]
    strides = row_major_strides([axis.size for axis in axes])
    flat = Axis.new("m", strides[0] * 3)
    joined = offset_of(unravel(flat.var, axes).values(), strides)
    assert Simplifier([flat]).simplify(joined).same_as(flat.var)
    parts = unravel(offset_of([axis.var for axis in axes], strides), axes)
    assert all(Simplifier(axes).simplify(part).same_as(own) for own, part in parts.items())


def test_a_simplified_index_keeps_its_value():
    rng = random.Random(1)
    axes = [Axis.new("i", h), Axis.new("j", w), Axis.new("k", 4)]
    factors = [2, 3, 4, 8, h, w, 4 * w, h * w, w + 1]

    def index(depth):
        if depth == 0:
            return rng.choice(axes).var + rng.choice([0, 0, -1, 2])
        inner, factor = index(depth - 1), as_index(rng.choice(factors))
        choices = [inner // factor, inner % factor, tirx.min(inner, factor)]
        return rng.choice([*choices, *[inner * factor + index(rng.randrange(depth))] * 3])

    for _ in range(300):
        before = index(3)
        after = Simplifier(axes).simplify(before)
        for a, b in rng.sample(GRID, 6):
            at, variables = [rng.randrange(n) for n in (a, b, 4)], {H: a, W: b}
            assert value_of(after, axes, at, variables) == value_of(before, axes, at, variables)
