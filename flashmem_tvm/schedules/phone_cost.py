"""The tilings of a matmul on a phone: which ones keep its occupancy, and how much each executes."""

import functools
import math
from dataclasses import dataclass

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.matmul_cost import QUAD_BYTES, Problem, Tiling

# Halves are added up for at most this many steps. Their error grows with the root of that.
_MOST_HALF_STEPS = 64
# Where a run chooses the reduction's length, what is left after the last run should be short.
_MOST_SIZED_STEPS = 16
# A run's start, and a step after the last run, each cost about as much as this many steps.
_START_STEPS = 3
# A load keeps the one path to the cache busy for about as long as this many multiply-adds take.
LOAD = 8
_MIN_ITEMS = 64
# For a kernel whose registers would halve the occupancy, or spill.
_CROWDING = 4


@dataclass(frozen=True)
class Inner:
    """A run has `length` steps, and the inner loop takes them `together`."""

    length: int
    together: int
    scales_sums: bool
    is_half: bool


def keeps_occupancy(tiling: Tiling, target: Target) -> bool:
    """Local memory is only for joining the parts of a split reduction."""
    joined_bytes = QUAD_BYTES * tiling.items * tiling.sums * (tiling.items_k > 1)
    return (
        not tiling.staged
        and tiling.depth <= (4 if tiling.rows == 1 else 2)
        and joined_bytes <= 2 * tiling.local_room(target)
    )


def inner_of(tiling: Tiling, problem: Problem, target: Target) -> Inner:
    scales_sums = problem.code_bits > 0 and 2 * tiling.sums <= target.register_quads
    is_half = target.capabilities.half_arithmetic and not scales_sums
    steps = LANES * tiling.depth
    most = _MOST_SIZED_STEPS if problem.is_sized else _MOST_HALF_STEPS if is_half else math.inf
    k = _MOST_SIZED_STEPS * tiling.items_k if problem.is_sized else problem.sizes[3]
    length = _run_length(k, problem.period, tiling.items_k, steps, most)
    return Inner(length, min(steps if length % LANES == 0 else 1, length), scales_sums, is_half)


@functools.cache
def _run_length(k: int, period: int, items_k: int, steps: int, most: float) -> int:
    longest = int(min(max(k, steps), most))
    lengths = [each for each in range(1, longest + 1) if period % each == 0]
    aligned = [each for each in lengths if each % steps == 0]

    def cost(length: int) -> int:
        runs, rest = (ceil_div(each, items_k) for each in divmod(k, length))
        return runs * (length + _START_STEPS) + rest * _START_STEPS

    return min(aligned or [each for each in lengths if each % LANES == 0] or lengths, key=cost)


def estimate(tiling: Tiling, problem: Problem, target: Target) -> float:
    """Instructions, as Mesa's Adreno compiler makes them. No phone has been timed to check it."""
    t, (b, m, n, k), inner = tiling, problem.sizes, inner_of(tiling, problem, target)
    is_aligned = inner.together % LANES == 0
    left = t.rows * (3 + LOAD) / (LANES if is_aligned and not problem.is_scattered else 1)
    left += t.rows * problem.is_masked * (1 if is_aligned else 6)
    steps_a_texel = inner.together if problem.code_bits == 4 else 1
    right = t.quads * (LOAD + (3 if is_aligned else 8)) / steps_a_texel
    right += t.quads * LANES * (3 - inner.scales_sums) * (problem.code_bits > 0)
    step = LANES * t.sums + left + right + t.rows * inner.scales_sums + 5 / inner.together
    start = 6 + t.rows * (3 + 14 * problem.is_masked)
    start += 2 * LANES * t.sums * (inner.scales_sums or inner.is_half)
    runs, rest = (ceil_div(each, t.items_k) for each in divmod(k, inner.length))
    own = runs * (start + inner.length * step) + rest * _START_STEPS * step + 60
    own += t.sums * (40 if t.items_k == 1 else 6 * LOAD + 40 / t.items_k)
    # What a group's items share comes from the nearest cache. The rest comes from further away.
    far = (t.group_rows / LANES + t.group_quads) * k * LOAD / t.plane / t.items_k
    groups = math.prod(t.grid(b, m, n))
    # Adreno may run a larger group that multiplies halves in half as many waves, twice as wide.
    is_wide = inner.is_half and target.item_local_bytes and t.items > _MIN_ITEMS
    registers = math.inf if is_wide else _registers(t, problem, inner)
    return device_share(groups, t.items, registers, target) * (own + far)


def device_share(groups: int, items: int, registers: float, target: Target) -> float:
    """What one item's work is multiplied by. Too few to hide their loads take as long as more."""
    busy = math.hypot(groups * max(items, _MIN_ITEMS), target.busy_items / 2)
    return busy * (_CROWDING if registers > target.register_room else 1)


def _registers(tiling: Tiling, problem: Problem, inner: Inner) -> float:
    """In quads: the sums, a turn's rows with any addresses and tests, and half of its texels."""
    t, width = tiling, 0.5 if inner.is_half else 1
    sums = t.sums * (1 + width * (inner.scales_sums or inner.is_half))
    # The rows of a plain operand lie at fixed distances, and so share an address.
    rows = t.rows * (inner.together + problem.is_masked + problem.is_irregular) / LANES
    texels = t.quads * (2 if problem.code_bits == 4 else inner.together * width / 2)
    return sums + rows + texels + 2 * t.quads * (problem.code_bits > 0 and not inner.scales_sums)
