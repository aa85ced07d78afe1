"""A weight: a name, a shape and a way to read it. The IR never holds the array."""

from __future__ import annotations

import mmap
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant tensor that stays on disk until it is packed.

    `read` may be called many times and its result is never written to. Where it can, it returns a
    view of a fresh file mapping, so that only the parts touched take memory, and only while the
    result is alive.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    codes: Codes | None = None

    @staticmethod
    def from_array(name: str, array: np.ndarray) -> Weight:
        return Weight(name, array.shape, array.dtype.name, lambda: array)

    @staticmethod
    def from_codes(name: str, codes: Codes) -> Weight:
        """The float32 weight that quantised `codes` stand for."""

        def read() -> np.ndarray:
            values = codes.values.read().astype(np.float32)
            return np.asarray((values - codes.zero.read()) * codes.scale.read(), np.float32)

        return Weight(name, codes.values.shape, "float32", read, codes)

    def rearranged(
        self, shape: tuple[int, ...], move: Callable[[np.ndarray], np.ndarray]
    ) -> Weight:
        """This weight after `move`, which may reorder, drop or repeat elements, and no more."""
        if self.codes is None:
            return Weight(self.name, shape, self.dtype, lambda: move(self.read()))
        parts = (self.codes.values, self.codes.scale, self.codes.zero)
        return Weight.from_codes(
            self.name, Codes(self.codes.bits, *(part.rearranged(shape, move) for part in parts))
        )


class Reader:
    """Reads weights that are asked for part by part, from any thread, and holds the last two.

    A computed weight is kept, so that it is computed once. A view of a file is mapped anew each
    time, so that the parts already used leave memory.
    """

    def __init__(self) -> None:
        self._held: deque[tuple[Weight, np.ndarray]] = deque(maxlen=2)
        self._lock = threading.Lock()

    def __call__(self, weight: Weight) -> np.ndarray:
        with self._lock:
            for held, array in self._held:
                if held is weight:
                    return array
            array = owner = weight.read()
            while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
                owner = base
            if not isinstance(owner, mmap.mmap):
                self._held.append((weight, array))
            return array


@dataclass(frozen=True, eq=False)
class Codes:
    """The integers behind a quantised weight: weight = (values - zero) * scale.

    `values` is uint8 in [0, 2**bits), with `bits` 4 or 8. `scale` and `zero` are float32 and have
    the full shape too, usually as broadcast views, so that one rearrangement serves all three.
    """

    bits: int
    values: Weight
    scale: Weight
    zero: Weight
