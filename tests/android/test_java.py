"""The Java library on a real JVM and real OpenCL, under -Xcheck:jni."""

import re
from xml.etree import ElementTree

import pytest

from tests.android.jvm import ANDROID, LIBRARY, Jvm, asset_options, call, cases, measurements
from tests.choosing_model import write_doubler
from tests.runtime.builds import ROOT
from tests.runtime.packages import write_accumulator, write_chain
from tests.runtime.test_library import foreign_needs


@pytest.fixture(scope="module")
def jvm(tmp_path_factory):
    return Jvm(tmp_path_factory.mktemp("jvm")).build_on_installed_runtime()


@pytest.fixture(scope="module")
def packages(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("packages")
    slow = write_chain(folder / "slow.fmem", layers=8, rows=4096, passes=60)
    return tiny.save_arrays(), slow.save_arrays(), write_accumulator(folder / "stateful.fmem")


@pytest.mark.parametrize("case", cases("Behaviour"))
def test_behaviour(jvm, packages, case, tmp_path):
    options = asset_options(packages[0], tmp_path)
    assert jvm.run(*options, "Behaviour", case, *packages) == "passed\n"


@pytest.mark.parametrize("case", cases("Talking"))
def test_talking(jvm, talker, case, tmp_path):
    answers = talker.save_answers(tmp_path)
    assert jvm.run("Talking", case, talker.path, talker.min_budget_bytes, answers) == "passed\n"


def test_an_encoder_takes_a_requests_tensors(jvm, tiny_pair):
    inputs = tiny_pair.inputs("the rain in spain")
    assert jvm.encoded(tiny_pair.package, 9, inputs)[1:] == tiny_pair.greedy(inputs, 9)


def test_ten_thousand_runs_put_nothing_on_the_java_heap_and_returning_arrays_does(jvm, tmp_path):
    sample = write_chain(tmp_path / "m.fmem", layers=1, rows=2, tokens=1, copies=16)
    ways = ["run", "await", "listener"]
    found = measurements(jvm.run("Garbage", sample.save_arrays(), 10_000, *ways, "arrays"))
    print(found)
    assert [(found[way]["bytes"], found[way]["collections"]) for way in ways] == [(0, 0)] * 3
    assert found["arrays"]["bytes"] >= 10_000 * sample.expected.nbytes
    assert found["arrays"]["collections"] > 0


def test_a_request_changes_its_sizes_on_every_run_and_makes_no_garbage(jvm, tmp_path):
    found = measurements(jvm.run("Sizes", write_doubler(tmp_path / "m.fmem"), 2000))
    assert {way: (x["bytes"], x["collections"]) for way, x in found.items()} == {"sizes": (0, 0)}


def test_the_jni_library_exports_one_symbol_and_suits_16_kib_pages(jvm):
    path = jvm.folder / LIBRARY
    assert call("nm", "-D", "--defined-only", "-j", path).split() == ["JNI_OnLoad"]
    assert foreign_needs(path) == []
    alignments = re.findall(r"LOAD .* (0x\w+)\n", call("readelf", "-lW", path))
    assert min(int(alignment, 16) for alignment in alignments) >= 16 << 10


def test_the_manifest_names_every_library_that_the_runtime_tries():
    tried = set(
        re.findall(r'"(lib[\w-]+\.so)"', (ROOT / "runtime/src/device/opencl/api.cc").read_text())
    )
    manifest = ElementTree.parse(ANDROID / "flashmem/src/main/AndroidManifest.xml")
    name = "{http://schemas.android.com/apk/res/android}name"
    assert {use.get(name) for use in manifest.iter("uses-native-library")} == tried


def test_the_baseline_profile_names_classes_that_exist(jvm):
    rules = (ANDROID / "flashmem/src/main/baseline-prof.txt").read_text().splitlines()
    names = {re.match(r"[HSP]*L([\w/$]+);", rule)[1] for rule in rules}
    assert "org/flashmem/Request" in names
    assert [name for name in names if not (jvm.classes / f"{name}.class").exists()] == []
