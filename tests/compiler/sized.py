"""ONNX models written as text, run at several sizes against onnxruntime."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import flashmem_tvm as flashmem
from tests.frontends.harness import assert_close, floats, ints, run_onnxruntime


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


def check_ragged(folder):
    """Convolutions, attention, a branch and a loop, where no size is a whole vector or tile."""
    text = """g (float[1, 3, h, w] x, int64 trips) => (y) {
      a = Conv<strides = [2, 2], auto_pad = "SAME_LOWER">(x, filter)
      b = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(a)
      keys = Reshape(b, rows)   queries = Transpose<perm = [0, 2, 1]>(keys)
      scores = MatMul(queries, keys)   shares = Softmax(scores)   c = MatMul(shares, queries)
      odd = Mod(trips, two)   is_odd = Cast<to = 9>(odd)
      d = If(is_odd) <
        then_branch = t () => (r) { r = Slice(c, one, end, one) },
        else_branch = e () => (r) { r = Concat<axis = 1>(c, queries) }>
      last, y = Loop(trips, , d) <
        body = step (int64 i, bool go, float[1, ?, 5] p) => (bool on, q, seen) {
          on = Identity(go)   q = MatMul(p, mix)   seen = Tanh(q) }> }"""
    numbers = {"rows": ints(1, 5, -1), "one": ints(1), "end": ints(999), "two": np.int64(2)}
    model = model_of(text, filter=(5, 3, 3, 3), mix=(5, 5), **numbers)
    sizes = ((1, 1, 2), (13, 11, 3), (5, 9, 1), (7, 2, 2))
    runs = [{"x": floats(1, 3, h, w), "trips": np.array(trips)} for h, w, trips in sizes]
    shapes = {"x": (1, 3, range(1, 14), range(1, 12))}
    check(model, runs, folder, shapes=shapes, max_extent=3)
