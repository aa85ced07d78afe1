"""The least and greatest element of integer tensors that are computed from sizes.

A model of fixed shape has its positions and token types as constants. With a range they are
computed by each run, and a gather that provably stays in bounds is spared its guard.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.sizes import Extent

op = relax.op
_MOVES = (op.reshape, op.permute_dims, op.strided_slice, op.take, op.astype, op.tile)
_INDEX_TYPES = ("int32", "int64")


class IndexRanges:
    """Only ranges from 0 up are kept, so that sums and products rise with their operands."""

    def __init__(self) -> None:
        self._ends: dict[Tensor, tuple[Extent, Extent]] = {}

    def are_below(self, indices: Tensor, size: Extent) -> bool:
        ends = self._of(indices)
        return ends is not None and sizes.is_at_most(ends[1], size - 1)

    def note(self, x: Tensor, low: Extent, high: Extent) -> Tensor:
        if x.dtype in _INDEX_TYPES and not sizes.is_fixed(x.shape) and sizes.bound(high) < 1 << 31:
            self._ends[x] = low, high
        return x

    def moved(self, x: Tensor, source: Tensor) -> Tensor:
        """`x` has only elements of `source`."""
        ends = None if sizes.is_fixed(x.shape) else self._of(source)
        return x if ends is None else self.note(x, *ends)

    def applied(
        self, x: Tensor, operator: Callable[..., Any], operands: Sequence[Tensor]
    ) -> Tensor:
        if operator in _MOVES:
            return self.moved(x, operands[0])
        if operator not in (op.add, op.multiply) or sizes.is_fixed(x.shape):
            return x
        a, b = map(self._of, operands)
        if a is None or b is None:
            return x
        low, high = (p + q if operator is op.add else p * q for p, q in zip(a, b, strict=True))
        return self.note(x, low, high)

    def _of(self, x: Tensor) -> tuple[Extent, Extent] | None:
        if x.dtype not in _INDEX_TYPES or x.size == 0:
            return None
        if x.sizes is not None and x.size == 1:
            low = high = x.sizes.item()
        elif x.is_small:
            low, high = int(x.array().min()), int(x.array().max())
        else:
            return self._ends.get(x)
        return (low, high) if sizes.is_at_most(0, low) else None
