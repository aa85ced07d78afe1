"""Tuning records on disk."""

import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.ir import sizes
from flashmem_tvm.package.file import read_program
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.tuning.records import Records, Trial, model_key
from flashmem_tvm.tuning.search import CostModel, Search
from flashmem_tvm.tuning.trial import Subject
from tests.schedules import sized
from tests.small_models import dense

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize("number", [int, float, lambda value: value == 1 or value])
def test_records_from_one_model_serve_another_with_the_same_layer(rule, tmp_path, number):
    setting = next(s for s in rule.settings() if s["items_m"] * s["items_n"] * s["items_k"] == 128)
    setting = {knob: number(value) for knob, value in setting.items()}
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
    paths[0].write_text(json.dumps({"format": "flashmem-tuning", "version": 3}))
    with pytest.raises(flashmem.Error, match="version 3"):
        Records.find(paths[0])


@pytest.mark.parametrize(
    "saved", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")]
)
def test_adding_to_version_1_records_loses_none_of_them(rule, tmp_path, saved):
    path = tmp_path / "old.jsonl"
    path.write_bytes(old := saved((ROOT / "tests/released/chain/records.jsonl").read_bytes()))
    records = Records(path)
    trials, choice = records.trials_of(rule), records.setting(rule)
    assert len(trials) == old.count(b'"trial"') > 0
    assert path.read_bytes() == old

    added = Trial(rule.settings()[0], 1e-6)
    records.add_trial(rule.workload(), added)
    header, *lines = path.read_bytes().splitlines()
    assert json.loads(header) == json.loads(old.splitlines()[0]) | {"version": 2}
    assert lines[: len(old.splitlines()) - 1] == old.splitlines()[1:]
    again = Records(path)
    assert again.trials_of(rule) == [added, *trials]
    assert again.setting(rule) == choice != added.setting
    again.add_choice(rule.workload(), added.setting)
    assert Records(path).setting(rule) == added.setting


def test_keys_stay_as_stored_records_have_them_and_need_no_printer(rule, monkeypatch):
    graph = load_model(dense(1, rows=32)[0])
    for printed in (type(graph.module), type(rule.kernel.reductions[0].value)):
        for method in ("script", "__str__", "__repr__"):
            monkeypatch.setattr(printed, method, None, raising=False)
    keys = rule.workload(), model_key(graph, Options.parse())
    monkeypatch.undo()
    assert keys == ("matmul-1x32x64x64-72b92e65f6ca53db", "4bb66cf1f3ad3eeb0f8b")


def test_keys_tell_encodings_and_ranges_apart_but_not_names():
    def dense_key(*options):
        lowered = lower(load_model(dense(1)[0]), Options.parse(*options))
        return rule_for(lowered.calls()[0].kernel, lowered.options.target).workload()

    def sized_key(name, low):
        kernel = sized.product(sized.size(name, low, 64), 8, 8).kernel
        return rule_for(kernel, TARGETS["gpu"]).workload()

    formats = [(each, "texture") for each in ("source", "fp16", "int8", "int4")]
    assert len({dense_key(*each) for each in [*formats, ("source", "buffer")]}) == 5
    assert sized_key("a", 1) == sized_key("b", 1) != sized_key("a", 32)


def test_only_trials_at_the_same_sizes_are_compared(rule, tmp_path):
    records, (first, second) = Records.for_device(tmp_path, "A GPU"), rule.settings()[:2]
    for trial in (Trial(first, 1.0, (8,)), Trial(first, 5.0, (64,)), Trial(second, 4.0, (64,))):
        records.add_trial(rule.workload(), trial)
    records = Records.find(tmp_path)
    assert records.fastest(rule, (8,)) == [first]
    assert records.fastest(rule) == [second, first]


def test_a_kernel_keeps_its_sizes_in_another_process():
    rule = rule_for(sized.convolution().kernel, TARGETS["gpu"])
    subject = Subject.of(rule.kernel, {sizes.Variable("width", 0, 7): 3})
    script = """
import pickle, sys
from flashmem_tvm.schedules import rule_for, schedule
subject, target = pickle.load(sys.stdin.buffer)
rule = rule_for(subject.kernel(), target)
print(subject.at, schedule(rule, rule.default()).code.name)
"""
    sent = pickle.dumps((subject, rule.target))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert done.stdout.decode() == f"(1, 21, 6, 36) {schedule(rule, rule.default()).code.name}\n"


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
