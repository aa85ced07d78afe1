"""Tuning through a tracker whose servers die meanwhile, then compiling and running remotely."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from flashmem_tvm.rpc_tools import local_tracker
from tests.waiting import wait_until

RANDOM = np.random.default_rng(0)
X, WEIGHT = (RANDOM.standard_normal(shape, np.float32) for shape in ((16, 64), (64, 64)))


def write_model(path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in "xy")
    matmul = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([matmul], "dense", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


def timed_trials(folder):
    """The lines of the finished trials that have a time."""
    lines = [line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    return [line for line in lines if line.endswith("}") and json.loads(line).get("ms")]


def test_killed_servers_lose_no_record_and_the_records_compile(pool, tmp_path):
    model, records = write_model(tmp_path / "model.onnx"), tmp_path / "records"
    with local_tracker("doomed", servers=2) as doomed:
        command = [sys.executable, "-m", "flashmem_tvm", "tune", model, "--tuning", records]
        command += ["--time-limit", "3000", "--tracker", doomed.address, "--key", doomed.key]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tuner:

            def wait_for_more_than(count):
                wait_until(lambda: len(timed_trials(records)) > count or tuner.poll(), 400)
                assert tuner.poll() is None, tuner.stderr.read()
                return timed_trials(records)

            try:
                with_two = wait_for_more_than(0)
                os.killpg(doomed.server_pids[0], signal.SIGKILL)
                with_one = wait_for_more_than(len(with_two) + 8)  # Beyond the batch being saved.
                os.killpg(doomed.server_pids[1], signal.SIGKILL)
                _, message = tuner.communicate(timeout=90)
            finally:
                tuner.kill()
    assert tuner.returncode != 0
    assert "every server with key 'doomed' has left" in message
    assert "Traceback" not in message
    assert timed_trials(records)[: len(with_one)] == with_one
    assert with_one[: len(with_two)] == with_two

    # The fastest may be the default, so single records show that compiling follows them.
    untuned = tmp_path / "untuned.fmem"
    flashmem.compile(model, untuned)
    (file,) = records.glob("*.jsonl")
    header = file.read_text().splitlines()[0]
    kernels = set()
    for line in with_one[:2]:
        (tmp_path / "one.jsonl").write_text(f"{header}\n{line}")
        flashmem.compile(model, tmp_path / "one.fmem", tuning=tmp_path / "one.jsonl")
        kernels.add(read_program(tmp_path / "one.fmem").kernels)
    assert kernels - {read_program(untuned).kernels}

    flashmem.compile(model, tmp_path / "tuned.fmem", tuning=records)
    with pool.load(tmp_path / "tuned.fmem") as remote:
        np.testing.assert_allclose(remote.run({"x": X})["y"], X @ WEIGHT, atol=1e-4)
