"""Writing a kernel's scheduled TIR: loops, bounded indices, and evaluating its expressions.

A rule asks for elements one at a time. Loads that fall in the same aligned vector become one
vector load, whichever axis they run along, and an index that cannot be proved to be in range is
clamped. So a rule needs to know nothing about layouts, and no kernel can read out of bounds.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.opencl import loop_name
from flashmem_tvm.ir.expr import (
    as_index,
    cast,
    ceil_div,
    dtype_of,
    nodes_in,
    shape_of,
    substitute,
    variables_in,
)
from flashmem_tvm.ir.kernel import LANES, PAGE_WIDTH_TEXELS, TEXTURE_SCOPE, Kernel
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import Extent, Size, bound
from flashmem_tvm.schedules.indexing import WITH_SIZES, Indexing, is_about_indices

Values = Mapping[ir.Var, ir.Expr | int]
QUAD = f"float32x{LANES}"
_TEXEL_BITS = 128
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.BitwiseNot)
_FLOORED = (tirx.FloorDiv, tirx.FloorMod)
# OpenCL has these, but TVM either lacks them or spells them out less accurately.
_BUILT_IN = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "tan", "rsqrt", "log1p"}
_BUILT_IN |= {"isnan", "hypot", "copysign", "nextafter"}


def lane_of(vector: ir.Expr, lane: int) -> ir.Expr:
    return tirx.Shuffle([vector], [lane])


def pack(lanes: Sequence[ir.Expr]) -> ir.Expr:
    """Four float32 values as a vector."""
    first = lanes[0].vectors[0] if isinstance(lanes[0], tirx.Shuffle) else None
    if first is not None and tvm_ffi.structural_equal(
        list(lanes), [lane_of(first, lane) for lane in range(LANES)]
    ):
        return first
    return tirx.call_pure_extern(QUAD, "PACK4", *lanes)


class _Memory:
    """One buffer of a kernel: a pointer, and an offset in vectors or, for a texture, strips."""

    def __init__(self, buffer: ir.Var, name: str) -> None:
        self.dtype, self.size = str(buffer.dtype), math.prod(shape_of(buffer))
        self.is_texture = buffer.scope() == TEXTURE_SCOPE
        # OpenCL fixes no size for bool, and computing in half needs an extension.
        self.element = {"bool": "uint8", "float16": "uint16"}.get(self.dtype, self.dtype)
        pointee = ir.PrimType("float32" if self.is_texture else self.element)
        scope = TEXTURE_SCOPE if self.is_texture else "global"
        self.pointer = T.arg(name, ir.Var(name, ir.PointerType(pointee, scope)))
        self.offset = ir.Var(f"{name}_at", "int32")

    def declare(self) -> None:
        if not self.is_texture:
            self.scalars, self.vectors = (
                T.decl_buffer((self.size,), dtype, data=self.pointer, layout=None)
                for dtype in (self.element, f"{self.element}x{LANES}")
            )

    def place(self, index: ir.Expr, is_vector: bool) -> ir.Expr:
        return (self.offset if is_vector else self.offset * LANES) + index

    def read(self, index: ir.Expr, is_vector: bool) -> ir.Expr:
        at = self.place(index, is_vector)
        if self.dtype == "float16":
            dtype, function = (QUAD, "LOAD_HALF4") if is_vector else ("float32", "LOAD_HALF")
            return tirx.call_pure_extern(dtype, function, self.pointer, at)
        return (self.vectors if is_vector else self.scalars)[at]

    def write(self, index: ir.Expr, values: Sequence[ir.Expr]) -> None:
        is_vector = len(values) > 1
        at = self.place(index, is_vector)
        if self.dtype == "float16":
            function, value = (
                ("STORE_HALF4", pack(values)) if is_vector else ("STORE_HALF", values[0])
            )
            T.evaluate(tirx.call_extern("void", function, self.pointer, at, value))
        elif is_vector:
            T.buffer_store(self.vectors, pack(values), [at])
        else:
            T.buffer_store(self.scalars, cast(values[0], self.element), [at])


class Code(Indexing):
    """For an `IRBuilder`'s function, whose arguments are as `lowering.convention` passes them."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.groups: Extent = 0
        self.group_size = self.local_bytes = 0
        self._memory = {each: _Memory(each, f"x{at}") for at, each in enumerate(kernel.inputs)}
        self._memory[kernel.output] = _Memory(kernel.output, "y")
        for memory in self._memory.values():
            T.arg(memory.offset.name, memory.offset)
        self._numbers = [T.arg(a.var.name, ir.Var(a.var.name, "int32")) for a in kernel.tile_axes]
        self._tile: dict[ir.Var, ir.Expr] = {}

    @contextlib.contextmanager
    def launch(self, groups: Extent, group_size: int) -> Iterator[tuple[ir.Var, ir.Var]]:
        """Yields the number of the work group, and of the work item within it.

        One group runs even if `groups` is 0, and must then store nothing.
        """
        self.groups, self.group_size = groups, group_size
        with (
            T.launch_thread("blockIdx.x", most := max(bound(groups), 1)) as group,
            T.launch_thread("threadIdx.x", group_size) as item,
        ):
            for memory in self._memory.values():
                memory.declare()
            for axis, number in zip(self.kernel.tile_axes, self._numbers, strict=True):
                self._tile[axis.var] = self.clamped("tile", number, axis.extent)
            yield self._ranged("group", group, most), self._ranged("item", item, group_size)

    @contextlib.contextmanager
    def loop(self, extent: Extent, unroll: int | None = None) -> Iterator[ir.Expr]:
        """`unroll` limits the copies of the body that the driver makes, and then must compile."""
        if extent == 1:
            yield as_index(0)
            return
        with self._scope(), T.serial(self._argument(extent)) as step:
            IRBuilder.name(loop_name(unroll), step)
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

    def private(self, count: int, dtype: str = QUAD) -> ir.Var:
        return IRBuilder.name("own", T.alloc_buffer((count,), dtype, scope="local", layout=None))

    def local(self, count: int, dtype: str = QUAD) -> ir.Var:
        """Memory that the work group shares. OpenCL allows it only outside loops and branches."""
        kind = tvm_ffi.dtype(dtype)
        self.local_bytes += count * kind.lanes * max(kind.bits, 32) // 8
        return IRBuilder.name(
            "shared", T.alloc_buffer((count,), dtype, scope="shared", layout=None)
        )

    def set(self, array: ir.Var, index: ir.Expr | int, value: ir.Expr) -> None:
        T.buffer_store(array, value, [as_index(index)])

    def barrier(self) -> None:
        T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def let(self, value: ir.Expr, name: str = "v") -> ir.Expr:
        """A variable that holds `value` as it is now."""
        is_simple = isinstance(value, ir.Var | tirx.IntImm | tirx.FloatImm | tirx.Shuffle)
        return value if is_simple else T.bind(value, var=ir.Var(name, value.ty))

    def evaluate(self, expr: ir.Expr, values: Values) -> ir.Expr:
        """One of the kernel's expressions, with `values` for its variables."""
        return self._lower(self._without_sizes(substitute(expr, {**self._tile, **values})))

    def prepare(self, expressions: Iterable[ir.Expr], values: Values) -> None:
        """Do here the arithmetic with sizes that needs only `values`, and not where it is used."""
        known = {**self._tile, **values}
        for expr in filter(sizes_in, expressions):
            for node in nodes_in(expr, WITH_SIZES):
                if (own := sizes_in(node)) and variables_in(node) <= {*known, *own}:
                    self._without_sizes(substitute(node, known))

    def lower_operation(self, expr: ir.Expr) -> ir.Expr:
        """One operation, on operands that have been evaluated already."""
        if isinstance(expr, tirx.Min | tirx.Max) and dtype_of(expr) == "float32":
            name = "MIN_OR_NAN" if isinstance(expr, tirx.Min) else "MAX_OR_NAN"
            return tirx.call_pure_extern("float32", name, self.let(expr.a), self.let(expr.b))
        if isinstance(expr, tirx.Min | tirx.Max) and dtype_of(expr) == "bool":
            return (tirx.And if isinstance(expr, tirx.Min) else tirx.Or)(expr.a, expr.b)
        return expr

    def choose(self, condition: ir.Expr, yes: ir.Expr, no: ir.Expr) -> ir.Expr:
        if is_about_indices(condition):
            condition = self.simplify(condition)
            if isinstance(condition, tirx.IntImm):
                return yes if condition.value else no
            condition = self._once(condition, "holds")  # The lanes of a vector often share it.
        return tirx.call_pure_extern(dtype_of(yes), "CHOOSE", condition, yes, no)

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
                indices = [self._analyzer.simplify(index) for index in node.indices]
                if node.source not in self._memory:
                    return node
                return self._load(self._memory[node.source], list(map(self._lower_index, indices)))
            if isinstance(node, tirx.Select):
                condition = mutator.mutate(node.condition)
                if isinstance(condition, tirx.IntImm):
                    return mutator.mutate(node.true_value if condition.value else node.false_value)
                yes, no = mutator.mutate(node.true_value), mutator.mutate(node.false_value)
                return self.choose(condition, yes, no)
            if isinstance(node, (*_COMPARISONS, tirx.And, tirx.Or)) and is_about_indices(node):
                return self._analyzer.simplify(node)
            if isinstance(node, tirx.Cast):
                dtype = "float32" if dtype_of(node) == "float16" else dtype_of(node)
                return cast(mutator.mutate(node.value), dtype)
            if isinstance(node, tirx.FloatImm):
                return _exact_float(node.value)
            node = mutator.default_mutate(node)
            if isinstance(node, ir.Call):
                return self._once(self._call(node))
            if isinstance(node, _FLOORED) and tvm_ffi.dtype(dtype_of(node)).bits < 32:
                # TVM spells these with a `select`, which is ambiguous for operands that C widens.
                wide = type(node)(cast(node.a, "int32"), cast(node.b, "int32"))
                return cast(wide, dtype_of(node))
            if isinstance(node, _WRAPPING) and tvm_ffi.dtype(dtype_of(node)).bits < 32:
                return self._once(node)  # C would carry on in int, and so not wrap.
            return self.lower_operation(node)

        kinds = (ir.TensorLoad, ir.Call, tirx.Select, tirx.Cast, tirx.FloatImm, tirx.Min, tirx.Max)
        logic = (tirx.And, tirx.Or, *_COMPARISONS)
        return tvm_ffi.structural_mutate(expr, [((*kinds, *logic, *_WRAPPING, *_FLOORED), visit)])

    def _lower_index(self, index: ir.Expr) -> ir.Expr:
        return index if is_about_indices(index) else self._lower(index)

    def _call(self, call: ir.Call) -> ir.Expr:
        name = call.op.name.rpartition(".")[2]
        if (
            name == "pow"
            and isinstance(call.args[1], tirx.FloatImm)
            and call.args[1].value in (2, 3)
        ):
            base = self.let(call.args[0])
            return base * base if call.args[1].value == 2 else base * base * base
        if name == "reinterpret" and dtype_of(call) == "float32":
            return tirx.call_pure_extern("float32", "as_float", *call.args)
        if name in _BUILT_IN:
            return tirx.call_pure_extern(dtype_of(call), name, *call.args)
        return call

    def _load(self, memory: _Memory, indices: list[ir.Expr]) -> ir.Expr:
        """Half-precision values and a texture's codes come back as float32."""
        if memory.is_texture:
            strip, row, lane = indices
            strip = memory.offset + self._clamp(strip, memory.size // LANES**2)
            strip = self._once(strip, "strip")
            x = self._once(strip & PAGE_WIDTH_TEXELS - 1, "across")
            y = self._once((strip >> PAGE_WIDTH_TEXELS.bit_length() - 1) * LANES, "down") + row
            lanes = tirx.Ramp(0, 1, LANES)
            texel = tirx.call_intrin(
                QUAD, "tirx.texture2d_load", memory.pointer, x, y, 0, _TEXEL_BITS, lanes
            )
            if memory.dtype == "uint8":
                texel = tirx.call_pure_extern(QUAD, "rint", texel * tirx.Broadcast(255.0, LANES))
            return lane_of(self._once(texel, "texel"), lane.value)
        if (vector := self._vector_of(indices[0])) is None:
            value = self._once(memory.read(self._clamp(indices[0], memory.size), is_vector=False))
        else:
            at = self._clamp(vector[0], ceil_div(memory.size, LANES))
            value = lane_of(self._once(memory.read(at, is_vector=True), "quad"), vector[1])
        return tirx.NE(value, tirx.const(0, "uint8")) if memory.dtype == "bool" else value


def _exact_float(value: float) -> ir.Expr:
    """TVM prints seven digits, and a float32 can need nine."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not np.isfinite(single) or np.float32(f"{single:e}") == single:
        return tirx.const(float(single), "float32")
    return tirx.call_pure_extern("float32", "as_float", as_index(int(single.view(np.int32))))
