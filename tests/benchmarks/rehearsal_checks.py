"""Each benchmark that needs no other engine runs on tiny models, and its result fills its table.

Run by `make test-benchmarks`. The figures mean nothing.
"""

import json

import numpy as np
import pytest

from benchmarks.experts import TINY
from benchmarks.publish.tables import TABLES
from benchmarks.workspace import python
from flashmem_tvm.runtime import Engine


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # Exports need PyTorch.

    def run(table, module, *arguments, flag="--json", api="opencl"):
        python(f"benchmarks.{module}", *arguments, flag, path := tmp_path / "result.json")
        result = json.loads(path.read_text())
        with Engine(api=api) as engine:
            assert engine.device_name in TABLES[table](result)
        return result

    return run


@pytest.mark.parametrize(
    "name",
    [
        "chat",
        "compression",
        "families --only vit_base",
        "generation",
        "paper --only vit_14_layers",
        "ranges --only bert_base",
        "sharing --only gpt_neo_1_3b resnet50",
    ],
)
def test_a_benchmark_fills_its_table(name, rehearse, tmp_path):
    module, *flags = name.split()
    rehearse(module, module, tmp_path, "--tiny", *flags)


def test_tuning_fills_its_table(rehearse, tmp_path):
    rehearse(
        "tuning", "peers.tuning", tmp_path, "--tiny", "--only", "plain_bert_base", api="vulkan"
    )


@pytest.mark.parametrize("table", ["experts", "experts_resident"])
def test_the_mixture_fills_its_table(table, rehearse, tmp_path):
    ranks = np.random.default_rng(0).random((12 * TINY.layers, TINY.experts)).argsort()
    np.savetxt(routes := tmp_path / "routes.txt", ranks[:, :6], "%d")
    rehearse(table, "experts", tmp_path, routes, "--tiny", *["--resident"] * (table != "experts"))


def test_every_kind_of_plan_is_timed_and_gives_the_same_bits(rehearse, tmp_path):
    python(
        "benchmarks.models",
        "vit_base",
        "--tiny",
        "--open-batch",
        "--no-expected",
        "--out",
        tmp_path,
    )
    options = "--work", tmp_path, "--time-limit", 1, "--repeat", 1
    case = f"{tmp_path}/vit_base.onnx,batch=2,table"
    (result,) = rehearse("overlap", "overlap", *options, case, flag="--out")["cases"]
    assert len(result["rows"]) + len(result["rows_beyond_the_budget"]) == 9
    assert all(row["same_bits"] for row in result["rows"].values())
