"""TFLite's branches, loops, variables and signatures, on the device against LiteRT."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.api import load_entries
from flashmem_tvm.frontends import load_model
from flashmem_tvm.ir.graph import Loop
from flashmem_tvm.runtime.pool import LocalPool
from flashmem_tvm.support.notices import Notice
from flashmem_tvm.tools.check.checking import check
from tests.frontends.harness import assert_close, floats, on_host
from tests.frontends.tflite_writer import Writer, litert

X, ZERO, MATRIX = floats(1, 32), np.array(0, np.int32), floats(32, 32) / 5


def assert_runs_match(path, runs, **options):
    expected, package = litert(path), path.with_suffix(".fmem")
    flashmem.compile(path, package, **options)
    with flashmem.load(package) as model:
        for inputs in runs:
            assert_close(model.run(inputs), expected(inputs), 1e-4)


def add(w, a, b, dtype="float32", shape=()):
    return w.apply("ADD", [a, b], [w.tensor(dtype, shape)], "Add")


def less(w, a, b):
    return w.apply("LESS", [a, b], [w.tensor("bool")])


def read(w, name):
    return w.apply("READ_VARIABLE", [w.handle(name)], [w.tensor(shape=X.shape)])


def assign(w, handle, value):
    w.apply("ASSIGN_VARIABLE", [handle, value], [])


def initialiser(w, **values):
    first = w.subgraph()
    for name, value in values.items():
        assign(first, first.handle(name), first.constant(value))
    return {"options": "CallOnce", "initSubgraphIndex": first.finish([])}


def test_a_run_chooses_a_branch_which_may_assign_a_variable(tmp_path):
    w = Writer()
    w.apply("CALL_ONCE", [], [], **initialiser(w, total=X * 0))
    then, otherwise = w.subgraph(), w.subgraph()
    for side in (then, otherwise):
        side.inputs += [side.tensor(shape=X.shape), side.tensor("resource")]
    assign(then, 1, add(then, 0, read(then, "total"), shape=X.shape))
    sides = {
        "thenSubgraphIndex": then.finish([then.apply("NEG", [0], [then.tensor(shape=X.shape)])]),
        "elseSubgraphIndex": otherwise.finish([0]),
    }
    x, flag = w.input(X), w.input(np.array([True]))
    y = w.apply("IF", [flag, x, w.handle("total")], [w.tensor(shape=X.shape)], "If", **sides)
    path = w.save(tmp_path / "model.tflite", [y, read(w, "total")])
    runs = [{f"t{x}": X, f"t{flag}": np.array([each])} for each in (True, False, True)]
    assert_runs_match(path, runs)


def counted_loop(path, count, stops_early=False):
    """As converters write a recurrent layer: each step splices its row into the history."""
    w, history = Writer(), np.zeros((count, 32), np.float32)
    test, body = w.subgraph(), w.subgraph()
    for each in (test, body):
        step, x, rows, matrix = map(each.input, (ZERO, X, history, MATRIX))
    goes_on = less(test, step, test.constant(count))
    if stops_early:
        peak = test.apply("REDUCE_MAX", [x, test.constant([0, 1])], options="Reducer")
        is_small = less(test, peak, test.constant(np.array(20, np.float32)))
        goes_on = test.apply("LOGICAL_AND", [goes_on, is_small], [test.tensor("bool")])

    def pair(first, second):
        vector = [body.tensor("int32", [2])]
        return body.apply("PACK", [first, body.constant(second)], vector, "Pack", valuesCount=2)

    following = add(body, step, body.constant(1), "int32")
    y = body.apply("FULLY_CONNECTED", [x, matrix, -1], [body.tensor(shape=X.shape)])
    before = body.apply("SLICE", [rows, body.constant([0, 0]), pair(step, -1)])
    after = body.apply("SLICE", [rows, pair(following, 0), body.constant([-1, -1])])
    joined = body.apply("CONCATENATION", [before, y, after], options="Concatenation")
    parts = {
        "condSubgraphIndex": test.finish([goes_on]),
        "bodySubgraphIndex": body.finish([following, y, joined, matrix]),
    }
    operands = [w.input(X), w.constant(ZERO), w.constant(history), w.constant(MATRIX)]
    results = [w.tensor("int32"), w.tensor(), w.tensor(), w.tensor()]
    w.apply("WHILE", [operands[1], operands[0], *operands[2:]], results, "While", **parts)
    return w.save(path, [results[0], results[2]])


def test_a_short_counted_loop_is_unrolled(tmp_path):
    path = counted_loop(tmp_path / "model.tflite", 3)
    assert_close(on_host(load_model(path))({"t0": X}), litert(path)({"t0": X}))


def test_a_long_counted_loop_waits_for_nothing_and_keeps_its_weight_outside(tmp_path):
    (loop,) = load_model(counted_loop(tmp_path / "model.tflite", 500)).controls
    assert isinstance(loop, Loop)
    assert not loop.body.graph.controls
    assert MATRIX.size not in [each.volume for each in loop.first]


def test_a_loop_ends_by_its_counter_or_by_its_values(tmp_path):
    path = counted_loop(tmp_path / "model.tflite", 20, stops_early=True)
    runs = [{"t0": X * scale} for scale in (1e-3, 6, 100)]
    steps = [next(iter(litert(path)(inputs).values())) for inputs in runs]
    assert steps[0] == 20 > steps[1] > steps[2] == 0
    assert_runs_match(path, runs)


def test_a_loop_with_no_bound_indexes_by_its_counter(tmp_path):
    w = Writer()
    test, body = w.subgraph(), w.subgraph()
    for each in (test, body):
        step, end, total = map(each.input, (ZERO, ZERO, X[0]))
    start = body.apply("RESHAPE", [step, body.constant([1])], [body.tensor("int32", [1])])
    operands = [body.constant(MATRIX), start, start, body.constant([1])]
    row = body.apply("STRIDED_SLICE", operands, options="StridedSlice", shrinkAxisMask=1)
    results = [add(body, step, body.constant(1), "int32"), end, add(body, total, row)]
    parts = {
        "condSubgraphIndex": test.finish([less(test, step, end)]),
        "bodySubgraphIndex": body.finish(results),
    }
    end, results = w.input(ZERO), [w.tensor("int32"), w.tensor("int32"), w.tensor()]
    w.apply("WHILE", [w.constant(ZERO), end, w.constant(X[0])], results, "While", **parts)
    path = w.save(tmp_path / "model.tflite", results[2:])
    assert_runs_match(path, [{"t0": ZERO + count} for count in (0, 1, 32)])


def test_a_composite_is_its_decomposition(tmp_path):
    w = Writer()
    inner = w.subgraph()
    number = inner.finish([inner.apply("TANH", [inner.input(X)])])
    fields = {"name": "vendor.squash", "decompositionSubgraphIndex": number}
    y = w.apply("STABLEHLO_COMPOSITE", [w.input(X)], options="StableHLOComposite", **fields)
    graph = load_model(w.save(tmp_path / "model.tflite", [y]))
    assert_close(on_host(graph)({"t0": X}), {"t1": np.tanh(X)})


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    w = Writer()
    y = w.apply("STABLEHLO_COMPOSITE", [w.input(X)], options="StableHLOComposite", name="itself")
    with pytest.raises(flashmem.Error, match="nested more than"):
        load_model(w.save(tmp_path / "model.tflite", [y]))


def test_variables_may_take_each_other_s_values_and_be_outputs(tmp_path):
    w = Writer()
    w.apply("CALL_ONCE", [], [], **initialiser(w, newer=X * 0, older=X * 0))
    x, newer, older = w.input(X), read(w, "newer"), read(w, "older")
    assign(w, w.handle("newer"), x)
    assign(w, w.handle("older"), newer)
    runs = [{f"t{x}": X + step} for step in range(4)]
    assert_runs_match(w.save(tmp_path / "model.tflite", [older]), runs)


def accumulator(path):
    """`add` keeps a total, which `peek` reads and `load` sets. Only `train` assigns the matrix."""
    w = Writer()
    peek, train, load = w.subgraph(), w.subgraph(), w.subgraph()
    once = initialiser(w, total=floats(1, 32, seed=1), matrix=MATRIX)
    for each in (w, peek, train, load):
        each.input(X, open_axes=[0] * (each is peek))
        each.apply("CALL_ONCE", [], [], **once)
    peek.finish([read(peek, "total"), peek.apply("NEG", [0])], (["x"], ["total", "y"]), "peek")
    assign(train, train.handle("matrix"), train.apply("FlexGradient", [0]))
    train.finish([0], (["x"], ["y"]), "train")
    assign(load, load.handle("total"), 0)
    load.finish([], (["saved"], []), "load")
    matrix = w.apply("READ_VARIABLE", [w.handle("matrix")], [w.tensor(shape=MATRIX.shape)])
    old, product = read(w, "total"), w.apply("FULLY_CONNECTED", [0, matrix, -1])
    assign(w, w.handle("total"), add(w, old, product, shape=X.shape))
    return w.save(path, [old], (["x"], ["old"]), "add")


def test_signatures_are_entries_that_share_their_variables(tmp_path):
    path, package = accumulator(tmp_path / "model.tflite"), tmp_path / "model.fmem"
    with pytest.warns(Notice, match=r"(?s)'train' is left out.*FlexGradient"):
        flashmem.compile(path, package)
    with flashmem.load(package) as model:
        assert [entry.name for entry in model.info.entries] == ["add", "peek", "load"]
        assert [entry.alias for entry in model.info.entries] == ["main", "", ""]
        assert model.run({"x": X}, entry="main").keys() == {x.name for x in model.outputs}
        model.reset_state()
        assert X.nbytes <= model.info.state_bytes < MATRIX.nbytes
        for order in (("peek", "add", "add", "peek"), ("load", "add", "peek")):
            interpreter = Interpreter(str(path))
            for name in order:
                inputs = {"saved" if name == "load" else "x": X}
                expected = interpreter.get_signature_runner(name)(**inputs)
                assert_close(model.run(inputs, entry=name), expected)
            model.reset_state()
    verdict = check(package, path, {"x": X}, LocalPool(None), entry_name="peek")
    assert verdict.passed
    assert sorted(each.name for each in verdict.outputs) == ["total", "y"]


def test_signatures_can_be_chosen_and_each_gets_the_shapes_that_fit_it(tmp_path):
    path, shapes = accumulator(tmp_path / "model.tflite"), [{"x": (2, 32)}, {"x": (3, 32)}]
    assert list(load_entries(path, signature="load")) == ["load"]
    entries = load_entries(path, shapes, signature=["peek", "add"])
    assert list(entries) == ["peek:2x32", "peek:3x32", "add"]
    assert [graph.alias for graph in entries.values()] == ["2x32", "3x32", ""]
    for options, message in (
        ({"signature": "train"}, r"(?s)FlexGradient.*--signature can choose from 'add'"),
        ({"signature": "Peek"}, "no signature 'Peek'; choose from 'add', 'peek', 'train', 'load'"),
        ({"shapes": {"x": (1, 5)}}, "does not fit"),
        ({"shapes": {"z": (1, 5)}}, "a shape was given for 'z'"),
    ):
        with pytest.raises(flashmem.Error, match=message):
            load_entries(path, **options)


def test_the_command_names_the_entries_and_notes_what_it_left_out(tmp_path):
    path = accumulator(tmp_path / "model.tflite")
    command = [sys.executable, "-m", "flashmem_tvm", "compile", path, "-o", tmp_path / "m.fmem"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Entries: add, peek, load" in done.stdout
    assert done.stderr.startswith("note: the signature 'train' is left out")
    assert done.stderr.count("\n") == 1
    subprocess.run([*command, "--signature", "peek"], check=True)
    assert [entry.name for entry in flashmem.inspect(tmp_path / "m.fmem").entries] == ["peek"]


def test_an_lstm_of_any_length_keeps_its_state_between_runs(tmp_path):
    w, seeds = Writer(), iter(range(99))

    def gates(*shape):
        return [w.constant(floats(*shape, seed=next(seeds)) / 2) for _ in range(4)]

    operands = [w.input(floats(2, 1, 3), open_axes=[1]), *gates(5, 3), *gates(5, 5), -1, -1, -1]
    operands += [*gates(5), -1, -1, w.variable(2, 5), w.variable(2, 5)]
    options = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
    y = w.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, **options)
    runs = [{"t0": floats(2, 19, 3, seed=seed)} for seed in range(2)]
    path = w.save(tmp_path / "model.tflite", [y])
    assert_runs_match(path, runs, shapes={"t0": (2, range(1, 30), 3)})
