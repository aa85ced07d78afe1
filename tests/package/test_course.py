"""Courses through hand-made steps. tests/tools/test_choosing_packages.py has compiled ones."""

import dataclasses
import random

import pytest

from flashmem_tvm import Error
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.program import (
    Entry,
    Jump,
    Launch,
    Launches,
    Live,
    Operation,
    Origin,
    ReadBack,
    Require,
    Tensor,
    Term,
    Variable,
)
from tests.planner.cases import random_program

VARIABLES = (
    Variable("rows", 1, 8, Origin.SHAPE),
    Variable("flag", 0, 1, Origin.STEP),
    Variable("found", 0, 50, Origin.STEP),
)
ROWS, FLAG, FOUND, ZERO, FOUR, IS_SMALL = range(6)
TERMS = (
    *(Term(Operation.VARIABLE, number) for number in range(3)),
    Term(Operation.CONSTANT, 0),
    Term(Operation.CONSTANT, 4),
    Term(Operation.LESS, ROWS, FOUR),
)
ONE, READ_FLAG = Launches(1), ReadBack(0, 1, 1)


def program_of(*steps, flops=None, live=None):
    flops = flops or [1] * steps.count(ONE)
    launches = tuple(Launch(0, 50, each, (), live=live) for each in flops)
    inputs = tuple(Tensor(name, "float32", (8,), 0, (ROWS,)) for name in "xz")
    entry = Entry("main", 64, inputs, (), (), (), (), launches, VARIABLES, TERMS, steps)
    return dataclasses.replace(random_program(random.Random(0), 0, 1), entries=(entry,))


def either(start, term):
    """The steps of a branch with a launch on each side."""
    return Jump(term, start + 3), ONE, Jump(ZERO, start + 4), ONE


def test_sizes_decide_a_branch_and_nothing_is_assumed():
    program = program_of(*either(0, IS_SMALL))
    courses = [specialise(program, {"z": (rows,)}) for rows in (3, 4)]
    assert [(each.launches, each.assumptions) for each in courses] == [((0,), ()), ((1,), ())]
    assert courses[0].describe() == "x=3, z=3"
    with pytest.raises(Error, match="'z' cannot be 4: the other sizes make it 3"):
        specialise(program, {"x": (3,), "z": (4,)})


def test_two_branches_on_one_flag_are_assumed_to_agree():
    program = program_of(READ_FLAG, *either(1, FLAG), *either(5, FLAG), flops=[1, 9, 5, 1])
    assert specialise(program).launches == (1, 3)


def test_a_side_that_cannot_fit_is_not_assumed_and_a_certain_misfit_is_an_error():
    needs = Require(IS_SMALL, "too many rows")
    program = program_of(READ_FLAG, Jump(FLAG, 5), needs, ONE, Jump(ZERO, 6), ONE, flops=[9, 1])
    assert [specialise(program, {"x": (rows,)}).launches for rows in (3, 4)] == [(0,), (1,)]
    with pytest.raises(Error, match="too many rows"):
        specialise(program_of(needs, ONE), {"x": (4,)})


def test_a_loop_that_is_tested_at_either_end_makes_one_pass_and_an_endless_one_is_cut():
    assert specialise(program_of(ONE, READ_FLAG, Jump(FLAG, 0), ONE)).launches == (0, 1)
    assert specialise(program_of(READ_FLAG, Jump(FLAG, 4), ONE, Jump(ZERO, 1))).launches == (0,)
    assert 1000 < len(specialise(program_of(ONE, Jump(ZERO, 0))).launches) < 50_000


def test_any_path_through_nested_loops_is_followed_from_its_launches():
    inner = READ_FLAG, Jump(FLAG, 11), READ_FLAG, *either(6, FLAG), Jump(ZERO, 3)
    program = program_of(READ_FLAG, Jump(FLAG, 12), ONE, *inner, Jump(ZERO, 0), ONE)
    assert specialise(program).launches == (0, 1, 3)
    rng = random.Random(0)
    for _ in range(30):
        passes = ([0, *rng.choices((1, 2), k=rng.randrange(4))] for _ in range(rng.randrange(4)))
        launched = (*(launch for each in passes for launch in each), 3)
        course = specialise(program, {"x": (2,)}, launched=launched)
        assert (course.launches, course.assumptions) == (launched, ())


def test_a_size_that_is_read_back_is_at_its_bound():
    program = program_of(ReadBack(0, 2, 1), ONE, flops=[99], live=Live(FOUND, ROWS, ZERO))
    course = specialise(program, {"x": (2,)})
    assert (course.entry.launches[0].groups, course.entry.launches[0].flops) == (50, 2)
    assert course.assumptions == ("each size that depends on values is at its bound",)
