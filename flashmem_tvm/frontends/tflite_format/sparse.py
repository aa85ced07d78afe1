"""Expands TFLite's sparse tensors, whose axes are each dense or compressed, perhaps in blocks."""

from typing import Any

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.support.extras import require

_INDEX_VECTORS = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}


def dense_weight(values: Weight, shape: tuple[int, ...], sparsity: Any) -> Weight:
    order = sparsity.TraversalOrderAsNumpy().tolist()
    blocked_axes = [sparsity.BlockMap(i) for i in range(sparsity.BlockMapLength())]
    levels = [sparsity.DimMetadata(i) for i in range(len(order))]
    sizes = [level.DenseSize() for level in levels]
    compressed = [
        (
            _indices(level.ArraySegmentsType(), level.ArraySegments()),
            _indices(level.ArrayIndicesType(), level.ArrayIndices()),
        )
        if level.Format()
        else None
        for level in levels
    ]

    def coordinates() -> list[np.ndarray]:
        """For each level, where every stored value lies along it."""
        found: list[np.ndarray] = []
        count = 1
        for size, level in zip(sizes, compressed, strict=True):
            children = np.full(count, size) if level is None else np.diff(level[0])
            if children.sum() > min(np.prod(shape), limits.MAX_ELEMENTS):
                raise ValueError("it has more values than elements")
            own = np.tile(np.arange(size), count) if level is None else level[1]
            found, count = [*(np.repeat(parent, children) for parent in found), own], own.size
        return found

    def read() -> np.ndarray:
        dense = np.zeros(shape, values.dtype)
        try:
            by_axis = dict(zip(order, coordinates(), strict=True))
            for inner, axis in enumerate(blocked_axes, len(shape)):
                by_axis[axis] = by_axis[axis] * sizes[order.index(inner)] + by_axis[inner]
            dense[tuple(by_axis[axis] for axis in range(len(shape)))] = values.read()
        except (ValueError, LookupError) as failure:
            raise Error(
                f"sparse weight {values.name!r} is damaged ({failure}); convert the model again"
            ) from failure
        return dense

    return Weight(values.name, shape, values.dtype, read)


def _indices(kind: int, table: Any) -> np.ndarray:
    vector = getattr(require("tflite", "tflite"), _INDEX_VECTORS[kind])()
    vector.Init(table.Bytes, table.Pos)
    return np.array(vector.ValuesAsNumpy() if vector.ValuesLength() else [], np.int64)
