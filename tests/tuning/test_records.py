"""Tuning records on disk."""

import json
import math

import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program
from flashmem_tvm.schedules import rule_for
from flashmem_tvm.tuning.records import Records, Trial
from flashmem_tvm.tuning.search import CostModel, Search
from tests.small_models import dense


@pytest.fixture(scope="module")
def rule():
    lowered = lower(load_model(dense(1, rows=32)[0]), Options.parse())
    return rule_for(lowered.calls()[0].kernel, lowered.options.target)


def test_the_fastest_valid_trial_survives_torn_and_foreign_lines(rule, tmp_path):
    records, (slow, fast, failed) = Records.for_device(tmp_path, "A GPU"), rule.settings()[:3]
    records.add_trial(rule.workload(), Trial(slow, 2.0))
    with records.path.open("ab") as file:
        file.write(b'\n[1]\n\xff\n{"kind":"trial","workl')
    records.add_trial(rule.workload(), Trial(fast, 1.0))
    records.add_trial(rule.workload(), Trial(failed, math.inf))
    records.add_trial(rule.workload(), Trial({**fast, "items_n": 1 << 20}, 0.1))
    assert Records.find(tmp_path).fastest(rule) == [fast, slow]


def test_records_from_one_model_serve_another_with_the_same_layer(rule, tmp_path):
    setting = next(s for s in rule.settings() if s["items_m"] * s["items_n"] * s["items_k"] == 128)
    Records.for_device(tmp_path, "A GPU").add_trial(rule.workload(), Trial(setting, 1.0))
    sizes = []
    for tuning in (None, tmp_path):
        flashmem.compile(dense(3, rows=32)[0], tmp_path / "m.fmem", tuning=tuning)
        sizes.append({kernel.group_size for kernel in read_program(tmp_path / "m.fmem").kernels})
    assert sizes[0] != sizes[1] == {128}


def test_unusable_records_are_explained(tmp_path):
    with pytest.raises(flashmem.Error, match="no tuning records"):
        Records.find(tmp_path)
    paths = [Records.for_device(tmp_path, name).path for name in ("one", "two")]
    with pytest.raises(flashmem.Error, match=r"several devices.*one\.jsonl"):
        Records.find(tmp_path)
    paths[0].write_text(json.dumps({"format": "flashmem-tuning", "version": 2}))
    with pytest.raises(flashmem.Error, match="version 2"):
        Records.find(paths[0])


def test_the_search_learns_what_is_fast_and_resumes_without_repeating(rule):
    def time(setting):
        return 1 + abs(math.log2(setting["items_k"]) - 1) + abs(math.log2(setting["rows"]) - 3)

    trials = []
    for _ in range(2):
        search = Search(rule, CostModel(), trials)
        for _ in range(6):
            batch = [Trial(setting, time(setting)) for setting in search.propose(8)]
            search.learn(batch)
            trials += batch
    assert len({tuple(trial.setting.values()) for trial in trials}) == 96
    first, last = (sum(trial.ms for trial in part) for part in (trials[:24], trials[-24:]))
    assert last < 0.7 * first
