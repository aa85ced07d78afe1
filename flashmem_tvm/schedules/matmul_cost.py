"""The tilings of a matmul: which ones fit, and which is likely to be fastest."""

import math
from dataclasses import dataclass

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.rule import power_of_two_above

Sizes = tuple[int, int, int, int]  # batches, rows, columns, and the length of the reduction
QUAD_BYTES = 16
_MIN_ITEMS = 32
# Vectors that an item may hold between loading and using them.
_MAX_PENDING_QUADS = 32
_MAX_FETCHED_QUADS = 12
_WARP = 32
_CORE_REGISTERS = 1 << 16
_LAUNCH_NS = 4100
_LONG_CODE = 150


@dataclass(frozen=True)
class Problem:
    """The left operand may be masked by bounds tests, and its steps may lie apart.

    `code_bits` is 0 unless the right one is codes. `schedules.runs` explains the period.
    """

    sizes: Sizes
    is_masked: bool
    is_scattered: bool
    code_bits: int = 0
    period: int = 0
    is_sized: bool = False  # A run chooses the length of the reduction.
    is_irregular: bool = False  # Neighbouring rows do not lie at one fixed distance.

    @property
    def gathering(self) -> int:
        """It grows with the work of addressing the left operand."""
        return self.is_masked + self.is_scattered


@dataclass(frozen=True)
class Tiling:
    """`depth` is how many vectors of the reduction an item takes in each round."""

    rows: int
    quads: int
    items_m: int
    items_n: int
    items_k: int
    depth: int
    staged: int

    @property
    def sums(self) -> int:
        return self.rows * self.quads

    @property
    def plane(self) -> int:
        return self.items_m * self.items_n

    @property
    def items(self) -> int:
        return self.plane * self.items_k

    @property
    def group_rows(self) -> int:
        return self.rows * self.items_m

    @property
    def group_quads(self) -> int:
        return self.quads * self.items_n

    @property
    def round_quads(self) -> int:
        return self.depth * self.items_k

    @property
    def staged_pitch(self) -> int:
        """One more than the rows, so that writing along the reduction meets no bank twice."""
        return self.group_rows + 1

    @property
    def staged_quads(self) -> int:
        return self.staged * self.round_quads * (self.staged_pitch + LANES * self.group_quads)

    def local_room(self, target: Target) -> int:
        """With few sums, Adreno may run it in waves twice as wide, as it would half the items."""
        return target.local_room(self.items if self.sums > LANES else self.items // 2)

    def local_quads(self, target: Target) -> int:
        """Staging and the final sum use the same memory; the sum halves itself until it fits."""
        parts = self.items * self.sums if self.items_k > 1 else 0
        while parts * QUAD_BYTES > self.local_room(target):
            parts //= 2
        return max(parts, self.plane * self.sums * (self.items_k > 1), self.staged_quads)

    def fits(self, target: Target) -> bool:
        room = target.local_bytes // QUAD_BYTES
        if (
            not _MIN_ITEMS <= self.items <= target.max_group_size
            or self.sums > target.register_quads
            or self.staged_quads > room
            or (self.items_k > 1 and self.items * self.sums > 2 * room)
        ):
            return False
        if not self.staged:
            return self.depth * (self.rows + LANES * self.quads) <= _MAX_PENDING_QUADS
        fetched = ceil_div(self.group_rows * self.round_quads, self.items)
        fetched += LANES * ceil_div(self.group_quads * self.round_quads, self.items)
        return fetched <= _MAX_FETCHED_QUADS

    def suits(self, sizes: Sizes) -> bool:
        _, m, n, k = sizes
        # Beyond the problem's size, items only idle; but a tiny problem still needs one tiling.
        is_smallest = self.items == self.items_n == _MIN_ITEMS and self.sums * self.depth == 1
        return (is_smallest and not self.staged) or (
            self.group_rows <= power_of_two_above(m)
            and self.group_quads <= power_of_two_above(ceil_div(n, LANES))
            and self.round_quads <= power_of_two_above(ceil_div(k, LANES))
        )


def estimate(tiling: Tiling, problem: Problem, target: Target) -> float:
    """Nanoseconds, on the GPU that the coefficients were fitted to; elsewhere only a ranking.

    They come from a least-squares fit to 4,100 timings of 49 kernels on an NVIDIA H100, where the
    tiling with the lowest estimate takes on average 13% longer than the fastest one timed.
    """
    t, (b, m, n, k) = tiling, problem.sizes
    groups = b * ceil_div(m, t.group_rows) * ceil_div(n, LANES * t.group_quads)
    turns, rounds = ceil_div(groups, target.cores), ceil_div(k, LANES * t.round_quads)
    warps = turns * t.items / _WARP
    # A core with few warps cannot hide their latency, and takes as long as one with more.
    busy = math.hypot(warps, target.busy_items / target.cores / _WARP)
    operands = t.rows + LANES * t.quads
    if t.staged:
        steps, unrolled = rounds * t.depth, 1
        lefts, rights = t.rows / t.items_n, LANES * t.quads / t.items_m
        near_ns = operands * (1.04 if target.fast_local_memory else 4.0)
    else:
        steps, unrolled = ceil_div(k, LANES * t.items_k), t.depth
        lefts, rights = t.rows, LANES * t.quads
        near_ns = 0.3 * t.rows * min(t.items_m, ceil_div(_WARP, t.items_n))
    arithmetic_ns = busy * (1.6 * t.sums + 3.45 * problem.gathering * lefts)
    loading_ns = warps * (near_ns + rights * (1.83 + 1.11 / t.items_n))
    traffic_ns = 3.25 * turns * t.items_k * (t.group_rows + LANES * t.group_quads) / _WARP
    registers = min(30 + LANES * (t.sums + operands * unrolled), 255)
    waves = ceil_div(turns, max(1, _CORE_REGISTERS // (registers * t.items)))
    # The fit gave 110, with operands in the cache. Inside a model, weights come from memory.
    waiting_ns = 200 * waves * rounds
    joining_ns = 4.16 * warps * t.sums + 11.7 * waves * max(t.items_k, t.sums)
    total_ns = _LAUNCH_NS + steps * (arithmetic_ns + loading_ns + traffic_ns) + waiting_ns
    # Among near equals, prefer short code: the driver compiles it on a model's first ever run.
    length = unrolled * (t.sums + 2 * problem.gathering * lefts)
    return (total_ns + joining_ns * (t.items_k > 1)) * (1 + length / _LONG_CODE)
