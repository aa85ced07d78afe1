"""Pretrained models as their users export them. `make test-models` installs the exporter."""

import subprocess


def optimum(name, task, folder):
    command = ["optimum-cli", "export", "onnx", "--model", name, "--task", task, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder
