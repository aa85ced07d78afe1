"""The last commit, installed alone and with each extra, runs what the manual says that it runs.

Run by `make test-installs`. Nothing of the checkout or of its environment is in reach.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontends.harness import assert_close, run_onnxruntime
from tests.small_models import dense

ROOT = Path(__file__).parents[1]
COMPILE_AND_RUN = [
    "flashmem compile m.onnx -o m.fmem",
    "flashmem run m.fmem --inputs in.npz --outputs out.npz --budget 1MiB --trace run.json",
]
BENCHMARKS = (
    "chat compression experts families generation models overlap paper peers peers.half "
    "peers.tuning perplexity phones ranges rounding sharing"
)
COMMANDS = {
    "base": [
        "flashmem devices",
        "flashmem inspect m.fmem --kernels kernels",
        "flashmem check m.fmem --against m.onnx",
        "flashmem bench m.fmem --repeat 1",
        "flashmem report m.fmem --profile adreno-750 -o m.html",
        "flashmem export m.fmem -o sdk",
        "flashmem demo",
        "flashmem demo --chat",
        "flashmem doctor m.fmem --only softmax",
        "python tutorials/first_model.py",
        "python tutorials/tvm_pass.py",
    ],
    "tune": [
        "flashmem tune m.onnx --tuning records --time-limit 20",
        "flashmem compile m.onnx -o tuned.fmem --tuning records",
        "python tutorials/remote_tuning.py 1",
    ],
    "plan": [
        "flashmem profile m.fmem -o device.json",
        "flashmem report m.fmem --profile device.json -o m.html --run",
        "flashmem plan m.fmem --profile device.json -o plan.json",
        "flashmem plan m.fmem --apply plan.json",
        "flashmem compile m.onnx -o planned.fmem --profile device.json",
    ],
    "tflite": ["python tutorials/from_litert.py"],
    "torch": ["python tutorials/from_pytorch.py"],
    "models": [
        f"python tutorials/{name}.py"
        for name in ("text_generation", "mixture_of_experts", "assistant")
    ],
    # These are run from a clone.
    "benchmarks": [
        *(f"python -m benchmarks.{name} --help" for name in BENCHMARKS.split()),
        "python -c 'import benchmarks.publish.__main__'",
    ],
}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", clone]
    subprocess.run(command, cwd=folder, check=True)
    shutil.rmtree(clone / "build")
    return next(folder.glob("*.whl"))


@pytest.fixture
def run_installed(tmp_path, monkeypatch):
    def run(requirement, commands):
        subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
        subprocess.run(["pip", "install", "--quiet", "--no-compile", requirement], check=True)
        model, inputs = dense(2)
        onnx.save(model, "m.onnx")
        np.savez("in.npz", **inputs)
        for command in [*COMPILE_AND_RUN, *commands]:
            subprocess.run(shlex.split(command), check=True)
        assert_close(dict(np.load("out.npz")), run_onnxruntime(model, inputs))

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"), prepend=os.pathsep)
    yield run
    shutil.rmtree(tmp_path / "env")


def test_no_extra_or_tutorial_is_left_out():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {*extras["optional-dependencies"], "base"} == {*COMMANDS, "test"}
    for tutorial in ROOT.glob("tutorials/*.py"):
        assert f"tutorials/{tutorial.name}" in str(COMMANDS)


@pytest.mark.parametrize("extra", COMMANDS)
def test_from_a_wheel(extra, wheel, clone, run_installed, tmp_path):
    folder = "benchmarks" if extra == "benchmarks" else "tutorials"
    shutil.copytree(clone / folder, tmp_path / folder)
    run_installed(str(wheel) if extra == "base" else f"{wheel}[{extra}]", COMMANDS[extra])


def test_from_git(run_installed):
    run_installed(f"git+{ROOT.as_uri()}", [])
