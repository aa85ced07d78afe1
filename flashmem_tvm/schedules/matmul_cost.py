"""The tilings of a matmul: which ones fit, and which is likely to be fastest."""

import math
from dataclasses import dataclass

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.expr import E, ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.rule import power_of_two_above

Sizes = tuple[int, int, int, int]  # batches, rows, columns, and the length of the reduction
QUAD_BYTES = 16
UNROLLED = 2  # a value of `staged`
_MIN_ITEMS, _MIN_UNROLLED_ITEMS = 32, 128
# Vectors that an item may hold between loading and using them.
_MAX_PENDING_QUADS = 32
_MAX_FETCHED_QUADS = 12
_WARP = 32
_CORE_REGISTERS, _CORE_LOCAL_BYTES = 1 << 16, 132_000
_LAUNCH_NS = 3100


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
    """`depth` is how many vectors of the reduction an item takes in each round.

    Only an unrolled one has sums that are no power of two. With those, a large GPU's cores can get
    equal shares of almost any size.
    """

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
    def copies(self) -> int:
        """Of the code that multiplies."""
        return 1 if self.staged == 1 else self.depth

    @property
    def staged_pitch(self) -> int:
        """One more than the rows, so that writing along the reduction meets no bank twice."""
        return self.group_rows + 1

    @property
    def staged_quads(self) -> int:
        quads = self.round_quads * (self.staged_pitch + LANES * self.group_quads)
        return quads if self.staged else 0

    def grid(self, b: E, m: E, n: E) -> tuple[E, E, E]:
        """How many groups there are along each axis."""
        return b, ceil_div(m, self.group_rows), ceil_div(n, LANES * self.group_quads)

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
        if self.staged == UNROLLED:
            is_large = self.items >= _MIN_UNROLLED_ITEMS and 1 not in (self.depth, self.sums)
            if not (is_large and target.fast_local_memory):
                return False
        elif self.sums != power_of_two_above(self.sums):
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

    They come from a least-squares fit to 5,467 timings of 67 kernels on an NVIDIA H200, where the
    tiling with the lowest estimate takes on average 4% longer than the fastest one timed.
    """
    t, (b, m, n, k) = tiling, problem.sizes
    items, sums, operands = t.items, t.sums, t.rows + LANES * t.quads
    groups = math.prod(t.grid(b, m, n))
    turns, rounds = ceil_div(groups, target.cores), ceil_div(k, LANES * t.round_quads)
    # What the group loads in a round, and what one item holds of that.
    lefts, rights = t.group_rows * t.round_quads, t.group_quads * t.round_quads
    own_lefts = ceil_div(lefts, items) if t.staged else t.rows * t.depth
    held = own_lefts + LANES * (ceil_div(rights, items) if t.staged else t.quads * t.depth)
    registers = min(28 + LANES * (sums + held + operands * (t.staged > 0)), 255)
    local_quads = t.local_quads(target)
    together = min(
        _CORE_REGISTERS // (registers * items),
        _CORE_LOCAL_BYTES // (QUAD_BYTES * local_quads + 1024),
        32,
    )
    waves, warps = ceil_div(turns, max(together, 1)), turns * items / _WARP
    # A core with few warps cannot hide their latency, and takes as long as one with more.
    busy = math.hypot(warps, 3 * waves)
    step_ns, round_ns = 1.9 * busy * sums, 208.0 * waves
    if t.staged:
        steps, near_ns = rounds * t.depth, 0.62 if t.staged == UNROLLED else 1.12
        step_ns += warps * operands * (near_ns if target.fast_local_memory else 4.0)
        round_ns += turns * (2.17 * lefts + 6.21 * rights + 88 * t.round_quads) / _WARP
        round_ns += 4.27 * busy * own_lefts * problem.gathering + 5 * waves * held
    else:
        steps = ceil_div(k, LANES * t.items_k)
        step_ns += warps * (t.rows * (1.02 + 0.06 * ceil_div(_WARP, t.items_n)) + 10.8 * t.quads)
        step_ns += 0.76 * turns * t.items_k * (t.group_rows + LANES * t.group_quads) / _WARP
        step_ns += 2.17 * busy * t.rows * problem.gathering
    is_halved = t.items_k > 1 and items * sums > local_quads
    finishing_ns = waves * (198 * ceil_div(sums, t.items_k) + 11.2 * t.items_k + 770 * is_halved)
    # Among near equals, prefer short code: the driver compiles it on a model's first ever run.
    length = t.copies * sums + 2 * problem.gathering * own_lefts
    total_ns = _LAUNCH_NS + steps * step_ns + rounds * round_ns + 8.66 * warps * sums
    return total_ns + finishing_ns + 3 * length
