"""One package for a range of sizes, against onnxruntime, PyTorch and numpy."""

import numpy as np
import pytest
import torch

import flashmem_tvm as flashmem
from tests.compiler.sized import check, model_of
from tests.frontends.harness import assert_close, floats, ints
from tests.schedules.test_rules import under_oclgrind

ATTENTION = """
encoder (int64[batch, length] ids, float[batch, length] mask) => (float[?, ?, ?] y) {
  shape = Shape(ids)
  length = Slice(shape, one, two)
  places = Slice(positions, zero, length)
  words = Gather(table, ids)
  x = Add(words, places)
  split = Concat<axis = 0>(shape, heads)
  q0 = MatMul(x, wq)   q1 = Reshape(q0, split)   q = Transpose<perm = [0, 2, 1, 3]>(q1)
  k0 = MatMul(x, wk)   k1 = Reshape(k0, split)   k = Transpose<perm = [0, 2, 3, 1]>(k1)
  scores = MatMul(q, k)
  bias = Unsqueeze(mask, middle)
  masked = Add(scores, bias)
  shares = Softmax(masked)
  mixed = MatMul(shares, q)
  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
  rows = Reshape(back, flat)
  out = Gemm(rows, wo, b)
  whole = Shape(x)
  again = Reshape(out, whole)
  sum = Add(again, x)
  y = LayerNormalization(sum, b, b)
}"""


def attention():
    numbers = {"zero": ints(0), "one": ints(1), "two": ints(2), "middle": ints(1, 2)}
    weights = {"wq": (32, 32), "wk": (32, 32), "wo": (32, 32), "b": (32,), "table": (200, 32)}
    return model_of(
        ATTENTION, positions=(40, 32), heads=ints(4, -1), flat=ints(-1, 32), **numbers, **weights
    )


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(200, size=(batch, length))
    return {"ids": ids, "mask": floats(batch, length)}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    runs = [tokens(*shape) for shape in ((1, 1), (3, 40), (2, 7), (1, 33), (3, 4), (1, 41))]
    shapes = {"ids": (range(1, 4), range(1, 45))}
    return check(attention(), runs, tmp_path_factory.mktemp("encoder"), shapes=shapes)


def test_a_range_costs_no_more_launches_than_its_shape_arithmetic_needs(encoder, tmp_path):
    flashmem.compile(attention(), tmp_path / "fixed.fmem", shapes={"ids": (3, 40)})
    assert flashmem.inspect(encoder).launches == flashmem.inspect(tmp_path / "fixed.fmem").launches


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (tokens(1, 45), r"'ids'.*45.*44"),
        (tokens(1, 41), "sizes do not suit Add 'x'"),
        (tokens(1, 5) | {"mask": floats(1, 6)}, "'mask'"),
    ],
)
def test_sizes_that_do_not_fit_give_their_cause(encoder, inputs, message):
    with flashmem.load(encoder) as model, pytest.raises(flashmem.Error, match=message):
        model.run(inputs)


def test_a_convolutional_model_serves_every_image_size(tmp_path):
    text = """
    net (float[1, 3, h, w] x) => (float[?, ?] y, float[?, ?, ?, ?] z) {
      a = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w0)
      b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)
      c = Conv<pads = [1, 1, 1, 1], group = 16>(b, w1)
      d = Add(c, b)
      e = GlobalAveragePool(d)
      y = Flatten(e)
      size = Shape(a)
      up = Resize<mode = "linear">(d, , , size)
      both = Concat<axis = 1>(up, a)
      z = ConvTranspose<strides = [2, 2]>(both, w2)
    }"""
    model = model_of(text, w0=(16, 3, 3, 3), w1=(16, 1, 3, 3), w2=(32, 2, 2, 2))
    runs = [{"x": floats(1, 3, *size)} for size in ((40, 33), (6, 6), (17, 24), (9, 31))]
    check(model, runs, tmp_path, shapes={"x": (1, 3, range(6, 41), range(6, 34))})


OPERATORS = {
    "slices that may be empty": """
        rest = Slice(x, one, end, zero)   last = Slice(x, minus, end, zero)
        back = Slice(rest, minus, start, zero, minus)
        y = Concat<axis = 0>(last, back)""",
    "a causal mask": """
        shape = Shape(x)   n = Gather(shape, scalar0)   steps = Range(scalar0, n, scalar1)
        column = Unsqueeze(steps, one)   seen = LessOrEqual(steps, column)
        shares = Cast<to = 1>(seen)   y = MatMul(shares, x)""",
    "sizes scaled in floats": """
        shape = Shape(x)   real = Cast<to = 1>(shape)   scaled = Mul(real, threequarters)
        up = Ceil(scaled)   ends = Cast<to = 7>(up)   part = Slice(x, zeros, ends)
        n = Gather(real, scalar0)   root = Sqrt(n)   y = Div(part, root)""",
    "padding to a multiple": """
        shape = Shape(x)   negative = Neg(shape)   missing = Mod(negative, four)
        pads = Concat<axis = 0>(zeros, missing)   padded = Pad(x, pads)
        y = Reshape(padded, windows)""",
    "reflection and tiles": """
        edge = Pad<mode = "edge">(x, pads)   mirrored = Pad<mode = "reflect">(edge, pads)
        y = Tile(mirrored, twice)""",
    "searches along the axis": """
        sums = CumSum(x, scalar0)   best = ArgMax<axis = 0>(sums)
        top, where = TopK<axis = 0>(x, one)   at = GatherElements<axis = 0>(x, best)
        mean = ReduceMean(x, zero)   y = Sum(top, at, mean)""",
    "a split in two": "a, b = Split<axis = 0, num_outputs = 2>(x)   y = Add(a, b)",
    "pools and a nearest resize": """
        image = Reshape(x, picture)
        pooled = AveragePool<kernel_shape = [2, 3], strides = [2, 2],
                             auto_pad = "SAME_LOWER">(image)
        y = Resize(pooled, , scales)""",
    "a recurrence": """
        steps = Unsqueeze(x, one)
        y = LSTM<hidden_size = 4, direction = "bidirectional">(steps, feed, recur)""",
}
NUMBERS = {
    **{"zero": ints(0), "one": ints(1), "minus": ints(-1), "four": ints(4), "zeros": ints(0, 0)},
    **{"end": ints(2**63 - 1), "start": ints(-(2**63)), "twice": ints(2, 1)},
    **{"scalar0": np.int64(0), "scalar1": np.int64(1), "threequarters": np.float32(0.75)},
    **{"windows": ints(-1, 4, 8), "picture": ints(1, 1, -1, 6), "pads": ints(1, 0, 1, 0)},
    **{"scales": np.float32([1, 1, 1.5, 3]), "feed": (2, 16, 6), "recur": (2, 16, 4)},
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_follow_a_live_size(name, tmp_path):
    text = OPERATORS[name]
    used = {key: x for key, x in NUMBERS.items() if key in text and f" {key} =" not in text}
    model = model_of(f"g (float[n, 6] x) => (y) {{ {text} }}", **used)
    runs = [{"x": floats(n, 6)} for n in (1, 2, 5, 8, 21)]
    check(model, runs, tmp_path, shapes={"x": (range(1, 22), 6)})


def test_sizes_without_a_name_broadcast_as_they_would_in_numpy(tmp_path):
    model = model_of("g (float[?] a, float[?] b) => (float[?] y) { y = Sub(a, b) }")
    runs = [{"a": floats(a), "b": floats(b, seed=1)} for a, b in ((5, 5), (1, 9), (9, 1), (4, 5))]
    check(model, runs, tmp_path, shapes={"a": (range(1, 10),), "b": (range(1, 10),)})


def test_a_range_may_start_at_zero_and_have_a_step(tmp_path):
    text = """g (float[n, 3] past, float[1, 3] x) => (float[?, 3] y, float[1, 3] total) {
        y = Concat<axis = 0>(past, x)   total = ReduceSum(past, zero) }"""
    runs = [{"past": floats(n, 3), "x": floats(1, 3)} for n in (0, 4, 8)]
    path = check(model_of(text, zero=ints(0)), runs, tmp_path, shapes={"past": (range(0, 9, 4), 3)})
    with flashmem.load(path) as model, pytest.raises(flashmem.Error, match=r"0, 4, \.\.\., 8"):
        model.run({"past": floats(3, 3), "x": floats(1, 3)})


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((range(5, 2), 6), "is empty"),
        ((range(1, 9), range(2, 7)), "does not fit"),
        ((1.5, 6), "cannot read"),
    ],
)
def test_a_range_that_cannot_be_is_refused(shape, message, tmp_path):
    model = model_of("g (float[n, 6] x) => (y) { y = Relu(x) }")
    with pytest.raises(flashmem.Error, match=message):
        flashmem.compile(model, tmp_path / "m.fmem", shapes={"x": shape})


class Tail(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 8)

    def forward(self, x):
        y = self.linear(x).view(x.shape[0], -1, 4)
        return y[:, -3:].mean(1) * x.shape[1]


@pytest.mark.parametrize("exported", [False, True])
def test_pytorchs_dynamic_sizes_become_ranges(exported, tmp_path):
    module, path = Tail().eval(), tmp_path / "m.fmem"
    if exported:
        length = torch.export.Dim("length", min=2, max=20)
        program = torch.export.export(module, (torch.ones(1, 5, 6),), dynamic_shapes=({1: length},))
        flashmem.compile(program, path)
    else:
        shapes = {"x": (1, range(2, 21), 6)}
        flashmem.compile(module, path, example_inputs=torch.ones(1, 1, 6), shapes=shapes)
    with flashmem.load(path) as model, torch.no_grad():
        for x in (floats(1, n, 6) for n in (2, 7, 20)):
            assert_close(model.run({"x": x}), {"output": module(torch.tensor(x)).numpy()})


def test_a_decoder_takes_any_number_of_tokens_at_a_time(tmp_path):
    text = """g (float[b, n, 4] x, float[b, past, 4] past_0, int64[b, total] attention_mask,
                 int64[b, n] position_ids) => (float[b, n, 4] y, float[b, total, 4] present_0) {
      present_0 = Concat<axis = 1>(past_0, x)
      seen = Cast<to = 1>(attention_mask)   row = Unsqueeze(seen, one)
      sum = MatMul(row, present_0)
      places = Cast<to = 1>(position_ids)   column = Unsqueeze(places, two)
      y = Add(sum, column) }"""
    model, path = model_of(text, one=ints(1), two=ints(2)), tmp_path / "m.fmem"
    flashmem.compile(model, path, shapes={"x": (1, range(1, 6), 4)}, max_length=12)
    x = floats(1, 9, 4)
    with flashmem.load(path) as loaded:
        for start, stop in ((0, 5), (5, 6), (6, 9)):
            wanted = x[:, :stop].sum(1) + np.arange(start, stop, dtype="float32")[None, :, None]
            assert_close(loaded.run({"x": x[:, start:stop]}), {"y": wanted})


def test_whole_models_are_clean_under_oclgrind_at_ragged_sizes(tmp_path):
    script = """if True:
        import pathlib, sys
        import flashmem_tvm
        from tests.compiler import sized
        print(flashmem_tvm.devices()[0].name)
        sized.check_ragged(pathlib.Path(sys.argv[1]))"""
    printed, complaints = under_oclgrind("-c", script, tmp_path)
    assert "Oclgrind" in printed
    assert complaints == ""
