"""The kernel that copies a tensor: into the state, and into and out of regions."""

from flashmem_tvm.ir.expr import Axis, as_index, load, new_buffer
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.sizes import Extent


def copy_kernel(source: int, target: int, dtype: str, count: Extent, start: Extent = 0) -> Kernel:
    """Puts the first `count` elements of one buffer in another, from `start` on."""
    x, y = new_buffer("x", [source], dtype), new_buffer("y", [target], dtype)
    b, m, n = Axis.new("b", 1), Axis.new("m", 1), Axis.new("n", count)
    return Kernel((x,), y, b, m, n, (), as_index(start) + n.var, load(x, [n.var]))
