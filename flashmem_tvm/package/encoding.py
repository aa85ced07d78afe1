"""The program's byte encoding, in format versions 1 and 2; see docs/format.md."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

from flashmem_tvm.package.program import (
    ArgumentKind,
    Entry,
    Format,
    Kernel,
    Launch,
    Program,
    Signed,
    Step,
    Table,
    Tensor,
)

_PROGRAM_SECTION = "program"
_STEP_KINDS = typing.get_args(Step)
_FIRST_FIELD_OF_VERSION_2 = {
    Program: "half_arithmetic",
    Kernel: "shader",
    Entry: "variables",
    Tensor: "sizes",
    Launch: "live",
    Table: "pages",
}
_OPTIONAL = frozenset(("shader", "launch_flops"))  # A record may end before these.
# Each changes the answer, so a package that uses it has an empty needed section of that name.
_FEATURES: dict[str, Callable[[Program], bool]] = {
    "integer images": lambda program: any(c.format == Format.UINT32 for c in program.slot_classes),
    "state parts": lambda program: len(program.state_parts) > 1,
    "tables in pages": lambda program: any(table.pages for table in program.tables),
    "chosen pages": lambda program: bool(program.sets),
    "arena views": lambda program: any(
        argument.kind is ArgumentKind.VIEW
        for entry in program.entries
        for launch in entry.launches
        for argument in launch.arguments
    ),
    "Vulkan alone": lambda program: any(k.shader and not k.source for k in program.kernels),
}
_HALF_PRAGMA = "#pragma OPENCL EXTENSION cl_khr_fp16"


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    needed: bool  # A reader that does not know the name refuses the package.
    content: bytes


class Decoded(NamedTuple):
    program: Program
    skipped: list[str]  # what a later release wrote, and this one does not know


class UnknownNeedError(Exception):
    """Carries the name of a needed section that this release does not know."""


def encode(program: Program, version: int) -> bytes:
    """Version 1 leaves out the later fields; see `fits_version_1`."""
    data = encode_value(program, Program, version)
    if version == 1:
        return data
    features = (Section(name, True, b"") for name, is_used in _FEATURES.items() if is_used(program))
    sections = (Section(_PROGRAM_SECTION, True, data), *features)
    return encode_value(sections, tuple[Section, ...], version)


def decode(data: bytes, version: int) -> Decoded:
    """Raises IndexError or ValueError when `data` is not a program."""
    if version == 1:
        program = _reader(Program, version)(_Cursor(data, []))
        half = _HALF_PRAGMA in program.prelude
        return Decoded(dataclasses.replace(program, half_arithmetic=half), [])
    skipped: list[str] = []
    contents = []
    for section in _reader(tuple[Section, ...], version)(_Cursor(data, skipped)):
        if section.name == _PROGRAM_SECTION:
            contents.append(section.content)
        elif section.name in _FEATURES:
            continue
        elif section.needed:
            raise UnknownNeedError(section.name)
        else:
            skipped.append(f"the section {section.name!r}")
    if len(contents) != 1:
        raise ValueError(f"it has {len(contents)} program sections")
    return Decoded(_reader(Program, version)(_Cursor(contents[0], skipped)), skipped)


def fits_version_1(program: Program) -> bool:
    uses_feature = any(is_used(program) for is_used in _FEATURES.values())
    return not uses_feature and decode(encode(program, 1), 1).program == program


@functools.cache
def _fields(record: type, version: int) -> list[tuple[str, Any]]:
    fields = [(field.name, field.type) for field in dataclasses.fields(record)]
    if version == 1 and record in _FIRST_FIELD_OF_VERSION_2:
        return fields[: [name for name, _ in fields].index(_FIRST_FIELD_OF_VERSION_2[record])]
    return fields


def encode_value(value: Any, kind: Any, version: int) -> bytes:
    """Any value of a field whose type is `kind`."""
    if isinstance(value, int):
        return _number(value * 2 ^ value >> 63 if kind is Signed else value)
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return _number(len(data)) + data
    arguments = typing.get_args(kind)
    if NoneType in arguments:
        value = () if value is None else (value,)
    if isinstance(value, tuple):
        items = (encode_value(item, arguments[0], version) for item in value)
        return _number(len(value)) + b"".join(items)
    data = _number(_STEP_KINDS.index(type(value))) if kind is Step else b""
    for name, field_kind in _fields(type(value), version):  # type: ignore[arg-type]
        data += encode_value(getattr(value, name), field_kind, version)
    return data if version == 1 else _number(len(data)) + data


def _number(value: int) -> bytes:
    if value < 0:
        raise ValueError(f"a package cannot store the integer {value}")
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


class _Cursor:
    def __init__(self, data: bytes, skipped: list[str]) -> None:
        self.data, self.at, self.skipped = data, 0, skipped

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("an integer is longer than 64 bits")

    def signed(self) -> int:
        value = self.number()
        return value >> 1 ^ -(value & 1)

    def length(self) -> int:
        length = self.number()
        if length > len(self.data) - self.at:
            raise ValueError(f"the program is too short for a length of {length}")
        return length

    def block(self) -> bytes:
        length = self.length()
        self.at += length
        return self.data[self.at - length : self.at]


@functools.cache
def _reader(kind: Any, version: int) -> Callable[[_Cursor], Any]:
    if kind is Signed:
        return _Cursor.signed
    if kind is bytes:
        return _Cursor.block
    if kind is str:
        return lambda cursor: cursor.block().decode()
    if kind is Step or dataclasses.is_dataclass(kind):
        return functools.partial(_record, kind, version)
    if not (arguments := typing.get_args(kind)):
        return lambda cursor: kind(cursor.number())
    item = _reader(arguments[0], version)

    def items(cursor: _Cursor) -> tuple[Any, ...]:
        return tuple(item(cursor) for _ in range(cursor.length()))

    return (lambda cursor: next(iter(items(cursor)), None)) if NoneType in arguments else items


def _record(kind: Any, version: int, cursor: _Cursor) -> Any:
    if version > 1:
        cursor = _Cursor(cursor.block(), cursor.skipped)
    if kind is Step:
        kind = _STEP_KINDS[cursor.number()]
    fields = _fields(kind, version)
    is_there = (f for name, f in fields if cursor.at < len(cursor.data) or name not in _OPTIONAL)
    record = kind(*(_reader(field, version)(cursor) for field in is_there))
    if version > 1 and cursor.at < len(cursor.data):
        cursor.skipped.append(f"a field of the record {kind.__name__}")
    return record
