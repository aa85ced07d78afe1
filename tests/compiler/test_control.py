"""Branches and loops that a run decides, against onnxruntime."""

import time

import numpy as np
import pytest

import flashmem_tvm as flashmem
from tests.compiler.sized import check, model_of
from tests.frontends.harness import floats, ints


def test_a_run_reads_only_the_branch_that_it_takes(tmp_path):
    text = """g (float[4, 256] x) => (float[?, ?] y) {
      total = ReduceSum<keepdims = 0>(x)   positive = Greater(total, zero)
      z = If(positive) <
        then_branch = a () => (float[4, 512] r) { r = MatMul(x, wide) },
        else_branch = b () => (float[256, 1024] r) {
          t = Transpose(x)  u = MatMul(x, wider)  r = MatMul(t, u) }>
      y = Softmax(z) }"""
    model = model_of(text, zero=np.float32(0), wide=(256, 512), wider=(256, 1024))
    runs = [{"x": np.abs(floats(4, 256)) * sign / 9} for sign in (1, -1)]
    path = check(model, runs, tmp_path, page_size="256KiB")
    for inputs, columns in zip(runs, (512, 1024), strict=True):
        with flashmem.load(path) as loaded:
            loaded.run(inputs)
            assert loaded.stats.bytes_read == 256 * columns * 4


def test_a_branch_that_ends_the_model_reads_nothing_after_it(tmp_path):
    text = """g (float[1, 256] x, bool c) => (float[1, 256] y) {
      h = MatMul(x, w)
      y = If(c) <
        then_branch = a () => (float[1, 256] r) { r = MatMul(h, first) },
        else_branch = b () => (float[1, 256] r) { r = MatMul(h, second) }> }"""
    model = model_of(text, w=(256, 256), first=(256, 256), second=(256, 256))
    runs = [{"x": floats(1, 256), "c": np.array(c)} for c in (True, False)]
    path = check(model, runs, tmp_path, page_size="256KiB")
    for inputs in runs:
        for budget in (None, flashmem.inspect(path).min_budget_bytes):
            with flashmem.Engine(budget) as engine:
                loaded = engine.load(path)
                loaded.run(inputs)
                time.sleep(0.1)  # A read that was begun in error may end after the run.
                assert engine.stats.bytes_read == 2 * 256 * 256 * 4


def test_only_the_taken_branch_checks_its_indices(tmp_path):
    text = """g (int64[1] i, bool known) => (float[1, ?] y) {
      y = If(known) <
        then_branch = a () => (float[1, 4] r) { j = Neg(i)   r = Gather(small, j) },
        else_branch = b () => (float[1, 64] r) { r = Gather(large, i) }> }"""
    runs = [{"i": ints(i), "known": np.array(c)} for i in (3, 50, 500) for c in (True, False)]
    check(model_of(text, small=(10, 4), large=(100, 64)), runs, tmp_path)


RATES = """g (float[1, samples] x, int64 sr) => (float[1, 2] y) {
  is_high = Equal(sr, high)
  y = If(is_high) <
    then_branch = a () => (float[1, 2] r) { r = MatMul(x, w16) },
    else_branch = b () => (float[1, 2] r) { r = %s(x, w8) }> }"""


def rates(operator="MatMul"):
    return model_of(RATES % operator, high=np.int64(16000), w16=(16, 2), w8=(8, 2))


@pytest.mark.parametrize("samples", [16, range(8, 17)])
def test_a_branch_that_cannot_fit_fails_only_the_runs_that_take_it(samples, tmp_path):
    lengths = [16] if samples == 16 else [8, 16]
    runs = [{"x": floats(1, n), "sr": np.array(sr)} for n in lengths for sr in (8000, 16000)]
    path = check(rates(), runs, tmp_path, shapes={"x": (1, samples)})
    with flashmem.load(path) as model, pytest.raises(flashmem.Error, match="MatMul"):
        model.run({"x": floats(1, 16), "sr": 8000})


def test_an_unsupported_operator_in_a_branch_fails_the_compile(tmp_path):
    with pytest.raises(flashmem.Error, match="Unheard: operator is not supported"):
        flashmem.compile(rates("Unheard"), tmp_path / "m.fmem", shapes={"x": (1, 16)})


def test_a_value_makes_an_input_a_constant(tmp_path):
    model, path, x = rates(), tmp_path / "m.fmem", floats(1, 8)
    flashmem.compile(model, path, shapes={"x": (1, 8)}, values={"sr": 8000})
    w8 = np.frombuffer(model.graph.initializer[-1].raw_data, np.float32).reshape(8, 2)
    with flashmem.load(path) as loaded:
        assert loaded.info.launches == 1
        np.testing.assert_allclose(loaded.run({"x": x})["y"], x @ w8, 1e-5)
    for values, message in (({"rate": 1}, "correct the name"), ({"sr": 0.5}, "does not fit")):
        with pytest.raises(flashmem.Error, match=message):
            flashmem.compile(model, path, shapes={"x": (1, 8)}, values=values)


def test_a_size_can_choose_the_branch_and_a_branch_the_size(tmp_path):
    text = """g (float[n] x) => (float[?] y) {
      n = Size(x)   is_long = Greater(n, four)
      end = If(is_long) <
        then_branch = a () => (int64 r) { r = Sub(n, four) },
        else_branch = b () => (int64 r) { r = Identity(n) }>
      ends = Unsqueeze(end, zero)   y = Slice(x, zero, ends) }"""
    runs = [{"x": floats(n)} for n in (1, 4, 5, 9)]
    check(
        model_of(text, four=np.int64(4), zero=ints(0)),
        runs,
        tmp_path,
        shapes={"x": (range(1, 10),)},
    )


WALK = """g (int64 trips, bool go, float[2, 8] x, float[2, 8] other) => (a, b, history) {
  a, b, history = Loop(trips, go, x, other) <
    body = step (int64 i, bool c, float[2, 8] p, float[2, 8] q)
      => (bool more, float[2, 8] q2, float[2, 8] p2, float[2] seen) {
    product = MatMul(p, w)   number = Cast<to = 1>(i)   p2 = Add(product, number)
    q2 = Identity(q)   seen = ReduceMax<keepdims = 0>(p2, one)
    peak = ReduceMax<keepdims = 0>(seen)   more = Less(peak, limit) }> }"""


def walk_inputs(trips, go=True):
    return {
        "trips": np.array(trips),
        "go": np.array(go),
        "x": floats(2, 8),
        "other": floats(2, 8, seed=1),
    }


def test_a_loop_takes_its_count_and_condition_from_the_run(tmp_path):
    model = model_of(WALK, w=(8, 8), one=ints(1), limit=np.float32(12))
    with pytest.raises(flashmem.Error, match="--max-extent"):
        flashmem.compile(model, tmp_path / "m.fmem")
    runs = [*map(walk_inputs, (1, 4, 0, -3, 2**63 - 1)), walk_inputs(5, False)]
    path = check(model, runs, tmp_path, max_extent=40)
    assert flashmem.inspect(path).launches < 20
    flashmem.compile(model, path, max_extent=3)
    with flashmem.load(path) as loaded, pytest.raises(flashmem.Error, match="larger --max-extent"):
        loaded.run(walk_inputs(4))


def test_a_loop_may_grow_what_it_carries_and_hold_a_branch(tmp_path):
    text = """g (int64 trips, float[1, 4] x) => (y) {
      y = Loop(trips, , x) <
      body = step (int64 i, bool c, float[?, 4] p) => (bool d, float[?, 4] q) {
        d = Identity(c)   last = Gather(p, minus)   odd = Mod(i, two)   is_odd = Cast<to = 9>(odd)
        new = If(is_odd) <
          then_branch = a () => (float[1, 4] r) { r = MatMul(last, w) },
          else_branch = b () => (float[1, 4] r) { r = ReduceSum(p, zero) }>
        q = Concat<axis = 0>(p, new) }> }"""
    model = model_of(text, minus=ints(-1), zero=ints(0), two=np.int64(2), w=(4, 4))
    runs = [{"trips": np.array(n), "x": floats(1, 4)} for n in (0, 1, 6, 9)]
    check(model, runs, tmp_path, max_extent=10)


@pytest.mark.parametrize("length", [100, range(1, 101)])
def test_a_long_scan_is_not_unrolled(length, tmp_path):
    text = """g (float[3] s, float[3, n] x) => (last, y) {
      last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
          scan_input_directions = [1], scan_output_directions = [1],
          body = step (float[3] p, float[3] e) => (float[3] q, float[3] o) {
        sum = Add(p, e)   q = Tanh(sum)   o = Mul(q, e) }> }"""
    runs = [{"s": floats(3), "x": floats(3, n)} for n in ([100] if length == 100 else [1, 7, 100])]
    path = check(model_of(text), runs, tmp_path, shapes={"x": (3, length)})
    assert flashmem.inspect(path).launches < 10
