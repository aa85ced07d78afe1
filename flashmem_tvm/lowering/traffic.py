"""The memory traffic of a kernel, which the planner weighs against its arithmetic."""

import functools
import math

import numpy as np
from tvm import ir

from flashmem_tvm.ir.expr import live_volume, loads_in, shape_of, variables_in
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.sizes import Extent, bound
from flashmem_tvm.schedules.operands import decoded


def traffic_bytes(kernel: Kernel) -> int:
    """At the bounds."""
    return bound(live_traffic_bytes(kernel))


# The launches of one kernel come in runs, and share the object.
@functools.lru_cache(maxsize=64)
def live_traffic_bytes(kernel: Kernel) -> Extent:
    """The bytes that a launch reads and writes, if it touches each element once."""
    axes = dict.fromkeys(kernel.all_axes)
    touched: dict[ir.Var, Extent] = {}
    for expression in (kernel.value, *(each.value for each in kernel.reductions)):
        for at in loads_in(decoded(kernel, expression)):
            used = set().union(*map(variables_in, at.indices))
            elements = live_volume(axis for axis in axes if axis.var in used)
            touched[at.source] = touched.get(at.source, 0) + elements
    counts = [(buffer, _distinct(count, buffer)) for buffer, count in touched.items()]
    counts.append((kernel.output, live_volume(kernel.axes)))
    return sum(count * np.dtype(str(buffer.dtype)).itemsize for buffer, count in counts)


def _distinct(loads: Extent, buffer: ir.Var) -> Extent:
    """Where loads overlap, as a convolution's do, they do so as often as at the bounds."""
    most, size = bound(loads), math.prod(shape_of(buffer))
    shared = math.gcd(most, size)
    return loads if most <= size else loads * (size // shared) // (most // shared)
