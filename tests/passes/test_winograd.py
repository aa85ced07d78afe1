"""Convolutions by Winograd's method, against onnxruntime, and the tuner's choice of them."""

import dataclasses

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.tuning import tuner
from tests.frontends.harness import assert_close, floats, make_model, run_onnxruntime
from tests.small_models import node

FIRST, SECOND = "2x7x6x40x32", "2x6x5x18x40"


def two_layers(**changed):
    inputs = {"x": floats(2, 32, 7, 6)}
    nodes = [
        node("Conv", ["x", "w", "b"], ["h"], **{"pads": [1, 1, 1, 1]} | changed),
        node("Relu", ["h"], ["r"]),
        node("Conv", ["r", "v"], ["y"], pads=[1, 0, 0, 1]),
    ]
    constants = {"w": floats(40, 32 // changed.get("group", 1), 3, 3), "b": floats(40)}
    return make_model(nodes, inputs, constants | {"v": floats(18, 40, 3, 3)}), inputs


def flops(path):
    return sum(each.flops for each in read_program(path).entries[0].launches)


@pytest.mark.parametrize(("weights", "tolerance"), [("source", 1e-5), ("fp16", 3e-3)])
def test_odd_sizes_and_uneven_padding_give_the_answer_with_less_work(weights, tolerance, tmp_path):
    (model, inputs), options = (
        two_layers(),
        Options.parse(weights, target="adreno", page_size="16KiB"),
    )
    for name, chosen in (("plain", ()), ("m", (FIRST, SECOND))):
        with open(tmp_path / f"{name}.fmem", "wb") as file:
            own = dataclasses.replace(options, winograd=frozenset(chosen))
            compile_graphs({"main": load_model(model)}, file, own)
    assert flops(tmp_path / "m.fmem") < 0.6 * flops(tmp_path / "plain.fmem")
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        assert_close(loaded.run(inputs), run_onnxruntime(model, inputs), tolerance)


@pytest.mark.parametrize("changed", [{"strides": [1, 2]}, {"dilations": [2, 1]}, {"group": 2}])
def test_other_convolutions_are_not_offered(changed):
    offered = lower(load_model(two_layers(**changed)[0]), Options.parse(target="mali")).convolutions
    assert [each.endswith("x18x40") for each in offered] == [True]


def test_weights_that_become_codes_are_not_offered():
    assert (
        lower(load_model(two_layers()[0]), Options.parse("int8", target="mali")).convolutions == ()
    )


def test_the_tuner_keeps_the_method_where_it_is_faster_and_a_compile_follows(tmp_path, monkeypatch):
    (model, inputs), options = two_layers(), Options.parse(target="mali", page_size="64KiB")
    real, tried = tuner.time_run, []

    def run_ms(lowered, *arguments):
        """A device on which the method wins for the first layer alone."""
        assert 0 < real(lowered, *arguments) < np.inf
        tried.append(chosen := lowered.options.winograd)
        return 10 - 2 * (FIRST in chosen) + (SECOND in chosen)

    monkeypatch.setattr(tuner, "time_run", run_ms)
    monkeypatch.setattr(tuner, "_search", lambda *_: [])
    for _ in range(2):
        tuner.tune([load_model(model)], tmp_path, options, LocalPool(), 600, 8 << 20)
    assert tried == [set(), {FIRST}, {FIRST, SECOND}]

    for name, tuning in (("plain", None), ("m", tmp_path)):
        flashmem.compile(model, tmp_path / f"{name}.fmem", target="mali", tuning=tuning)
    grown = np.diff([flashmem.inspect(tmp_path / f"{e}.fmem").weight_bytes for e in ("plain", "m")])
    assert grown == 4 * 7 * 40 * 32
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        assert_close(loaded.run(inputs), run_onnxruntime(model, inputs))
