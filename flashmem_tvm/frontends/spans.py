"""Python's `range` and slices, for positions and sizes that a run may choose."""

from dataclasses import dataclass

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.sizes import Extent, Size


@dataclass(frozen=True)
class Span:
    """`count` positions, from `start` on."""

    start: Extent
    count: Extent
    step: int = 1

    @staticmethod
    def of(positions: "range | Span") -> "Span":
        if isinstance(positions, Span):
            return positions
        return Span(positions.start, len(positions), positions.step)

    @staticmethod
    def between(start: Extent, stop: Extent, step: int = 1) -> "Span":
        distance = (stop - start) * (1 if step > 0 else -1)
        return Span(start, sizes.maximum((distance + abs(step) - 1) // abs(step), 0), step)

    @staticmethod
    def backwards(count: Extent) -> "Span":
        return Span(count - 1, count, -1)

    @staticmethod
    def cut(size: Extent, start: Extent | None, stop: Extent | None, step: int = 1) -> "Span":
        """Like `range(size)[start:stop:step]`."""
        first, last = (0, size) if step > 0 else (-1, size - 1)

        def place(at: Extent | None, default: Extent) -> Extent:
            if at is None:
                return default
            return sizes.minimum(sizes.maximum(from_start(at, size), first), last)

        ends = (first, last) if step > 0 else (last, first)
        # A larger step takes no other positions, and would overflow in a kernel.
        most = max(sizes.bound(size), 1)
        return Span.between(
            place(start, ends[0]), place(stop, ends[1]), max(min(step, most), -most)
        )

    @property
    def last(self) -> Extent:
        return self.start + (self.count - 1) * self.step

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.start, Size) and not isinstance(self.count, Size)

    def as_range(self) -> range:
        return range(self.start, self.start + self.count * self.step, self.step)


def from_start(position: Extent, size: Extent) -> Extent:
    """A negative position counts from the end."""
    return sizes.choose(sizes.less(position, 0), position + size, position)
