"""The tools that run a package more than once."""

import itertools

import numpy as np
import pytest

from flashmem_tvm import Model, compile
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.tools.bench import bench
from tests.cli.invoke import flashmem
from tests.frontends.test_onnx_decoders import grouped
from tests.runtime.packages import write_chain


def test_a_report_repeats_a_decoder_from_an_empty_cache(tmp_path):
    package = tmp_path / "m.fmem"
    compile(grouped(), package, shapes={"input_ids": (1, 4)}, max_length=6)
    options = "--profile", "adreno-750", "--goal", "repeated", "--run"
    summary = flashmem("report", package, *options, "-o", tmp_path / "r.html")
    assert summary["measured_on"] and summary["shapes"] == "input_ids=1x4"


class OtherPool:
    """Any pool but a local one is measured as a remote one is."""

    load = LocalPool().load


@pytest.mark.parametrize("drifts", [False, True])
def test_a_remote_bench_notices_later_runs_that_differ(drifts, tmp_path, monkeypatch):
    sample, run = write_chain(tmp_path / "m.fmem", layers=2), Model.run

    def drifting(model, inputs):
        earlier = next(vars(model).setdefault("runs", itertools.count()))
        return {name: x + np.float32(earlier * drifts) for name, x in run(model, inputs).items()}

    monkeypatch.setattr(Model, "run", drifting)
    assert bench(sample.path, sample.inputs, OtherPool(), repeat=1).same_bits != drifts
