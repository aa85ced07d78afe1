"""A launch that computes one band of a kernel's rows. Its last tile number says which."""

from collections.abc import Sequence
from dataclasses import dataclass

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.sizes import Extent, Variable

BAND = "band"  # the name of that tile axis


@dataclass(frozen=True, eq=False)
class BandRows(Variable):
    """A band's rows, where a run chooses how many there are in all. No package holds it.

    The first band could have `remaining` rows, and each later one `advance` fewer.
    """

    remaining: Extent
    advance: int


def is_banded(kernel: Kernel) -> bool:
    return any(axis.var.name == BAND for axis in kernel.tile_axes)


def in_launch(size: Extent, tile: Sequence[int]) -> Extent:
    """One of a kernel's sizes, for the launch with these tile numbers."""
    values: dict[Variable, Extent] = {
        each: sizes.minimum(sizes.maximum(each.remaining - tile[-1] * each.advance, 0), each.high)
        for each in sizes.variables_of(size)
        if isinstance(each, BandRows)
    }
    return sizes.substitute(size, values) if values else size
