"""A model's tensors. Each is checked as it is taken, and one that nothing takes is refused."""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language.description import Linear
from flashmem_tvm.frontends.language.stored import Stored, StoredTensor
from flashmem_tvm.ir.encodings import ENCODINGS, Source

_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_COMPARED_ROWS = 1024


class Tensors:
    """Names are GGUF's, such as `blk.0.attn_q.weight`.

    `names` gives a checkpoint's for them: without the layer, and with or without the last part.
    """

    def __init__(self, stored: Stored, names: Mapping[str, str]) -> None:
        self._stored, self._names = stored, names
        self._left = dict.fromkeys(stored.tensors)

    def __len__(self) -> int:
        return len(self._stored.tensors)

    def has(self, name: str) -> bool:
        return self._key(name) in self._stored.tensors

    def rows(self, name: str) -> int:
        return (self._find(name).shape or (1,))[0]

    def matrix(self, name: str, rows: int, columns: int) -> Source:
        return self._take(name, (rows, columns)).source()

    def stack(self, name: str, members: int, rows: int, columns: int) -> list[Source]:
        whole = self._take(name, (members, rows, columns)).source()
        return [whole.take(range(at, at + rows)) for at in range(0, whole.rows, rows)]

    def row(self, name: str, columns: int) -> Source:
        """A matrix of one row, which a GGUF file stores as a vector."""
        return self._take(name, (1, columns)[-len(self._find(name).shape) :]).source()

    def packed(self, name: str, *shape: int) -> Source:
        """Bytes, with a row for all but the first two axes."""
        tensor = self._take(name, shape, ("U8",))
        return replace(tensor, shape=(*shape[:2], math.prod(shape[2:]))).source()

    def vector(self, name: str, *shape: int) -> np.ndarray:
        return self._take(name, shape).floats()

    def linear(self, name: str, rows: int, columns: int, bias: bool = False) -> Linear:
        """`bias` is what a checkpoint's settings say. A GGUF file only has one or not."""
        matrix = self.matrix(f"{name}.weight", rows, columns)
        return Linear(matrix, self.bias(name, rows, bias))

    def bias(self, name: str, size: int, is_set: bool) -> np.ndarray | None:
        has_one = self.has(f"{name}.bias") if self._stored.is_gguf else is_set
        return self.vector(f"{name}.bias", size) if has_one else None

    def skip(self, *names: str) -> None:
        """Tensors that the model may store and never uses."""
        for name in names:
            self._left.pop(self._key(name), None)

    def untaken(self) -> list[str]:
        # Old checkpoints store the rotary frequencies, which follow from the settings.
        left = (key for key in self._left if not key.endswith("rotary_emb.inv_freq"))
        return [self._stored.tensors[key].name for key in left]

    def _key(self, name: str) -> str:
        if self._stored.is_gguf:
            return name
        layer = _BLOCK.fullmatch(name)
        start, own = (f"layers.{layer[1]}.", layer[2]) if layer else ("", name)
        stem, dot, last = own.partition(".")
        return start + self._names.get(own, self._names.get(stem, stem) + dot + last)

    def _find(self, name: str) -> StoredTensor:
        if not self.has(name):
            raise Error(
                f"{self._stored.place} lacks the tensor {self._key(name)}, which its settings "
                "call for; download the whole model again"
            )
        return self._stored.tensors[self._key(name)]

    def _take(
        self, name: str, shape: tuple[int, ...], kinds: Container[str] = ENCODINGS
    ) -> StoredTensor:
        tensor = self._find(name)
        if tensor.kind not in kinds:
            remedy = (
                "download a file of another type, such as Q4_K_M, Q4_0 or Q8_0"
                if self._stored.is_gguf
                else "give a checkpoint in float32, float16 or bfloat16, or a GGUF file"
            )
            raise Error(
                f"{tensor.path} stores {tensor.name} as {tensor.kind}, which is not supported; "
                + remedy
            )
        if tensor.shape != shape or 0 in shape:
            raise Error(
                f"{tensor.name} in {tensor.path} has the shape {list(tensor.shape)}, but the "
                f"model's settings give {list(shape)}; download the whole model again"
            )
        self.skip(name)
        return tensor


def are_equal(first: Source, second: Source) -> bool:
    """Whether two matrices of one shape have the same type and bytes."""
    pieces = np.array_split(np.arange(first.rows), -(-first.rows // _COMPARED_ROWS))
    return first.kind == second.kind and all(
        np.array_equal(first.read(rows), second.read(rows)) for rows in pieces
    )
