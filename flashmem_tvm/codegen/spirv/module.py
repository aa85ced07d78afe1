"""A module under construction: its ids, types, constants, functions and control flow."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from flashmem_tvm.codegen.spirv.numbering import Capability, Decoration, LoopControl, Op, Space

_MAGIC, _VERSION = 0x07230203, 0x00010300
_COMPUTE, _LOGICAL, _GLSL450 = 5, 0, 1
_LOCAL_SIZE, _SIGNED_ZERO_INF_NAN_PRESERVE = 17, 4461
# A driver could otherwise reorder these, or take x * 0 to be 0.
_AS_WRITTEN = frozenset((Op.F_ADD, Op.F_SUB, Op.F_MUL, Op.F_DIV))


def _instruction(op: Op, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | op, *operands]


def _text(text: str) -> list[int]:
    data = text.encode() + bytes(4 - len(text) % 4)
    return [int(word) for word in np.frombuffer(data, "<u4")]


@dataclass
class _Function:
    block: int
    variables: list[int] = field(default_factory=list)
    body: list[int] = field(default_factory=list)
    known: dict[tuple[int, ...], int] = field(default_factory=dict)  # results in this block


class Module:
    """Every integer is a 32-bit word, and its operations say whether it has a sign."""

    def __init__(self) -> None:
        self.capabilities = {Capability.SHADER, Capability.SIGNED_ZERO_INF_NAN_PRESERVE}
        self.inputs: list[int] = []
        self.helpers: dict[object, int] = {}
        self._bound = 1
        self._declared: dict[tuple[int, ...], int] = {}
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._functions: list[int] = []
        self._open: list[_Function] = []
        self.glsl = self.new_id()

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def new_type(self, op: Op, *operands: int) -> int:
        """One that can have decorations of its own."""
        self._globals += _instruction(op, result := self.new_id(), *operands)
        return result

    def shared_type(self, op: Op, *operands: int) -> int:
        if (key := (op, *operands)) not in self._declared:
            self._declared[key] = self.new_type(op, *operands)
        return self._declared[key]

    def type_of(self, dtype: str) -> int:
        element, _, lanes = dtype.partition("x")
        if lanes:
            return self.shared_type(Op.TYPE_VECTOR, self.type_of(element), int(lanes))
        if element == "float16":
            self.capabilities.add(Capability.FLOAT16)
        if element.startswith("float"):
            return self.shared_type(Op.TYPE_FLOAT, int(element.removeprefix("float")))
        if element == "bool":
            return self.shared_type(Op.TYPE_BOOL)
        return self.shared_type(Op.TYPE_INT, 32, 0)

    def pointer_to(self, space: Space, kind: int) -> int:
        return self.shared_type(Op.TYPE_POINTER, space, kind)

    def constant(self, op: Op, kind: int, *operands: int) -> int:
        if (key := (op, kind, *operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _instruction(op, kind, self._declared[key], *operands)
        return self._declared[key]

    def word(self, value: int) -> int:
        return self.constant(Op.CONSTANT, self.type_of("uint32"), value & 0xFFFFFFFF)

    def variable(self, space: Space, kind: int) -> int:
        words = _instruction(Op.VARIABLE, self.pointer_to(space, kind), self.new_id(), space)
        (self._open[-1].variables if space is Space.FUNCTION else self._globals).extend(words)
        return words[2]

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += _instruction(Op.DECORATE, target, decoration, *operands)

    def decorate_member(self, kind: int, at: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += _instruction(Op.MEMBER_DECORATE, kind, at, decoration, *operands)

    def do(self, op: Op, *operands: int) -> None:
        """An instruction with no result."""
        self._open[-1].body += _instruction(op, *operands)

    def fresh(self, op: Op, kind: int, *operands: int) -> int:
        """One whose result may differ each time."""
        self.do(op, kind, result := self.new_id(), *operands)
        return result

    def pure(self, op: Op, kind: int, *operands: int) -> int:
        known, key = self._open[-1].known, (op, kind, *operands)
        if key not in known:
            known[key] = self.fresh(op, kind, *operands)
            if op in _AS_WRITTEN:
                self.decorate(known[key], Decoration.NO_CONTRACTION)
        return known[key]

    @contextlib.contextmanager
    def function(self, result: int, parameters: Sequence[int]) -> Iterator[list[int]]:
        """Takes types. Yields the function's id and then its parameters'. The body must return."""
        kind = self.shared_type(Op.TYPE_FUNCTION, result, *parameters)
        ids = [self.new_id() for _ in range(1 + len(parameters))]
        words = _instruction(Op.FUNCTION, result, ids[0], 0, kind)
        for each in zip(parameters, ids[1:], strict=True):
            words += _instruction(Op.FUNCTION_PARAMETER, *each)
        self._open.append(own := _Function(self.new_id()))
        words += _instruction(Op.LABEL, own.block)
        yield ids
        self._open.pop()
        self._functions += words + own.variables + own.body + _instruction(Op.FUNCTION_END)

    def _begin(self, block: int) -> None:
        self.do(Op.LABEL, block)
        self._open[-1].block = block
        self._open[-1].known.clear()

    @contextlib.contextmanager
    def when(self, condition: int) -> Iterator[None]:
        inside, after = self.new_id(), self.new_id()
        self.do(Op.SELECTION_MERGE, after, 0)
        self.do(Op.BRANCH_CONDITIONAL, condition, inside, after)
        self._begin(inside)
        yield
        self.do(Op.BRANCH, after)
        self._begin(after)

    @contextlib.contextmanager
    def loop(self, start: int, end: int, stride: int, control: LoopControl) -> Iterator[int]:
        """Yields a signed counter. `start` and `end` are ids."""
        head, inside, turn, after, following = (self.new_id() for _ in range(5))
        word, before = self.type_of("int32"), self._open[-1].block
        self.do(Op.BRANCH, head)
        self._begin(head)
        step = self.fresh(Op.PHI, word, start, before, following, turn)
        goes_on = self.fresh(Op.S_LESS, self.type_of("bool"), step, end)
        self.do(Op.LOOP_MERGE, after, turn, control)
        self.do(Op.BRANCH_CONDITIONAL, goes_on, inside, after)
        self._begin(inside)
        yield step
        self.do(Op.BRANCH, turn)
        self._begin(turn)
        self.do(Op.I_ADD, word, following, step, self.word(stride))
        self.do(Op.BRANCH, head)
        self._begin(after)

    def to_bytes(self, main: int, group_size: int, signature: str) -> bytes:
        words = [_MAGIC, _VERSION, 0, self._bound + 1, 0]
        for each in sorted(self.capabilities):
            words += _instruction(Op.CAPABILITY, each)
        words += _instruction(Op.EXTENSION, *_text("SPV_KHR_float_controls"))
        if Capability.DOT_PRODUCT in self.capabilities:
            words += _instruction(Op.EXTENSION, *_text("SPV_KHR_integer_dot_product"))
        words += _instruction(Op.EXT_INST_IMPORT, self.glsl, *_text("GLSL.std.450"))
        words += _instruction(Op.MEMORY_MODEL, _LOGICAL, _GLSL450)
        words += _instruction(Op.ENTRY_POINT, _COMPUTE, main, *_text("main"), *self.inputs)
        words += _instruction(Op.EXECUTION_MODE, main, _LOCAL_SIZE, group_size, 1, 1)
        words += _instruction(Op.EXECUTION_MODE, main, _SIGNED_ZERO_INF_NAN_PRESERVE, 32)
        words += _instruction(Op.STRING, self._bound, *_text(signature))
        words += self._decorations + self._globals + self._functions
        return np.array(words, "<u4").tobytes()
