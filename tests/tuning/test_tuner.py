"""What the tuner times, and the page size that it chooses."""

import json

import numpy as np
import onnx

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.frontends import load_model
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.tuning.tuner import tune
from tests.small_models import dense

# The made-up `taken` is true, so the softmax never runs.
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
main (float[rows, 32] x, bool taken) => (float[rows, 32] y) {
    y = If (taken) <
        then_branch = yes () => (float[rows, 32] a) { a = Tanh(x) },
        else_branch = no () => (float[rows, 32] b) { b = Softmax(x) }
    >
}
"""


def test_trials_are_at_the_given_sizes_and_of_the_kernels_that_run(tmp_path):
    model, shapes = onnx.parser.parse_model(MODEL), {"x": (range(1, 65), 32)}
    graphs, options = [load_model(model, shapes)], Options.parse(page_size="16KiB")
    report = tune(graphs, tmp_path, options, LocalPool(), 0.1, at={"x": (5, 32)})
    (path,) = tmp_path.glob("*.jsonl")
    _, *lines = map(json.loads, path.read_text().splitlines())
    assert report.trials > 0 == report.failed_trials
    assert {np.prod(line["at"]) for line in lines if line["kind"] == "trial"} == {5 * 32}
    assert {line["workload"].split("-")[0] for line in lines} == {"pointwise"}

    flashmem.compile(model, tmp_path / "m.fmem", shapes=shapes, tuning=tmp_path)
    x = np.random.default_rng(0).standard_normal((37, 32), np.float32)
    with flashmem.load(tmp_path / "m.fmem") as tuned:
        np.testing.assert_allclose(tuned.run({"x": x, "taken": True})["y"], np.tanh(x), atol=1e-6)


def test_a_budget_rules_out_the_default_page_size_and_a_recorded_one(tmp_path):
    model, _ = dense(2, width=1024)

    def tuned(**flags):
        return tune([load_model(model)], tmp_path, Options.parse(), LocalPool(), 0.1, **flags)

    assert tuned().page_bytes == 4 << 20
    assert tuned(budget_bytes=6 << 20).page_bytes == 2 << 20
    flashmem.compile(model, tmp_path / "m.fmem", tuning=tmp_path)
    assert flashmem.inspect(tmp_path / "m.fmem").min_budget_bytes < 4 << 20
