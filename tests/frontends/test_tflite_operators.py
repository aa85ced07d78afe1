"""Single TFLite operators against LiteRT, on seeded samples. `make explore` draws more."""

import itertools
import os

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.frontends import load_model
from tests.frontends.harness import assert_close, on_host
from tests.frontends.tflite_samples import CODES, SAMPLERS, Sample
from tests.frontends.tflite_writer import litert

EXAMPLES = int(os.environ.get("FLASHMEM_EXAMPLES", 0))
# Enough that each type turns up for the operators with rules of their own.
MORE = dict.fromkeys(["AVERAGE_POOL_2D", "CAST", "RESIZE_NEAREST_NEIGHBOR", "STRIDED_SLICE"], 8)
NOT_ON_HOST = ("FLOOR_MOD", "float32")  # TVM has no fmod for LLVM.


def runnable_samples(name, path):
    """LiteRT lacks kernels for some types and options."""
    for seed in range(20 + EXAMPLES):
        sample = Sample(name, seed)
        try:
            run = litert(sample.w.save(path, sample.outputs))
            # The second run shows the state that the first has left.
            yield seed, sample, [run(sample.inputs), run(sample.inputs)]
        except (RuntimeError, ValueError):
            continue


def compare(sample, actual, expected):
    for name, wanted in expected.items():
        if sample.steps and wanted.dtype.name in CODES:
            assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
            assert np.abs(actual[name].astype(int) - wanted).max() <= sample.steps
        else:
            assert_close({name: actual[name]}, {name: wanted}, 1e-4)


@pytest.mark.parametrize("name", SAMPLERS)
def test_operator_matches_litert(name, tmp_path):
    path, count = tmp_path / "model.tflite", max(EXAMPLES // 10, MORE.get(name, 2))
    for seed, sample, runs in itertools.islice(runnable_samples(name, path), count):
        print(f"seed {seed}: {sample.dtype} {[x.shape for x in sample.inputs.values()]}")
        count, is_for_device = count - 1, (name, sample.dtype) == NOT_ON_HOST
        if not is_for_device:
            run = on_host(load_model(path))
            for expected in runs:
                compare(sample, run(sample.inputs), expected)
        if is_for_device or (EXAMPLES and count % 10 == 0):
            flashmem.compile(path, tmp_path / "model.fmem")
            with flashmem.load(tmp_path / "model.fmem") as model:
                for expected in runs:
                    compare(sample, model.run(sample.inputs), expected)
    assert count == 0
