"""Packages of version 2, text tables, saved conversations and tuning records of version 2."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from flashmem_tvm.planner.plan_file import program_key
from tests.released.second import models
from tests.released.test_packages import still_holds

HERE = Path(__file__).parent
FACTS = json.loads((HERE / "facts.json").read_text())
GREEDY = {"temperature": 0, "stop_tokens": []}
on_each_api = pytest.mark.parametrize("api", ["opencl", "vulkan"])


def at_its_old_budget(name, api):
    return flashmem.load(HERE / f"{name}.bin", FACTS[name]["info"]["min_budget_bytes"], api=api)


@pytest.mark.parametrize("name", FACTS)
def test_a_package_says_the_same_of_itself_and_still_matches_its_plans(name):
    path = HERE / f"{name}.bin"
    assert still_holds(FACTS[name]["info"], dataclasses.asdict(flashmem.inspect(path)))
    assert program_key(read_program(path)) == FACTS[name]["program_key"]


@on_each_api
def test_ranges_a_branch_and_a_loop_give_onnxruntimes_answer(api):
    stored = np.load(HERE / "choosing.npz")
    with at_its_old_budget("choosing", api) as model:
        for at in range(2):
            y = model.run({each.name: stored[f"{at}.{each.name}"] for each in model.inputs})["y"]
            np.testing.assert_allclose(y, stored[f"{at}.y"], atol=1e-5)


@on_each_api
@pytest.mark.parametrize("name", ["mixture", "pair"])
def test_a_message_gets_its_reply_and_a_saved_one_goes_on(name, api):
    facts = FACTS[name]
    with at_its_old_budget(name, api) as model:
        with model.conversation(facts["system"]) as chat:
            list(chat.reply(facts["message"], max_tokens=12, **GREEDY))
            assert chat.tokens == facts["tokens"]
        with model.conversation() as chat:
            chat.restore(HERE / f"{name}.chat")
            assert chat.tokens == facts["tokens"][:-6]
            assert list(chat.generate(max_tokens=6, **GREEDY)) == facts["tokens"][-6:]
            assert chat.stats.prompt_tokens <= 1  # The cache came from the file.


@pytest.mark.parametrize("given", models.TUNED, ids=lambda e: "-".join(e.values()) or "plain")
def test_tuning_records_still_steer_kernels_convolutions_and_the_page_size(given, tmp_path):
    old = json.loads((HERE / "steered.json").read_text())[json.dumps(given)]
    path, records = tmp_path / "m.fmem", HERE / "released.jsonl"
    flashmem.compile(models.tuned_model(), path, shapes=models.SHAPES, tuning=records, **given)
    assert models.steering(read_program(path)) == old
