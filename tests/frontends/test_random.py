"""Random operators: their numbers, their distributions, and the seed."""

import numpy as np
import pytest

import flashmem_tvm as flashmem
from tests.cli.invoke import flashmem as command
from tests.compiler.sized import model_of
from tests.frontends import philox
from tests.frontends.harness import run_on_device
from tests.frontends.tflite_writer import Writer


def loaded(text, folder, **options):
    flashmem.compile(model_of(text), folder / "m.fmem", **options)
    return flashmem.load(folder / "m.fmem")


def test_the_reference_gives_the_published_answer_of_philox():
    assert philox.words(0, 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_each_node_has_its_own_numbers_which_the_seed_decides(tmp_path):
    text = """g (float[n] x) => (a, b) {
        a = RandomUniformLike <low = 1.0, high = 3.0> (x)
        b = RandomNormalLike <mean = 5.0, scale = 0.5> (x)
    }"""
    with loaded(text, tmp_path, shapes={"x": (range(1, 1000),)}) as model:
        for count, seed in (1, 0), (6, -3), (999, 2**40 + 7):
            given = {"flashmem_seed": seed} if seed else {}
            a, b = model.run({"x": np.zeros(count, np.float32), **given}).values()
            np.testing.assert_allclose(a, philox.uniform(seed, count) * 2 + 1, 1e-6)
            np.testing.assert_allclose(b, philox.normal(seed, count, stream=1) / 2 + 5, 1e-5)
    assert (b.mean(), b.std()) == pytest.approx((5, 0.5), abs=0.05)


def test_each_step_of_a_loop_draws_anew(tmp_path):
    text = """g (int64 count) => (y) {
        y = Loop (count, "") <body = step (int64 at, bool going) => (going, x) {
            x = RandomUniform <shape = [5]> ()
        }>
    }"""
    with loaded(text, tmp_path, max_extent=40) as model:
        rows = model.run({"count": 3, "flashmem_seed": 9})["y"]
    np.testing.assert_array_equal(rows, [philox.uniform(9, 5, step=at) for at in range(3)])


def test_bernoulli_and_multinomial_draw_as_often_as_they_should(tmp_path):
    text = """g (float[4000, 3] chances, float[1, 3] logits) => (flags, picks) {
        flags = Bernoulli <dtype = 9> (chances)
        picks = Multinomial <sample_size = 4000> (logits)
    }"""
    chances = np.float32([0, 0.2, 0.8])
    with loaded(text, tmp_path) as model, np.errstate(divide="ignore"):
        inputs = {"chances": np.tile(chances, (4000, 1)), "logits": np.log(chances)[None] + 3}
        flags, picks = model.run(inputs).values()
    assert (flags.dtype, picks.dtype) == (bool, np.int32)
    for shares in flags.mean(0), np.bincount(picks[0]) / 4000:
        assert shares[0] == 0 and shares == pytest.approx(chances, abs=0.03)


def test_tflite_draws_the_same_numbers(tmp_path):
    w, logits = Writer(), np.float32([[0, 99, 0]])
    given, shape, picks = w.input(logits), w.constant([2, 3]), [w.tensor("int64")]
    outputs = [w.apply(name, [shape]) for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")]
    outputs.append(w.apply("MULTINOMIAL", [given, w.constant(4)], picks))
    path = w.save(tmp_path / "m.tflite", outputs)
    a, b, c = run_on_device(path, {"t0": logits, "flashmem_seed": 4}, tmp_path).values()
    np.testing.assert_array_equal(a.ravel(), philox.uniform(4, 6))
    np.testing.assert_allclose(b.ravel(), philox.normal(4, 6, stream=1), 1e-5)
    assert c.tolist() == [[1] * 4]


def test_check_says_why_a_random_model_differs_and_passes_one_that_is_muted(tmp_path):
    text = "g (float[9] x) => (y) { noise = RandomNormalLike(x) y = Mul(x, noise) }"
    (tmp_path / "m.onnx").write_bytes(model_of(text).SerializeToString())
    flashmem.compile(tmp_path / "m.onnx", tmp_path / "m.fmem")
    np.savez(tmp_path / "mute.npz", x=np.zeros(9, np.float32))
    check = "check", tmp_path / "m.fmem", "--against", tmp_path / "m.onnx"
    assert command(*check, "--inputs", tmp_path / "mute.npz")["passed"]
    with pytest.raises(flashmem.Error, match="different random numbers"):
        command(*check)
