"""Offsets for activations, so that tensors that are never alive together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.errors import Error

ALIGNMENT_BYTES = 128
_MOST_BYTES = (1 << 31) - 1  # that kernels can address in one buffer


@dataclass(frozen=True)
class Lifetime:
    """A tensor that is alive from step `first` to step `last`, both included."""

    size_bytes: int
    first: int
    last: int


def place_tensors(tensors: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offsets, and the arena's size. Largest first, each in the lowest gap that fits."""
    if not tensors:
        return [], 0
    sizes = np.array([-(-each.size_bytes // ALIGNMENT_BYTES) for each in tensors]) * ALIGNMENT_BYTES
    firsts, lasts = np.array([(each.first, each.last) for each in tensors]).T
    offsets = np.full(len(tensors), -1)
    for at in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (firsts <= lasts[at]) & (lasts >= firsts[at]))
        offset = 0
        for rival in rivals[np.argsort(offsets[rivals])]:
            if offsets[rival] - offset >= sizes[at]:
                break
            offset = max(offset, offsets[rival] + sizes[rival])
        offsets[at] = offset
    return offsets.tolist(), int((offsets + sizes).max())


def check_addressable(size_bytes: int, what_needs: str, remedy: str) -> None:
    if size_bytes > _MOST_BYTES:
        raise Error(
            f"{what_needs} {size_bytes >> 20} MiB at once and at most {_MOST_BYTES >> 20} MiB "
            f"can be addressed; {remedy}"
        )
