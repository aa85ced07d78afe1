"""Reads the main subgraph of a TFLite file into plain records, with its weights left on disk."""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.mapped import mapped_weight
from flashmem_tvm.frontends.tflite_format.sparse import dense_weight
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.support.extras import require

_NUMERIC = ("float", "bfloat", "int", "uint", "bool")
_BUFFER_DATA_SLOT = 4


@dataclass(frozen=True)
class Quantisation:
    """value = (code - zero) * scale, with one scale or one for each position along `axis`."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int


@dataclass(frozen=True)
class TensorRecord:
    """`open_shape` is `shape` with None for each size that the model lets its user change."""

    name: str
    shape: tuple[int, ...]
    open_shape: tuple[int | None, ...]
    dtype: str
    quantisation: Quantisation | None
    weight: Weight | None


@dataclass(frozen=True)
class OperatorRecord:
    """`inputs` and `outputs` index the tensors, with -1 for an absent one."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any]
    custom_options: bytes


@dataclass(frozen=True)
class ModelRecord:
    """Inputs and outputs have the names of the model's signature, or else of their tensors."""

    tensors: list[TensorRecord]
    operators: list[OperatorRecord]
    inputs: dict[str, int]
    outputs: dict[str, int]


def read_model(path: Path) -> ModelRecord:
    schema = require("tflite", "tflite")
    with path.open("rb") as file, _damage_reported(path):
        model = schema.Model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0)
        graph, types = model.Subgraphs(0), _names(schema.TensorType)
        tensors = [_tensor(model, entry, types, path) for entry in _items(graph, "Tensors")]
        builtin, kinds = _names(schema.BuiltinOperator), _names(schema.BuiltinOptions)
        codes = [_operator_name(code, builtin) for code in _items(model, "OperatorCodes")]
        operators = [
            OperatorRecord(
                codes[entry.OpcodeIndex()],
                tuple(_items(entry, "Inputs")),
                tuple(_items(entry, "Outputs")),
                _options(entry, getattr(schema, kinds.get(entry.BuiltinOptionsType(), ""), None)),
                bytes(_items(entry, "CustomOptions")),
            )
            for entry in _items(graph, "Operators")
        ]
        signatures = [s for s in _items(model, "SignatureDefs") if s.SubgraphIndex() == 0]
        ends = []
        for side in ("Inputs", "Outputs"):
            named = {tensors[index].name: index for index in _items(graph, side)}
            if signatures:
                named = {x.Name().decode(): x.TensorIndex() for x in _items(signatures[0], side)}
            ends.append(named)
        used = [
            index for entry in operators for index in entry.inputs + entry.outputs if index != -1
        ]
        if not all(0 <= i < len(tensors) for i in (*used, *ends[0].values(), *ends[1].values())):
            raise IndexError("a tensor index is out of range")
        if not ends[1]:
            raise ValueError("it has no outputs")
        return ModelRecord(tensors, operators, *ends)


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


def _items(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > limits.MAX_OPERATORS:
        raise ValueError(f"a list of {count} {field.lower()}")
    return [getattr(table, field)(position) for position in range(count)]


def _operator_name(code: Any, builtin: dict[int, str]) -> str:
    if code.CustomCode():
        return str(code.CustomCode().decode(errors="replace"))
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return builtin.get(number, f"builtin operator {number}")


def _options(operator: Any, kind: Any) -> dict[str, Any]:
    """The fields of an operator's options table, under the schema's names."""
    table = operator.BuiltinOptions()
    if kind is None or table is None:
        return {}
    options = kind()
    options.Init(table.Bytes, table.Pos)
    helpers = ("_", "GetRootAs", "Init"), ("AsNumpy", "Length", "IsNone", "HasIdentifier")
    return {
        field: _items(options, field)
        if hasattr(kind, f"{field}Length")
        else getattr(options, field)()
        for field in vars(kind)
        if not field.startswith(helpers[0]) and not field.endswith(helpers[1])
    }


def _tensor(model: Any, entry: Any, types: dict[int, str], path: Path) -> TensorRecord:
    name, shape = (entry.Name() or b"").decode(errors="replace"), tuple(_items(entry, "Shape"))
    limits.check_shape(f"tensor {name!r}", shape)
    open_shape = tuple(None if n < 0 else n for n in _items(entry, "ShapeSignature") or shape)
    dtype = types.get(entry.Type(), f"number {entry.Type()}").lower()
    if entry.IsVariable():
        dtype = "variable"
    quantisation, parameters = None, entry.Quantization()
    if parameters is not None and parameters.DetailsType():
        dtype = f"block-quantised {dtype}"
    elif parameters is not None and parameters.ScaleLength() and "int" in dtype:
        zero = parameters.ZeroPointAsNumpy() if parameters.ZeroPointLength() else 0
        scale = np.array(parameters.ScaleAsNumpy())
        quantisation = Quantisation(scale, np.array(zero), parameters.QuantizedDimension())
    weight = None
    if dtype.startswith(_NUMERIC):
        weight = _weight(model.Buffers(entry.Buffer()), entry.Sparsity(), name, shape, dtype, path)
    return TensorRecord(name, shape, open_shape, dtype, quantisation, weight)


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
    if size_bytes < (-(-count // 2) if dtype == "int4" else count * np.dtype(dtype).itemsize):
        raise ValueError(f"tensor {name!r} has too few bytes for shape {shape}")
    if dtype != "int4":
        return mapped_weight(name, shape, np.dtype(dtype), path, offset)
    pairs = mapped_weight(name, (-(-count // 2), 1), np.dtype(np.int8), path, offset)

    def unpack() -> np.ndarray:
        signed = pairs.read() << np.array([4, 0], np.int8) >> 4
        return signed.reshape(-1)[:count].reshape(shape).astype(ml_dtypes.int4)

    return Weight(name, shape, dtype, unpack)
