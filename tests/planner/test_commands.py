import collections
import dataclasses
import html.parser
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flashmem_tvm import Error, inspect, load
from flashmem_tvm.package.file import read_program
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import Profile
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.rpc_tools import local_tracker
from tests.cli.invoke import flashmem, printed
from tests.runtime.packages import write_chain

HOSTILE = '</title></td><script>alert(1)</script><img src=x onerror="alert(2)">&amp;'


def named(program):
    names = [HOSTILE, *(f"layer.{at}.weight" for at in range(1, len(program.pages)))]
    pages = (
        dataclasses.replace(p, weights=(n,)) for p, n in zip(program.pages, names, strict=True)
    )
    entry = dataclasses.replace(program.entries[0], name=HOSTILE)
    return dataclasses.replace(program, pages=tuple(pages), entries=(entry,))


@pytest.fixture
def sample(tmp_path):
    return write_chain(tmp_path / "m.fmem", layers=24, edit=named)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_measured_profile_has_every_launch_and_read_rate(tmp_path, is_remote, monkeypatch):
    monkeypatch.setattr("flashmem_tvm.profiling.measure._PROBE_PAGES", 4)
    monkeypatch.setattr("flashmem_tvm.profiling.measure._READ_SIZES", (512 << 10,))
    monkeypatch.setattr("flashmem_tvm.profiling.measure._STAGINGS", (1, 16))
    monkeypatch.setattr("flashmem_tvm.profiling.measure._ENOUGH_ROWS", 2)
    sample = write_chain(tmp_path / "m.fmem", layers=4, rows=8192, tokens=2)
    lasts_ns = {"layer": 400, "add": 200, "negative": 300}

    def with_known_times(program, inputs, spans):
        """A CPU driver's own say more of the machine's load than of such short kernels."""
        course, spans = follow(program, inputs, spans)
        for at, span in enumerate(spans):
            if span.kind == "launch":
                name = program.kernels[course.entry.launches[span.index].kernel].name
                spans[at] = dataclasses.replace(span, start_ns=0, end_ns=lasts_ns[name])
        return course, spans

    monkeypatch.setattr("flashmem_tvm.profiling.measure.follow", with_known_times)
    arguments = "profile", sample.path, "-o", tmp_path / "device.json"
    np.savez(tmp_path / "in.npz", **sample.inputs)
    arguments += "--inputs", tmp_path / "in.npz"
    if is_remote:
        with local_tracker("phone") as tracker:
            printed = flashmem(*arguments, "--tracker", tracker.address, "--key", tracker.key)
    else:
        printed = flashmem(*arguments)
    profile = Profile.read(tmp_path / "device.json")
    assert (printed["launches"], profile.estimated) == (3, False)
    reads = {(each.size_bytes, each.threads) for each in profile.reads}
    row = sample.row_bytes // 2, profile.readers
    assert reads == {(512 << 10, 1), (512 << 10, profile.readers), row}
    times = {each.traits.kernel: each.alone_ms for each in profile.launches}
    assert times == pytest.approx({name: ns / 1e6 for name, ns in lasts_ns.items()})
    assert sorted(each.name for each in tmp_path.iterdir()) == ["device.json", "in.npz", "m.fmem"]
    plan = flashmem("plan", sample.path, "--profile", tmp_path / "device.json", "--time-limit", 0)
    best_rate = max(each.bytes_per_second for each in profile.reads)
    assert plan["simulated_ms"] > 1e3 * sample.page_bytes / best_rate


@pytest.mark.opencl
def test_a_saved_plan_fits_other_weights_and_needs_no_solver(tmp_path, sample):
    budget, saved = inspect(sample.path).min_budget_bytes + 500_000, tmp_path / "plan.json"
    before = sample.path.read_bytes()
    options = "--profile", "mali-g78", "--budget", budget, "--goal", "repeated", "--time-limit", 0.2
    summary = flashmem("plan", sample.path, *options, "--pin", "layer.2[12].*", "-o", saved)
    assert summary["pinned_pages"] == 2 and summary["estimated"]
    assert sample.path.read_bytes() == before and saved.stat().st_size < 2000

    retrained = shutil.copyfile(sample.path, tmp_path / "other.fmem")
    write_chain(
        retrained,
        layers=24,
        edit=lambda p: dataclasses.replace(p, tables=(dataclasses.replace(p.tables[0], digest=1),)),
    )
    blocked = "import sys; sys.modules.update(ortools=None, xgboost=None, tvm=None, onnx=None)"
    command = [
        sys.executable,
        "-c",
        f"{blocked}; from flashmem_tvm.__main__ import main; main()",
        "plan",
    ]
    subprocess.run([*command, retrained, "--apply", saved], check=True, capture_output=True)
    with load(retrained, budget) as model:
        sample.check(model.run(sample.inputs))
        spans = model.trace(sample.inputs)
        assert model.stats.bytes_read == summary["bytes_read"]
    assert not {span.index for span in spans if span.kind == "read"} & {21, 22}

    solving = subprocess.run([*command, retrained, "--profile", "mali-g78"], capture_output=True)
    assert b"pip install 'flashmem-tvm[plan]'" in solving.stderr and solving.returncode == 1
    with pytest.raises(Error, match="made for another program"):
        flashmem("plan", write_chain(retrained, layers=23).path, "--apply", saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "not a FlashMem plan, or is cut short"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has plan version 2"),
        (lambda text: text.replace('"keep_order": [', '"keep_order": [1, '), "every page once"),
        (lambda text: text.replace('"keep_order": [', '"keep_order": [-1, '), r"keep_order\[0\]"),
        (lambda text: text.replace('"gates"', '"doors"'), "plan.gates is missing"),
    ],
)
def test_a_damaged_plan_is_refused_and_changes_nothing(tmp_path, sample, edit, message):
    saved, before = tmp_path / "plan.json", sample.path.read_bytes()
    flashmem("plan", sample.path, "--profile", "mali-g78", "--time-limit", 0, "-o", saved)
    saved.write_text(edit(saved.read_text()))
    with pytest.raises(Error, match=message):
        flashmem("plan", sample.path, "--apply", saved)
    assert sample.path.read_bytes() == before


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("readers", 0, "readers must be from 1"),
        ("reads", [], "no read rates"),
        ("handoff_ms", float("nan"), "handoff_ms must be a number"),
        ("traffic", {"fixed_ms": 0, "bytes_per_second": 0}, "at least 1"),
        ("format", "flashmem-plan", "not a FlashMem profile"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, sample, field, value, message):
    ESTIMATES["mali-g78"].save(path := tmp_path / "device.json")
    assert Profile.read(path) == ESTIMATES["mali-g78"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    with pytest.raises(Error, match=message):
        flashmem("plan", sample.path, "--profile", path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give --profile"),
        (("--profile", "pixel"), "estimates adreno-750, mali-g78"),
        (("--profile", "mali-g78", "--budget", "1KiB"), r"needs at least \d+ bytes"),
        (("--profile", "mali-g78", "--goal", "warm"), "choose one of cold, repeated"),
        (("--profile", "mali-g78", "--entry", "1"), "has no entry '1'"),
        (("--profile", "mali-g78", "--time-limit", "inf"), "time limit cannot be"),
        (("--profile", "mali-g78", "-o", "m.fmem"), "is also an input"),
        (("--profile", "mali-g78", "--apply", "plan.json"), "takes a finished plan"),
    ],
)
def test_a_mistake_gets_its_remedy(sample, monkeypatch, options, message):
    monkeypatch.chdir(sample.path.parent)
    with pytest.raises(Error, match=message):
        flashmem("plan", sample.path, *options)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = collections.Counter(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, name, attributes):
        self.tags[name] += 1
        self.tags[dict(attributes).get("class")] += 1
        self.attributes.update(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("is_real", [False, True])
def test_a_report_accounts_for_the_run_and_keeps_names_as_text(tmp_path, sample, is_real):
    np.savez(tmp_path / "in.npz", **sample.inputs)
    real = ("--run", "--inputs", tmp_path / "in.npz") * is_real
    options = "--profile", "adreno-750", "--goal", "repeated", "--read-rate", "2MB/s"
    summary = flashmem("report", sample.path, *options, *real, "-o", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert HOSTILE in page.texts and any(f"page 0: {HOSTILE}" in text for text in page.texts)
    assert not (page.tags.keys() & {"script", "img", "link"} or page.attributes & {"src", "href"})
    assert page.tags["contraction"] == len(sample.program.entries[0].launches) + 1  # The legend.
    assert page.tags["knee"] == 1 and "an estimate, not measured" in " ".join(page.texts)

    assert (summary["measured_on"] is not None) == is_real
    assert summary["idle_ms"]["flash"] + summary["idle_ms"]["room"] > summary["total_ms"] / 2
    times = [point["replanned_ms"] for point in summary["curve"]]
    assert times == sorted(times, reverse=True) and times[-1] < times[0] / 10
    assert summary["budget_bytes"] < summary["knee_bytes"] <= summary["curve"][-1]["budget_bytes"]


@pytest.mark.opencl
def test_a_trace_has_every_launch_and_byte_of_the_last_run(tmp_path, sample):
    np.savez(tmp_path / "in.npz", **sample.inputs)
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    budget = inspect(sample.path).min_budget_bytes + 300_000
    options = "--budget", budget, "--repeat", 2, "--trace", tmp_path / "trace.json"
    runs = flashmem("run", sample.path, *files, *options)["runs"]
    sample.check(np.load(tmp_path / "out.npz"))
    events = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in e
    ]
    program = read_program(sample.path)
    kernels = {e["args"]["launch"]: e["name"] for e in events if e["cat"] == "launch"}
    launches = enumerate(program.entries[0].launches)
    assert kernels == {at: program.kernels[each.kernel].name for at, each in launches}
    read = sum(e["args"]["bytes"] for e in events if e["cat"] in ("read", "rows"))
    assert read == runs[1]["bytes_read"] < runs[0]["bytes_read"]
    for track in {each["tid"] for each in events}:
        own = [each for each in events if each["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(own))


@pytest.mark.parametrize("maps_pages", [False, True])
def test_a_mapped_route_is_given_no_upload_rate(maps_pages, tmp_path, monkeypatch):
    measured = dataclasses.replace(ESTIMATES["mali-g78"], maps_pages=maps_pages)
    monkeypatch.setattr("flashmem_tvm.profiling.measure.measure", lambda *_: measured)
    lines = printed("profile", "m.fmem", "-o", tmp_path / "p.json").splitlines()
    has_rates = {"GB/s" in line for line in lines if line.startswith("Upload")}
    assert has_rates == {not maps_pages}
