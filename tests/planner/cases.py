"""Seeded programs and devices for the planners. Nothing here is written to a file or run."""

import dataclasses
import random

from flashmem_tvm.lowering.default_plan import default_plan
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.program import (
    Entry,
    Format,
    Kernel,
    Launch,
    OperatorClass,
    Page,
    Program,
    SlotClass,
    Visit,
)
from flashmem_tvm.planner.costs import Costs, Flash, Goal
from flashmem_tvm.planner.planning import Subject
from flashmem_tvm.planner.problem import Problem
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import Profile, ReadRate, Transfer
from flashmem_tvm.runtime.allotment import Needs

UNIT_BYTES = 1000


def random_program(rng: random.Random, pages: int, launches: int, chunks: int = 1) -> Program:
    """Pages of two classes and up to `chunks` chunks. Some stay long, and some come back."""
    capacity = 8 * UNIT_BYTES * chunks
    classes = (SlotClass(Format.FLOAT32, 1, capacity), SlotClass(Format.BUFFER, 0, capacity))
    sizes = [rng.randint(4, 8) * UNIT_BYTES * chunks for _ in range(pages)]
    records = tuple(
        Page(int(rng.random() < 0.2), 0, size, (0,) * -(-size // (8 * UNIT_BYTES)), (f"w{at}",))
        for at, size in enumerate(sizes)
    )
    visits = []
    for page, first in enumerate(sorted(rng.randrange(launches) for _ in range(pages))):
        last = min(first + rng.choice((0, 0, 0, 1, 3)), launches - 1)
        visits.append(Visit(page, first, last))
        if last + 1 < launches and rng.random() < 0.1:
            again = rng.randrange(last + 1, launches)
            visits.append(Visit(page, again, again))
    visits.sort(key=lambda visit: visit.first_launch)
    work = tuple(
        Launch(0, 1, rng.randint(1, 40) * 10**6, (), rng.choice(list(OperatorClass)), traffic)
        for traffic in rng.choices((0, capacity), k=launches)
    )
    entry = Entry("main", 16, (), (), (), (), tuple(visits), work)
    kernels, plan = (Kernel("k", "", 1, 0),), default_plan(records, classes)
    return Program(
        "test", sum(sizes), 8 * UNIT_BYTES, 0, "", kernels, classes, records, (), (entry,), plan
    )


def subject_of(program: Program) -> Subject:
    return Subject(program, 0, Needs(program).min_room_bytes)


def random_profile(rng: random.Random) -> Profile:
    """From far slower at reading than at computing, to the reverse."""
    rate = rng.choice((1e7, 1e8, 3e8, 1e9))
    upload = Transfer(0.002, rate * rng.choice((2, 10)))
    return dataclasses.replace(
        ESTIMATES["adreno-750"],
        readers=rng.choice((4, 8)),
        reads=(ReadRate(8000, 1, rate / 3), ReadRate(8000, 4, rate)),
        maps_pages=rng.random() < 0.3,
        image_upload=upload,
        buffer_upload=upload,
        load_ms_per_kernel=0.1,
        launch_gap_ms=0.001,
        handoff_ms=0.003,
        traffic=Transfer(0, rate * rng.choice((2, 30))),
        flops_per_second=rate * rng.choice((300, 1000, 10_000)),
    )


def small_problem(rng: random.Random) -> Problem:
    """Pages of one chunk, and every time a whole number of microseconds, as the solver counts."""
    launches = rng.randint(4, 5)
    program = random_program(rng, 4, launches)
    upload = Transfer(0, 1e9 * UNIT_BYTES / 10_000)
    period_us = rng.choice((5, 10, 20))
    sizes = (UNIT_BYTES, 8 * UNIT_BYTES)
    rates = [ReadRate(s, n, 1e6 * UNIT_BYTES / period_us * n / 2) for s in sizes for n in (1, 2)]
    costs = Costs(
        course=specialise(program),
        launch_ms=tuple(rng.randint(2, 20) / 100 for _ in range(launches)),
        capacity_bytes=tuple(rng.choice((0, 4, 8, 99)) * UNIT_BYTES for _ in range(launches)),
        slowdown_ms_per_byte=tuple(rng.choice((0, 2, 15)) * 1e-6 for _ in range(launches)),
        arrival_bytes_per_ms=upload.bytes_per_second / 1e3,
        flash=Flash(tuple(rates)),
        readers=2,
        maps_pages=rng.random() < 0.3,
        image_upload=upload,
        buffer_upload=upload,
        handoff_ms=0.004,
        load_ms=0.05,
        input_ms=0.01,
    )
    return Problem(program, costs, rng.choice(list(Goal)))
