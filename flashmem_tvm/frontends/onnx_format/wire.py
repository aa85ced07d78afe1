"""Parses an ONNX file without reading its weights.

`onnx.load` would hold every weight in memory. This walks the protobuf wire format instead, and
rewrites each large tensor as a reference to external data in the model file itself.
"""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits

_LARGE_BYTES = 1024
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# For each message that can lead to a tensor: the field numbers that do, and their messages.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def parse_model(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            skeleton = _strip(data, 0, len(data), "model", path.name, 0)
        model = onnx.ModelProto.FromString(skeleton)
        if not model.HasField("graph"):
            raise DecodeError("it has no graph")
    except DecodeError as failure:
        raise Error(
            f"{path} is not an ONNX model, or is cut short ({failure}); download or export it again"
        ) from failure
    return model


def external_files(path: Path) -> set[Path]:
    """The files that the model's tensors name, whether or not they exist."""
    locations, pending = set(), [parse_model(path)]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            locations |= {each.value for each in message.external_data if each.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type is not None and field.message_type.name != "ValueInfoProto":
                pending += [value] if isinstance(value, Message) else value
    return {path.parent / os.fsdecode(location) for location in locations}


def _strip(data: mmap.mmap, start: int, end: int, message: str, location: str, depth: int) -> bytes:
    depth += message == "graph"
    limits.check_nesting(depth)
    fields = list(_fields(data, start, end))
    numbers = [number for number, *_ in fields]
    parts = []
    for number, field_start, payload, field_end in fields:
        large = field_end - payload > _LARGE_BYTES
        if large and number in _CHILDREN[message]:
            child = _strip(data, payload, field_end, _CHILDREN[message][number], location, depth)
            parts += [_encode(number << 3 | _LENGTH_DELIMITED), _encode(len(child)), child]
        elif large and message == "tensor" and _holds_plain_bytes(number, numbers):
            # A parser keeps the last value of a field, so the reference goes after the others.
            rest = b"".join(data[first:last] for n, first, _, last in fields if n != number)
            return rest + _reference(location, payload, field_end - payload)
        else:
            parts.append(data[field_start:field_end])
    return b"".join(parts)


def _holds_plain_bytes(number: int, numbers: list[int]) -> bool:
    """Packed `float_data` has the same bytes as `raw_data`, unless it is written in pieces."""
    plain = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)
    return number in plain and numbers.count(number) == 1


def _reference(location: str, offset: int, length: int) -> bytes:
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where the field starts, its payload starts and both end."""
    while position < end:
        start = position
        tag, payload = _decode(data, position, end)
        wire_type = tag & 7
        if wire_type == 0:
            _, position = _decode(data, payload, end)
        elif wire_type == _LENGTH_DELIMITED:
            length, payload = _decode(data, payload, end)
            position = payload + length
        elif wire_type in _FIXED_WIDTHS:
            position = payload + _FIXED_WIDTHS[wire_type]
        else:
            raise DecodeError(f"unknown field type at byte {start}")
        if position > end or tag >> 3 == 0:
            raise DecodeError(f"broken field at byte {start}")
        yield tag >> 3, start, payload, position


def _decode(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(end, start + 10)):
        byte = data[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise DecodeError(f"broken number at byte {start}")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
