"""ONNX models written as text, run at several sizes against onnxruntime."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import flashmem_tvm as flashmem
from tests.frontends.harness import assert_close, floats, run_onnxruntime


def model_of(text, opset=21, **weights):
    """A weight is an array, or the shape of a seeded one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    for seed, (name, value) in enumerate(weights.items()):
        if isinstance(value, tuple):
            value = floats(*value, seed=seed) / np.float32(np.prod(value[1:] or 1) ** 0.5)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def check(model, runs, folder, tolerance=1e-4, **options):
    """One package gives onnxruntime's answer to each run, or an error where that gives one."""
    path = folder / "sized.fmem"
    flashmem.compile(model, path, **options)
    answered = 0
    with flashmem.load(path, flashmem.inspect(path).min_budget_bytes) as loaded:
        for inputs in runs:
            try:
                expected = run_onnxruntime(model, inputs)
            except Exception:
                with pytest.raises(flashmem.Error):
                    loaded.run(inputs)
                continue
            assert_close(loaded.run(inputs), expected, tolerance)
            answered += 1
    assert answered
    return path
