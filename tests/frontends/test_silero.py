"""The voice detector that silero-vad's wheel carries, against onnxruntime."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import flashmem_tvm as flashmem
from tests.frontends.harness import assert_close, run_onnxruntime

pytestmark = pytest.mark.full_size
RATE, CHUNK, CONTEXT = 16000, 512, 64
SHAPES = {"input": (1, CONTEXT + CHUNK), "state": (2, 1, 128)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, "silero-vad==6.3"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.extract("silero_vad/data/silero_vad.onnx", folder)


def sound():
    """Faint noise, a vowel whose pitch falls, and noise again."""
    time = np.arange(RATE) / RATE
    phase = 2 * np.pi * np.cumsum(150 - 50 * time) / RATE
    formants = ((700, 130), (1200, 150), (2600, 250))
    vowel = sum(
        np.sin(n * phase) / (1 + ((n * 125 - centre) / width) ** 2)
        for n in range(1, 30)
        for centre, width in formants
    )
    samples = np.pad(vowel * np.sin(3 * np.pi * time) ** 2 / 10, RATE // 4)
    return (samples + np.random.default_rng(0).normal(0, 1e-3, samples.size)).astype(np.float32)


@pytest.mark.parametrize("values", [{}, {"sr": RATE}], ids=["any rate", "one rate"])
def test_stream_matches_onnxruntime(values, path, tmp_path):
    flashmem.compile(path, tmp_path / "m.fmem", shapes=SHAPES, values=values)
    source, samples, heard = onnx.load(path), sound(), []
    ours = theirs = np.zeros(SHAPES["state"], np.float32)
    rate = {"sr": np.array(RATE)}
    with flashmem.load(tmp_path / "m.fmem") as model:
        for start in range(0, samples.size - CONTEXT - CHUNK, CHUNK):
            chunk = {"input": samples[None, start : start + CONTEXT + CHUNK]}
            actual = model.run(chunk | {"state": ours} | ({} if values else rate))
            expected = run_onnxruntime(source, chunk | {"state": theirs} | rate)
            assert_close(actual, expected, 1e-4)
            ours, theirs = actual["stateN"], expected["stateN"]
            heard.append(expected["output"].item())
    assert min(heard) < 0.1 < 0.5 < max(heard)
