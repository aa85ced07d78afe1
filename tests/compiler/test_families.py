"""A tiny model of each family, compiled and run, against onnxruntime."""

import numpy as np
import pytest

from benchmarks.models import MODELS, export
from flashmem_tvm.tools.check.reference import run_reference
from tests.frontends.harness import assert_close, run_on_device

# Sizes of one family share their tiny model, which the first of them stands for.
FAMILIES = sorted({spec.tiny: name for name, spec in reversed(MODELS.items())}.values())
FAMILIES = [name for name in FAMILIES if not name.startswith("plain_")]  # Those are the same again.
# The newer exporter takes seconds for each model, so it gets one decoder and one image model.
EXPORTS = [(name, False) for name in FAMILIES] + [("llama", True), ("mobilenet_v3", True)]


@pytest.mark.parametrize(
    ("name", "dynamo"), EXPORTS, ids=[name + "-dynamo" * dynamo for name, dynamo in EXPORTS]
)
def test_family_matches_onnxruntime(name, dynamo, tmp_path):
    path = export(name, tmp_path, tiny=True, dynamo=dynamo)
    inputs, expected = (dict(np.load(tmp_path / f"{name}.{x}.npz")) for x in ("inputs", "expected"))
    assert_close(run_on_device(path, inputs, tmp_path), expected, 1e-4)

    # Seeded weights could wash the input out, and then most faults would not reach the output.
    first, array = next(iter(inputs.items()))
    moved = run_reference(path, inputs | {first: np.roll(array, 1, axis=-1)})
    for key, wanted in expected.items():
        assert np.abs(moved[key] - wanted).max() > 1e-2 * np.abs(wanted).max()


def test_export_for_models_over_two_gigabytes_gives_the_same_model(tmp_path, monkeypatch):
    single = export("gpt_neo_small", tmp_path / "single", tiny=True)
    monkeypatch.setattr("benchmarks.models.exporting._SINGLE_FILE_BYTES", 0)
    split = export("gpt_neo_small", tmp_path / "split", tiny=True, expected=False)
    assert split.with_suffix(".onnx.data").exists()
    inputs = dict(np.load(single.with_suffix(".inputs.npz")))
    assert_close(run_on_device(split, inputs, tmp_path), run_reference(single, inputs), 1e-4)
