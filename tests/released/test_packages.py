"""Packages that the release compiled, with the budgets that it named and the bits that it gave."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from flashmem_tvm.planner.plan_file import program_key
from tests.released.models import CASES, TUNED, every_rule

HERE = Path(__file__).parent
FACTS = json.loads((HERE / "packages/facts.json").read_text())


def still_holds(old, new):
    """Whether `new` is `old`, perhaps with more fields."""
    if isinstance(old, dict):
        return all(key in new and still_holds(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(still_holds, old, new))
    return old == new


@pytest.mark.parametrize("name", CASES)
def test_a_package_gives_its_old_bits_at_its_old_budgets(name):
    path, case, info = HERE / f"packages/{name}.bin", CASES[name], FACTS[name]["info"]
    stored = np.load(path.with_suffix(".npz"))
    assert still_holds(info, dataclasses.asdict(flashmem.inspect(path)))
    with pytest.raises(flashmem.Error, match="too small"):
        flashmem.load(path, info["min_budget_bytes"] - 1)
    for budget in (info["min_budget_bytes"], info["resident_budget_bytes"], 1 << 20):
        with flashmem.load(path, budget) as model:
            for at, inputs in enumerate(case.runs):
                y = model.run({key: stored[f"{at}.{key}"] for key in inputs})["y"]
                assert y.tobytes() == stored[f"{at}.y"].tobytes()
                np.testing.assert_array_equal(y, case.reference(case.runs[: at + 1]))
            assert model.stats.peak_bytes <= budget


def test_the_resident_budget_still_keeps_every_page():
    budget = FACTS["planned"]["info"]["resident_budget_bytes"]
    with flashmem.load(HERE / "packages/planned.bin", budget) as model:
        for _ in range(3):
            model.run(CASES["planned"].runs[0])
        assert model.stats.bytes_read == 0


def test_gates_and_scratch_images_survive_reading():
    assert read_program(HERE / "packages/planned.bin").plan.gates == ((0, 1, 2, 3, 4),)
    assert len(read_program(HERE / "packages/rewritten.bin").scratch) == 2


@pytest.mark.parametrize("name", CASES)
def test_stored_plans_still_match_their_package(name):
    assert program_key(read_program(HERE / f"packages/{name}.bin")) == FACTS[name]["program_key"]


@pytest.mark.parametrize("name", ["source-texture", "int4-buffer", "table", "entries"])
def test_stored_plans_still_match_the_same_model_compiled_today(name, tmp_path):
    flashmem.compile(CASES[name].model, tmp_path / "m.fmem", **CASES[name].options)
    assert program_key(read_program(tmp_path / "m.fmem")) == FACTS[name]["program_key"]


@pytest.mark.parametrize("options", TUNED, ids=lambda each: "-".join(each.values()) or "plain")
def test_tuning_records_still_steer_each_rule_and_the_page_size(options, tmp_path):
    old = json.loads((HERE / "tuning/steered.json").read_text())[json.dumps(options)]
    flashmem.compile(every_rule(), tmp_path / "m.fmem", tuning=HERE / "tuning", **options)
    program = read_program(tmp_path / "m.fmem")
    launches = program.entries[0].launches
    grids = [[each.groups, program.kernels[each.kernel].group_size] for each in launches]
    assert grids == old["grids"]
    assert [page.size_bytes for page in program.pages] == old["page_bytes"]
