"""What the overlap planner needs to know about a kernel, beside its arithmetic."""

import functools
import math

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.ir.expr import loads_in, shape_of, variables_in
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.stage import Reducer
from flashmem_tvm.package.program import OperatorClass


# The launches of one kernel come in runs, and share the object.
@functools.lru_cache(maxsize=64)
def operator_class(kernel: Kernel) -> OperatorClass:
    if not kernel.reductions:
        return OperatorClass.ELEMENTWISE
    is_product = all(
        each.reducer is Reducer.SUM
        and isinstance(each.value, tirx.Mul)
        and kernel.n.var in variables_in(each.value)
        for each in kernel.reductions
    )
    return OperatorClass.CONTRACTION if is_product else OperatorClass.ROWS


@functools.lru_cache(maxsize=64)
def traffic_bytes(kernel: Kernel) -> int:
    """The bytes that a launch reads and writes, if it touches each element once."""
    axes = (*kernel.axes, *(each.k for each in kernel.reductions))
    touched: dict[ir.Var, int] = {}
    for expression in (kernel.value, *(each.value for each in kernel.reductions)):
        for at in loads_in(expression):
            used = set().union(*map(variables_in, at.indices))
            elements = math.prod(axis.extent for axis in axes if axis.var in used)
            touched[at.source] = touched.get(at.source, 0) + elements
    sizes = [(buffer, min(count, math.prod(shape_of(buffer)))) for buffer, count in touched.items()]
    sizes.append((kernel.output, math.prod(axis.extent for axis in kernel.axes)))
    return sum(count * np.dtype(str(buffer.dtype)).itemsize for buffer, count in sizes)
