"""Files as version 1 of each format stored them. They must open whole, and must never be rewritten.

In `chain`, `package.bin` is `write_chain(layers=3, rows=8, tokens=1)`. `flashmem profile` and
`flashmem plan` made the next two from it on PoCL, and `flashmem tune` the records for
`dense(1, rows=32)`.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from flashmem_tvm.planner.plan_file import PlanFile
from flashmem_tvm.profiling.profile import Profile
from flashmem_tvm.tuning.records import Records
from tests.runtime.packages import WIDTH
from tests.small_models import dense

HERE = Path(__file__).parent / "chain"


@pytest.mark.parametrize("planned", [False, True])
def test_the_package_runs_with_its_own_plan_and_a_stored_one(planned, tmp_path):
    path = shutil.copyfile(HERE / "package.bin", tmp_path / "m.fmem")
    if planned:
        PlanFile.read(HERE / "plan.json").apply(path)
        assert read_program(path).plan.keep_order == (3, 1, 0, 2)
    with flashmem.load(path) as model:
        y = model.run({"x": np.arange(WIDTH, dtype="float32"), "ids": [[7]]})["y"]
    assert y[0, :8].tolist() == [96, 97, 174, 67, 179, 240, 75, 212]  # From its numpy reference.


def test_the_profile_keeps_every_field():
    stored = json.loads((HERE / "profile.json").read_text())
    read = json.loads(json.dumps(dataclasses.asdict(Profile.read(HERE / "profile.json"))))
    del stored["format"], stored["version"]
    assert stored.items() <= read.items()


def test_the_tuning_records_keep_every_trial_and_still_steer_the_compiler(tmp_path):
    path = HERE / "records.jsonl"
    assert sum(map(len, Records(path).trials.values())) == path.read_text().count('"trial"') > 0
    for name, tuning in (("plain", None), ("tuned", path)):
        flashmem.compile(dense(1, rows=32)[0], tmp_path / name, tuning=tuning)
    assert read_program(tmp_path / "plain").kernels != read_program(tmp_path / "tuned").kernels
