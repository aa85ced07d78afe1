"""Writing a declared kernel's scheduled TIR. A recipe keeps its own indices in range."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.intrinsics import GROUP_SCOPE, ITEM_SCOPE, UNROLL, Intrinsic
from flashmem_tvm.codegen.operations import SIMPLE
from flashmem_tvm.codegen.targets import TARGETS, Target
from flashmem_tvm.ir.expr import ceil_div, dtype_of
from flashmem_tvm.ir.kernel import (
    INTEGER_PAGE_WIDTH_TEXELS,
    LANES,
    TEXTURE_SCOPE,
)
from flashmem_tvm.schedules.expressions import (
    Index,
    div,
    integer,
    mod,
    spread,
    word,
)

# What a phone's registers must have to spare for each copy of a loop's body.
_QUADS_A_COPY = 4
_MOST_GROUPS = (1 << 31) - 1


class Memory:
    """An operand: a pointer, and an offset in elements or, for a texture, texels.

    A pointer to float16 moves float32. `at` counts from the offset, in values of `width` elements,
    and a launch's offset must be a multiple of the widest.
    """

    def __init__(self, writer: "Writer", name: str, dtype: str, is_texture: bool) -> None:
        self.name, self.is_texture, self.is_written, self.widest = name, is_texture, False, 1
        self.unit_bytes = np.dtype(dtype).itemsize * (LANES if is_texture else 1)
        scope = TEXTURE_SCOPE if is_texture else "global"
        self.pointer = ir.Var(name, ir.PointerType(ir.PrimType(dtype), scope))
        self.offset = ir.Var("offset", "int32")
        self._writer, self._moved = writer, "float32" if dtype == "float16" else dtype

    def load(self, at: Index, width: int = 1) -> ir.Expr:
        dtype, let = self._moved + f"x{width}" * (width > 1), self._writer.let
        if not self.is_texture:
            return let(Intrinsic.LOAD(dtype, self.pointer, self._place(at, width)), self.name)
        assert width == LANES
        texel = let(self.offset + at, "texel")
        x, y = (each(texel, INTEGER_PAGE_WIDTH_TEXELS) for each in (mod, div))
        return let(Intrinsic.READ_TEXEL(dtype, self.pointer, x, y), self.name)

    def load_texels(self, places: Sequence[Index]) -> list[ir.Expr]:
        return [self.load(at, LANES) for at in places]

    def one_by_one(self) -> Iterator[tuple["Memory", Index]]:
        """As for lanes."""
        yield self, 0

    def store(self, at: Index, value: ir.Expr) -> None:
        self.is_written = True
        width = int(dtype_of(value).partition("x")[2] or 1)
        T.evaluate(Intrinsic.STORE("void", self.pointer, self._place(at, width), value))

    def row(self, row: Index, width: int = 1) -> ir.Expr:
        """Where a row starts, for an operand that has rows."""
        if isinstance(row, int) and row == 0:
            return integer(0)
        return row * div(self._writer.size(f"{self.name}_stride"), width)

    def _place(self, at: Index, width: int) -> ir.Expr:
        self.widest = max(self.widest, width)
        return div(self.offset, width) + at


class Lanes:
    """The matrix in one of a launch's lanes. If `lane` is not among them, it is all zeros.

    It starts after `skipped` texels.
    """

    def __init__(
        self, writer: "Writer", count: int, lane: ir.Expr, is_texture: bool, skipped: Index = 0
    ) -> None:
        self._writer, self._lane, self._skipped = writer, lane, skipped
        self._memories = [
            writer.memory(f"matrix{n}", "uint32", is_texture=is_texture) for n in range(count)
        ]

    def one_by_one(self) -> Iterator[tuple[Memory, Index]]:
        """Each lane's memory and the texels to skip, in a branch that may hold no barrier."""
        for number, memory in enumerate(self._memories):
            with self._writer.when(tirx.EQ(self._lane, number)):
                yield memory, self._skipped

    def load_texels(self, places: Sequence[Index]) -> list[ir.Expr]:
        """An image cannot be held in a variable, so each lane has a branch with all the loads."""
        w, found = self._writer, self._writer.private(len(places), spread(word(0)))
        places = [w.let(integer(at) + self._skipped) for at in places]
        for memory, _ in self.one_by_one():
            for at, texel in enumerate(memory.load_texels(places)):
                found[at] = texel
        return [found[at] for at in range(len(places))]


class Array:
    """Private or local memory. Reading gives the value as it is now."""

    def __init__(self, writer: "Writer", buffer: ir.Var) -> None:
        self._writer, self._buffer = writer, buffer

    def __getitem__(self, at: Index) -> ir.Expr:
        return self._writer.let(self._buffer[integer(at)])

    def __setitem__(self, at: Index, value: ir.Expr) -> None:
        T.buffer_store(self._buffer, value, [integer(at)])

    def count_up(self, at: Index) -> ir.Expr:
        """Adds 1 to an int32 in local memory. Each item that does so gets a different old value."""
        return self._writer.let(Intrinsic.COUNT_UP("int32", self._buffer[integer(at)]), "place")


class Writer:
    """For an `IRBuilder`'s function. Operands and sizes become arguments as they are asked for.

    The operands named in `together` lie in one buffer, and those of one type share a pointer.
    """

    def __init__(
        self, together: frozenset[str] = frozenset(), target: Target = TARGETS["gpu"]
    ) -> None:
        self._together, self.target = together, target
        self._pointers: dict[str, ir.Var] = {}
        self.memories: dict[str, Memory] = {}
        self.sizes: dict[str, ir.Var] = {}
        self.group_size = self.local_bytes = 0
        self.item: ir.Expr = integer(0)

    def memory(self, name: str, dtype: str = "float32", *, is_texture: bool = False) -> Memory:
        if name not in self.memories:
            self.memories[name] = memory = Memory(self, name, dtype, is_texture)
            if name in self._together:
                memory.pointer = self._pointers.setdefault(dtype, memory.pointer)
        return self.memories[name]

    def size(self, name: str) -> ir.Var:
        return self.sizes.setdefault(name, ir.Var(name, "int32"))

    @contextlib.contextmanager
    def launch(self, group_size: int) -> Iterator[tuple[ir.Var, ir.Var]]:
        """Yields the number of the work group, and of the work item within it."""
        self.group_size = group_size
        with (
            T.launch_thread(GROUP_SCOPE, _MOST_GROUPS) as group,
            T.launch_thread(ITEM_SCOPE, group_size) as self.item,
        ):
            yield group, self.item

    @contextlib.contextmanager
    def loop(self, count: Index, unroll: int | None = None) -> Iterator[ir.Expr]:
        """`unroll` is how many copies of the body the driver should make, if registers allow."""
        if isinstance(count, int) and count == 1:
            yield integer(0)
            return
        if unroll is not None and self.target.is_phone:
            unroll = min(unroll, self.target.register_quads // _QUADS_A_COPY)
        notes = {} if unroll is None else {UNROLL: unroll}
        with T.serial(integer(count), annotations=notes) as step:
            yield IRBuilder.name("step", step)

    @contextlib.contextmanager
    def shared_loop(self, count: int, unroll: int | None = None) -> Iterator[ir.Expr]:
        """Each number below `count`, in one of the group's items. It may hold no barrier."""
        with self.loop(ceil_div(count, self.group_size), unroll) as step:
            number = self.let(step * self.group_size + self.item, "number")
            with self.when(count % self.group_size == 0 or number < count):
                yield number

    @contextlib.contextmanager
    def when(self, condition: ir.Expr | bool) -> Iterator[None]:
        """The body may hold no barrier."""
        if condition is True:
            yield
            return
        with T.If(condition), T.Then():
            yield

    def let(self, value: Index, name: str = "v") -> ir.Expr:
        """A variable that holds `value` as it is now."""
        value = integer(value)
        return value if isinstance(value, SIMPLE) else T.bind(value, var=ir.Var(name, value.ty))

    def private(self, count: int, first: ir.Expr) -> Array:
        """An array of the work item's own, with `first` in every element."""
        buffer = T.alloc_buffer((count,), dtype_of(first), scope="local", layout=None)
        array = Array(self, IRBuilder.name("own", buffer))
        for at in range(count):
            array[at] = first
        return array

    def local(self, count: int, dtype: str = "float32") -> Array:
        """Memory that the work group shares. It must be asked for outside loops and branches."""
        kind = tvm_ffi.dtype(dtype)
        self.local_bytes += count * kind.lanes * kind.bits // 8
        buffer = T.alloc_buffer((count,), dtype, scope="shared", layout=None)
        return Array(self, IRBuilder.name("shared", buffer))

    def barrier(self, *, covers_operands: bool = False) -> None:
        """Waits for the group, and for its writes to local memory, or to operands too."""
        T.evaluate((Intrinsic.FULL_BARRIER if covers_operands else Intrinsic.BARRIER)("void"))
