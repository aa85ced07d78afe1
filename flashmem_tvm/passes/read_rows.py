"""Read embedding tables by row, and guard the gathers that stay on the device."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir, relax, te, tirx

from flashmem_tvm.encodings.losses import KEPT_FOR_VOCABULARY, note_wider
from flashmem_tvm.encodings.precision import Precision
from flashmem_tvm.ir.calls import (
    RESHAPES,
    live_shape,
    operator_of,
    tensor_dtype,
    tensor_shape,
    tensor_type,
)
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.graph import GIVEN, GUARDS
from flashmem_tvm.ir.size_vars import as_dimension, as_dimensions
from flashmem_tvm.ir.sizes import Extent, bound, is_fixed, product
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.precision import Floats, Quantiser, Rounder

READ_ROWS = "flashmem.read_rows"
# The [width, rows] of each table that has more rows than columns. A matmul's weight of that shape
# scores the table's tokens. Exporters may store a tied table twice, so only the shape can tell.
VOCABULARIES = "flashmem.vocabularies"
_MIN_TABLE_ELEMENTS = 4096
_ROWS_PER_BLOCK = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Weight):
    """A table as it is stored. `blocks` gives its rows a few at a time, since it may be huge."""

    blocks: Callable[[], Iterator[np.ndarray]]


def ReadRows(weights: Weights, precision: Precision) -> tvm.transform.Pass:
    """A gather from a table, at indices that are a model input, becomes a call to `READ_ROWS`.

    Any other gather at run-time indices gets a guard: one more output, which is not 0 when an index
    is out of range. The attribute `GUARDS` holds their messages.
    """

    @tvm.transform.module_pass(opt_level=0, name="flashmem.ReadRows")
    def read_rows(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        named = range(len(body.inputs) - body.state_count)
        given = [body.inputs[int(at)] for at in body.attributes.get(GIVEN, named)]
        origins = {each: each for each in given if tensor_dtype(each) in ("int32", "int64")}
        tables: dict[ir.Expr, tuple[ir.Var, Quantiser | Floats]] = {}
        guards: dict[ir.Var, str] = {}
        for variable, value in body:
            operator = operator_of(value)
            if operator == "take" and value.attrs.mode == "fast":
                data, indices = value.args
                if indices in origins and (weight := _table(body, value)) is not None:
                    if data not in tables:
                        tables[data] = _add_table(body, weight, precision)
                    rows = _emit_rows(body, *tables[data], origins[indices], weight)
                    rows = body.emit(relax.op.astype(rows, tensor_dtype(value)))
                    body.keep(variable, relax.op.reshape(rows, as_dimensions(live_shape(value))))
                    continue
            if operator == "gather_elements" or (operator == "take" and value.attrs.mode == "fast"):
                guards |= _guard(body, value)
            body.keep(variable, value)
            widens = operator == "astype" and tensor_dtype(value) == "int64"
            if (widens or operator in RESHAPES) and value.args[0] in origins:
                origins[body.current(variable)] = origins[value.args[0]]
        body.attributes[GUARDS] = [*body.attributes.get(GUARDS, ()), *guards.values()]
        return body.finish([*body.outputs(), *guards])

    return read_rows


def _table(body: Body, take: ir.Call) -> Weight | None:
    weight = body.weight(take.args[0])
    if weight is None or (take.attrs.axis or 0) % len(weight.shape):
        return None
    is_large = math.prod(weight.shape) >= _MIN_TABLE_ELEMENTS
    is_sparse = bound(product(live_shape(take.args[1]))) < weight.shape[0]
    return weight if is_large and is_sparse and tensor_dtype(take) == "float32" else None


def _add_table(
    body: Body, weight: Weight, precision: Precision
) -> tuple[ir.Var, Quantiser | Floats]:
    rows, width = weight.shape[0], math.prod(weight.shape[1:])
    asked = precision
    if rows > width:
        precision = precision.for_vocabulary
        body.attributes[VOCABULARIES] = [*body.attributes.get(VOCABULARIES, ()), [width, rows]]
    # Seen as a matmul's weight, so that a table tied to one is rounded alike.
    matrix = weight.rearranged((1, width, rows), lambda array: array.reshape(rows, -1).T[None])
    storage = Rounder().storage(matrix, precision)
    if isinstance(storage, Quantiser) and storage.bits > asked.bits:
        note_wider([weight.name], asked, storage.bits, KEPT_FOR_VOCABULARY)
    if isinstance(storage, Floats) and storage.dtype == "bfloat16":
        dtype, words = "int32", ceil_div(width, 2)
        block = functools.partial(_paired_rows, storage)
    elif isinstance(storage, Floats):
        dtype, words = storage.dtype, width
        block = functools.partial(_float_rows, storage)
    else:
        dtype, words = "int32", _code_words(storage, width) + 2 * ceil_div(width, storage.group)
        block = functools.partial(_packed_rows, storage, width)

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, rows, _ROWS_PER_BLOCK):
            yield np.ascontiguousarray(block(slice(start, start + _ROWS_PER_BLOCK)), dtype)

    whole = Table(weight.name, (rows, words), dtype, lambda: np.vstack([*blocks()]), blocks=blocks)
    return body.add_weight(whole), storage


def _float_rows(storage: Floats, within: slice) -> np.ndarray:
    return storage.values(slice(None), within)[0].T


def _paired_rows(storage: Floats, within: slice) -> np.ndarray:
    """Two bfloat16 to a word, since no kernel takes that type."""
    rows = _float_rows(storage, within).view(np.uint16)
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))).view(np.int32)


def _code_words(quantiser: Quantiser, width: int) -> int:
    return ceil_div(width, 32 // quantiser.bits)


def _packed_rows(quantiser: Quantiser, width: int, within: slice) -> np.ndarray:
    """Each row is its codes, from the low bits of each word up, then float32 scales and zeros."""
    at, per_word = (slice(None), within), 32 // quantiser.bits
    codes = np.pad(quantiser.codes(*at)[0].T, ((0, 0), (0, -width % per_word))).astype(np.uint32)
    shifts = np.arange(per_word, dtype=np.uint32) * quantiser.bits
    words = (codes.reshape(len(codes), -1, per_word) << shifts).sum(2, dtype=np.uint32)
    scale = quantiser.scale(*at)[0].T
    zero = (
        quantiser.zero(*at)[0].T
        if callable(quantiser.zero)
        else np.full_like(scale, quantiser.zero)
    )
    floats = np.ascontiguousarray(np.hstack([scale, zero]), np.float32)
    return np.hstack([words.view(np.int32), floats.view(np.int32)])


def _emit_rows(
    body: Body, table: ir.Var, storage: Quantiser | Floats, indices: ir.Var, weight: Weight
) -> ir.Var:
    count, width = product(live_shape(indices)), math.prod(weight.shape[1:])
    result = tensor_type((count, tensor_shape(table)[1]), tensor_dtype(table))
    rows = body.emit(relax.call_pure_packed(READ_ROWS, table, indices, ty_args=result))
    element: Callable[..., ir.Expr]
    if isinstance(storage, Quantiser):
        element = functools.partial(_coded_element, storage, width)
    elif storage.dtype == "bfloat16":
        element = _paired_element
    else:
        return rows

    def decode(words: te.Tensor) -> te.Tensor:
        shape = (words.shape[0], width)
        return te.compute(shape, lambda row, column: element(words, row, column), "decode_rows")

    return body.emit_te(decode, rows)


def _paired_element(words: te.Tensor, row: ir.Var, column: ir.Var) -> ir.Expr:
    half = words[row, column // 2] >> (column % 2 * 16).astype("int32")
    return tirx.reinterpret("float32", half.astype("uint32") << tirx.const(16, "uint32"))


def _coded_element(
    quantiser: Quantiser, width: int, words: te.Tensor, row: ir.Var, column: ir.Var
) -> ir.Expr:
    bits, group = quantiser.bits, quantiser.group
    scales = _code_words(quantiser, width)
    zeros = scales + ceil_div(width, group)
    shift = (column % (32 // bits) * bits).astype("int32")
    code = words[row, column // (32 // bits)] >> shift & (1 << bits) - 1
    scale, zero = (
        tirx.reinterpret("float32", words[row, start + column // group])
        for start in (scales, zeros)
    )
    return (code.astype("float32") - zero) * scale


def _guard(body: Body, gather: ir.Call) -> dict[ir.Var, str]:
    op, emit, (data, indices) = relax.op, body.emit, gather.args
    if body.weight(indices) is not None:
        return {}
    size = live_shape(data)[gather.attrs.axis or 0]
    indices = emit(op.astype(indices, "int64"))

    def scalar(value: Extent) -> ir.Expr:
        if isinstance(value, int):
            return relax.const(value, "int64")
        return body.emit_te(lambda: te.compute((), lambda: as_dimension(value), "size"))

    above = emit(op.greater_equal(indices, scalar(size)))
    below = emit(op.less(indices, scalar(-size)))
    flag = emit(op.max(emit(op.astype(emit(op.logical_or(above, below)), "int32"))))
    if not is_fixed(live_shape(indices)):  # The largest of no flags is not 0.
        flag = emit(op.maximum(flag, relax.const(0, "int32")))
    weight = body.weight(data)
    source = "a tensor" if weight is None else repr(weight.name)
    return {
        flag: f"an index into {source} is out of range: it must be from {-size} to {size - 1}; "
        "check the model's integer inputs"
    }
