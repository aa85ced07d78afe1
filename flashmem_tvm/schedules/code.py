"""Writing a kernel's scheduled TIR: loops, bounded indices, and evaluating its expressions.

A rule asks for elements one at a time. Loads that fall in the same aligned vector become one
vector load, whichever axis they run along, and an index that cannot be proved to be in range is
clamped. So a rule needs to know nothing about layouts, and no kernel can read out of bounds.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.intrinsics import GROUP_SCOPE, ITEM_SCOPE, UNROLL, Intrinsic
from flashmem_tvm.codegen.operations import SIMPLE
from flashmem_tvm.ir.arithmetic import is_rounding, rounded
from flashmem_tvm.ir.expr import (
    as_index,
    cast,
    ceil_div,
    dtype_of,
    loads_in,
    nodes_in,
    shape_of,
    simplify_index,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.kernel import LANES, PAGE_WIDTH_TEXELS, TEXTURE_SCOPE, VIEW_SCOPE, Kernel
from flashmem_tvm.ir.narrow import compute_dtype
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import Extent, Size, bound
from flashmem_tvm.schedules.expressions import HALF_QUAD, QUAD
from flashmem_tvm.schedules.indexing import COMPARISONS, WITH_SIZES, Indexing, is_about_indices
from flashmem_tvm.schedules.operands import decoded

Values = Mapping[ir.Var, ir.Expr | int]
_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.BitwiseNot)
# An epilogue with more loads than this, or with a call, is not copied for each result.
_MAX_COPIED_LOADS = 3
# Sums of data of these integer types are written as unsigned ones.
_NEVER_WRAPPED = ("int32", "int64", "float32")


def lane_of(vector: ir.Expr, lane: int) -> ir.Expr:
    return tirx.Shuffle([vector], [lane])


def pack(lanes: Sequence[ir.Expr]) -> ir.Expr:
    """Four floats as a vector."""
    first = lanes[0].vectors[0] if isinstance(lanes[0], tirx.Shuffle) else None
    if first is not None and tvm_ffi.structural_equal(
        list(lanes), [lane_of(first, lane) for lane in range(LANES)]
    ):
        return first
    return Intrinsic.VECTOR(f"{dtype_of(lanes[0])}x{LANES}", *lanes)


class _Memory:
    """One buffer of a kernel: a pointer, and an offset in vectors or, for a texture, strips."""

    def __init__(self, buffer: ir.Var, name: str, is_view: bool = False) -> None:
        self.dtype, self.size = str(buffer.dtype), math.prod(shape_of(buffer))
        self.is_texture, self._is_view = buffer.scope() == TEXTURE_SCOPE, is_view
        # A GPU fixes no size for bool.
        self.element = "uint8" if self.dtype == "bool" else self.dtype
        pointee = ir.PrimType("float32" if self.is_texture else self.element)
        scope = TEXTURE_SCOPE if self.is_texture else VIEW_SCOPE if is_view else "global"
        self.pointer = T.arg(name, ir.Var(name, ir.PointerType(pointee, scope)))
        self.offset = ir.Var("offset", "int32")

    def place(self, index: ir.Expr, is_vector: bool) -> ir.Expr:
        return (self.offset if is_vector else self.offset * LANES) + index

    def read(self, index: ir.Expr, is_vector: bool, as_stored: bool = False) -> ir.Expr:
        dtype = (
            self.element if as_stored else compute_dtype(self.element)
        ) + f"x{LANES}" * is_vector
        if self._is_view and is_vector:
            return Intrinsic.READ_VIEW(dtype, self.pointer, self.place(index, is_vector))
        if self._is_view:
            texel = T.bind(self.read(index >> 2, is_vector=True))
            lanes = [lane_of(texel, lane) for lane in range(LANES)]
            low, high = (tirx.Select((index & 1) < 1, *pair) for pair in (lanes[:2], lanes[2:]))
            return tirx.Select((index & 2) < 1, low, high)
        return Intrinsic.LOAD(dtype, self.pointer, self.place(index, is_vector))

    def write(self, index: ir.Expr, values: Sequence[ir.Expr]) -> None:
        is_vector = len(values) > 1
        value = pack(values) if is_vector else cast(values[0], compute_dtype(self.element))
        T.evaluate(Intrinsic.STORE("void", self.pointer, self.place(index, is_vector), value))


class Code(Indexing):
    """For an `IRBuilder`'s function, whose arguments are as `lowering.convention` passes them."""

    def __init__(self, kernel: Kernel, viewed: Collection[int] = ()) -> None:
        """`viewed` has the positions of the inputs that are read through a texture."""
        super().__init__()
        self.kernel = kernel
        self.groups: Extent = 0
        self.group_size = self.local_bytes = 0
        self._memory = {x: _Memory(x, "x", at in viewed) for at, x in enumerate(kernel.inputs)}
        self._memory[kernel.output] = _Memory(kernel.output, "y")
        for memory in self._memory.values():
            T.arg(memory.offset.name, memory.offset)
        self._numbers = [T.arg(a.var.name, ir.Var(a.var.name, "int32")) for a in kernel.tile_axes]
        self._tile: dict[ir.Var, ir.Expr] = {}
        self._decoded = functools.cache(functools.partial(decoded, kernel))

    @contextlib.contextmanager
    def launch(self, groups: Extent, group_size: int) -> Iterator[tuple[ir.Var, ir.Var]]:
        """Yields the number of the work group, and of the work item within it.

        One group runs even if `groups` is 0, and must then store nothing.
        """
        self.groups, self.group_size = groups, group_size
        with (
            T.launch_thread(GROUP_SCOPE, most := max(bound(groups), 1)) as group,
            T.launch_thread(ITEM_SCOPE, group_size) as item,
        ):
            for axis, number in zip(self.kernel.tile_axes, self._numbers, strict=True):
                self._tile[axis.var] = self.clamped("tile", number, axis.extent)
            yield self._ranged("group", group, most), self._ranged("item", item, group_size)

    @contextlib.contextmanager
    def loop(self, extent: Extent, unroll: int | None = None) -> Iterator[ir.Expr]:
        """`unroll` limits the copies of the body that the driver makes, and then must compile."""
        if extent == 1:
            yield as_index(0)
            return
        notes = {} if unroll is None else {UNROLL: unroll}
        with self._scope(), T.serial(self._argument(extent), annotations=notes) as step:
            IRBuilder.name("step", step)
            self._declare(step, 0, max(bound(extent), 1) - 1)
            yield step

    def steps(self, extent: Extent, max_unrolled: int) -> Iterator[ir.Expr]:
        """A loop as an iterator, written out in full when it is fixed and short."""
        if not isinstance(extent, Size) and extent <= max_unrolled:
            yield from map(as_index, range(extent))
        else:
            with self.loop(extent) as step:
                yield step

    @contextlib.contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        condition = self.simplify(condition)
        if isinstance(condition, tirx.IntImm) and condition.value:
            yield
            return
        with self._scope(), T.If(condition), T.Then():
            yield

    def one_by_one(
        self, finished: Sequence[Sequence[ir.Expr]]
    ) -> Iterator[tuple[ir.Expr, list[ir.Expr]]]:
        """Each of an item's results, with its number. No array is indexed at run time.

        A long epilogue stands once, in a loop that moves the results up in their registers.
        """
        epilogue = self.kernel.value
        if not nodes_in(epilogue, ir.Call) and len(loads_in(epilogue)) <= _MAX_COPIED_LOADS:
            for number, values in enumerate(finished):
                with self._scope():
                    yield as_index(number), [self.let(each, "sum") for each in values]
            return
        arrays = [self.private(len(finished), dtype_of(each)) for each in finished[0]]
        for at, values in enumerate(finished):
            for array, value in zip(arrays, values, strict=True):
                self.set(array, at, value)
        with self.loop(len(finished), unroll=1) as number:
            yield number, [self.let(array[0], "sum") for array in arrays]
            for array, at in itertools.product(arrays, range(1, len(finished))):
                self.set(array, at - 1, array[at])

    def private(self, count: int, dtype: str = QUAD) -> ir.Var:
        return IRBuilder.name("own", T.alloc_buffer((count,), dtype, scope="local", layout=None))

    def filled(self, count: int, first: ir.Expr) -> ir.Var:
        """A private array with `first` in every element."""
        array = self.private(count, dtype_of(first))
        for at in range(count):
            self.set(array, at, first)
        return array

    def local(self, count: int, dtype: str = QUAD) -> ir.Var:
        """Memory that the work group shares. It must be asked for outside loops and branches."""
        kind = tvm_ffi.dtype(dtype)
        self.local_bytes += count * kind.lanes * max(kind.bits, 32) // 8
        return IRBuilder.name(
            "shared", T.alloc_buffer((count,), dtype, scope="shared", layout=None)
        )

    def set(self, array: ir.Var, index: ir.Expr | int, value: ir.Expr) -> None:
        T.buffer_store(array, value, [as_index(index)])

    def barrier(self) -> None:
        T.evaluate(Intrinsic.BARRIER("void"))

    def let(self, value: ir.Expr, name: str = "v") -> ir.Expr:
        """A variable that holds `value` as it is now."""
        return value if isinstance(value, SIMPLE) else T.bind(value, var=ir.Var(name, value.ty))

    def evaluate(self, expr: ir.Expr, values: Values) -> ir.Expr:
        """One of the kernel's expressions, with `values` for its variables."""
        expr = substitute(self._decoded(expr), {**self._tile, **values})
        return self._lower(self._without_sizes(expr))

    def evaluate_half(self, expr: ir.Expr, values: Values) -> ir.Expr:
        """The same as float16. What is stored so is never made wider on the way."""
        expr = self._without_sizes(substitute(self._decoded(expr), {**self._tile, **values}))

        def lowered(node: ir.Expr) -> ir.Expr:
            if isinstance(node, tirx.Select):
                parts = map(lowered, (node.true_value, node.false_value))
                return self.choose(self._lower(node.condition), *parts)
            at = node.value if isinstance(node, tirx.Cast) else node
            if isinstance(at, ir.TensorLoad) and dtype_of(at).startswith("float"):
                return cast(self._lower_load(at, is_half=True), "float16")
            return cast(self._lower(node), "float16")

        return lowered(expr)

    def shared(self, value: ir.Expr) -> ir.Expr:
        """Like `let`, for a value that cannot change. Equal ones get one variable."""
        return value if isinstance(value, SIMPLE) else self._once(value)

    def start_of(self, index: ir.Expr, values: Values, span: int, size: int | None) -> ir.Expr:
        """`index` from a variable, as aligned as it was. `span` more is below any `size`."""
        index = self.simplify(substitute(index, {**self._tile, **values}))
        vector = self._vector_of(index)
        (whole, lane), width = vector or (index, 0), LANES if vector else 1
        (low, high), room = self._bounds(whole), None
        if size is not None:
            room = ceil_div(size, width) - (lane + span) // width
        if room is not None and (low < 0 or high >= room):
            return self.clamped("start", whole, room) * width + lane
        # Starts that differ by a constant share a variable.
        origin = self._analyzer.simplify(substitute(whole, dict.fromkeys(variables_in(whole), 0)))
        shift = origin.value if isinstance(origin, tirx.IntImm) else 0
        if not isinstance(whole := self._analyzer.simplify(whole - shift), ir.Var | tirx.IntImm):
            self._declare(whole := self._once(whole, "start"), low - shift, high - shift)
        return (whole + shift) * width + lane

    def prepare(self, expressions: Iterable[ir.Expr], values: Values) -> None:
        """Do here the arithmetic with sizes that needs only `values`, and not where it is used."""
        known = {**self._tile, **values}
        for expr in filter(sizes_in, expressions):
            for node in nodes_in(expr, WITH_SIZES):
                if (own := sizes_in(node)) and variables_in(node) <= {*known, *own}:
                    self._without_sizes(substitute(node, known))

    def choose(self, condition: ir.Expr, yes: ir.Expr, no: ir.Expr) -> ir.Expr:
        if is_about_indices(condition):
            condition = self.simplify(condition)
            if isinstance(condition, tirx.IntImm):
                return yes if condition.value else no
            condition = self._once(condition, "holds")  # The lanes of a vector often share it.
        return tirx.Select(condition, yes, no)

    def store(self, elements: Sequence[Values], inside: ir.Expr) -> None:
        """Compute and store up to four neighbours along `n`, where `inside` holds."""
        kernel, memory = self.kernel, self._memory[self.kernel.output]
        exists = kernel.n.var < as_index(kernel.n.size)
        if isinstance(kernel.n.size, Size) and kernel.n.size % LANES == 0:
            exists = kernel.n.var // LANES < as_index(kernel.n.size // LANES)
        if kernel.predicate is not None:
            exists = tirx.all(exists, kernel.predicate)
        indices, conditions = (
            [self.simplify(substitute(each, {**self._tile, **at})) for at in elements]
            for each in (kernel.index, exists)
        )
        vector = self._vector_of(indices[0]) if len(elements) == LANES else None
        is_vector = (
            vector is not None
            and memory.dtype in ("float32", "float16")
            and vector[1] == 0
            and all(
                self._analyzer.can_prove_equal(at, indices[0] + i) for i, at in enumerate(indices)
            )
        )
        with self.when(inside):
            ragged = range(len(elements))
            if vector is not None and is_vector:
                with self.when(conditions[-1]):
                    memory.write(vector[0], [self.evaluate(kernel.value, at) for at in elements])
                is_even = tvm_ffi.structural_equal(conditions[0], conditions[-1])
                ragged = range(0 if is_even else LANES - 1)
                conditions = [tirx.all(each, tirx.Not(conditions[-1])) for each in conditions]
            for lane in ragged:
                with self.when(conditions[lane]):
                    memory.write(indices[lane], [self.evaluate(kernel.value, elements[lane])])

    def _vector_of(self, index: ir.Expr) -> tuple[ir.Expr, int] | None:
        """The aligned vector that `index` lies in and its lane there, if that never varies."""
        modular = self._analyzer.modular_set(index)
        if modular.coeff % LANES:
            return None
        lane = modular.base % LANES
        return self._analyzer.simplify((index - lane) // LANES), lane

    def _lower(self, expr: ir.Expr) -> ir.Expr:
        def visit(node: ir.Expr, mutator: tvm_ffi.structural.StructuralMutator) -> ir.Expr:
            if isinstance(node, ir.TensorLoad):
                return self._lower_load(node)
            if isinstance(node, tirx.Select):
                condition = mutator.mutate(node.condition)
                if isinstance(condition, tirx.IntImm):
                    return mutator.mutate(node.true_value if condition.value else node.false_value)
                yes, no = mutator.mutate(node.true_value), mutator.mutate(node.false_value)
                return self.choose(condition, yes, no)
            if isinstance(node, (*COMPARISONS, tirx.And, tirx.Or)) and is_about_indices(node):
                return self._analyzer.simplify(node)
            if is_rounding(node):
                exact = self._once(mutator.mutate(node.value.value))
                return self._once(rounded(exact, dtype_of(node.value)))
            if (
                isinstance(node, tirx.Cast)
                and dtype_of(node) == "uint32"
                and is_about_indices(node.value)
            ):
                return cast(self._analyzer.simplify(node.value), "uint32")
            if isinstance(node, tirx.Cast):
                dtype = "float32" if dtype_of(node) == "float16" else dtype_of(node)
                node = cast(mutator.mutate(node.value), dtype)
                return self._once(node) if _may_wrap(node) else node
            if isinstance(node, tirx.FloatImm):
                return _single(node.value)
            node = mutator.default_mutate(node)
            # The analyzer takes no sum to wrap, so it must not look into one that may.
            wraps = isinstance(node, _WRAPPING) and dtype_of(node) not in _NEVER_WRAPPED
            return self._once(node) if wraps or isinstance(node, ir.Call) else node

        kinds = (ir.TensorLoad, ir.Call, tirx.Select, tirx.Cast, tirx.FloatImm)
        logic = (tirx.And, tirx.Or, *COMPARISONS)
        return tvm_ffi.structural_mutate(expr, [((*kinds, *logic, *_WRAPPING), visit)])

    def _lower_load(self, at: ir.TensorLoad, is_half: bool = False) -> ir.Expr:
        if at.source not in self._memory:
            return at
        indices = [self._lower_index(simplify_index(each, self._analyzer)) for each in at.indices]
        return self._load(self._memory[at.source], indices, is_half)

    def _lower_index(self, index: ir.Expr) -> ir.Expr:
        return index if is_about_indices(index) else self._lower(index)

    def _load(self, memory: _Memory, indices: list[ir.Expr], is_half: bool) -> ir.Expr:
        """Unless `is_half`, half-precision values and a texture's bytes come back as float32."""
        if memory.is_texture:
            strip, row, lane = indices
            strip = memory.offset + self._clamp(strip, memory.size // LANES**2)
            strip = self._once(strip, "strip")
            x = self._once(strip & PAGE_WIDTH_TEXELS - 1, "across")
            y = self._once((strip >> PAGE_WIDTH_TEXELS.bit_length() - 1) * LANES, "down") + row
            kind = f"uint32x{LANES}" if memory.dtype == "uint32" else HALF_QUAD if is_half else QUAD
            texel = Intrinsic.READ_TEXEL(kind, memory.pointer, x, y)
            if memory.dtype == "uint8":
                texel = tirx.call_intrin(
                    QUAD, "tirx.nearbyint", texel * tirx.Broadcast(255.0, LANES)
                )
            return lane_of(self._once(texel, "texel"), lane.value)
        if (vector := self._vector_of(indices[0])) is None:
            value = self._once(memory.read(self._clamp(indices[0], memory.size), is_vector=False))
        else:
            at = self._clamp(vector[0], ceil_div(memory.size, LANES))
            value = lane_of(
                self._once(memory.read(at, is_vector=True, as_stored=is_half), "quad"), vector[1]
            )
        return tirx.NE(value, tirx.const(0, "uint8")) if memory.dtype == "bool" else value


def _may_wrap(expr: ir.Expr) -> bool:
    """Whether this is a cast between integers that changes some values."""
    if not isinstance(expr, tirx.Cast) or "x" in dtype_of(expr):
        return False
    old, new = np.dtype(dtype_of(expr.value)), np.dtype(dtype_of(expr))
    return old.kind in "iu" and new.kind in "iu" and not np.can_cast(old, new)


def _single(value: float) -> ir.Expr:
    """TVM keeps a constant as a double, and would fold it as one."""
    with np.errstate(over="ignore"):
        return tirx.const(float(np.float32(value)), "float32")
