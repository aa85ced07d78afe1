"""Pretrained models as their users export them. `make test-models` installs the exporter."""

import os
import subprocess


def optimum(name, task, folder):
    command = ["optimum-cli", "export", "onnx", "--model", name, "--task", task, folder]
    with_torch = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=with_torch)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder
