"""The doctor on real drivers, and under a stand-in that corrupts a kernel."""

import json
import os
import re
import subprocess
import sys

import pytest

from flashmem_tvm.package.file import read_program
from flashmem_tvm.schedules import RULES, chosen
from flashmem_tvm.schedules.declared import RECIPES
from flashmem_tvm.tools.doctor import write_doctor
from flashmem_tvm.tools.export import export
from tests.runtime.builds import build


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    write_doctor(path := tmp_path_factory.mktemp("doctor") / "doctor", "adreno")
    return path


def run(*command, **environment):
    command, folder = list(map(str, command)), environment.pop("folder", None)
    return subprocess.run(
        command, env=os.environ | environment, cwd=folder, capture_output=True, text=True
    )


def findings(done):
    return {(e["section"], e["subject"]): e for e in json.loads(done.stdout)["findings"]}


def test_every_kind_of_kernel_and_every_route_is_right_on_both_apis(doctor, tmp_path):
    phone = {"FLASHMEM_OPENCL_LIBRARY": str(build("spy")), "FLASHMEM_SPY_PHONE": "adreno"}
    done = run(doctor, "--json", "--output", "report.txt", folder=tmp_path, **phone)
    assert done.returncode == 0, done.stdout
    found = findings(done)
    assert [key for key, each in found.items() if each["verdict"] == "skipped"] == [
        ("OpenCL", "matmul-fp16")
    ]
    for api in ("OpenCL", "Vulkan"):
        rates = {
            name: int(each["detail"].split()[0])
            for (section, name), each in found.items()
            if section == api and name.startswith("read mode")
        }
        assert len(rates) == 4
        assert rates[found[api, "best route"]["detail"]] == max(rates.values()) > 0
    assert "Emulated Adreno" in (tmp_path / "report.txt").read_text()
    assert [each.name for each in tmp_path.iterdir()] == ["report.txt"]


def test_no_kind_of_kernel_lacks_a_check(doctor):
    recipes = [*RECIPES.values(), chosen._Few, chosen._Many, chosen._Rows, *RULES]
    kinds = {each.name for each in recipes if isinstance(each, type)}
    assert kinds <= set(
        re.findall(r"[ ,](\w+)_[0-9a-f]{12}\b", doctor.read_bytes()[-8000:].decode("latin1"))
    )


@pytest.mark.parametrize("kind", ["split_attention", "tally", "rows"])
def test_a_corrupted_kernel_is_named_and_no_other(doctor, kind):
    spy = {"FLASHMEM_OPENCL_LIBRARY": str(build("spy")), "FLASHMEM_SPY_CORRUPTS": kind}
    done = run(
        doctor,
        "--api=opencl",
        "--only",
        {"split_attention": "split", "tally": "lly", "rows": "max"}[kind],
        **spy,
    )
    assert done.returncode == 1
    assert re.findall(r"FAILED: kernel (\w+)_[0-9a-f]{12}: wrong answer", done.stdout) == [kind]
    assert ("join_splits" in done.stdout) == (kind == "split_attention")


def test_an_exported_doctor_times_its_package_within_a_budget(chain, tmp_path):
    export(chain.path, tmp_path)
    command = [
        tmp_path / "bin/flashmem-doctor",
        tmp_path / "chain.fmem",
        "--only",
        "noise",
        "--json",
    ]
    found = findings(run(*command, "--budget", "0.5 mib"))
    detail = found["OpenCL", "chain.fmem"]["detail"]
    assert 0 < float(re.search(r"later ones .* peak ([\d.]+) MiB", detail)[1]) <= 0.5
    assert found["Vulkan", "chain.fmem"]["verdict"] == "skipped"
    assert (
        "is too small" in findings(run(*command, "--budget=1KiB"))["OpenCL", "chain.fmem"]["detail"]
    )


def test_the_command_times_a_language_model_in_tokens(talker):
    flags = "--only", "noise", "--api", "opencl", "--budget", "64MiB"
    done = run(sys.executable, "-m", "flashmem_tvm", "doctor", talker.path, *flags)
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"[1-9][\d.]* tokens a second .* one at a time.*Nothing failed", done.stdout, re.S
    )


def test_a_language_model_with_damaged_tables_is_not_timed_as_a_graph(doctor, talker, tmp_path):
    (table,) = (each for each in read_program(talker.path).attachments if each.name == "decoder")
    data = bytearray(talker.path.read_bytes())
    data[table.file_offset] ^= 1
    (tmp_path / "damaged.fmem").write_bytes(data)
    done = run(doctor, tmp_path / "damaged.fmem", "--only", "noise", "--api", "opencl")
    assert done.returncode == 1
    assert "checksum" in done.stdout


def test_a_machine_with_no_driver_is_told_why(doctor):
    missing = {f"FLASHMEM_{api}_LIBRARY": "libnone.so" for api in ("OPENCL", "VULKAN")}
    done = run(doctor, **missing)
    assert (done.returncode, done.stdout.count("libnone.so") >= 2) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "64"], "with its unit"),
        (["--budget", "64MiB"], "is for a package"),
        (["--api"], "needs a value"),
        (["--api", "metal"], "choose auto, opencl or vulkan"),
        (["--device", "-1"], "choose gpu, cpu or a number"),
        (["--only", "nothing"], "choose among matmul"),
        (["--fast"], "see --help"),
        (["missing.fmem"], "missing.fmem"),
        (["--only=noise", "--api=vulkan", "-o", "no/report.txt"], "cannot write no/report.txt"),
    ],
)
def test_a_mistake_is_explained(doctor, arguments, message):
    done = run(doctor, *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_the_report_never_replaces_the_package(doctor, tiny, tmp_path):
    (package := tmp_path / "m.fmem").write_bytes(before := tiny.path.read_bytes())
    assert "is also the package" in run(doctor, package, "-o", package).stderr
    assert package.read_bytes() == before


def test_a_folder_that_cannot_be_written_fails_only_the_routes(doctor):
    done = run(doctor, "--api=opencl", "--only=routes", "--folder", "/no/such")
    assert (done.returncode, "name another folder with --folder" in done.stdout) == (1, True)


def test_a_copy_that_has_lost_its_checks_says_so(doctor, tmp_path):
    (cut := tmp_path / "cut").write_bytes(doctor.read_bytes()[:-5])
    cut.chmod(0o755)
    assert "do not strip it" in run(cut).stderr
