"""Frozen dataclasses as versioned JSON files. Reading checks every field's type."""

import dataclasses
import enum
import json
import os
import typing
from pathlib import Path
from typing import Any, TypeVar

from flashmem_tvm.errors import Error
from flashmem_tvm.support.atomic import atomic_write

T = TypeVar("T")
_MAX_BYTES = 64 << 20
_MAX_NUMBER = 1 << 62


def write_document(path: str | os.PathLike[str], kind: str, version: int, record: Any) -> None:
    fields = {"format": f"flashmem-{kind}", "version": version, **dataclasses.asdict(record)}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_document(path: str | os.PathLike[str], kind: str, version: int, record: type[T]) -> T:
    """`kind` is also the command that writes such a file."""
    remedy = f"make one with `flashmem {kind}`"
    try:
        is_small_file = Path(path).stat().st_size <= _MAX_BYTES and Path(path).is_file()
        fields = json.loads(Path(path).read_bytes()) if is_small_file else None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; check the path") from None
    except json.JSONDecodeError as error:
        raise Error(
            f"{path} is not a FlashMem {kind}, or is cut short: it is not JSON at line "
            f"{error.lineno}, column {error.colno} ({error.msg}); correct that, or {remedy}"
        ) from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != f"flashmem-{kind}":
        raise Error(f"{path} is not a FlashMem {kind}, or is cut short; {remedy}")
    if isinstance(fields.get("version"), str):
        raise Error(f"{path} is damaged: its version is in quotes, and must be a number; {remedy}")
    if fields.get("version") != version:
        raise Error(
            f"{path} has {kind} version {fields.get('version')!r} and this release reads version "
            f"{version}; upgrade FlashMem, or {remedy}"
        )
    try:
        return typing.cast(T, _decode(record, fields, kind))
    except ValueError as error:
        raise Error(f"{path} is damaged: {error}; {remedy}") from None


def _decode(kind: Any, value: Any, where: str) -> Any:
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise ValueError(f"{where} must be a list")
        item = typing.get_args(kind)[0]
        return tuple(_decode(item, each, f"{where}[{at}]") for at, each in enumerate(value))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise ValueError(f"{where} must be an object")
        fields = dataclasses.fields(kind)
        if absent := [f.name for f in fields if f.name not in value]:
            raise ValueError(f"{where}.{absent[0]} is missing")
        return kind(*(_decode(f.type, value.get(f.name), f"{where}.{f.name}") for f in fields))
    if issubclass(kind, enum.Enum):
        if not any(value == member.value for member in kind):
            raise ValueError(f"{where} must be one of {[member.value for member in kind]}")
        return kind(value)
    if kind is str and isinstance(value, str):
        return value.encode(errors="replace").decode()
    if kind is bool and isinstance(value, bool):
        return value
    is_number = type(value) in (int, float) and 0 <= value < _MAX_NUMBER
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    expected = {str: "text", bool: "true or false", int: "a whole number from 0"}
    raise ValueError(f"{where} must be {expected.get(kind, 'a number from 0')}")
