"""Values with their types, and operators on those of up to 32 bits.

A narrow integer lies in a word, extended by its sign. So no kernel needs a device to have narrow
or wide integers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flashmem_tvm.codegen.spirv.module import Module
from flashmem_tvm.codegen.spirv.numbering import Glsl, Op, Space

Operand: TypeAlias = "Value | float"
_MOST_LANES = 4
_NARROW_BITS = {"int8": 8, "uint8": 8, "int16": 16, "uint16": 16}


def element_of(dtype: str) -> str:
    return dtype.partition("x")[0]


def lanes_of(dtype: str) -> int:
    return int(dtype.partition("x")[2] or 1)


def with_lanes(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def is_long(dtype: str) -> bool:
    return "int64" in dtype


@functools.cache
def parts_of(dtype: str) -> tuple[str, int]:
    """The type and number of the pieces that hold it: words of a long, or quads of a vector."""
    lanes = lanes_of(dtype)
    if is_long(dtype):
        return "uint32", 2 * lanes
    return with_lanes(element_of(dtype), min(lanes, _MOST_LANES)), -(-lanes // _MOST_LANES)


@dataclass(frozen=True, eq=False)
class Value:
    """A number beside an operator takes the type of the value on its other side."""

    module: Module
    dtype: str
    ids: tuple[int, ...]

    @property
    def id(self) -> int:
        (only,) = self.ids
        return only

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_signed(self) -> bool:
        return self.dtype.startswith("int")

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else constant(self.module, other, self.dtype)

    def of_element(self, element: str) -> str:
        """The type with as many lanes."""
        return with_lanes(element, lanes_of(self.dtype))

    def apply(self, op: Op | Glsl, *others: Operand, element: str | None = None) -> "Value":
        """Lane by lane. The result has this value's type, or else the `element`."""
        dtype = self.dtype if element is None else self.of_element(element)
        module, operands = self.module, (self.like(each).ids for each in (self, *others))
        kind = module.type_of(parts_of(dtype)[0])
        code, first = (Op.EXT_INST, (module.glsl, op)) if isinstance(op, Glsl) else (op, ())
        ids = (module.pure(code, kind, *first, *each) for each in zip(*operands, strict=True))
        return Value(module, dtype, tuple(ids))

    def lane(self, at: int) -> "Value":
        module, element = self.module, element_of(self.dtype)
        if is_long(element):
            return Value(module, element, self.ids[2 * at : 2 * at + 2])
        if element == self.dtype:
            return self
        part, at = divmod(at, _MOST_LANES)
        found = module.pure(Op.EXTRACT, module.type_of(element), self.ids[part], at)
        return Value(module, element, (found,))

    def lanes(self) -> list["Value"]:
        return [self.lane(at) for at in range(lanes_of(self.dtype))]

    def bits_as(self, element: str) -> "Value":
        """Among 32-bit types this changes no bit. A narrow type takes the low ones."""
        if self.is_float != element.startswith("float"):
            return self.apply(Op.BITCAST, element=element)
        return Value(self.module, self.of_element(element), self.ids)._wrapped()

    def cast(self, element: str) -> "Value":
        own = element_of(self.dtype)
        if own == element:
            return self
        if element == "bool":
            return self.differs(0)
        if own == "bool":
            return select(self, constant(self.module, 1, self.of_element(element)), 0)
        if element.startswith("float"):
            return self.apply(self._for(Op.F_CONVERT, Op.S_TO_F, Op.U_TO_F), element=element)
        if self.is_float:
            op = Op.F_TO_U if element == "uint32" else Op.F_TO_S
            return self.apply(op, element=element)._wrapped()
        return self.bits_as(element)

    def _wrapped(self) -> "Value":
        if (bits := _NARROW_BITS.get(element_of(self.dtype))) is None:
            return self
        if not self.is_signed:
            return self.apply(Op.AND, (1 << bits) - 1)
        return self.apply(Op.SHIFT_LEFT, 32 - bits).apply(Op.SHIFT_RIGHT_ARITHMETIC, 32 - bits)

    def _for(self, floats: Op, signed: Op, unsigned: Op) -> Op:
        return floats if self.is_float else signed if self.is_signed else unsigned

    def _logic(self, other: Operand, bools: Op, words: Op) -> "Value":
        return self.apply(bools if self.dtype.startswith("bool") else words, other)

    def __add__(self, other: Operand) -> "Value":
        return self.apply(Op.F_ADD if self.is_float else Op.I_ADD, other)._wrapped()

    def __sub__(self, other: Operand) -> "Value":
        return self.apply(Op.F_SUB if self.is_float else Op.I_SUB, other)._wrapped()

    def __mul__(self, other: Operand) -> "Value":
        return self.apply(Op.F_MUL if self.is_float else Op.I_MUL, other)._wrapped()

    def __truediv__(self, other: Operand) -> "Value":
        """Integers round towards 0."""
        return self.apply(self._for(Op.F_DIV, Op.S_DIV, Op.U_DIV), other)._wrapped()

    def __mod__(self, other: Operand) -> "Value":
        """Vulkan leaves the remainder of a negative number undefined, but not its quotient."""
        return self - self / other * other if self.is_signed else self.apply(Op.U_MOD, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply(Op.F_NEGATE) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.apply(Glsl.F_ABS)

    def __and__(self, other: Operand) -> "Value":
        return self._logic(other, Op.LOGICAL_AND, Op.AND)

    def __or__(self, other: Operand) -> "Value":
        return self._logic(other, Op.LOGICAL_OR, Op.OR)

    def __xor__(self, other: Operand) -> "Value":
        return self._logic(other, Op.LOGICAL_NOT_EQUAL, Op.XOR)

    def __invert__(self) -> "Value":
        return self.apply(Op.LOGICAL_NOT if self.dtype.startswith("bool") else Op.NOT)._wrapped()

    def __lshift__(self, by: Operand) -> "Value":
        """`by` is below 32."""
        return self.apply(Op.SHIFT_LEFT, by)._wrapped()

    def __rshift__(self, by: Operand) -> "Value":
        op = Op.SHIFT_RIGHT_ARITHMETIC if self.is_signed else Op.SHIFT_RIGHT_LOGICAL
        return self.apply(op, by)

    def __lt__(self, other: Operand) -> "Value":
        return self.apply(self._for(Op.F_LESS, Op.S_LESS, Op.U_LESS), other, element="bool")

    def __le__(self, other: Operand) -> "Value":
        op = self._for(Op.F_LESS_EQUAL, Op.S_LESS_EQUAL, Op.U_LESS_EQUAL)
        return self.apply(op, other, element="bool")

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def equals(self, other: Operand) -> "Value":
        return self.apply(Op.F_EQUAL if self.is_float else Op.I_EQUAL, other, element="bool")

    def differs(self, other: Operand) -> "Value":
        if self.is_float and self.like(other).ids == self.ids:  # A driver could take this as false.
            return self.apply(Op.IS_NAN, element="bool")
        op = Op.F_UNORDERED_NOT_EQUAL if self.is_float else Op.I_NOT_EQUAL
        return self.apply(op, other, element="bool")

    def least(self, other: Operand) -> "Value":
        """Of integers, like `most`."""
        return self.apply(Glsl.S_MIN if self.is_signed else Glsl.U_MIN, other)

    def most(self, other: Operand) -> "Value":
        return self.apply(Glsl.S_MAX if self.is_signed else Glsl.U_MAX, other)

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        """Of floats. A device may round once or twice."""
        return self.apply(Glsl.FMA, factor, term)

    def high_product(self, other: Operand) -> "Value":
        module, word = self.module, self.module.type_of("uint32")
        op = Op.S_MUL_EXTENDED if self.is_signed else Op.U_MUL_EXTENDED
        pair = module.shared_type(Op.TYPE_STRUCT, word, word)
        both = module.pure(op, pair, self.id, self.like(other).id)
        return Value(module, self.dtype, (module.pure(Op.EXTRACT, word, both, 1),))


def constant(module: Module, number: float, dtype: str) -> Value:
    part, count = parts_of(dtype)
    element, lanes = element_of(part), lanes_of(part)
    if is_long(dtype):
        words = module.word(int(number)), module.word(int(number) >> 32)
        return Value(module, dtype, words * lanes_of(dtype))
    if element == "bool":
        one = module.constant(
            Op.CONSTANT_TRUE if number else Op.CONSTANT_FALSE, module.type_of(element)
        )
    elif element.startswith("float"):
        with np.errstate(over="ignore"):
            bits = int.from_bytes(np.array(number, element).tobytes(), "little")
        one = module.constant(Op.CONSTANT, module.type_of(element), bits)
    else:
        one = module.word(int(number))
    if lanes > 1:
        one = module.constant(Op.CONSTANT_COMPOSITE, module.type_of(part), *[one] * lanes)
    return Value(module, dtype, (one,) * count)


def vector(lanes: Sequence[Value]) -> Value:
    module, dtype = lanes[0].module, with_lanes(lanes[0].dtype, len(lanes))
    ids = [each for lane in lanes for each in lane.ids]
    if len(lanes) > 1 and not is_long(dtype):
        kind = module.type_of(parts_of(dtype)[0])
        starts = range(0, len(ids), _MOST_LANES)
        ids = [module.pure(Op.CONSTRUCT, kind, *ids[at : at + _MOST_LANES]) for at in starts]
    return Value(module, dtype, tuple(ids))


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    """At least one of the two is a `Value`."""
    typed = yes if isinstance(yes, Value) else no
    assert isinstance(typed, Value)
    module, (part, count) = typed.module, parts_of(typed.dtype)
    conditions = condition.ids
    if condition.dtype == "bool":
        conditions = vector([condition] * lanes_of(part)).ids * count
    choices = zip(conditions, typed.like(yes).ids, typed.like(no).ids, strict=True)
    ids = (module.pure(Op.SELECT, module.type_of(part), *each) for each in choices)
    return Value(module, typed.dtype, tuple(ids))


class Array:
    """In a work item's own memory, or in its group's."""

    def __init__(self, module: Module, dtype: str, count: int, space: Space) -> None:
        part, parts = parts_of(dtype)
        self._module, self._dtype, self._space = module, dtype, space
        self._kind = module.type_of(part)
        whole = module.shared_type(Op.TYPE_ARRAY, self._kind, module.word(count))
        self._variables = [module.variable(space, whole) for _ in range(parts)]

    def places(self, at: Value | int) -> list[int]:
        module, kind = self._module, self._module.pointer_to(self._space, self._kind)
        index = at.id if isinstance(at, Value) else module.word(at)
        return [module.pure(Op.ACCESS_CHAIN, kind, each, index) for each in self._variables]

    def __getitem__(self, at: Value | int) -> Value:
        ids = (self._module.fresh(Op.LOAD, self._kind, place) for place in self.places(at))
        return Value(self._module, self._dtype, tuple(ids))

    def __setitem__(self, at: Value | int, value: Value) -> None:
        for place, part in zip(self.places(at), value.ids, strict=True):
            self._module.do(Op.STORE, place, part)


def helper(result: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Makes a function of scalars, whose result is one part, stand once in each module."""

    def decorated(write: Callable[..., Value]) -> Callable[..., Value]:
        @functools.wraps(write)
        def call(*arguments: Value) -> Value:
            module = arguments[0].module
            kind, kinds = module.type_of(result), [module.type_of(a.dtype) for a in arguments]
            if write not in module.helpers:
                with module.function(kind, kinds) as (module.helpers[write], *ids):
                    own = (
                        Value(module, a.dtype, (at,)) for a, at in zip(arguments, ids, strict=True)
                    )
                    module.do(Op.RETURN_VALUE, write(*own).id)
            given = (each.id for each in arguments)
            found = module.pure(Op.FUNCTION_CALL, kind, module.helpers[write], *given)
            return Value(module, result, (found,))

        return call

    return decorated
