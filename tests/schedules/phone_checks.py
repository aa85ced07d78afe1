"""The benchmark models for both phones, on CPU drivers with real half arithmetic.

`make test-phones` runs this file, with Intel's OpenCL driver, which has `read_imageh`. `make
test-gpu` runs it on Vulkan alone, since a GPU's OpenCL may have no halves.
"""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf
from benchmarks.models import export
from benchmarks.phones.limits import GRAPHS, LANGUAGE_MODELS
from flashmem_tvm.tools.check.accuracy import compare

TARGETS = "adreno", "mali"
APIS = os.environ.get("FLASHMEM_TEST_API", "opencl vulkan").split()


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_is_near_onnxruntimes_answer(name, tmp_path):
    source, package = export(name, tmp_path), tmp_path / "m.fmem"
    inputs, expected = (dict(np.load(tmp_path / f"{name}.{e}.npz")) for e in ("inputs", "expected"))
    halves = dict.fromkeys(("weights", "activations", "arithmetic"), "fp16")
    for target in TARGETS:
        flashmem.compile(source, package, target=target, api="both", **halves)
        for api in APIS:
            with flashmem.load(package, api=api) as model:
                error = max(each.error for each in compare(model.run(inputs), expected))
                print(f"{name} for {target} on {model.device_name}: {error:.1e}")
            assert error < 1e-2


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_is_near_the_answer_of_numpy(name, tmp_path):
    sizes = seeded_gguf.MODELS[name]
    # With every expert in use, rounding cannot change a token's choice.
    sizes = replace(sizes, layers=2, vocabulary=4096, experts=sizes.used)
    seeded_gguf.write(source := tmp_path / "m.gguf", sizes)
    for target in TARGETS:
        for arithmetic in ("fp16", "int8"):
            options = {"target": target, "arithmetic": arithmetic, "max_length": 128}
            flashmem.compile(source, package := tmp_path / "m.fmem", api="both", **options)
            for api in APIS:
                command = [sys.executable, "-m", "flashmem_tvm", "check", package, "--api", api]
                subprocess.run([*command, "--against", source], check=True)
