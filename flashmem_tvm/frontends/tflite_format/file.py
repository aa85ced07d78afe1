"""Reads a TFLite file into records, with its weights left on disk."""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.mapped import mapped_weight
from flashmem_tvm.frontends.tflite_format.records import (
    ModelRecord,
    OperatorRecord,
    Quantisation,
    Signature,
    Subgraph,
    TensorRecord,
)
from flashmem_tvm.frontends.tflite_format.sparse import dense_weight
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.support.extras import require

T = TypeVar("T")
_NUMERIC = ("float16", "float32", "float64", "bfloat", "int", "uint", "bool")
_PACKED = ("int4", "uint4", "int2")
_BUFFER_DATA_SLOT = 4
# The schema has gained these since the `tflite` package was last generated from it.
_NEWER_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_NEWER_OPERATORS = {209: "STABLEHLO_CASE"}
_BLOCKWISE, _BLOCKWISE_SLOTS = 2, (4, 6, 8, 10)
_CALLEES = ("Then", "Else", "Cond", "Body", "Init", "Decomposition")


def read_model(path: Path) -> ModelRecord:
    schema = require("tflite", "tflite")
    with path.open("rb") as file, _damage_reported(path):
        model = schema.Model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0)
        reader = _Reader(schema, model, path)
        subgraphs = tuple(map(reader.subgraph, _items(model, "Subgraphs")))
        given = sorted(_items(model, "SignatureDefs"), key=lambda each: each.SubgraphIndex() != 0)
        signatures = {}
        if not given or given[0].SubgraphIndex():
            ends = subgraphs[0].inputs, subgraphs[0].outputs
            signatures["main"] = Signature(None, 0, *({x.name: x for x in end} for end in ends))
        for each in given:
            tensors = _at(subgraphs, each.SubgraphIndex()).tensors
            named = (
                {_text(x.Name()): _at(tensors, x.TensorIndex()) for x in _items(each, side)}
                for side in ("Inputs", "Outputs")
            )
            key = _text(each.SignatureKey())
            name = key or "main"
            while name in signatures:
                name += "_"
            signatures[name] = Signature(key, each.SubgraphIndex(), *named)
        return ModelRecord(subgraphs, signatures)


class _Reader:
    def __init__(self, schema: Any, model: Any, path: Path) -> None:
        self._schema, self._model, self._path = schema, model, path
        self._types = _NEWER_TYPES | _names(schema.TensorType)
        self._kinds = {"": _names(schema.BuiltinOptions), "2": _names(schema.BuiltinOptions2)}
        builtin = _NEWER_OPERATORS | _names(schema.BuiltinOperator)
        self._codes = [_operator_name(code, builtin) for code in _items(model, "OperatorCodes")]

    def subgraph(self, graph: Any) -> Subgraph:
        entries = _items(graph, "Tensors")
        plain = [self._tensor(entry) for entry in entries]
        tensors = tuple(
            _quantised(record, entry.Quantization(), plain)
            for record, entry in zip(plain, entries, strict=True)
        )
        return Subgraph(
            tensors,
            tuple(self._operator(entry, tensors) for entry in _items(graph, "Operators")),
            tuple(_at(tensors, index) for index in _items(graph, "Inputs")),
            tuple(_at(tensors, index) for index in _items(graph, "Outputs")),
        )

    def _operator(self, entry: Any, tensors: Sequence[TensorRecord]) -> OperatorRecord:
        options: dict[str, Any] = {}
        for suffix, kinds in self._kinds.items():
            kind = kinds.get(getattr(entry, f"BuiltinOptions{suffix}Type")(), "")
            table = getattr(entry, f"BuiltinOptions{suffix}")()
            options |= _options(table, getattr(self._schema, kind, None))
        fields = (f"{role}SubgraphIndex" for role in _CALLEES)
        callees = range(self._model.SubgraphsLength())
        return OperatorRecord(
            self._codes[entry.OpcodeIndex()],
            tuple(None if at == -1 else _at(tensors, at) for at in _items(entry, "Inputs")),
            tuple(_at(tensors, at) for at in _items(entry, "Outputs")),
            options,
            bytes(_items(entry, "CustomOptions")),
            tuple(_at(callees, options[field]) for field in fields if field in options),
        )

    def _tensor(self, entry: Any) -> TensorRecord:
        name, shape = _text(entry.Name()), tuple(_items(entry, "Shape"))
        limits.check_shape(f"tensor {name!r}", shape)
        open_shape = tuple(None if n < 0 else n for n in _items(entry, "ShapeSignature") or shape)
        dtype, weight = self._types.get(entry.Type(), f"number {entry.Type()}").lower(), None
        if dtype.startswith(_NUMERIC) and not entry.IsVariable():
            buffer = self._model.Buffers(entry.Buffer())
            weight = _weight(buffer, entry.Sparsity(), name, shape, dtype, self._path)
        return TensorRecord(name, shape, open_shape, dtype, None, weight, entry.IsVariable())


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, TypeError, LookupError, AttributeError) as failure:
        raise Error(
            f"{path} is damaged or cut short ({failure}); download or convert it again"
        ) from failure


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name[0] != "_"}


def _text(field: bytes | None) -> str:
    return (field or b"").decode(errors="replace")


def _at(items: Sequence[T], index: int) -> T:
    if not 0 <= index < len(items):
        raise IndexError("the number of a tensor or subgraph is out of range")
    return items[index]


def _items(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > limits.MAX_OPERATORS:
        raise ValueError(f"a list of {count} {field.lower()}")
    return [getattr(table, field)(position) for position in range(count)]


def _operator_name(code: Any, builtin: dict[int, str]) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _text(code.CustomCode()) or builtin.get(number, f"builtin operator {number}")


def _options(table: Any, kind: Any) -> dict[str, Any]:
    """The fields of an operator's options table, under the schema's names."""
    if kind is None or table is None:
        return {}
    options = kind()
    options.Init(table.Bytes, table.Pos)
    helpers = ("_", "GetRootAs"), ("AsNumpy", "Length", "IsNone", "HasIdentifier", "Init")
    return {
        field: _items(options, field)
        if hasattr(kind, f"{field}Length")
        else getattr(options, field)()
        for field in vars(kind)
        if not field.startswith(helpers[0]) and not field.endswith(helpers[1])
    }


def _quantised(record: TensorRecord, table: Any, tensors: Sequence[TensorRecord]) -> TensorRecord:
    if table is None or "int" not in record.dtype:
        return record
    if table.DetailsType():
        found = _in_blocks(table.Details(), tensors) if table.DetailsType() == _BLOCKWISE else None
        if found is None:
            return replace(record, dtype=f"specially quantised {record.dtype}", weight=None)
        return replace(record, quantisation=found)
    # Converters write a scale of 0 for plain integers.
    if not table.ScaleLength() or not table.ScaleAsNumpy().any():
        return record
    zero = table.ZeroPointAsNumpy() if table.ZeroPointLength() else 0
    # They also leave the kernel's axis on a bias, which has only one.
    axis = table.QuantizedDimension() if len(record.shape) > 1 else 0
    return replace(record, quantisation=Quantisation.of(table.ScaleAsNumpy(), zero, axis))


def _in_blocks(table: Any, tensors: Sequence[TensorRecord]) -> Quantisation | None:
    """Blocks along the last axis, whose scales and zeros are tensors of their own."""
    *slots, shape_slot = map(table.Offset, _BLOCKWISE_SLOTS)
    scales, zeros, block = (
        struct.unpack_from("<i", table.Bytes, table.Pos + at)[0] if at else 0 for at in slots
    )
    scale = _at(tensors, scales).weight
    zero = Quantisation.of(1).zero if zeros == -1 else _at(tensors, zeros).weight
    if scale is None or zero is None or block < 1 or (shape_slot and table.VectorLen(shape_slot)):
        return None
    return Quantisation(scale, zero, -1, block)


def _weight(
    buffer: Any, sparsity: Any, name: str, shape: tuple[int, ...], dtype: str, path: Path
) -> Weight | None:
    count = math.prod(shape)
    if buffer.DataLength():
        table = buffer._tab
        offset, size_bytes = table.Vector(table.Offset(_BUFFER_DATA_SLOT)), buffer.DataLength()
    elif buffer.Offset() > 1:
        # Files over 2 GiB keep their weights after the flatbuffer.
        offset, size_bytes = buffer.Offset(), buffer.Size()
    else:
        return None if count else Weight.from_array(name, np.empty(shape, dtype))
    if sparsity is not None:
        stored = (size_bytes // np.dtype(dtype).itemsize,)
        return dense_weight(
            mapped_weight(name, stored, np.dtype(dtype), path, offset), shape, sparsity
        )
    bits = ml_dtypes.iinfo(dtype).bits if dtype in _PACKED else 8 * np.dtype(dtype).itemsize
    if size_bytes < (needed_bytes := -(-count * bits // 8)):
        raise ValueError(f"tensor {name!r} has too few bytes for shape {shape}")
    if dtype not in _PACKED:
        return mapped_weight(name, shape, np.dtype(dtype), path, offset)
    byte = np.dtype(np.uint8 if dtype[0] == "u" else np.int8)
    packed = mapped_weight(name, (needed_bytes, 1), byte, path, offset)

    def unpack() -> np.ndarray:
        codes = packed.read() << np.arange(8 - bits, -1, -bits).astype(byte) >> 8 - bits
        return codes.reshape(-1)[:count].reshape(shape).astype(dtype)

    return Weight(name, shape, dtype, unpack)
