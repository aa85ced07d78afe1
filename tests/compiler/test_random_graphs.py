"""Random graphs, sizes, page sizes and budgets, against onnxruntime. `make explore` tries more."""

import os

import numpy as np
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from onnx import printer

import flashmem_tvm as flashmem
from tests.frontends.harness import run_onnxruntime
from tests.random_graphs import graphs

EXAMPLES = os.environ.get("FLASHMEM_EXAMPLES")


@settings(
    max_examples=int(EXAMPLES or 12),
    derandomize=EXAMPLES is None,
    phases=[Phase.generate],  # Shrinking would compile hundreds of graphs.
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    graph=graphs(),
    page_size=st.sampled_from(["16KiB", "48KiB", "4MiB"]),
    storage=st.sampled_from(["texture", "texture", "buffer"]),
    target=st.sampled_from(["gpu", "adreno", "mali"]),
    spare_bytes=st.integers(0, 200_000),
)
def test_a_random_graph_matches_onnxruntime_at_any_budget(
    graph, page_size, storage, target, spare_bytes, tmp_path_factory
):
    (model, shapes, runs), path = graph, tmp_path_factory.getbasetemp() / "random.fmem"
    note(printer.to_text(model.graph)[-3000:])
    flashmem.compile(
        model, path, shapes=shapes, page_size=page_size, storage=storage, target=target
    )
    budget = flashmem.inspect(path).min_budget_bytes + spare_bytes
    with flashmem.Engine(budget) as engine:
        loaded = engine.load(path)
        streamed = [loaded.run(inputs) for inputs in runs]
        assert engine.stats.peak_bytes <= budget
        engine.set_budget(None)
        resident = [loaded.run(inputs) for inputs in runs]
    for inputs, first, second in zip(runs, streamed, resident, strict=True):
        for name, wanted in run_onnxruntime(model, inputs).items():
            np.testing.assert_array_equal(first[name], second[name])
            # Inputs and weights are of size 1, so a result that cancels is no more exact than that.
            atol = 1e-4 * max(np.abs(wanted).max(), 0.1)
            np.testing.assert_allclose(first[name], wanted, rtol=0, atol=atol, strict=True)
