"""Index arithmetic in a scheduled kernel: variables whose ranges are known, and sizes.

A product with a size, or a division by one, becomes a variable of its own. What is left has
constant coefficients, so alignment and ranges are proved as they are in a kernel of fixed sizes.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import as_index, cast, dtype_of, variables_in
from flashmem_tvm.ir.indices import Indices
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.size_vars import read_size, sizes_in
from flashmem_tvm.ir.sizes import Extent, NotFixed, Size, bound

COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
WITH_SIZES = (tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
_LARGEST = (1 << 31) - 1
# A divisor's reciprocal has this many bits after the point, so that it fits an int argument.
_RECIPROCAL_BITS = 30


class Indexing:
    """Writes variables into the function of the current `IRBuilder`."""

    def __init__(self) -> None:
        self._analyzer = sym.Analyzer()
        self._known: ChainMap[tvm_ffi.StructuralKey, ir.Var] = ChainMap()
        self._live: dict[ir.Var, Extent] = {}  # what each variable is less than, in every run

    def simplify(self, index: ir.Expr) -> ir.Expr:
        return self._analyzer.simplify(self._without_sizes(index))

    def clamped(self, name: str, value: ir.Expr, extent: Extent) -> ir.Expr:
        """A variable that holds `value`, or the nearest number in [0, extent), or else 0."""
        value, extent = self.simplify(as_index(value)), sizes.maximum(extent, 1)
        known = self._live.get(value, self._bounds(value)[1] + 1)
        if isinstance(extent, Size) and not sizes.is_at_most(known, extent):
            value = tirx.min(value, self._argument(extent - 1))
        value = self._clamp(value, bound(extent))
        most = self._bounds(value)[1]
        if min(most + 1, bound(extent)) == 1:
            return as_index(0)
        if isinstance(value, tirx.IntImm | ir.Var):
            return value
        return self._ranged(name, value, extent if most + 1 >= bound(extent) else most + 1)

    def index(self, name: str, value: ir.Expr) -> ir.Expr:
        """A variable that holds `value`, which is not negative."""
        return self.clamped(name, value, self._bounds(self.simplify(value))[1] + 1)

    def digits(self, number: ir.Expr, extents: Sequence[Extent]) -> list[ir.Expr]:
        """The row-major place of `number`, which is 0 or less than the product of `extents`."""
        *outer, extent = extents = [sizes.maximum(each, 1) for each in extents]
        total = sizes.product(extents)
        if isinstance(total, Size) or self._bounds(number)[1] >= total:
            number = self._ranged("number", number, total) if total != 1 else as_index(0)
        if not isinstance(total, Size):
            strides = [sizes.product(extents[at + 1 :]) for at in range(len(extents))]
            inner = zip(strides[1:], extents[1:], strict=True)
            return [number // strides[0], *(number // stride % size for stride, size in inner)]
        if all(each == 1 for each in outer):
            return [*map(as_index, [0] * len(outer)), number]
        whole, rest = (self.simplify(each(number, as_index(extent))) for each in _SPLIT)
        return [*self.digits(whole, outer), rest]

    def with_plain_divisions(self, body: tirx.Stmt, multiplies: bool) -> tirx.Stmt:
        """The finished body, where a division needs no correction if an index's sign is known.

        With `multiplies`, a small index is multiplied by a reciprocal. A driver would take the
        upper half of a long product, which costs a phone a dozen instructions.
        """

        def truncated(node: ir.Expr) -> ir.Expr:
            by = int(node.b.value) if isinstance(node.b, tirx.IntImm) else 0
            if by <= 0 or by.bit_count() == 1 or dtype_of(node) != "int32":
                return node
            low, high = self._bounds(node.a)
            whole = max(-(low // by), 0)  # Adding this many divisors makes it positive.
            if high + whole * by >= _LARGEST:
                return node
            if multiplies and (found := _reciprocal(by, high + whole * by)):
                quotient = ((node.a + whole * by) * found[0] >> found[1]) - whole
                return node.a - quotient * by if isinstance(node, tirx.FloorMod) else quotient
            if isinstance(node, tirx.FloorMod):
                return tirx.Mod(node.a + whole * by, node.b)
            return tirx.Div(node.a + whole * by, node.b) - whole

        return tvm_ffi.structural_map(body, ((tirx.FloorDiv, tirx.FloorMod), truncated))

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _once(self, value: ir.Expr, name: str = "v") -> ir.Var:
        """A variable for a value that cannot change, shared by all who ask within its scope."""
        key = tvm_ffi.StructuralKey(value)
        if key not in self._known:
            self._known[key] = T.bind(value, var=ir.Var(name, value.ty))
        return self._known[key]

    def _ranged(self, name: str, value: ir.Expr, extent: Extent) -> ir.Var:
        """A variable for a value that the caller knows to lie in [0, extent)."""
        variable = self._once(value, name)
        self._live.setdefault(variable, extent)
        self._declare(variable, 0, bound(extent) - 1)
        return variable

    def _declare(self, variable: ir.Var, low: int, high: int) -> None:
        is_new = not self._analyzer.const_int_bound_is_bound(variable)
        if is_new and max(-low, high, high - low) < _LARGEST:
            self._analyzer.bind(variable, ir.Range(low, high + 1))

    def _bounds(self, index: ir.Expr) -> tuple[int, int]:
        found = self._analyzer.const_int_bound(index)
        return found.min_value, found.max_value

    def _clamp(self, index: ir.Expr, extent: int) -> ir.Expr:
        low, high = self._bounds(index)
        # A loaded index, such as a padding lane's, can be so large that its offset wraps around.
        may_wrap = high >= max(extent, 1 << 31)
        index = index if low >= 0 and not may_wrap else tirx.Max(index, as_index(0))
        return index if high < extent else tirx.min(index, extent - 1)

    def _without_sizes(self, expr: ir.Expr) -> ir.Expr:
        """With a variable for each product with a size and each division by one."""
        if not (found := sizes_in(expr)):
            return expr
        for variable, size in found.items():
            self._declare(variable, *sizes.bounds(size))
        return tvm_ffi.structural_map(expr, (WITH_SIZES, self._operation))

    def _operation(self, node: ir.Expr) -> ir.Expr:
        is_index = dtype_of(node) == "int32" and is_about_indices(node)
        if isinstance(node, tirx.Mul):
            for value, factor in ((node.a, node.b), (node.b, node.a)):
                if is_index and not isinstance(value, tirx.IntImm) and (size := _as_size(factor)):
                    return self._product(value, *size)
            return node
        if (size := _as_size(node.b)) is None or sizes.bounds(size[1])[0] < 0 or size[0] < 0:
            return node
        # Only an empty tensor has a divisor of 0, and its elements are discarded.
        content, divisor = size[0], sizes.maximum(size[1], 1)
        if not is_index or self._bounds(value := self._analyzer.simplify(node.a))[0] < 0:
            return type(node)(node.a, cast(self._argument(divisor * content), dtype_of(node)))
        lanes = math.gcd(content, LANES)  # so that the lanes of a vector share one division
        vector, lane = (self._analyzer.simplify(each(value, lanes)) for each in _SPLIT)
        divisor *= content // lanes
        quotient = self._quotient(vector, divisor)
        if isinstance(node, tirx.FloorDiv | tirx.Div):
            return quotient
        rest = vector - quotient * self._argument(divisor)
        return self._ranged("rest", rest, divisor) * lanes + lane

    def _argument(self, size: Extent) -> ir.Expr:
        return self._without_sizes(as_index(size))

    def _product(self, value: ir.Expr, content: int, size: Size) -> ir.Expr:
        product = self._analyzer.simplify(value) * self._argument(size)
        if isinstance(product, tirx.IntImm | ir.Var):
            return product * content
        variable = self._once(product, "scaled")
        self._declare(variable, *self._bounds(product))
        return variable * content

    def _quotient(self, value: ir.Expr, divisor: Extent) -> ir.Expr:
        """`value` is not negative. Where it is exact, this multiplies by a reciprocal."""
        most = self._bounds(value)[1]
        extent: Extent = most // sizes.bounds(divisor)[0] + 1
        indices = Indices({v: self._live[v] for v in variables_in(value) if v in self._live})
        if (ends := sizes.ends(indices.read(value))) is not None:
            extent = sizes.minimum(ends[1] // divisor + 1, extent)
        if bound(extent) <= 1:
            return as_index(0)
        if most * bound(divisor) >> _RECIPROCAL_BITS:
            quotient = tirx.truncdiv(cast(value, "uint32"), cast(self._argument(divisor), "uint32"))
            return self._ranged("quotient", cast(quotient, "int32"), extent)
        reciprocal = self._argument(((1 << _RECIPROCAL_BITS) - 1) // divisor + 1)
        scaled = value * (1 << 32 - _RECIPROCAL_BITS)
        return self._ranged("quotient", Intrinsic.HIGH_PRODUCT("int32", scaled, reciprocal), extent)


_SPLIT = (tirx.floordiv, tirx.floormod)


def _reciprocal(divisor: int, most: int) -> tuple[int, int] | None:
    """A factor and a shift that divide exactly up to `most`, if their product fits an int."""
    for shift in range(31):
        factor = -(-(1 << shift) // divisor)
        if most * factor > _LARGEST:
            break
        if most * (factor * divisor - (1 << shift)) < 1 << shift:
            return factor, shift
    return None


def is_about_indices(expr: ir.Expr) -> bool:
    """Whether `expr` is integer arithmetic on indices alone, which is safe to simplify."""
    stop = tvm_ffi.structural.VisitInterrupt
    kinds = (ir.TensorLoad, ir.Call, tirx.Cast, tirx.FloatImm, tirx.Shuffle, tirx.Select)
    callbacks = [
        (kinds, lambda _: stop()),
        (ir.Var, lambda variable: None if dtype_of(variable) == "int32" else stop()),
    ]
    return tvm_ffi.structural_walk(expr, callbacks, order="pre") is None


def _as_size(expr: ir.Expr) -> tuple[int, Size] | None:
    """A constant and a size whose product `expr` is, if it depends on sizes alone."""
    try:
        size = read_size(expr)
    except NotFixed:
        return None
    if not isinstance(size, Size):
        return None
    factor = as_index(size)
    content = int(factor.b) if isinstance(factor, tirx.Mul) else 1
    return content, size // content  # type: ignore[return-value]
