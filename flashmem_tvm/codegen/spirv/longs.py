"""64-bit integers as pairs of words, because many phones have none."""

from dataclasses import dataclass

from flashmem_tvm.codegen.spirv.numbering import Glsl, LoopControl, Op, Space
from flashmem_tvm.codegen.spirv.values import Array, Value, helper, select, vector


@dataclass(frozen=True)
class Long:
    """It has the operators of a `Value`."""

    low: Value
    high: Value
    is_signed: bool = False

    @staticmethod
    def of(value: Value) -> "Long":
        low, high = (Value(value.module, "uint32", (each,)) for each in value.ids)
        return Long(low, high, value.is_signed)

    @staticmethod
    def converted(value: Value, is_signed: bool) -> "Long":
        """From a type of up to 32 bits."""
        if not value.is_float:
            low = value.cast("uint32")
            high = (value >> 31).bits_as("uint32") if value.is_signed else low.like(0)
            return Long(low, high, is_signed)
        upper = (abs(value) * 2.0**-32).apply(Glsl.FLOOR)
        size = Long((abs(value) - upper * 2.0**32).cast("uint32"), upper.cast("uint32"), is_signed)
        return size._negated_if(value < 0)

    @property
    def value(self) -> Value:
        dtype = "int64" if self.is_signed else "uint64"
        return Value(self.low.module, dtype, (self.low.id, self.high.id))

    def cast(self, element: str) -> Value:
        """To a type of up to 32 bits."""
        if element == "bool":
            return (self.low | self.high).differs(0)
        if not element.startswith("float"):
            return self.low.cast(element)
        size = self._negated_if(is_negative := self._is_negative())
        # The bits that are dropped leave a trace in the lowest, so that it rounds only once.
        dropped = size.high.apply(Glsl.HIGHEST_BIT) + 1
        kept = Long(size.low, size.high)._right(dropped)
        inexact = kept._left(dropped).differs(size).cast("uint32")
        found = (kept.low | inexact).cast("float32").apply(Glsl.LDEXP, dropped)
        return select(is_negative, -found, found).cast(element)

    def _with(self, low: Value, high: Value) -> "Long":
        return Long(low, high, self.is_signed)

    def _top(self) -> Value:
        return self.high.bits_as("int32") if self.is_signed else self.high

    def _is_negative(self) -> Value:
        return self._top() < 0

    def _negated_if(self, condition: Value) -> "Long":
        zero = self.low.like(0)
        return _chosen(condition, self._with(zero, zero) - self, self)

    def __add__(self, other: "Long") -> "Long":
        low = self.low + other.low
        return self._with(low, self.high + other.high + (low < self.low).cast("uint32"))

    def __sub__(self, other: "Long") -> "Long":
        borrow = (self.low < other.low).cast("uint32")
        return self._with(self.low - other.low, self.high - other.high - borrow)

    def __mul__(self, other: "Long") -> "Long":
        high = self.low.high_product(other.low) + self.low * other.high + self.high * other.low
        return self._with(self.low * other.low, high)

    def __truediv__(self, other: "Long") -> "Long":
        a, b = (each._negated_if(each._is_negative()) for each in (self, other))
        size = self._with(*_quotient(a.low, a.high, b.low, b.high).lanes())
        return size._negated_if(self._is_negative() ^ other._is_negative())

    def __mod__(self, other: "Long") -> "Long":
        return self - self / other * other

    def __and__(self, other: "Long") -> "Long":
        return self._with(self.low & other.low, self.high & other.high)

    def __or__(self, other: "Long") -> "Long":
        return self._with(self.low | other.low, self.high | other.high)

    def __xor__(self, other: "Long") -> "Long":
        return self._with(self.low ^ other.low, self.high ^ other.high)

    def __invert__(self) -> "Long":
        return self._with(~self.low, ~self.high)

    def __lshift__(self, by: "Long") -> "Long":
        return self._left(by.low)

    def __rshift__(self, by: "Long") -> "Long":
        return self._right(by.low)

    def _left(self, by: Value) -> "Long":
        low = self.low << (by & 31)
        high = self.high << (by & 31) | self.low >> 1 >> (~by & 31)
        return _chosen((by & 32).equals(0), self._with(low, high), self._with(low.like(0), low))

    def _right(self, by: Value) -> "Long":
        high = (self._top() >> (by & 31)).bits_as("uint32")
        low = self.low >> (by & 31) | self.high << 1 << (~by & 31)
        sign = -self._is_negative().cast("uint32")
        return _chosen((by & 32).equals(0), self._with(low, high), self._with(high, sign))

    def __lt__(self, other: "Long") -> Value:
        return select(
            self.high.equals(other.high), self.low < other.low, self._top() < other._top()
        )

    def __le__(self, other: "Long") -> Value:
        return ~(other < self)

    def equals(self, other: "Long") -> Value:
        return self.low.equals(other.low) & self.high.equals(other.high)

    def differs(self, other: "Long") -> Value:
        return ~self.equals(other)

    def least(self, other: "Long") -> "Long":
        return _chosen(self < other, self, other)

    def most(self, other: "Long") -> "Long":
        return _chosen(self < other, other, self)


def _chosen(condition: Value, yes: Long, no: Long) -> Long:
    return Long.of(select(condition, yes.value, no.value))


@helper("uint32x2")
def _quotient(*words: Value) -> Value:
    """Long division, unless both fit a word. The quotient's bits push the dividend's out."""
    module, a, b = words[0].module, Long(words[0], words[1]), Long(words[2], words[3])
    zero, one = a.low.like(0), a.low.like(1)
    is_short = (a.high | b.high).equals(0)
    held = Array(module, "uint64", 2, Space.FUNCTION)
    held[0] = _chosen(is_short, Long(a.low / b.low.most(1), zero), a).value
    held[1] = Long(zero, zero).value
    steps = select(is_short, zero, 64)
    with module.loop(zero.id, steps.id, 1, LoopControl.DO_NOT_UNROLL):
        bits, old = Long.of(held[0]), Long.of(held[1])
        rest = old + old + Long(bits.high >> 31, zero)
        fits = (b <= rest) | (old.high >> 31).equals(one)
        held[0] = (bits + bits + Long(fits.cast("uint32"), zero)).value
        held[1] = _chosen(fits, rest - b, rest).value
    found = Long.of(held[0])
    return vector([found.low, found.high])


def count_ones(value: Value) -> Value:
    """Of any integer, like `leading_zeros`. The result is a word."""
    words, _ = _unsigned_words(value)
    return sum((each.apply(Op.BIT_COUNT) for each in words[1:]), words[0].apply(Op.BIT_COUNT))


def leading_zeros(value: Value) -> Value:
    words, bits = _unsigned_words(value)
    length = words[0].apply(Glsl.HIGHEST_BIT) + 1
    for high in words[1:]:
        length = select(high.equals(0), length, high.apply(Glsl.HIGHEST_BIT) + 33)
    return bits - length


def _unsigned_words(value: Value) -> tuple[list[Value], int]:
    bits = int(value.dtype.rpartition("t")[2])
    words = (Value(value.module, "uint32", (each,)) for each in value.ids)
    return [each & (1 << min(bits, 32)) - 1 for each in words], bits
