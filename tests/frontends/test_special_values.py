"""NaN, infinities, zeros and overflow, on the device and on constants, against numpy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper, parser

from tests.frontends.harness import run_on_constants, run_on_device

INF, NAN = np.inf, np.nan


@pytest.fixture
def check(tmp_path):
    """Each keyword is an output of the nodes in `text`, with its value."""

    def run(text, inputs, constants, **expected):
        def declared(arrays):
            kinds = (
                TensorProto.DataType.Name(numpy_helper.from_array(x).data_type)
                for x in arrays.values()
            )
            shapes = (list(x.shape) or "" for x in arrays.values())
            return ", ".join(map("{}{} {}".format, map(str.lower, kinds), shapes, arrays))

        model = parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]>'
            f"g ({declared(inputs)}) => ({declared(expected)}) {{ {text} }}"
        )
        for name, x in constants.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
        for actual in (run_on_device(model, inputs, tmp_path), run_on_constants(model, inputs)):
            for name, wanted in expected.items():
                np.testing.assert_array_equal(actual[name], wanted, name, strict=True)

    with np.errstate(all="ignore"):
        yield run


def test_zero_does_not_hide_nan_or_infinity(check):
    x, zero = np.float32([INF, -INF, NAN, 0, -0.0, 2, -2]), np.float32(0)
    check(
        """product = Mul(x, zero) above = Div(zero, x) below = Div(x, zero) rest = Sub(x, x)
           sum = Add(x, zero) inverse = Reciprocal(sum) leaky = LeakyRelu <alpha = 0.0> (x)""",
        {"x": x},
        {"zero": zero},
        product=x * zero,
        above=zero / x,
        below=x / zero,
        rest=x - x,
        inverse=1 / (x + zero),
        leaky=np.where(x > 0, x, x * zero),
    )


def test_index_that_comes_from_floats_is_not_rearranged(check):
    x, table = np.float32([0.4, 1, 2.6, 3]), np.float32([5, 6, 7, 8, 9])
    big = np.float32(2**24)
    check(
        "up = Add(x, big) down = Sub(up, big) at = Cast <to = 7> (down) y = Gather(table, at)",
        {"x": x, "table": table},
        {"big": big},
        y=table[(x + big - big).astype(int)],
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
def test_integers_wrap_before_they_are_compared(check, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([high, low, 5, high // 2 + 1], dtype), np.array([100, 1, 1, 2], dtype)
    two, table = np.array(2, dtype), np.float32([3, 4])
    check(
        """sum = Add(a, b) grew = Greater(sum, a) rest = Sub(a, b) shrank = Less(rest, a)
           double = Mul(a, two) again = Div(double, two)
           at = Cast <to = 6> (grew) chosen = Gather(table, at)""",
        {"a": a, "b": b},
        {"two": two, "table": table},
        grew=a + b > a,
        shrank=a - b < a,
        again=a * two // two,
        chosen=table[(a + b > a).astype(int)],
    )


def test_integer_reductions_wrap_but_a_mean_does_not(check):
    x = np.int32([[2**31 - 1, 7], [-(2**31), -3], [-4, 1]])
    total = x.sum(1, np.int32, keepdims=True)
    check(
        "sum = ReduceSum(x, axes) grew = Greater(sum, x) mean = ReduceMean(x, axes)",
        {"x": x},
        {"axes": [1]},
        grew=total > x,
        mean=x.mean(1, keepdims=True).astype(np.int32),
    )


def test_integer_division_never_traps(check):
    a, b = np.int32([7, -(2**31), -7, 7]), np.int32([0, -1, 2, -1])
    check(
        "quotient = Div(a, b) rest = Mod(a, b) none = Div(a, zero) nothing = Mod(a, zero)",
        {"a": a, "b": b},
        {"zero": np.int32(0)},
        quotient=np.int32([0, -(2**31), -3, -7]),
        rest=a % b,
        none=a // 0,
        nothing=a % 0,
    )


def test_nan_is_the_extreme_of_its_row(check):
    x = np.float32([[1, NAN, 3, NAN], [-INF] * 4, [INF, 2, INF, -1]])
    check(
        """most = ArgMax <axis = 1, keepdims = 0> (x) least = ArgMin <axis = 1, keepdims = 0> (x)
           last = ArgMax <axis = 1, keepdims = 0, select_last_index = 1> (x)
           peak = ReduceMax(x, axes) sign = Sign(x) capped = Min(x, one)""",
        {"x": x},
        {"axes": [1], "one": np.float32(1)},
        most=x.argmax(1),
        least=x.argmin(1),
        last=3 - x[:, ::-1].argmax(1),
        peak=x.max(1, keepdims=True),
        sign=np.sign(x),
        capped=np.minimum(x, 1),
    )


def test_cast_to_a_half_type_rounds(check):
    edges = [2049, 2051, 257, 259, 65519, 65520, -7e4, 3.4e38, 2**-25, 3 * 2**-25, 1e-9, INF, NAN]
    bits = np.random.default_rng(0).integers(0x3000_0000, 0x4800_0000, 4099, np.uint32)
    x = np.concatenate([np.float32(edges), bits.view(np.float32), -bits.view(np.float32)])
    whole = np.int32([2049, 70000, -3])
    check(
        """h = Cast <to = 10> (x) half = Cast <to = 1> (h)
           b = Cast <to = 16> (x) brain = Cast <to = 1> (b)
           like = Neg(other) i = CastLike(whole, like) alike = Cast <to = 1> (i)
           wide = Cast <to = 1> (like) kept = CastLike(whole, wide)""",
        {"x": x, "whole": whole, "other": np.float16([1])},
        {},
        half=x.astype(np.float16).astype(np.float32),
        brain=x.astype(ml_dtypes.bfloat16).astype(np.float32),
        alike=whole.astype(np.float16).astype(np.float32),
        kept=whole.astype(np.float32),
    )


def test_constant_inside_a_kernel_is_cast_like_any_value(check):
    x, n = np.float32([0, 1, 2]), np.int32([1, 2, 3])
    check(
        """joined = Concat <axis = 0> (x, half) truth = Cast <to = 9> (joined)
           more = Concat <axis = 0> (n, large) byte = Cast <to = 3> (more)""",
        {"x": x, "n": n},
        {"half": np.float32([0.5]), "large": np.int32([300])},
        truth=np.array([False, True, True, True]),
        byte=np.int8([1, 2, 3, 44]),
    )
