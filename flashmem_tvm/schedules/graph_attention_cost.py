"""The tilings of a graph's attention, and what each is likely to cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.expr import E, ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.matmul_cost import QUAD_BYTES
from flashmem_tvm.schedules.phone_cost import LOAD, device_share

_CORE_LOCAL_BYTES, _CORE_REGISTERS = 228_000, 1 << 16


@dataclass(frozen=True)
class Tiling:
    """`quads` are an item's columns. A head too wide for them is scored by several groups."""

    rows: int
    items_m: int
    items_n: int
    staged: int
    quads: int
    slices: int
    slice_quads: int

    @property
    def items(self) -> int:
        return self.items_m * self.items_n

    @property
    def group_rows(self) -> int:
        return self.rows * self.items_m

    @property
    def group_quads(self) -> int:
        return self.quads * self.items_n

    @property
    def stretch(self) -> int:
        return LANES * self.items_n

    @property
    def pitch(self) -> int:
        """Odd, so that writing across rows meets no bank twice."""
        return self.items_n + 1

    @property
    def weights_start(self) -> int:
        """The staged values come first. Both take the place of the keys."""
        return self.stretch * self.group_quads * (self.staged == 2)

    @property
    def stage_quads(self) -> int:
        keys = LANES * self.slice_quads * self.pitch * (self.staged > 0)
        return max(keys, self.weights_start + self.group_rows * self.pitch)

    @property
    def local_bytes(self) -> int:
        return (self.stage_quads + self.items) * QUAD_BYTES

    def grid(self, b: E, m: E, n: E) -> tuple[E, E, E]:
        """How many groups there are along each axis."""
        return b, ceil_div(m, self.group_rows), ceil_div(n, LANES * self.group_quads)


def estimate(t: Tiling, extents: Sequence[int], target: Target) -> float:
    return (_phone_estimate if target.is_phone else _server_estimate)(t, extents, target)


def _server_estimate(t: Tiling, extents: Sequence[int], target: Target) -> float:
    """Nanoseconds, by a fit to 700 timings of 12 shapes on an NVIDIA H200; elsewhere a ranking."""
    b, m, n, positions = extents
    groups = math.prod(t.grid(b, m, n))
    turns, registers = ceil_div(groups, target.cores), 60 + LANES * t.rows * (t.quads + 2)
    together = min(_CORE_LOCAL_BYTES // t.local_bytes, _CORE_REGISTERS // (registers * t.items), 32)
    keys, values = t.slices * t.slice_quads, t.group_quads
    jobs = t.slices * ceil_div(t.slice_quads, t.items_m) * (t.staged > 0)
    jobs += ceil_div(values, t.items_m) * (t.staged == 2)
    products, far_keys = t.rows * (keys + values), keys * (t.staged == 0)
    waiting = 575 + 10 * products + 131 * jobs + 34 * keys + 303 * t.slices * (t.staged > 0)
    waiting += 181 * far_keys + 121 * values * (t.staged < 2)
    work = 0.85 * products + 6.2 * (keys + values) + 2.4 * jobs + 2.75 * t.rows * keys
    work += 1.1 * far_keys * t.items_n
    stretch_ns = ceil_div(turns, max(together, 1)) * waiting + turns * t.items / 32 * work
    return ceil_div(positions, t.stretch) * stretch_ns


def _phone_estimate(t: Tiling, extents: Sequence[int], target: Target) -> float:
    """Instructions, with a load counted as in `phone_cost`."""
    b, m, n, positions = extents
    groups = math.prod(t.grid(b, m, n))
    scoring = t.slice_quads * (LANES**2 * t.rows + (3 + LOAD) * (t.rows + LANES))
    adding = t.items_n * (LANES**2 * t.rows * t.quads + (3 + LOAD) * (t.rows + LANES * t.quads))
    weighing = 60 + t.rows * (40 + LANES * t.quads) + t.items_n * (LOAD + LANES)
    far = (t.slice_quads + t.group_quads) * LANES * LOAD / t.items_m
    registers = t.rows * (t.quads + 2) + 2 * t.quads + 2
    own = ceil_div(positions, t.stretch) * (scoring + adding + weighing + far)
    return device_share(groups, t.items, registers, target) * own
