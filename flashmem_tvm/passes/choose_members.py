"""Read only the members of a stack of weights that a run's indices choose."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir, relax

from flashmem_tvm.encodings.precision import Precision
from flashmem_tvm.encodings.stacks import StackEncoder
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.calls import RESHAPES, live_shape, operator_of, tensor_dtype, tensor_type
from flashmem_tvm.ir.choices import MOST_LANES, Chosen
from flashmem_tvm.ir.encodings import Stack
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.graph import CHOOSE
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.size_vars import as_dimensions
from flashmem_tvm.ir.sizes import Extent, Shape, bound, product
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.package.program import MOST_MEMBERS
from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.picks import Factor, Picks, of_kind, reordered, reshaped, sizes_of

op = relax.op
# A smaller member is not worth a read of its own, nor the wait for the indices.
_LEAST_MEMBER_ELEMENTS = 4096
# Up to this many products, each reads its member by itself.
_MOST_VECTOR_PAIRS = 16
_UNPACKED_COLUMNS = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice(Weight):
    """The first argument of a call to `CHOOSE`. `choices` follows, and then `x` for a product."""

    stack: Stack
    kernel: Chosen
    sizes: Mapping[str, Extent]


def ChooseMembers(weights: Weights, precision: Precision, storage: Storage) -> tvm.transform.Pass:
    """Takes a module whose gathers are guarded. A stack is a weight with three axes or more.

    A product with gathered members reads them where they lie. For any other use they are unpacked,
    unless there can be as many indices as members.
    """

    @tvm.transform.module_pass(opt_level=0, name="flashmem.ChooseMembers")
    def choose(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        if not any(_gathered(body, value) for _, value in body):
            return module
        encoder = StackEncoder(precision)
        module = _Chooser(Body(module, weights), encoder, storage).multiply()
        return _Chooser(Body(module, weights), encoder, storage).unpack()

    return choose


def _gathered(body: Body, value: ir.Expr) -> Picks | None:
    if operator_of(value) != "take" or value.attrs.mode != "fast":
        return None
    stack, indices = body.weight(value.args[0]), value.args[1]
    if stack is None or len(stack.shape) < 3 or (value.attrs.axis or 0) % len(stack.shape):
        return None
    fits = 1 < stack.shape[0] <= MOST_MEMBERS and tensor_dtype(value) in (
        "float32",
        "int8",
        "uint8",
    )
    is_worth = math.prod(stack.shape[1:]) >= _LEAST_MEMBER_ELEMENTS and body.weight(indices) is None
    return Picks.of(stack, indices) if fits and is_worth else None


class _Chooser:
    def __init__(self, body: Body, encoder: StackEncoder, storage: Storage) -> None:
        self._body, self._encoder, self._storage = body, encoder, storage
        self._picks: dict[ir.Expr, Picks] = {}
        self._choices: dict[tuple[ir.Expr, int], ir.Expr] = {}

    def multiply(self) -> tvm.IRModule:
        body = self._body
        for variable, value in body:
            is_product = operator_of(value) == "matmul" and tensor_dtype(value) == "float32"
            if is_product and (y := self._matmul(*value.args)) is not None:
                body.replace(variable, reshaped(body, y, live_shape(value)))
                continue
            body.keep(variable, value)
            if picks := _gathered(body, value) or self._followed(value):
                self._picks[body.current(variable)] = picks
        return body.finish()

    def unpack(self) -> tvm.IRModule:
        body = self._body
        for variable, value in body:
            picks = _gathered(body, value)
            if picks and bound(product(live_shape(picks.indices))) < picks.stack.shape[0]:
                y = reshaped(body, self._unpacked(picks), live_shape(value))
                body.keep(variable, op.astype(y, tensor_dtype(value)))
            else:
                body.keep(variable, value)
        return body.finish()

    def _followed(self, value: ir.Expr) -> Picks | None:
        operator = operator_of(value)
        if not operator or not value.args or (picks := self._picks.get(value.args[0])) is None:
            return None
        if operator == "permute_dims":
            order = value.attrs.axes or range(len(picks.axes))[::-1]
            return picks.permuted(self._body, list(map(int, order)))
        if operator == "astype":
            return picks if tensor_dtype(value) == "float32" else None
        return picks.reshaped(live_shape(value)) if operator in RESHAPES else None

    def _matmul(self, left: ir.Expr, right: ir.Expr) -> ir.Expr | None:
        """Its elements in their order, if an operand is a matrix of each chosen member."""
        body = self._body

        def as_matrices(x: ir.Expr, is_turned: bool) -> ir.Expr:
            if len(shape := live_shape(x)) == 1:
                return reshaped(body, x, (1, *shape))
            return body.emit(op.permute_dims(x, _turn(len(shape)))) if is_turned else x

        if tensor_dtype(left) != "float32":
            return None
        if (picks := self._picks.get(right)) and _is_matrix(picks):
            return self._product(as_matrices(left, False), picks)
        picks = self._picks.get(left)
        if picks and len(picks.axes) > 1 and tensor_dtype(right) == "float32":
            picks = picks.permuted(body, _turn(len(picks.axes)))
            if _is_matrix(picks):
                return as_matrices(self._product(as_matrices(right, True), picks), True)
        return None

    def _product(self, x: ir.Expr, picks: Picks) -> ir.Expr:
        """Each row of `x` makes a pair with each index that it meets."""
        body, (*front, count, depth) = self._body, live_shape(x)
        *batch, _, across = picks.axes
        chosen, own = of_kind(across, True), of_kind(across, False)
        width, pickers = bound(product(sizes_of(own))), product(sizes_of(chosen))
        theirs = [product(sizes_of(axis)) for axis in batch]
        shape = _broadcast((*front, count, 1), (*theirs, 1, pickers))
        indices, pairs = picks.indices, product(shape)
        if pairs != product(live_shape(indices)):
            indices = self._spread(indices, (*theirs, 1, pickers), shape)
        x = reshaped(
            body, self._spread(x, (*front, count, 1, depth), (*shape, depth)), (pairs, depth)
        )

        def move(member: np.ndarray) -> np.ndarray:
            return picks.move(member).reshape(-1, width).T

        stack = self._encoder.encode(picks.stack, move, width, bound(depth))
        matrix = stack.members[0]
        if missing := matrix.columns - bound(depth):
            x = body.emit(op.nn.pad(x, [0, 0, 0, missing]))
        kernel = declared.Product(matrix.encoding, self._storage, matrix.columns, matrix.rows)
        is_few = bound(pairs) <= _MOST_VECTOR_PAIRS
        inner = declared.VectorProduct(kernel) if is_few else kernel
        y = self._choose(picks, stack, inner, indices, (matrix.rows, width), x)
        rows = Factor(True, product(shape[:-1]))
        y = reordered(body, y, [rows, *chosen, *own], [rows, *across])
        return reshaped(body, y, (*shape[:-1], pickers * width))

    def _unpacked(self, picks: Picks) -> ir.Expr:
        width = math.prod(picks.stack.shape[1:])
        rows = ceil_div(width, _UNPACKED_COLUMNS)

        def move(member: np.ndarray) -> np.ndarray:
            return np.pad(member.ravel(), (0, -width % _UNPACKED_COLUMNS), "edge").reshape(rows, -1)

        stack = self._encoder.encode(picks.stack, move, rows, _UNPACKED_COLUMNS)
        kernel = declared.Unpack(stack.members[0].encoding, _UNPACKED_COLUMNS)
        widths = stack.rows * _UNPACKED_COLUMNS, width
        return self._choose(picks, stack, kernel, picks.indices, widths)

    def _choose(
        self,
        picks: Picks,
        stack: Stack,
        inner: declared.Product | declared.VectorProduct | declared.Unpack,
        indices: ir.Expr,
        widths: tuple[int, int],
        *operands: ir.Expr,
    ) -> ir.Expr:
        """A row for each index. `widths` are that of a row as it is written, and as it is kept."""
        body, members, pairs = self._body, len(stack.members), product(live_shape(indices))
        kernel = Chosen(inner, self._storage, members, min(bound(pairs), members, MOST_LANES))
        sizes = {"pairs": pairs, "x_stride": stack.members[0].columns, "y_stride": widths[0]}
        sizes["tokens"] = product(live_shape(picks.indices)[:-1])
        weight = picks.stack
        choice = Choice(
            weight.name, (1,), "uint8", weight.read, stack=stack, kernel=kernel, sizes=sizes
        )
        arguments = body.add_weight(choice), self._wrapped(indices, members), *operands
        kind = relax.TupleType([tensor_type((pairs, widths[0]), "float32")])
        whole = body.emit(relax.call_pure_packed(CHOOSE, *arguments, ty_args=kind))
        y = body.emit(ir.TupleGetItem(whole, 0))
        return y if widths[0] == widths[1] else body.emit(op.strided_slice(y, [1], [0], widths[1:]))

    def _wrapped(self, indices: ir.Expr, members: int) -> ir.Expr:
        """Every index names a member, even in a run that its guard will fail."""
        if (indices, members) not in self._choices:
            emit = self._body.emit
            whole = emit(
                op.floor_mod(emit(op.astype(indices, "int64")), relax.const(members, "int64"))
            )
            self._choices[indices, members] = emit(op.astype(whole, "int32"))
        return self._choices[indices, members]

    def _spread(self, x: ir.Expr, own: Shape, shape: Shape) -> ir.Expr:
        x = reshaped(self._body, x, own)
        if product(own) == product(shape):
            return x
        return self._body.emit(op.broadcast_to(x, as_dimensions(shape)))


def _is_matrix(picks: Picks) -> bool:
    """Whether only the last two axes go over a member, and the sum over no index."""
    if len(picks.axes) < 2:
        return False
    *batch, summed, _ = picks.axes
    return not of_kind(summed, True) and not any(of_kind(axis, False) for axis in batch)


def _turn(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _broadcast(*shapes: Sequence[Extent]) -> Shape:
    rank = max(map(len, shapes))
    padded = ((*[1] * (rank - len(shape)), *shape) for shape in shapes)
    return tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))
