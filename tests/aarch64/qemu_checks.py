"""The runtime on an emulated Cortex-A53 with an arm64 PoCL. `make test-aarch64` runs this file."""

import json
import os
import re
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.rpc_tools import local_tracker
from flashmem_tvm.rpc_tools.tracker import queues
from flashmem_tvm.tools.check.reference import run_reference
from flashmem_tvm.tools.doctor import write_doctor
from flashmem_tvm.tools.export import export
from tests.rpc_tools.test_tuning import WEIGHT, X, write_model
from tests.runtime.builds import NATIVE, PROGRAMS, ROOT
from tests.runtime.small_model import write_small_model
from tests.runtime.test_library import foreign_needs
from tests.tools.apps import build_example, run_example
from tests.waiting import wait_until

SYSTEM = ROOT / "build/aarch64"  # Made by make-root.sh.
TOOLCHAIN = "aarch64-linux-gnu-g++"
CROSS = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
EM_AARCH64 = 183


@pytest.fixture(autouse=True)
def cache_between_runs(monkeypatch):
    monkeypatch.setenv("FLASHMEM_CACHE_DIR", str(SYSTEM / "cache"))


def machine_of(library):
    return struct.unpack_from("<H", library.read_bytes(), 18)[0]


def test_the_c_example_gives_onnxruntimes_answer(tmp_path):
    model, package, folder = tmp_path / "m.onnx", tmp_path / "m.fmem", tmp_path / "app"
    inputs = write_small_model(model)
    flashmem.compile(model, package, target="mali", page_size="64KiB")
    for embed in (False, True):
        export(package, folder, embed=embed, toolchain=TOOLCHAIN)
    library = folder / "lib/libflashmem.so"
    assert machine_of(library) == EM_AARCH64
    assert (foreign_needs(library), library.stat().st_size < 500 << 10) == ([], True)

    programs, info = build_example(folder, *CROSS), flashmem.inspect(package)
    assert info.min_budget_bytes < info.resident_budget_bytes
    budget = (info.min_budget_bytes + 1) / (1 << 20)
    expected = run_reference(model, inputs)["y"].ravel()
    for command in ([programs / "run", folder / "m.fmem"], [programs / "run_m"]):
        output, printed = run_example([SYSTEM / "run", *command, budget], inputs, tmp_path)
        error = np.abs(np.frombuffer(output, "float32") - expected).max() / expected.max()
        print(f"{printed.strip()}; error {error:.1e}; library {library.stat().st_size} bytes")
        assert error < 1e-5


def test_the_doctor_passes_and_names_a_kernel_that_a_stand_in_corrupts(tmp_path):
    write_doctor(doctor := tmp_path / "doctor", "mali", TOOLCHAIN)
    assert machine_of(doctor) == EM_AARCH64
    command = [SYSTEM / "run", doctor]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert (done.returncode, done.stdout.count(" ok\n") > 35) == (0, True)

    includes = f"-I{ROOT}/runtime/include", f"-I{ROOT}/runtime/src"
    build = [TOOLCHAIN, "-std=c++17", *includes, *PROGRAMS["spy"][2], NATIVE / "spy.cc"]
    subprocess.run([*build, "-o", spy := tmp_path / "spy.so"], check=True)
    stand_in = {"FLASHMEM_OPENCL_LIBRARY": str(spy), "FLASHMEM_SPY_CORRUPTS": "join_splits"}
    command += ["--only", "split"]
    done = subprocess.run(command, env=os.environ | stand_in, capture_output=True, text=True)
    assert re.findall(r"FAILED: kernel (\w+)_[0-9a-f]+:", done.stdout) == ["join_splits"]


@pytest.fixture
def remote(tmp_path):
    """The flags that reach TVM's own RPC server, under qemu, through a tracker."""
    with local_tracker("host") as tracker:
        command = [SYSTEM / "bin/python-arm64", "-m", "tvm.exec.rpc_server", "--silent"]
        command += ["--host", "127.0.0.1", "--tracker", tracker.address, "--key", "arm"]
        environment = os.environ | {
            "TVM_USE_RUNTIME_LIB": "1",
            "FLASHMEM_CACHE_DIR": str(tmp_path / "server"),
        }
        with subprocess.Popen(command, env=environment, start_new_session=True) as server:
            try:
                wait_until(lambda: "arm" in queues(tracker.address) or server.poll(), 300)
                yield ["--tracker", tracker.address, "--key", "arm", "--toolchain", TOOLCHAIN]
            finally:
                os.killpg(server.pid, signal.SIGKILL)


def command_line(*arguments):
    command = [sys.executable, "-m", "flashmem_tvm", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_a_model_is_tuned_and_run_through_the_tracker(tmp_path, remote):
    model, package = write_model(tmp_path / "m.onnx"), tmp_path / "m.fmem"
    options = ["--target", "mali", "--tuning", tmp_path / "records"]
    report = command_line("tune", model, *options, "--time-limit", 120, "--timeout", 900, *remote)
    print(report)
    assert report["trials"] - report["failed_trials"] >= 2

    command_line("compile", model, "-o", package, *options)
    np.savez(tmp_path / "in.npz", x=X)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    command_line("run", package, *files, *remote)
    assert set(map(machine_of, (tmp_path / "server/uploads").glob("*.so"))) == {EM_AARCH64}
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], X @ WEIGHT, atol=1e-4)
