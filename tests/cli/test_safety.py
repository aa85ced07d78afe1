"""A command loses no file of the user's, and ends quietly when it is told to."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.tuning.records import Records
from tests.cli.invoke import printed
from tests.small_models import dense

USES = {
    "compile m.onnx --tuning records --profile p.json -o": "m.onnx data p.json records/a.jsonl",
    "compile m.onnx --tuning records/a.jsonl -o": "records/a.jsonl",
    "run m.fmem --inputs in.npz --outputs": "m.fmem in.npz",
    "run m.fmem --inputs in.npz --trace": "m.fmem in.npz",
    "profile m.fmem --inputs in.npz -o": "m.fmem in.npz",
    "plan m.fmem --profile p.json --inputs in.npz -o": "m.fmem p.json in.npz",
    "report m.fmem --profile p.json --inputs in.npz -o": "m.fmem p.json in.npz",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, (model, inputs) = tmp_path_factory.mktemp("originals"), dense(2)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="data")
    flashmem.compile(folder / "m.onnx", folder / "m.fmem")
    np.savez(folder / "in.npz", **inputs)
    ESTIMATES["mali-g78"].save(folder / "p.json")
    Records.for_device(folder / "records", "a")
    return folder


@pytest.fixture
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path, dirs_exist_ok=True))
    return tmp_path


@pytest.mark.parametrize("command", USES)
def test_no_output_replaces_an_input_under_any_name(command, folder, originals):
    for number, name in enumerate(USES[command].split()):
        os.symlink(name, f"soft{number}")
        os.link(name, f"hard{number}")
        for output in (name, folder / name, f"soft{number}", f"hard{number}"):
            with pytest.raises(flashmem.Error, match="is also an input"):
                printed(*command.split(), output)
        assert (folder / name).read_bytes() == (originals / name).read_bytes()


@pytest.mark.parametrize("flags", [(), ("--profile", "p.json")])
def test_a_package_goes_down_a_pipe_whole(flags, folder):
    os.mkfifo("pipe")
    with open("copy.fmem", "wb") as copy, subprocess.Popen(["cat", "pipe"], stdout=copy):
        printed("compile", "m.onnx", "-o", "pipe", *flags)
    assert flashmem.inspect("copy.fmem").weight_bytes == 2 * 65 * 64 * 4


def command_with(patch, *arguments):
    """`patch` replaces the body of one of the compiler's passes."""
    program = f"""
import os, signal, sys, time, warnings, tvm
from flashmem_tvm import __main__, passes

@tvm.transform.module_pass(opt_level=0)
def patched(module, _):
    {patch}
    return module

passes.Legalize = lambda: tvm.transform.Sequential([patched, passes.legalize.Legalize()])
__main__.main()
"""
    command = [sys.executable, "-c", program, "compile", "m.onnx", "-o", "m.fmem", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, ()), (signal.SIGTERM, ("--profile", "p.json"))]
)
def test_a_signal_inside_tvm_ends_a_compile_and_leaves_nothing(number, flags, folder, originals):
    child = command_with("print(file=sys.stderr, flush=True); time.sleep(60)", *flags)
    child.stderr.readline()
    time.sleep(0.05)
    child.send_signal(number)
    assert (child.communicate(timeout=30)[1], child.returncode) == ("", 128 + number)
    assert sorted(os.listdir()) == sorted(os.listdir(originals))
    assert (folder / "m.fmem").read_bytes() == (originals / "m.fmem").read_bytes()


def test_a_signal_whose_exception_is_dropped_still_ends_a_compile(folder):
    child = command_with("type('', (), {'__del__': lambda _: signal.raise_signal(15)})()")
    assert (child.communicate(timeout=60)[1], child.returncode) == ("", 143)


def test_neither_an_exception_nor_a_warning_of_tvms_is_shown_raw(folder):
    child = command_with("warnings.warn('old'); tvm.tirx.IntImm('int8', 999)")
    (line,) = child.communicate(timeout=60)[1].splitlines()
    assert line.startswith("error: compiling failed on a fault in FlashMem or TVM (")
    assert "999" in line
