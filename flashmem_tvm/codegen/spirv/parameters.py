"""A kernel's buffers, images and integers. A binding's number is its parameter's.

A buffer is an array of words, or of two or four. Narrower elements are packed into those.
"""

from collections.abc import Sequence

import numpy as np

from flashmem_tvm.codegen.spirv.functions import half_bits
from flashmem_tvm.codegen.spirv.module import Module
from flashmem_tvm.codegen.spirv.numbering import (
    Capability,
    Decoration,
    Glsl,
    Op,
    Scope,
    Semantics,
    Space,
)
from flashmem_tvm.codegen.spirv.values import (
    Value,
    constant,
    element_of,
    is_long,
    lanes_of,
    vector,
    with_lanes,
)

# Every device can push 128 bytes. Further integers lie in a buffer, bound after the parameters.
_PUSHED = 32
_TWO_DIMENSIONS, _OVER_BUFFER, _SAMPLED, _STORED, _LEVEL = 1, 5, 1, 2, 2


def _bound(module: Module, space: Space, kind: int, binding: int) -> int:
    variable = module.variable(space, kind)
    module.decorate(variable, Decoration.DESCRIPTOR_SET, 0)
    module.decorate(variable, Decoration.BINDING, binding)
    return variable


def halves(word: Value) -> Value:
    return word.apply(Glsl.UNPACK_HALVES, element="float32x2")


class Buffer:
    def __init__(self, module: Module, binding: int, element: str) -> None:
        self._module, self._binding, self._element = module, binding, element
        self._bits = 8 * np.dtype(element).itemsize
        self._views: dict[int, tuple[int, int]] = {}  # a variable and its type, by width in words
        self._is_written = False

    def load(self, at: Value, dtype: str) -> Value:
        module, lanes = self._module, lanes_of(dtype)
        bits, at = lanes * self._bits, at.bits_as("uint32")
        if bits < 32:
            words = [self._read(at / (32 // bits), 1)[0] >> at * bits % 32]
        else:
            loaded = self._read(at, bits // 32)
            if self._bits == 32:
                ids = tuple(each.id for each in loaded)
                return Value(module, with_lanes("uint32", lanes), ids).bits_as(self._element)
            words = [word for each in loaded for word in each.lanes()]
        if is_long(dtype):
            return Value(module, dtype, tuple(each.id for each in words))
        if element_of(dtype) == "float16":
            pairs = (word.apply(Op.BITCAST, element="float16x2") for word in words)
            return vector([half for pair in pairs for half in pair.lanes()][:lanes])
        if self._element == "float16":
            return vector([half for word in words for half in halves(word).lanes()][:lanes])
        shifted = (word >> shift for word in words for shift in range(0, min(bits, 32), self._bits))
        return vector([each.bits_as(element_of(dtype)) for each in shifted])

    def store(self, at: Value, value: Value) -> None:
        module, at, self._is_written = self._module, at.bits_as("uint32"), True
        bits = lanes_of(value.dtype) * self._bits
        if bits < 32:  # Other work items may be writing the rest of the word.
            (place,), shift = self._places(at / (32 // bits), 1), at * bits % 32
            order = module.word(Scope.DEVICE), module.word(Semantics.RELAXED)
            kept, added = ~(at.like((1 << bits) - 1) << shift), self._packed(value)[0] << shift
            for op, operand in ((Op.ATOMIC_AND, kept), (Op.ATOMIC_OR, added)):
                module.fresh(op, module.type_of("uint32"), place, *order, operand.id)
            return
        words = value.bits_as("uint32") if self._bits == 32 else vector(self._packed(value))
        for place, part in zip(self._places(at, bits // 32), words.ids, strict=True):
            module.do(Op.STORE, place, part)

    def finish(self, is_shared: bool) -> str:
        """Gives its letter in the signature. `is_shared`: work items read each other's writes."""
        for variable, kind in self._views.values():
            alias = Decoration.ALIASED if self._is_written else Decoration.RESTRICT
            self._module.decorate(variable, alias)
            if not self._is_written:
                self._module.decorate_member(kind, 0, Decoration.NON_WRITABLE)
            elif is_shared:
                self._module.decorate_member(kind, 0, Decoration.COHERENT)
        return "w" if self._is_written else "r" if self._views else "-"

    def _packed(self, value: Value) -> list[Value]:
        if is_long(value.dtype):
            return [Value(self._module, "uint32", (each,)) for each in value.ids]
        words: list[Value] = []
        for at, lane in enumerate(value.lanes()):
            bits = half_bits(lane) if lane.is_float else lane.cast("uint32") & (1 << self._bits) - 1
            shift = at * self._bits % 32
            words.append(words.pop() | bits << shift if shift else bits)
        return words

    def _read(self, at: Value, words: int) -> list[Value]:
        module, dtype = self._module, with_lanes("uint32", min(words, 4))
        loaded = (module.fresh(Op.LOAD, module.type_of(dtype), p) for p in self._places(at, words))
        return [Value(module, dtype, (each,)) for each in loaded]

    def _places(self, at: Value, words: int) -> list[int]:
        """Of value number `at`, if each has this many words."""
        module, width = self._module, min(words, 4)
        item, count = module.type_of(with_lanes("uint32", width)), words // width
        if width not in self._views:
            array = module.new_type(Op.TYPE_RUNTIME_ARRAY, item)
            module.decorate(array, Decoration.ARRAY_STRIDE, 4 * width)
            block = _block(module, [array])
            self._views[width] = _bound(module, Space.STORAGE_BUFFER, block, self._binding), block
        kind, (variable, _) = module.pointer_to(Space.STORAGE_BUFFER, item), self._views[width]
        indices = [at] if count == 1 else [at * count + part for part in range(count)]
        return [module.pure(Op.ACCESS_CHAIN, kind, variable, module.word(0), i.id) for i in indices]


class Image:
    """A kernel reads it or writes it, and never both."""

    def __init__(self, module: Module, binding: int) -> None:
        self._module, self._binding = module, binding
        self._letter, self._kind, self._variable = "-", 0, 0

    def read(self, place: Sequence[Value], dtype: str) -> Value:
        """With one coordinate, it is a view of a buffer."""
        wide = dtype.replace("float16", "float32")
        module, image = (
            self._module,
            self._opened("t" if place[1:] else "v", element_of(wide), _SAMPLED),
        )
        at, kind = vector(place).id, module.type_of(wide)
        fetch = module.fresh if wide != dtype else module.pure
        texel = fetch(
            Op.IMAGE_FETCH, kind, image, at, *((_LEVEL, module.word(0)) if place[1:] else ())
        )
        if wide != dtype:  # This is how SPIR-V lets a driver fetch halves.
            module.decorate(texel, Decoration.RELAXED_PRECISION)
        return Value(module, wide, (texel,)).cast(element_of(dtype))

    def write(self, x: Value, y: Value, texel: Value) -> None:
        self._module.capabilities.add(Capability.WRITE_WITHOUT_FORMAT)
        image = self._opened("i", "float32", _STORED)
        self._module.do(Op.IMAGE_WRITE, image, vector([x, y]).id, texel.id)

    def finish(self, is_shared: bool) -> str:
        if self._letter == "i":
            self._module.decorate(self._variable, Decoration.NON_READABLE)
        return self._letter

    def _opened(self, letter: str, element: str, use: int) -> int:
        module = self._module
        if self._letter == "-":
            if letter == "v":
                module.capabilities.add(Capability.SAMPLED_BUFFER)
            dimensions = _OVER_BUFFER if letter == "v" else _TWO_DIMENSIONS
            traits = module.type_of(element), dimensions, 0, 0, 0, use, 0
            self._letter, self._kind = letter, module.shared_type(Op.TYPE_IMAGE, *traits)
            self._variable = _bound(module, Space.IMAGES, self._kind, self._binding)
        return module.pure(Op.LOAD, self._kind, self._variable)


def _block(module: Module, members: Sequence[int]) -> int:
    """Its members lie a word apart."""
    kind = module.new_type(Op.TYPE_STRUCT, *members)
    module.decorate(kind, Decoration.BLOCK)
    for at in range(len(members)):
        module.decorate_member(kind, at, Decoration.OFFSET, 4 * at)
    return kind


def integers(module: Module, count: int, spare_binding: int) -> list[Value]:
    """Loads them all."""
    word, pushed = module.type_of("int32"), min(count, _PUSHED)
    variable = module.variable(Space.PUSH_CONSTANT, _block(module, [word] * pushed))
    pointer = module.pointer_to(Space.PUSH_CONSTANT, word)
    places = (
        module.pure(Op.ACCESS_CHAIN, pointer, variable, module.word(n)) for n in range(pushed)
    )
    found = [Value(module, "int32", (module.pure(Op.LOAD, word, place),)) for place in places]
    rest = Buffer(module, spare_binding, "int32")
    found += (rest.load(constant(module, at, "int32"), "int32") for at in range(count - pushed))
    rest.finish(is_shared=False)
    return found
