"""Store weights at their precision, cut into tiles that fit a page, with one launch a tile."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir, tirx

from flashmem_tvm.encodings.losses import KEPT_FOR_VOCABULARY, note_wider, survives_half
from flashmem_tvm.encodings.precision import Precision
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.calls import tensor_dtype, tensor_shape
from flashmem_tvm.ir.expr import (
    Axis,
    ceil_div,
    load,
    map_loads,
    new_buffer,
    round_up,
    substitute,
)
from flashmem_tvm.ir.kernel import LANES, Kernel, samples
from flashmem_tvm.ir.operands import BITS, Codes, Operand, row_step_of
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body, KernelCall, Weights
from flashmem_tvm.passes.precision import Columns, Floats, Quantiser, Rounder
from flashmem_tvm.passes.read_rows import VOCABULARIES

# Where a weight has to be cut, columns are cut in whole work groups.
_COLUMN_STEP = 64
# Smaller weights gain nothing from half precision: these are biases and the scales of norms.
_MIN_HALVED_ELEMENTS = 1 << 16
# A launch with fewer results than this leaves a large GPU idle.
_MIN_RESULTS = 1 << 16
_TYPICAL_ROWS = 128
# What a launch costs in multiplications on such a GPU, and a pass over partial sums in rows.
_LAUNCH_PRODUCTS = 40_000_000
_PASS_ROWS = 64
_NOT_MULTIPLIED = "only the weights of matmuls, dense convolutions and tables are quantised"
_BEYOND_HALF = "the values are too large or too small for float16"

Shape = tuple[int, int, int]


def CutWeights(
    weights: Weights, precision: Precision, page_bytes: int, for_any_shape: bool = False
) -> tvm.transform.Pass:
    """Takes a fused module. All tiles of a weight have one shape, and so share one kernel.

    With `for_any_shape` the cuts ignore the activations' sizes, so that entries can share pages.
    """

    @tvm.transform.module_pass(opt_level=0, name="flashmem.CutWeights")
    def cut_weights(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        cutter = _Cutter(body, precision, page_bytes, for_any_shape)
        for variable, value in body:
            call = body.kernel_call(value)
            body.replace(variable, body.emit(value) if call is None else cutter.emit(call))
        for (bits, reason), wider in cutter.wider.items():
            note_wider((weight.name for weight in wider), precision, bits, reason)
        return body.finish()

    return cut_weights


@dataclass(frozen=True)
class _Cut:
    """A weight as a grid of tiles. Each tile is its values, then any scales and zeros."""

    shape: Shape
    counts: Shape
    storage: Quantiser | Floats
    tiles: dict[Shape, list[ir.Var]]


class _Cutter:
    def __init__(
        self, body: Body, precision: Precision, page_bytes: int, for_any_shape: bool
    ) -> None:
        self._for_any_shape = for_any_shape
        self._body, self._precision, self._page_bytes = body, precision, page_bytes
        self._vocabularies = {(1, int(k), int(n)) for k, n in body.attributes.get(VOCABULARIES, ())}
        self._cuts: dict[ir.Expr, _Cut] = {}
        self._whole: dict[ir.Expr, ir.Expr] = {}
        # Tiles are packed in order, so each weight is computed once and one is held at a time.
        self._rounder = Rounder()
        # The weights that get more bits than were asked for, by those bits and the reason.
        self.wider: dict[tuple[int, str], list[Weight]] = defaultdict(list)

    def emit(self, call: KernelCall) -> ir.Var:
        kernel, operands, position = call.kernel, list(call.inputs), call.kernel.tiled_input
        for at, operand in enumerate(operands):
            if at != position and self._body.weight(operand) is not None:
                operands[at] = self._stored_whole(operand)
                kernel = kernel.with_input_type(at, tensor_dtype(operands[at]))
        name = call.function.name_hint.rstrip("0123456789")
        if position is None:
            return self._body.emit_launch(self._body.add_kernel(kernel, f"{name}_"), operands)
        if operands[position] not in self._cuts:
            rows = [
                m for (m,) in samples([_TYPICAL_ROWS if self._for_any_shape else kernel.m.size])
            ]
            self._cuts[operands[position]] = self._cut(operands[position], rows)
        cut = self._cuts[operands[position]]
        function = self._body.add_kernel(_tile_kernel(kernel, position, cut), f"{name}_")
        result = None
        for place, (operands[position], *scales) in cut.tiles.items():
            numbers = [at for at, count in zip(place, cut.counts, strict=True) if count > 1]
            result = self._body.emit_launch(function, operands + scales, numbers, result)
        return result

    def _stored_whole(self, operand: ir.Expr) -> ir.Expr:
        if operand not in self._whole:
            weight = self._body.weight(operand)
            assert weight is not None
            dtype, is_large = weight.dtype, math.prod(weight.shape) >= _MIN_HALVED_ELEMENTS
            if is_large and "float" in dtype and self._precision is not Precision.SOURCE:
                # A mask's huge negative values stay as they are.
                if dtype == "float32" and survives_half(weight.read()):
                    dtype = "float16"
                if BITS[dtype] > self._precision.bits:
                    reason = _BEYOND_HALF if dtype == "float32" else _NOT_MULTIPLIED
                    self.wider[BITS[dtype], reason].append(weight)
            unit = "uint16" if dtype == "bfloat16" else dtype
            stored = Weight(
                weight.name, weight.shape, unit, lambda: weight.read().astype(dtype).view(unit)
            )
            self._whole[operand] = self._body.add_weight(stored)
        return self._whole[operand]

    def _cut(self, operand: ir.Expr, result_rows: Sequence[int]) -> _Cut:
        weight = self._body.weight(operand)
        assert weight is not None
        is_vocabulary = weight.shape in self._vocabularies
        precision = self._precision.for_vocabulary if is_vocabulary else self._precision
        storage = self._rounder.storage(weight, precision)
        batches, rows, columns = weight.shape
        if isinstance(storage, Floats):
            dtype, row_step = storage.dtype, row_step_of(storage.dtype)
        else:
            dtype = f"uint{storage.bits}"
            row_step = math.lcm(row_step_of(dtype), storage.group if storage.group < rows else 1)
        if precision is not self._precision and BITS[dtype] > self._precision.bits:
            self.wider[BITS[dtype], KEPT_FOR_VOCABULARY].append(weight)
        capacity = self._page_bytes * 8 // BITS[dtype]
        shape = _best_tile_shape((batches, rows, columns), row_step, capacity, result_rows)
        b, k, n = (ceil_div(whole, part) for whole, part in zip(weight.shape, shape, strict=True))

        def parts(place: Shape) -> Iterator[Weight]:
            tile = functools.partial(_tile, weight, shape, place)
            if isinstance(storage, Floats):
                yield tile(storage.values, dtype, 1)
                return
            yield tile(storage.codes, dtype, 1)
            for part in (storage.scale, storage.zero):
                if callable(part):
                    scales = tile(part, storage.scale_dtype, storage.group)
                    yield scales.rearranged((math.prod(scales.shape),), np.ravel)

        # The tiles of one block of columns follow each other, to finish its sums.
        grid = itertools.product(range(b), range(n), range(k))
        places = [(batch, row, column) for batch, column, row in grid]
        tiles = {place: list(map(self._body.add_weight, parts(place))) for place in places}
        return _Cut(shape, (b, k, n), storage, tiles)


def _best_tile_shape(
    whole: Shape, row_step: int, capacity: int, result_rows: Sequence[int]
) -> Shape:
    """Of the shapes that suit each sample of the rows, the one that is least slow at its worst."""

    def cost(shape: Shape, rows: int) -> float:
        launches, (b, k, n) = math.prod(map(ceil_div, whole, shape)), shape
        products = (k + _PASS_ROWS) * math.hypot(b * rows * n, _MIN_RESULTS)
        return launches * (_LAUNCH_PRODUCTS + products)

    shapes = [_tile_shape(whole, row_step, capacity, rows) for rows in result_rows]
    least = {rows: min(cost(each, rows) for each in shapes) for rows in result_rows}
    return min(shapes, key=lambda each: max(cost(each, rows) / least[rows] for rows in least))


def _tile_shape(whole: Shape, row_step: int, capacity: int, result_rows: int) -> Shape:
    """Cutting the rows costs a pass over partial sums, so it waits until columns get too few."""

    def even(size: int, most: int, step: int) -> int:
        return round_up(ceil_div(size, ceil_div(size, most // step * step)), step)

    batches, rows, columns = whole[0], round_up(whole[1], row_step), round_up(whole[2], LANES)
    if rows * columns <= capacity:
        return even(batches, capacity // (rows * columns), 1), rows, columns
    for row_tiles in itertools.count(1):
        tile_rows = round_up(ceil_div(rows, row_tiles), row_step)
        most = capacity // tile_rows
        if most >= columns:
            return 1, tile_rows, columns
        is_last = tile_rows == row_step
        if most >= _COLUMN_STEP or (is_last and most >= LANES):
            tile_columns = even(columns, most, _COLUMN_STEP if most >= _COLUMN_STEP else LANES)
            if (
                is_last
                or 2 * tile_columns >= tile_rows
                or result_rows * tile_columns >= _MIN_RESULTS
            ):
                return 1, tile_rows, tile_columns
        if is_last:
            break
    raise Error(f"a page is too small for {row_step} rows of a weight; use a larger page size")


def _tile(
    weight: Weight, shape: Shape, place: Shape, source: Columns, dtype: str, group: int
) -> Weight:
    """One tile of `source`, which has a row for each `group` of the weight's, padded with zeros."""
    b, k, n = (slice(at * size, (at + 1) * size) for at, size in zip(place, shape, strict=True))
    has_one_group = 1 < group >= weight.shape[1]
    k = slice(0, 1) if has_one_group else slice(k.start // group, ceil_div(k.stop, group))
    sizes = (shape[0], k.stop - k.start, shape[2])

    def read() -> np.ndarray:
        part = source(b, n)[:, k]
        padded = np.zeros(sizes, "uint8" if BITS[dtype] < 8 else dtype)
        padded[tuple(map(slice, part.shape))] = part
        return padded

    return Weight(weight.name, sizes, dtype, read)


def _tile_kernel(kernel: Kernel, position: int, cut: _Cut) -> Kernel:
    """`kernel` over one tile, whose place in the grid is an argument."""
    (reduction,), whole = kernel.reductions, kernel.inputs[position]
    old = (kernel.b, reduction.k, kernel.n)
    # An axis that is not cut keeps its extent, although the tile may be padded beyond it.
    b, k, n = new = [
        Axis.new(axis.var.name, size if count > 1 else axis.size)
        for axis, size, count in zip(old, cut.shape, cut.counts, strict=True)
    ]
    numbers = [Axis.new(f"tile_{a.var.name}", c) for a, c in zip(old, cut.counts, strict=True)]
    places = {
        was.var: number.var * axis.extent + axis.var if number.extent > 1 else axis.var
        for was, axis, number in zip(old, new, numbers, strict=True)
    }
    b_inside, k_inside, n_inside = (
        [places[was.var] < was.extent] if number.extent * axis.extent > was.extent else []
        for was, axis, number in zip(old, new, numbers, strict=True)
    )
    buffers, operand = _tile_operand(cut, position, len(kernel.inputs))
    right = load(operand.elements, [axis.var for axis in new])
    kernel = kernel.map_expressions(lambda expr: substitute(expr, places))
    product = map_loads(
        kernel.reductions[0].value, lambda at: right if at.source.same_as(whole) else at
    )
    zero = tirx.const(0, "float32")
    if k_inside:
        product = tirx.Mul(tirx.Select(k_inside[0], product.a, zero), product.b)
    value, k_tile = kernel.value, numbers[1]
    if k_tile.extent > 1:
        # Until the last tile, the output holds the sums so far.
        so_far = tirx.Select(k_tile.var > 0, load(kernel.output, [kernel.index]), zero)
        total = reduction.result + so_far
        finished = substitute(value, {reduction.result: total})
        value = tirx.Select(k_tile.var < k_tile.extent - 1, total, finished)
    inside = b_inside + n_inside
    inputs = [*kernel.inputs, *buffers[1:]]
    inputs[position] = buffers[0]
    return dataclasses.replace(
        kernel,
        inputs=tuple(inputs),
        b=b,
        n=n,
        reductions=(dataclasses.replace(reduction, k=k, value=product),),
        value=value,
        predicate=tirx.all(*inside) if inside else None,
        tile_axes=tuple(number for number in numbers if number.extent > 1),
        operands=(*kernel.operands, operand),
    )


def _tile_operand(cut: _Cut, position: int, count: int) -> tuple[list[ir.Var], Operand]:
    """A tile's buffers. The first goes at `position`, and the rest follow `count` inputs."""
    parameters = next(iter(cut.tiles.values()))
    buffers = [
        new_buffer(name, tensor_shape(each), tensor_dtype(each))
        for name, each in zip(("w", "scale", "zero"), parameters, strict=False)
    ]
    codes, storage = None, cut.storage
    if isinstance(storage, Quantiser):
        zeros, zero = (count + 1, 0.0) if callable(storage.zero) else (None, storage.zero)
        codes = Codes(storage.bits, storage.group, count, zeros, zero)
    return buffers, Operand(new_buffer("tile", cut.shape, "float32"), position, codes)
