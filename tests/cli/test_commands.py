"""The `flashmem` command, as a user runs it."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.cli.parsing import parse_run_shapes, parse_shapes, parse_values
from tests.frontends.harness import assert_close, floats, make_model, run_onnxruntime
from tests.small_models import dense, node

COMMAND = [sys.executable, "-m", "flashmem_tvm"]


def flashmem_(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def reported(*arguments):
    done = flashmem_(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a modèle")
    model, inputs = dense(6, width=128)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, folder / "m.onnx")
    np.savez(folder / "in.npz", **inputs)
    np.savez(folder / "expected.npz", **run_onnxruntime(model, inputs))
    flags = ("--shape", "x=[4, 128]", "--page-size", "64KiB")
    assert reported("compile", folder / "m.onnx", "-o", folder / "m.fmem", *flags)["kernels"] == 1
    return folder


def test_run_streams_within_the_smallest_budget_that_inspect_gives(folder):
    info = reported("inspect", folder / "m.fmem")
    assert info["weight_bytes"] == 6 * 129 * 128 * 4
    assert [each["name"] for each in (*info["inputs"], *info["outputs"])] == ["x", "y"]
    files = ("--inputs", folder / "in.npz", "--outputs", folder / "out.npz")
    budget = info["min_budget_bytes"]
    result = reported("run", folder / "m.fmem", *files, "--budget", budget, "--repeat", 2)
    assert result["device"] in [each["name"] for each in reported("devices")["devices"]]
    assert result["peak_bytes"] <= budget
    assert result["runs"][1]["bytes_read"] >= 5 * 128 * 128 * 4
    assert_close(*(dict(np.load(folder / name)) for name in ("out.npz", "expected.npz")))


def test_bench_holds_reads_to_the_rate_and_says_so_in_the_floor(folder):
    flags = ("--budget", "1MiB", "--read-rate", "4MB/s", "--repeat", 1)
    result = reported("bench", folder / "m.fmem", *flags)
    assert result["same_bits"]
    assert result["cold_evicted_ms"] > result["floor_ms"] >= 99 > result["resident_ms"]


def test_check_passes_the_model_and_finds_the_layer_that_another_changed(folder):
    assert reported("check", folder / "m.fmem", "--against", folder / "m.onnx")["passed"]
    onnx.save(dense(6, width=128, b3=floats(128, seed=99))[0], folder / "other.onnx")
    done = flashmem_("check", folder / "m.fmem", "--against", folder / "other.onnx", "--json")
    verdict = json.loads(done.stdout)
    assert verdict["outputs"][0]["cosine"] < 0.99
    assert verdict["first_wrong_layer"]["name"] == "layer3"
    assert done.returncode != 0
    assert "first at layer 'layer3'" in done.stderr


MISTAKES = {
    "run m.fmem --inputs in.npz --budget 100kB": "too small .* at least",
    "run m.fmem --inputs name.npz": "no input 'z'; give 'x'",
    "run m.fmem --inputs shape.npz": r"shape \[3, 128\] .* compiled for \[4, 128\]",
    "run m.fmem --inputs type.npz": "type int64 and the model takes float32",
    "run m.fmem --inputs m.onnx": "not an .npz file",
    "run cut.fmem --inputs in.npz": "truncated",
    "run m.fmem --inputs in.npz --key phone": "give --tracker",
    "compile m.onnx -o new.fmem": "--shape x=Nx128",
    "compile odd.onnx -o new.fmem": "Frobnicate",
    "devices": "FLASHMEM_OPENCL_LIBRARY",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gives_one_clear_error(mistake, folder):
    x = floats(4, 128)
    for name, arrays in {
        "name": {"z": x},
        "shape": {"x": x[:3]},
        "type": {"x": x.astype(int)},
    }.items():
        np.savez(folder / f"{name}.npz", **arrays)
    (folder / "cut.fmem").write_bytes((folder / "m.fmem").read_bytes()[:-100])
    odd = make_model([node("Frobnicate", ["x"], ["y"], domain="custom")], {"x": x})
    onnx.save(odd, folder / "odd.onnx")
    no_driver = {"FLASHMEM_OPENCL_LIBRARY": "absent.so"} if mistake == "devices" else {}
    done = flashmem_(*mistake.split(), "--json", cwd=folder, env=os.environ | no_driver)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr
    assert re.search(f"(?s)error: .*{MISTAKES[mistake]}", done.stderr), done.stderr
    assert not (folder / "new.fmem").exists()


def test_shapes_are_read_as_people_write_them():
    for text in ("1x128", "1,128", "[1, 128]", "(1, 128)", "1 X 128"):
        assert parse_shapes([f"a=b={text}"]) == [{"a=b": (1, 128)}]
    assert parse_shapes(["a=1", "b=7", "a=2"]) == [{"a": (1,), "b": (7,)}, {"a": (2,), "b": (7,)}]
    for flags in (["1x128"], ["a=1x-2"], ["a=1.5"], ["a=1", "a=2", "a=3", "b=1", "b=2"]):
        with pytest.raises(flashmem.Error, match="--shape"):
            parse_shapes(flags)


def test_spaces_are_ignored_and_a_comma_before_thousands_is_not_misread():
    assert parse_shapes(["a = 1\u00a0x\u00a0128"]) == [{"a": (1, 128)}]
    assert parse_shapes(["a=1,3,224,224"]) == [{"a": (1, 3, 224, 224)}]
    assert parse_values(["a = \u22121", "b=1,0,100"]) == {"a": -1, "b": (1, 0, 100)}
    for text, meant in {"1,024": 1024, "1x1,500": 1500, "1x1..2,048": 2048}.items():
        with pytest.raises(flashmem.Error, match=f"write {meant}$"):
            parse_shapes([f"a={text}"])
    with pytest.raises(flashmem.Error, match=r"write 16000$"):
        parse_values(["sr=16,000"])


def test_ranges_include_their_end():
    for text in ("1x1..512", "[1, 1 .. 512]", "1x1...512", "1x1-512", "1\u00d71\u2026512"):
        assert parse_shapes([f"a={text}"]) == [{"a": (1, range(1, 513))}]
    assert parse_shapes(["a=4..4x32..64:32x0..2"]) == [{"a": (4, range(32, 65, 32), range(3))}]
    for text in ("1x512..1", "1x..512", "1x1..", "1:512", "1..2..3", "1..8:0", "1..8:3"):
        with pytest.raises(flashmem.Error, match=r"--shape.*write it like.*1\.\.512"):
            parse_shapes([f"a={text}"])
    assert parse_run_shapes(["a=1x7", "b=2", "a=1,7"]) == {"a": (1, 7), "b": (2,)}
    for flags in (["a=1x1..7"], ["a=1", "a=2"]):
        with pytest.raises(flashmem.Error, match=r"--at .* one shape, with no range"):
            parse_run_shapes(flags, "--at")


def test_values_are_read_as_people_write_them():
    texts = {"16000": 16000, " -3": -3, "TRUE": True, "false": False, ".5": 0.5, "1E-3": 0.001}
    texts |= {"-inf": -np.inf, "1,2": (1, 2), "[[1, 2], [3, 4]]": [[1, 2], [3, 4]], "[]": []}
    for text, value in texts.items():
        assert repr(parse_values([f"a=b={text}"])) == repr({"a=b": value})
    for flags in (["16000"], ["a="], ["a=16k"], ["a='1'"], ["a=[1, [2]]"], ["a=1", "a=2"]):
        with pytest.raises(flashmem.Error, match="--value"):
            parse_values(flags)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = flashmem_("--version")
    assert (done.returncode, done.stdout) == (0, f"flashmem {project['version']}\n")


@pytest.mark.parametrize("fault", ["full disk", signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_compile_that_is_cut_short_leaves_the_earlier_package(fault, tmp_path):
    onnx.save(dense(100, width=32)[0], tmp_path / "m.onnx")
    (tmp_path / "m.fmem").write_bytes(b"earlier")

    def prepare():
        if fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [*COMMAND, "compile", "m.onnx", "-o", "m.fmem"]
    options = {"cwd": tmp_path, "preexec_fn": prepare, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as compiler:
        if fault != "full disk":
            while not list(tmp_path.glob("*.tmp")) and compiler.poll() is None:
                time.sleep(0.005)
            compiler.send_signal(fault)
        message = compiler.communicate(timeout=120)[1]
    assert compiler.returncode != 0
    assert "Traceback" not in message
    assert ("cannot write m.fmem" in message) == (fault == "full disk")
    assert (tmp_path / "m.fmem").read_bytes() == b"earlier"
    assert fault == signal.SIGKILL or not list(tmp_path.glob("*.tmp"))
