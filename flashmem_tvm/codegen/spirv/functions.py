"""C's mathematical functions of float32.

Vulkan has no erf, promises only 11 bits of a sine, and leaves much undefined that C defines. So
these rest on exp, log2 and sqrt alone.
"""

import functools
import math
from collections.abc import Callable, Sequence

from flashmem_tvm.codegen.spirv.numbering import Glsl, LoopControl, Op, Space
from flashmem_tvm.codegen.spirv.values import Array, Value, helper, select

_SIGN = 1 << 31
# The binary digits of 1 / (2 pi), after a word of zeros.
_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
# From 0.2 to 4, 1 - 2 ** (-x * P(x)) is within 5e-8 of erf(x). These are P's, the lowest first.
_ERF = (
    *(1.62792913, 0.918194038, 0.149390616, -0.030093916),
    *(0.00279137349, 0.000279706414, -7.41949365e-05),
)
_real = helper("float32")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    return functools.reduce(
        lambda total, each: total.times_plus(x, each), lower[::-1], x.like(highest)
    )


def _odd_series(x: Value, terms: int, coefficient: Callable[[int], float]) -> Value:
    """`coefficient(n)` is that of x to the power 2n + 1."""
    return x * _polynomial(x * x, [coefficient(n) for n in range(terms)])


def _is_negative(x: Value) -> Value:
    return x.bits_as("int32") < 0


def _is_infinite(x: Value) -> Value:
    return x.apply(Op.IS_INF, element="bool")


def _is_finite(x: Value) -> Value:
    return (x.bits_as("uint32") & _SIGN - 1) < 0x7F800000


def _copysign(size: Value, sign: Value) -> Value:
    return (size.bits_as("uint32") & _SIGN - 1 | sign.bits_as("uint32") & _SIGN).bits_as("float32")


def _sqrt(x: Value) -> Value:
    return x.apply(Glsl.SQRT)


def _log_near_one(x_less_one: Value) -> Value:
    return _odd_series(x_less_one / (x_less_one + 2), 5, lambda n: 2 / (2 * n + 1))


@_real
def _log2(x: Value) -> Value:
    near = _log_near_one(x - 1) * (1 / math.log(2))
    found = select(abs(x - 1.06) < 0.35, near, x.apply(Glsl.LOG2))
    return select(x > 0, found, select(x.equals(0), x.like(-math.inf), math.nan))


def _log(x: Value) -> Value:
    return _log2(x) * math.log(2)


@_real
def _log1p(x: Value) -> Value:
    return select(abs(x - 0.06) < 0.35, _log_near_one(x), _log(x + 1))


@_real
def _pow(x: Value, y: Value) -> Value:
    """A small whole power is a product, so it is exact wherever it can be."""
    is_whole = y.apply(Glsl.TRUNC).equals(y)
    count = select(abs(y) < 2.0**24, abs(y), 0).cast("uint32")
    product, square = x.like(1), abs(x)
    for bit in range(5):
        product, square = (
            select((count & 1 << bit).equals(0), product, product * square),
            square * square,
        )
    general = (y * _log2(abs(x))).apply(Glsl.EXP2)
    size = select(is_whole & (abs(y) < 32), select(y < 0, 1 / product, product), general)
    size = select(abs(x).equals(1) & y.equals(y) | x.equals(1), 1, size)
    found = select(is_whole & (count & 1).equals(1), _copysign(size, x), size)
    return select((x < 0) & ~is_whole & _is_finite(x), math.nan, found)


@_real
def _erf(x: Value) -> Value:
    def coefficient(n: int) -> float:
        return 2 / math.sqrt(math.pi) * math.cos(n * math.pi) / (math.factorial(n) * (2 * n + 1))

    size = select(abs(x) > 4, 4, abs(x))
    far = _copysign(1 - (-size * _polynomial(size, _ERF)).apply(Glsl.EXP2), x)
    return select(size < 0.25, _odd_series(x, 4, coefficient), far)


@_real
def _tanh(x: Value) -> Value:
    near = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    size = select(abs(x) > 10, 10, abs(x))
    return select(size < 0.3, near, _copysign(1 - 2 / ((2 * size).apply(Glsl.EXP) + 1), x))


def _half_exp(x: Value) -> Value:
    return (abs(x) - math.log(2)).apply(Glsl.EXP)


@_real
def _sinh(x: Value) -> Value:
    near = _odd_series(x, 5, lambda n: 1 / math.factorial(2 * n + 1))
    return select(abs(x) < 1, near, _copysign(_half_exp(x) - 0.25 / _half_exp(x), x))


@_real
def _asinh(x: Value) -> Value:
    near = _log1p(abs(x) + x * x / (1 + _sqrt(1 + x * x)))
    return _copysign(select(abs(x) > 1e9, _log(abs(x)) + math.log(2), near), x)


@_real
def _acosh(x: Value) -> Value:
    near = _log1p(x - 1 + _sqrt((x - 1) * (x + 1)))
    return select(x < 1, math.nan, select(x > 1e9, _log(x) + math.log(2), near))


@_real
def _atan2(y: Value, x: Value) -> Value:
    slope = select(abs(x).equals(abs(y)), abs(x).differs(0).cast("float32"), abs(y) / abs(x))
    is_steep, is_flat = slope > math.sqrt(2) + 1, slope < math.sqrt(2) - 1
    rest = select(is_steep, -1 / slope, select(is_flat, slope, (slope - 1) / (slope + 1)))
    angle = select(is_steep, math.pi / 2, select(is_flat, x.like(0), math.pi / 4))
    angle += _odd_series(rest, 9, lambda n: (-1) ** n / (2 * n + 1))
    return _copysign(select(_is_negative(x), math.pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    return select(abs(x) > 1, math.nan, _sqrt((1 - x) * (1 + x)))


def _digits_and_exponent(x: Value) -> tuple[Value, Value]:
    """The size of `x` is the first times 2 to the power of the second less 150."""
    bits = x.bits_as("uint32") & _SIGN - 1
    exponent = (bits >> 23).most(1)
    return bits - (exponent - 1 << 23), exponent


@_real
def _sine(x: Value, quarters: Value) -> Value:
    """Of the size of `x`, plus quarter turns. Whole turns go in integers, which lose nothing."""
    digits, exponent = _digits_and_exponent(x)
    place = exponent.most(126) - 118

    def word(at: int) -> Value:
        found = place.like(_TURNS[at])
        for skipped in range(1, len(_TURNS) - 2):
            found = select((place >> 5).equals(skipped), _TURNS[at + skipped], found)
        return found

    high, low = (word(at) << (place & 31) | word(at + 1) >> 1 >> (~place & 31) for at in (0, 1))
    turns = digits * high + digits.high_product(low)
    quarter = turns + (1 << 29) >> 30
    rest = (turns - (quarter << 30)).bits_as("int32").cast("float32")
    rest = (rest + (digits * low).cast("float32") * 2.0**-32) * (math.tau / 2**32)
    is_small = abs(x) < 0.75
    rest, quarter = select(is_small, abs(x), rest), select(is_small, 0, quarter) + quarters
    sine = _odd_series(rest, 5, lambda n: (-1) ** n / math.factorial(2 * n + 1))
    cosine = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    found = select((quarter & 1).equals(0), sine, cosine)
    return select(_is_finite(x), select((quarter & 2).equals(0), found, -found), math.nan)


def _sin(x: Value) -> Value:
    return _sine(x, _is_negative(x).cast("uint32") * 2)


def _cos(x: Value) -> Value:
    return _sine(x, x.bits_as("uint32").like(1))


@_real
def _fmod(a: Value, b: Value) -> Value:
    """The remainder of the digits, shifted eight places at a time."""
    module, (digits, exponent), (by, lower) = a.module, *map(_digits_and_exponent, (a, b))
    by, rest = by.most(1), Array(module, "uint32", 1, Space.FUNCTION)
    rest[0], places = digits % by, exponent - lower
    with module.loop(module.word(0), places.id, 8, LoopControl.DO_NOT_UNROLL) as done:
        rest[0] = (rest[0] << (places - Value(module, "uint32", (done,))).least(8)) % by
    scale = (lower << 23).bits_as("float32")
    found = select(abs(a) < abs(b), a, _copysign(rest[0].cast("float32") * 2.0**-23 * scale, a))
    return select(_is_finite(a) & (abs(b) > 0), found, math.nan)


@_real
def _fma(a: Value, b: Value, c: Value) -> Value:
    """From products of halves, which are exact. So is the result, if `c` nearly cancels them."""
    high_a, high_b = ((x.bits_as("uint32") & 0xFFFFF000).bits_as("float32") for x in (a, b))
    low_a, low_b = a - high_a, b - high_b
    found = high_a * high_b + c + high_a * low_b + low_a * high_b + low_a * low_b
    return select(_is_finite(a * b), found, a * b + c)


@_real
def _hypot(a: Value, b: Value) -> Value:
    large = select(abs(a) < abs(b), abs(b), abs(a))
    ratio = select(abs(a) < abs(b), a, b) / select(large.equals(0), 1, large)
    return select(_is_infinite(a) | _is_infinite(b), math.inf, large * _sqrt(1 + ratio * ratio))


@_real
def _nextafter(a: Value, b: Value) -> Value:
    bits = a.bits_as("uint32")
    moved = select((a < b) ^ _is_negative(a), bits + 1, bits - 1)
    moved = select(a.equals(0), b.bits_as("uint32") & _SIGN | 1, moved).bits_as("float32")
    return select((a < b) | (b < a), moved, select(a.equals(b), b, math.nan))


@helper("uint32")
def half_bits(x: Value) -> Value:
    """The nearest float16, ties to even. A driver may round its own conversion either way."""
    bits = x.bits_as("uint32")
    size = bits & _SIGN - 1
    normal = (size + 0xFFF + (size >> 13 & 1) >> 13) - (112 << 10)
    small = (abs(x) * 2.0**24).apply(Glsl.ROUND_EVEN).cast("uint32")
    found = select(size < 113 << 23, small, normal.least(0x7C00))
    return select(size > 0x7F800000, 0x7E00, found) | bits >> 16 & 0x8000


# These take vectors too.
EXTENDED = {
    **{"exp": Glsl.EXP, "exp2": Glsl.EXP2, "sqrt": Glsl.SQRT, "rsqrt": Glsl.INVERSE_SQRT},
    **{"floor": Glsl.FLOOR, "ceil": Glsl.CEIL, "trunc": Glsl.TRUNC, "nearbyint": Glsl.ROUND_EVEN},
    **{"fabs": Glsl.F_ABS},
}
WRITTEN: dict[str, Callable[..., Value]] = {
    "exp10": lambda x: _pow(x.like(10), x),
    "log": _log,
    "log2": _log2,
    "log10": lambda x: _log2(x) * math.log10(2),
    "log1p": _log1p,
    "pow": _pow,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
    "hypot": _hypot,
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + 0.25 / _half_exp(x),
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: _copysign(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x),
    "fma": _fma,
    "fmod": _fmod,
    "copysign": _copysign,
    "nextafter": _nextafter,
    "isnan": lambda x: x.differs(x),
    "isinf": _is_infinite,
    "isfinite": _is_finite,
}
