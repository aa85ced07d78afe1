"""The keys that version 1 of the records gave to kernels and models, for finding them there.

They hash TVM's printed text, with each operand's decoding written out as it then was. Nothing here
may follow a change elsewhere.
"""

import functools
import hashlib

from tvm import ir, tirx

from flashmem_tvm.compiler.options import Options
from flashmem_tvm.ir.expr import cast, load, loads_in, new_buffer, offset_of, shape_of
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.operands import Operand, Storage
from flashmem_tvm.schedules.rule import Rule


def model_key(graph: Graph, options: Options) -> str:
    choices = (options.precision.value, options.storage.value, options.half_activations)
    text = repr((graph.module.script(), *choices, options.target.name))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def workload(rule: Rule) -> str | None:
    """None for a kernel that no such record can describe."""
    kernel, target = rule.kernel, rule.target
    if kernel.sizes or len(kernel.operands) > 1:
        return None
    if kernel.operands:
        (operand,) = kernel.operands
        if operand.codes is not None and operand.codes.bits not in (4, 8):
            return None
        stored = kernel.inputs[operand.position]
        if operand.codes is not None and str(stored.dtype) == "uint32":  # They lay in bytes then.
            shape = (4 * shape_of(stored)[0], *shape_of(stored)[1:])
            kernel = kernel.with_input(
                operand.position, new_buffer(stored.name, shape, "uint8", stored.scope())
            )
        kernel = kernel.with_loads(operand.elements, functools.partial(_element, kernel, operand))
    expressions = [each.value for each in kernel.reductions] or [kernel.value]
    axes = kernel.all_axes
    sizes = "x".join(str(axis.extent) for axis in axes)
    buffers = [(str(at.source.dtype), at.source.scope()) for e in expressions for at in loads_in(e)]
    name = target.name + "+half" * target.capabilities.half_arithmetic
    text = repr((name, buffers, [str(each) for each in expressions]))
    return f"{rule.name}-{sizes}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _element(kernel: Kernel, operand: Operand, at: list[ir.Expr]) -> ir.Expr:
    (b, k, n), (batches, rows, columns), codes = at, shape_of(operand.elements), operand.codes
    buffer, is_packed = kernel.inputs[operand.position], codes is not None and codes.bits == 4
    row = (b * rows + k) // 2 if is_packed else b * rows + k
    strip = [row // 4 * (columns // 4) + n // 4, row % 4, n % 4]
    place = strip if operand.storage is Storage.TEXTURE else [row * columns + n]
    value = cast(load(buffer, place), "float32")
    if is_packed:
        high = tirx.floor(value * tirx.const(1 / 16, "float32"))
        value = tirx.Select(k % 2 < 1, value - high * tirx.const(16, "float32"), high)
    if str(buffer.dtype) != "float32":
        value = tirx.Cast("float32", value)
    if codes is None:
        return value
    groups = shape_of(kernel.inputs[codes.scales])[0] // (batches * columns)
    index = offset_of([b, k // codes.group if groups > 1 else 0, n], [groups * columns, columns, 1])
    zero = tirx.const(codes.zero, "float32")
    if codes.zeros is not None:
        zero = cast(load(kernel.inputs[codes.zeros], [index]), "float32")
    return (value - zero) * cast(load(kernel.inputs[codes.scales], [index]), "float32")
