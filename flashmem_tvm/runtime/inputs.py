"""Matches the arrays that a caller gives to an entry point, converting them where that is safe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import SEED_INPUT
from flashmem_tvm.runtime.records import EntryInfo, TensorInfo
from flashmem_tvm.support.wording import listed


def match_inputs(
    entries: Sequence[EntryInfo], inputs: Mapping[str, Any], entry_name: str | None
) -> tuple[int, list[np.ndarray]]:
    """The first entry with this name, if given, and these inputs; and the arrays in its order."""
    if not isinstance(inputs, Mapping):
        raise Error(f"inputs must be a dict from name to array, with {_list(entries[0].inputs)}")
    arrays = {name: _as_array(name, value) for name, value in inputs.items()}
    named = [index for index, entry in enumerate(entries) if _is_named(entry, entry_name)]
    if any(tensor.name == SEED_INPUT for index in named for tensor in entries[index].inputs):
        arrays.setdefault(SEED_INPUT, np.asarray(0))
    shapes = {name: array.shape for name, array in arrays.items()}
    # With no other entry to try, the runtime explains a size that is out of its range.
    suits = _has_fixed_sizes if len(named) == 1 else _is_in_range
    for index in named:
        tensors = entries[index].inputs
        has_names = _wanted(shapes, tensors).keys() == {tensor.name for tensor in tensors}
        if has_names and all(suits(shapes[tensor.name], tensor) for tensor in tensors):
            return index, [_convert(arrays[tensor.name], tensor) for tensor in tensors]
    shapes = _wanted(shapes, [tensor for index in named for tensor in entries[index].inputs])
    raise Error(_explain_mismatch(entries, shapes, entry_name))


def _wanted(
    shapes: Mapping[str, tuple[int, ...]], tensors: Sequence[TensorInfo]
) -> dict[str, tuple[int, ...]]:
    """A package leaves out an input that never has elements, and a seed that is never used."""
    names = {tensor.name for tensor in tensors}
    return {
        name: shape
        for name, shape in shapes.items()
        if name in names or not (0 in shape or name == SEED_INPUT)
    }


def entry_for_shapes(entries: Sequence[EntryInfo], shapes: Mapping[str, Sequence[int]]) -> int:
    """The first entry that takes these shapes, which need not name every input."""
    for index, entry in enumerate(entries):
        tensors = {tensor.name: tensor for tensor in entry.inputs}
        if all(n in tensors and _is_in_range(shape, tensors[n]) for n, shape in shapes.items()):
            return index
    raise Error(_explain_no_entry(entries, shapes))


def _is_in_range(shape: Sequence[int], tensor: TensorInfo) -> bool:
    axes = zip(tensor.min_shape, shape, tensor.shape, strict=True)
    return len(shape) == len(tensor.shape) and all(low <= size <= high for low, size, high in axes)


def _has_fixed_sizes(shape: tuple[int, ...], tensor: TensorInfo) -> bool:
    if shape == tensor.shape:
        return True
    axes = zip(tensor.min_shape, shape, tensor.shape, strict=True)
    return len(shape) == len(tensor.shape) and all(lo < hi or size == hi for lo, size, hi in axes)


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {name!r} is not an array ({error}); give a numpy array") from None


def _convert(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    dtype = np.dtype(tensor.dtype)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    # A float for an integer, or the reverse, is far more often the wrong array than a wish to cast.
    if array.size and array.dtype.kind not in ("f" if dtype.kind == "f" else "iub"):
        raise Error(
            f"input {tensor.name!r} has type {array.dtype} and the model takes {dtype}; "
            f"convert it with .astype('{dtype}') if it is the right array"
        )
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, order="C")
    lost = np.isinf(converted) & ~np.isinf(array) if dtype.kind == "f" else converted != array
    if lost.any():
        raise Error(
            f"input {tensor.name!r} holds {array[lost].flat[0]}, which does not fit the model's "
            f"{dtype}; give values in its range"
        )
    return converted


def _ranges(tensor: TensorInfo) -> str:
    axes = zip(tensor.min_shape, tensor.shape, strict=True)
    return f"[{', '.join(f'{low}..{high}' if low < high else str(high) for low, high in axes)}]"


def _list(tensors: Sequence[TensorInfo]) -> str:
    return listed(f"{t.name!r} {t.dtype}{_ranges(t)}" for t in tensors) or "no inputs"


def _is_named(entry: EntryInfo, name: str | None) -> bool:
    return name in (None, entry.name, entry.alias or None)


def _explain_no_entry(entries: Sequence[EntryInfo], shapes: Mapping[str, Sequence[int]]) -> str:
    given = listed(f"{name!r} {list(shape)}" for name, shape in shapes.items())
    offered = listed((f"{entry.name}: {_list(entry.inputs)}" for entry in entries), 3, "; ")
    return f"no entry takes {given or 'no inputs'}; give the inputs of one of these: {offered}"


def _explain_mismatch(
    entries: Sequence[EntryInfo], shapes: Mapping[str, tuple[int, ...]], entry_name: str | None
) -> str:
    named = [entry for entry in entries if _is_named(entry, entry_name)]
    if not named:
        names = ", ".join(dict.fromkeys(repr(entry.name) for entry in entries))
        return f"the model has no entry {entry_name!r}; choose from {names}"
    if len(named) > 1:
        return _explain_no_entry(named, shapes)
    tensors = named[0].inputs
    for name in shapes:
        if all(tensor.name != name for tensor in tensors):
            return f"the model has no input {name!r}; give {_list(tensors)}"
    for tensor in tensors:
        if tensor.name not in shapes:
            return f"input {tensor.name!r} is missing; give {_list(tensors)}"
    wrong = next(t for t in tensors if not _has_fixed_sizes(shapes[t.name], t))
    return (
        f"input {wrong.name!r} has shape {list(shapes[wrong.name])} and the package was compiled "
        f"for {_ranges(wrong)}; reshape or pad it, or compile again with that shape"
    )
