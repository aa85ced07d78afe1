"""What a reader finds in a model's files, before any family gives it a meaning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.encodings import Source

AGAIN = "download it again"


@dataclass(frozen=True)
class StoredTensor:
    """`kind` is GGUF's name for its type, and the last size in `shape` is that of a row."""

    name: str
    shape: tuple[int, ...]
    kind: str
    path: Path
    offset_bytes: int
    size_bytes: int

    def source(self) -> Source:
        return Source(self.name, math.prod(self.shape[:-1]), self.shape[-1], self.kind, self._rows)

    def floats(self) -> np.ndarray:
        data = self._rows(np.arange(math.prod(self.shape[:-1])))
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data, gguf.GGMLQuantizationType[self.kind])
        if not np.isfinite(values).all():
            raise Error(f"{self.path} is damaged: {self.name} holds infinities or NaNs; {AGAIN}")
        return values.reshape(self.shape)

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        """Reads and never maps, since mapped pages would count as the compiler's memory."""
        row_bytes = self.size_bytes // math.prod(self.shape[:-1])
        wanted, order = np.unique(rows, return_inverse=True)
        data = np.empty((len(wanted), row_bytes), np.uint8)
        firsts = np.flatnonzero(np.diff(wanted, prepend=-2) != 1)
        try:
            with self.path.open("rb") as file:
                for first, run in zip(firsts, np.split(data, firsts)[1:], strict=True):
                    file.seek(self.offset_bytes + int(wanted[first]) * row_bytes)
                    if file.readinto(run.data) != run.nbytes:
                        raise Error(f"{self.path} was cut short while it was read; compile again")
        except OSError as failure:
            raise Error(f"cannot read {self.path}: {failure.strerror}; check it") from failure
        return data if np.array_equal(wanted, rows) else data[order]


@dataclass(frozen=True)
class Stored:
    """The text part of a GGUF file or a checkpoint."""

    path: Path  # The file with the settings.
    is_gguf: bool
    kind: str  # A GGUF file's architecture, or a checkpoint's model type.
    settings: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]  # A checkpoint's are without prefixes such as "model.".
    files: tuple[Path, ...]
    left_out: tuple[str, ...]  # The other parts, such as "vision".

    @property
    def place(self) -> Path:
        """The file or the folder that holds the tensors."""
        return self.path if self.is_gguf else self.path.parent
