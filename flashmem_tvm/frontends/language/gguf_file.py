"""Reads the keys of a GGUF file and the places of its tensors, from all parts of a split one."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language.stored import AGAIN, Stored, StoredTensor
from flashmem_tvm.frontends.model_file import read_head
from flashmem_tvm.support.wording import last_line, listed

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)

# Several times what the largest vocabularies take. They bound the work that a damaged count causes.
_MOST_HEADER_BYTES = 128 << 20
_MOST_ITEMS = 1 << 21
_MOST_NAME_BYTES = 256

_OTHER_TENSORS = {"v": "vision", "mm": "vision", "a": "audio"}
_LENGTH = struct.Struct("<Q")


def read_gguf(path: Path) -> Stored:
    """`path` may be any part of a split file."""
    fields, found = _read_part(path)
    parts = _parts(path, fields)
    tensors: dict[str, StoredTensor] = {}
    for number, part in enumerate(parts):
        own, each = (fields, found) if part == path else _read_part(part)
        if own.get("split.no", 0) != number or not tensors.keys().isdisjoint(each):
            raise Error(f"{part} is not part {number + 1} of this model; {AGAIN}")
        if number == 0:
            first = own
        tensors |= each
    if first.get("split.tensors.count", len(tensors)) != len(tensors):
        raise Error(f"the parts of {path} are not all of one model; download them again")
    return _text_part(parts, first, tensors)


def only_model(place: object, names: Iterable[str]) -> str | None:
    """The GGUF model among the files of a folder or a repository, if it has one."""
    models = [
        name
        for name in sorted(names)
        if name.lower().endswith(".gguf")
        and not re.search("mmproj|imatrix", name, re.I)
        and not ((part := _PART.fullmatch(name)) and int(part["number"]) > 1)
    ]
    if len(models) > 1:
        raise Error(
            f"{place} has several GGUF files: {listed(models, most=24)}; give one, "
            f"as in {str(place).rstrip('/')}/{models[0]}"
        )
    return models[0] if models else None


def part_names(name: str) -> list[str]:
    """Those of all the parts that a file's name says it is one of, or else its own."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    stem, _, count, suffix = part.groups()
    return [f"{stem}-{n + 1:05}-of-{count}{suffix}" for n in range(int(count))] or [name]


def _parts(path: Path, fields: dict[str, Any]) -> tuple[Path, ...]:
    count = fields.get("split.count", 1)
    if count in (0, 1):  # Merging parts leaves 0.
        return (path,)
    parts = tuple(map(path.with_name, part_names(path.name)))
    if len(parts) != count:
        raise Error(
            f"{path} is one of {count} parts, and its name does not lead to the others; name "
            "them as they came, like NAME-00001-of-00002.gguf"
        )
    if missing := next((part for part in parts if not part.exists()), None):
        raise Error(f"{missing} is missing; download all {count} parts into one folder")
    return parts


def _text_part(
    parts: tuple[Path, ...], fields: dict[str, Any], tensors: dict[str, StoredTensor]
) -> Stored:
    path, kind = parts[0], fields.get("general.architecture")
    role = "mmproj" if kind == "clip" else fields.get("general.type", "model")
    if role != "model":
        what = "the vision or audio part of a model" if role == "mmproj" else "not a whole model"
        raise Error(f"{path} is {what} (its type is {role}); give the model's own GGUF file")
    if not isinstance(kind, str):
        raise Error(f"{path} is damaged: it has no general.architecture; {AGAIN}")
    others = {name: _OTHER_TENSORS.get(name.partition(".")[0]) for name in tensors}
    own_keys = tuple(f"{kind}.{part}." for part in ("vision", "mm", "audio"))
    fields = {key: value for key, value in fields.items() if not key.startswith(own_keys)}
    # Layers that guess further tokens come last, and are counted among the blocks.
    blocks, extra = fields.get(f"{kind}.block_count"), fields.get(f"{kind}.nextn_predict_layers")
    if isinstance(blocks, int) and isinstance(extra, int) and 0 <= extra < blocks <= len(tensors):
        del fields[f"{kind}.nextn_predict_layers"]
        fields[f"{kind}.block_count"] = blocks - extra
        for key, value in fields.items():
            if key.startswith(f"{kind}.") and isinstance(value, list) and len(value) == blocks:
                fields[key] = value[: blocks - extra]
        last = tuple(f"blk.{layer}." for layer in range(blocks - extra, blocks))
        others |= {name: "multi-token prediction" for name in tensors if name.startswith(last)}
    tensors = {name: tensor for name, tensor in tensors.items() if not others[name]}
    left_out = tuple(sorted({part for part in others.values() if part}))
    return Stored(path, True, kind, fields, tensors, parts, left_out)


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    head = read_head(path)
    if not head.startswith(MAGIC):
        raise Error(f"{path} is not a GGUF file (it lacks the GGUF mark); {AGAIN}")
    version = int.from_bytes(head[4:8], "little")
    if len(head) >= 8 and version not in gguf.gguf_reader.READER_SUPPORTED_VERSIONS:
        raise Error(
            f"{path} has GGUF version {version}, so it is damaged, big-endian or of another age; "
            "download a little-endian file of version 2 or 3"
        )
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        fields = {key: _plain(field) for key, field in reader.fields.items()}
    except EOFError:
        size = path.stat().st_size
        raise Error(f"{path} is cut short at {size:,} bytes, or damaged; {AGAIN}") from None
    except (ValueError, KeyError, ArithmeticError) as failure:
        raise Error(f"{path} is damaged: {last_line(failure)}; {AGAIN}") from None
    except OSError as failure:
        raise Error(f"cannot read {path}: {failure.strerror}; check it") from failure
    tensors = [
        StoredTensor(
            each.name,
            tuple(each.shape.tolist()[::-1]),
            each.tensor_type.name,
            path,
            each.data_offset,
            each.n_bytes,
        )
        for each in sorted(reader.tensors, key=lambda each: each.data_offset)
    ]
    # The format has no checksum, but a wrong offset, size or type breaks this chain.
    at, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in tensors:
        if tensor.offset_bytes != at:
            raise Error(f"{path} is damaged: {tensor.name} is not where it should be; {AGAIN}")
        at += -(-tensor.size_bytes // alignment) * alignment
    return fields, {tensor.name: tensor for tensor in tensors}


def _plain(field: gguf.ReaderField) -> Any:
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        return field.parts[-1].tolist()
    return field.contents()


class _Reader(gguf.GGUFReader):
    """The library's reader, made to check each count and to take an array in one piece.

    As it comes, it makes numpy arrays of every single item, which for a large vocabulary takes
    most of a minute and a gigabyte.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError
        if end > _MOST_HEADER_BYTES and not hasattr(self, "data_offset"):
            raise ValueError("a length in its header is impossible")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ITEMS or kind == gguf.GGUFValueType.ARRAY:
            raise ValueError(f"it has an array of {count:,} items of type {kind.name}")
        if kind == gguf.GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _strings(self, at: int, count: int) -> tuple[np.ndarray, int]:
        data, items = self.data.data[:_MOST_HEADER_BYTES], []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + (_LENGTH.unpack_from(data, at)[0] if start <= len(data) else 0)
            if at > len(data):
                self._require(at)
            items.append(str(data[start:at], "utf-8"))
        return np.array(items, object), at

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        if not 0 < self._get(orig_offs, np.uint64)[0] <= _MOST_NAME_BYTES:
            raise ValueError("a tensor's name has an impossible length")
        field = super()._get_tensor_info_field(orig_offs)
        sizes, kind = field.parts[3], int(field.parts[4][0])
        if not 0 < len(sizes) <= 4 or not 0 < np.prod(sizes, dtype=float) < 2**48:
            raise ValueError(f"{field.name} has an impossible shape")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise Error(
                f"{self.data.filename} stores {field.name} in type number {kind}, which is unknown;"
                " download a file of another type, such as Q4_K_M, Q4_0 or Q8_0"
            )
        return field
