"""Attention is found by its structure, and runs without its scores."""

import subprocess
import sys

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.ir.kernel import Kind
from tests.compiler.sized import check, model_of
from tests.frontends.harness import floats, ints

INPUTS = "float[2, 3, 21, 10] q, float[2, 3, 37, 10] k, float[2, 3, 37, 6] v, bool[2, 1, 21, 37] m"
SCORES = "t = Transpose <perm = [0, 1, 3, 2]> (k) s = MatMul(q, t)"
CONSTANTS = {
    "c": np.float32(0.3),
    "zero": np.float32(0),
    "one": np.float32(1),
    "never": np.float32(-np.inf),
    "least": np.finfo(np.float32).min,
    "last": ints(-1),
    "bias": (1, 3, 21, 37),
    "heads": (3, 1, 1),
    "merged": ints(6, 21, 37),
    "apart": ints(2, 3, 21, 37),
    "learned": (3, 21, 10),
}
SPELLINGS = {
    "scaled scores": f"{SCORES} a = Div(s, c) p = Softmax(a) y = MatMul(p, v)",
    "scaled operands": "a = Mul(q, c) t = Transpose <perm = [0, 1, 3, 2]> (k) u = Mul(c, t) "
    "s = MatMul(a, u) p = Softmax(s) y = MatMul(p, v)",
    "a bias and a cap": f"{SCORES} a = Add(s, bias) u = Tanh(a) p = Softmax(u) y = MatMul(p, v)",
    "a finite mask": f"{SCORES} a = Where(m, s, least) p = Softmax(a) y = MatMul(p, v)",
    "an infinite mask": f"{SCORES} a = Where(m, s, never) p = Softmax(a) y = MatMul(p, v)",
    "NaN cleared": f"{SCORES} a = Where(m, zero, never) u = Add(s, a) p = Softmax(u) n = IsNaN(p) "
    "w = Where(n, zero, p) y = MatMul(w, v)",
    "masked twice": f"{SCORES} a = Where(m, s, never) p = Softmax(a) w = Where(m, p, zero) "
    "y = MatMul(w, v)",
    "weighted heads": f"{SCORES} p = Softmax(s) w = Mul(heads, p) y = MatMul(w, v)",
    "softmax by hand": f"{SCORES} a = ReduceMax(s, last) u = Sub(s, a) e = Exp(u) "
    "n = ReduceSum(e, last) p = Div(e, n) y = MatMul(p, v)",
    "merged heads": f"{SCORES} a = Reshape(s, merged) u = Softmax(a) p = Reshape(u, apart) "
    "y = MatMul(p, v)",
    "keys first": "t = Transpose <perm = [0, 1, 3, 2]> (q) s = MatMul(k, t) "
    "p = Softmax <axis = 2> (s) u = Transpose <perm = [0, 1, 3, 2]> (v) y = MatMul(u, p)",
    "einsum": 's = Einsum <equation = "bhid,bhjd->bhij"> (q, k) p = Softmax(s) '
    'y = Einsum <equation = "bhij,bhjd->bihd"> (p, v)',
    "learned queries": "t = Transpose <perm = [0, 1, 3, 2]> (k) s = MatMul(learned, t) "
    "p = Softmax(s) y = MatMul(p, v)",
    "the operator": "y = Attention(q, k, v, m)",
}
LOOKALIKES = {
    "a softmax of the queries": f"{SCORES} p = Softmax <axis = 2> (s) y = MatMul(p, v)",
    "squared weights": f"{SCORES} p = Softmax(s) w = Mul(p, p) y = MatMul(w, v)",
    "shifted weights": f"{SCORES} p = Softmax(s) w = Add(p, c) y = MatMul(w, v)",
    "weights used again": f"{SCORES} p = Softmax(s) a = MatMul(p, v) u = ReduceMin(p, last) "
    "y = Add(a, u)",
    "another sum": f"{SCORES} a = ReduceMax(s, last) u = Sub(s, a) e = Exp(u) w = Mul(e, e) "
    "n = ReduceSum(w, last) p = Div(e, n) y = MatMul(p, v)",
}


def inputs():
    mask = floats(2, 1, 21, 37) > -0.5
    mask[1, 0, 4], mask[0, 0, 7, :33] = False, False
    arrays = floats(2, 3, 21, 10), floats(2, 3, 37, 10), floats(2, 3, 37, 6), mask
    return dict(zip("qkvm", arrays, strict=True))


def spelled(body):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return model_of(f"g ({INPUTS}) => (y) {{ {body} }}", opset=23, **used)


def kinds(model, **options):
    lowered = lower(load_model(model, **options), Options.parse("source", "texture"))
    return [call.kernel.kind for call in lowered.calls()]


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_fused_and_gives_the_answer_of_onnxruntime(body, tmp_path):
    # The operator first looks for rows that its mask hides altogether.
    assert kinds(spelled(body)) == [Kind.ROWS] * ("Attention" in body) + [Kind.ATTENTION]
    check(spelled(body), [inputs()], tmp_path, 1e-5)


@pytest.mark.parametrize("body", LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_only_looks_like_attention_is_left_as_it_is(body, tmp_path):
    assert Kind.ATTENTION not in kinds(spelled(body))
    check(spelled(body), [inputs()], tmp_path, 1e-5)


def causal(length):
    """Four heads share two of keys, under a mask that is computed from the length and a padding."""
    return model_of(
        f"""g (float[1, {length}, 32] x, float[1, {length}] seen) => (y) {{
            n = Shape <start = 1, end = 2> (x)  count = Squeeze(n)
            places = Range(start, count, step)
            down = Unsqueeze(places, last)  before = LessOrEqual(places, down)
            real = Greater(seen, zero)  both = And(before, real)  mask = Where(both, zero, least)
            a = MatMul(x, wq)  b = Reshape(a, queries)  q = Transpose <perm = [0, 2, 3, 1, 4]> (b)
            c = MatMul(x, wk)  d = Reshape(c, keys)  k = Transpose <perm = [0, 2, 3, 4, 1]> (d)
            v = Transpose <perm = [0, 2, 3, 1, 4]> (d)
            s = MatMul(q, k)  u = Add(s, mask)  p = Softmax(u)  h = MatMul(p, v)
            s2 = MatMul(h, k)  u2 = Add(s2, mask)  p2 = Softmax(u2)  y = MatMul(p2, v)
        }}""",
        wq=(32, 32),
        wk=(32, 16),
        queries=ints(1, -1, 2, 2, 8),
        keys=ints(1, -1, 2, 1, 8),
        start=np.int64(0),
        step=np.int64(1),
        **{name: CONSTANTS[name] for name in ("last", "zero", "least")},
    )


def test_one_package_serves_every_length(tmp_path):
    runs = [{"x": floats(1, n, 32), "seen": floats(1, n) + 1} for n in (1, 5, 64, 67, 150)]
    check(causal("n"), runs, tmp_path, shapes={"x": (1, range(1, 151), 32)})


@pytest.mark.parametrize("is_range", [False, True])
def test_memory_is_linear_in_the_length(is_range, tmp_path):
    def arena_bytes(length):
        shapes = {"x": (1, range(1, length + 1) if is_range else length, 32)}
        flashmem.compile(causal("n"), tmp_path / "model.fmem", shapes=shapes)
        return flashmem.inspect(tmp_path / "model.fmem").arena_bytes

    assert arena_bytes(8000) <= 10.1 * arena_bytes(800)


@pytest.mark.opencl
def test_sampled_settings_stay_in_bounds_and_have_no_race(tmp_path):
    command = ["oclgrind", "--data-races", "--uniform-writes", sys.executable, "-m"]
    done = subprocess.run(
        [*command, "tests.schedules.sweep_attention", tmp_path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, done.stdout.split()[0]) == (0, "", "Oclgrind")
