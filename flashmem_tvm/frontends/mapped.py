"""Weights that are a run of bytes in a file."""

import math
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.weights import Weight


def mapped_weight(
    name: str, shape: tuple[int, ...], dtype: np.dtype, path: Path, offset: int
) -> Weight:
    """The little-endian array at `offset` in `path`. Each read maps the file afresh."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes == 0:
        return Weight.from_array(name, np.empty(shape, dtype))
    file_bytes = path.stat().st_size
    if not 0 <= offset <= file_bytes - size_bytes:
        raise Error(
            f"weight {name!r} needs {size_bytes} bytes at offset {offset} of {path}, which has "
            f"only {file_bytes}; the file is cut short, so download or export it again"
        )

    def read() -> np.ndarray:
        try:
            mapping = np.memmap(path, np.uint8, "r", offset, size_bytes)
        except (OSError, ValueError) as failure:
            raise Error(
                f"cannot read weight {name!r} from {path} ({failure}); keep the file readable and "
                "unchanged until the compile ends"
            ) from failure
        return np.asarray(mapping).view(dtype).reshape(shape)

    return Weight(name, shape, dtype.name, read)
