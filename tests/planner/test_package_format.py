import dataclasses
import os
import shutil

import numpy as np
import pytest

from flashmem_tvm import Engine, Error, inspect, load
from flashmem_tvm.package.file import Writer, read_program, replace_program
from flashmem_tvm.package.program import STAGING_STEP, Argument, ArgumentKind, Plan
from tests.runtime.packages import write_chain
from tests.runtime.test_damage import changed
from tests.waiting import overtaken


def planned(program, gate_of=lambda visit: 0, slots=3):
    gates = tuple(map(gate_of, program.entries[0].visits))
    steps = (STAGING_STEP,) * 3 + (1,) * slots
    plan = Plan(0, program.plan.keep_order, 1, steps, (gates,))
    return dataclasses.replace(program, plan=plan)


def test_packages_that_differ_only_in_a_table_have_different_headers(tmp_path, chain):
    headers = set()
    for value in (1, 2):
        with open(tmp_path / "m.fmem", "w+b") as file:
            writer = Writer(file)
            table = writer.add_table([np.full((3, 4), value, "float32")])
            writer.finish(dataclasses.replace(chain.program, tables=(table,)))
            file.seek(0)
            headers.add(file.read(56))
    assert len(headers) == 2


def test_a_replaced_program_leaves_the_bytes_of_a_package_written_with_it(tmp_path):
    def edit(program):
        return dataclasses.replace(planned(program), options='{"weights": "' + "x" * 40000 + '"}')

    plain, wanted = write_chain(tmp_path / "a.fmem"), write_chain(tmp_path / "b.fmem", edit=edit)
    original = plain.path.read_bytes()
    replace_program(plain.path, edit(plain.program))
    assert plain.path.read_bytes() == wanted.path.read_bytes()
    assert read_program(plain.path) == edit(plain.program)
    replace_program(plain.path, plain.program)
    assert plain.path.read_bytes() == original


@pytest.mark.parametrize("syncs", range(4))
def test_an_interrupted_replacement_leaves_a_whole_package(tmp_path, monkeypatch, chain, syncs):
    path, new = shutil.copyfile(chain.path, tmp_path / "m.fmem"), planned(chain.program)
    allowed = iter(range(syncs))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(Error, match=r"cannot change .*No space left"):
        replace_program(path, new)
    assert read_program(path) == (new if syncs else chain.program)
    assert inspect(path).pages == len(new.pages)


def test_a_plan_changes_neither_the_smallest_budget_nor_the_answer(tmp_path, chain):
    path, random = shutil.copyfile(chain.path, tmp_path / "m.fmem"), np.random.default_rng(0)
    least = inspect(path).min_budget_bytes
    for _ in range(4):
        replace_program(
            path, planned(chain.program, lambda v: int(random.integers(v.first_launch + 1)))
        )
        info = inspect(path)
        assert info.min_budget_bytes == least
        with Engine(least) as engine:
            model = engine.load(path)
            for budget in np.linspace(least, info.resident_budget_bytes, 5).astype(int).tolist():
                engine.set_budget(budget)
                for _ in range(2):
                    chain.check(model.run(chain.inputs))
                assert engine.stats.peak_bytes <= budget
            assert model.stats.bytes_read == chain.row_bytes


def test_a_gate_holds_a_page_back_until_the_launch_before_it_has_run(tmp_path):
    def early_pages(gate_of):
        sample = write_chain(
            tmp_path / "m.fmem", rows=4096, edit=lambda p: planned(p, gate_of, slots=4)
        )
        with load(sample.path, inspect(sample.path).min_budget_bytes + (7 << 20)) as model:
            model.run(sample.inputs)
            spans = model.trace(sample.inputs)
        ends = {span.index: span.end_ns for span in spans if span.kind == "launch"}
        starts = {span.index: span.start_ns for span in reversed(spans) if span.kind == "upload"}
        visits = [visit for visit in sample.program.entries[0].visits if visit.page in starts]
        assert len(visits) >= 8
        return sum(starts[v.page] < ends[v.first_launch - 1] for v in visits)

    assert early_pages(lambda visit: visit.first_launch) == 0
    assert early_pages(lambda visit: 0) >= 4


def test_an_overtaken_run_resumes_through_its_gates(tmp_path, chain):
    path = shutil.copyfile(chain.path, tmp_path / "m.fmem")
    replace_program(path, planned(chain.program, lambda visit: max(visit.first_launch - 1, 0)))
    with Engine(inspect(path).min_budget_bytes + 300_000, read_rate="20MB/s") as engine:
        slow, urgent = engine.load(path), engine.load(path)

        def interrupt():
            chain.check(urgent.run(chain.inputs, priority=1))

        chain.check(overtaken(engine, slow, chain.inputs, interrupt, 200_000))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("plan.stream_order", (3,), "cannot have step 3"),
        ("plan.stream_order", (0,) * 21, "cannot have length 21"),
        ("plan.gates", ((), ()), "gates are for entries"),
        ("plan.gates", ((0,),), "gates cannot number 1"),
        ("plan.gates", ((0, 0, 4, 0),), "a gate opens too late"),
        ("scratch", (2,), "has no slot class 2"),
        ("scratch", (1,), "scratch image is a buffer"),
        ("entries.0.launches.2.arguments.2", Argument(ArgumentKind.SCRATCH), "no scratch image"),
        ("entries.0.launches.2.operator_class", 3, "cannot be 3"),
    ],
)
def test_an_inconsistent_plan_or_scratch_image_is_refused(tmp_path, path, value, message):
    sample = write_chain(
        tmp_path / "m.fmem", layers=3, rows=8, tokens=1, edit=lambda p: changed(p, path, value)
    )
    with pytest.raises(Error, match=f"is damaged: .*{message}"):
        inspect(sample.path)
