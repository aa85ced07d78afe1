"""Chains that set the peak run in bands, with the same answers."""

import json

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.package.course import specialise
from flashmem_tvm.package.file import read_program
from tests.cli.invoke import printed
from tests.compiler.sized import check, model_of
from tests.frontends.harness import floats, ints

FEED_FORWARD = """g (float[1, n, 24] x) => (y) {
    a = LayerNormalization(x, scale)  b = MatMul(a, up)  c = Relu(b)  d = MatMul(c, down)
    y = Add(d, x)
}"""
IMAGE = """g (float[n, 3, h, w] x) => (y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1], group = 32> (b, depthwise)  d = Add(c, b)
    e = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (d)
    y = Conv <pads = [0, 1, 2, 1], strides = [2, 1]> (e, second)
}"""
SOUND = """g (float[1, 4, n] x) => (y) {
    a = ConvTranspose <strides = [4], pads = [2, 2]> (x, first)  b = LeakyRelu(a)
    c = Conv <pads = [6, 6], dilations = [3]> (b, middle)  d = Add(c, a)
    e = Conv <pads = [3, 3]> (d, second)  y = Tanh(e)
}"""
WINDOWS = """g (float[1, 48, 16, 8] x) => (y) {
    a = Reshape(x, grid)  b = Transpose <perm = [0, 2, 1, 3, 4]> (a)  c = Reshape(b, windows)
    d = MatMul(c, up)  q, k, v = Split <axis = 2> (d, parts)
    t = Transpose <perm = [0, 2, 1]> (k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
}"""


def feed_forward():
    return model_of(FEED_FORWARD, scale=(24,), up=(24, 520), down=(520, 24))


def image():
    return model_of(IMAGE, first=(32, 3, 3, 3), depthwise=(32, 1, 3, 3), second=(5, 32, 3, 3))


def sound():
    return model_of(SOUND, first=(4, 32, 8), middle=(32, 32, 5), second=(1, 32, 7))


def windows():
    shapes = {"grid": ints(12, 4, 4, 4, 8), "windows": ints(48, 16, 8), "parts": ints(64, 64, 8)}
    return model_of(WINDOWS, up=(8, 136), **shapes)


CASES = {
    "a feed-forward layer": (feed_forward, (1, 203, 24), [(1, 203, 24)], {}),
    "tiles": (feed_forward, (1, 1203, 24), [(1, 1203, 24)], {"page_size": "16KiB"}),
    "half activations": (feed_forward, (1, 403, 24), [(1, 403, 24)], {"activations": "fp16"}),
    "a range": (feed_forward, (1, range(1, 301), 24), [(1, n, 24) for n in (1, 39, 161, 300)], {}),
    "an image": (image, (1, 3, 188, 20), [(1, 3, 188, 20)], {}),
    "a batch of images": (image, (9, 3, 13, 15), [(9, 3, 13, 15)], {}),
    "a vocoder": (sound, (1, 4, range(1, 701)), [(1, 4, n) for n in (1, 87, 353, 700)], {}),
    "windows": (windows, (1, 48, 16, 8), [(1, 48, 16, 8)], {}),
}


@pytest.mark.opencl
@pytest.mark.parametrize(("build", "shape", "runs", "options"), CASES.values(), ids=CASES)
def test_bands_halve_the_arena_and_keep_the_answer(
    build, shape, runs, options, tmp_path, monkeypatch
):
    flashmem.compile(build(), tmp_path / "whole.fmem", shapes={"x": shape}, **options)
    monkeypatch.setattr(Target, "band_bytes", 16 << 10)
    inputs, tolerance = (
        [{"x": floats(*each)} for each in runs],
        2e-3 if "activations" in options else 1e-5,
    )
    path = check(build(), inputs, tmp_path, tolerance, shapes={"x": shape}, **options)
    whole, banded = (flashmem.inspect(each) for each in (tmp_path / "whole.fmem", path))
    assert banded.arena_bytes < whole.arena_bytes / 2
    assert banded.min_budget_bytes < whole.min_budget_bytes
    (entry,) = read_program(path).entries
    assert len(entry.visits) == banded.pages


def test_a_small_run_does_a_small_share_of_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "band_bytes", 16 << 10)
    flashmem.compile(feed_forward(), tmp_path / "m.fmem", shapes={"x": (1, range(1, 301), 24)})
    program = read_program(tmp_path / "m.fmem")
    courses = (specialise(program, {"x": (1, n, 24)}) for n in (30, 300))
    small, large = (sum(each.flops for each in course.entry.launches) for course in courses)
    assert small == pytest.approx(large / 10, rel=0.01)


@pytest.mark.opencl
def test_a_wide_layer_is_banded_by_default_and_inspect_names_what_is_left(tmp_path):
    flashmem.compile(feed_forward(), tmp_path / "m.fmem", shapes={"x": (1, 32768, 24)})
    told = json.loads(printed("inspect", tmp_path / "m.fmem", "--json"))
    sizes = {each["name"]: each["size_bytes"] for each in told["peak_tensors"]}
    assert told["arena_bytes"] == sum(sizes.values()) < 32768 * 520 * 4 / 4
    assert sizes["x"] == sizes["y"] == np.empty((32768, 24), np.float32).nbytes
    assert "MiB: a band of launch" in printed("inspect", tmp_path / "m.fmem")
