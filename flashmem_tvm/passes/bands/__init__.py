"""Where a chain of kernels sets the arena's peak, run it a band of rows at a time.

The tensors inside the chain then never exist whole. `tasks` reads the module, `reach` proves which
elements a band touches, and `chains` chooses. No result changes but by the order of a sum.
"""

import dataclasses
from collections.abc import Mapping

import tvm
from tvm import ir, tirx

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.bands import BAND, BandRows
from flashmem_tvm.ir.expr import Axis, load, map_loads, new_buffer, substitute
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.sizes import Extent, Size
from flashmem_tvm.passes.bands.chains import Chain, Part, choose_chains
from flashmem_tvm.passes.bands.tasks import Task, Tasks
from flashmem_tvm.passes.body import Body, Weights


def RunInBands(weights: Weights, band_bytes: int, page_bytes: int) -> tvm.transform.Pass:
    """Takes a module whose weights are cut. A band's largest tensor has `band_bytes` at least."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.RunInBands")
    def run_in_bands(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        tasks = Tasks(Body(module, weights))
        if not (chains := choose_chains(tasks, band_bytes, page_bytes)):
            return module
        body, chain_of = Body(module, weights), {t: chain for chain in chains for t in chain.parts}
        for variable, value in body:
            if (chain := chain_of.get(tasks.of[variable])) is None:
                body.keep(variable, value)
            elif variable.same_as(chain.last.variables[-1]):
                body.replace(variable, _emit(body, chain))
        return body.finish()

    return run_in_bands


def _emit(body: Body, chain: Chain) -> ir.Var:
    functions = {
        task: body.add_kernel(_band_kernel(task, chain), f"{task.calls[0].function.name_hint}_band")
        for task in reversed(list(chain.parts))
    }
    results: dict[Task, ir.Var] = {}
    for band in range(chain.count):
        for task, function in functions.items():
            result = results.get(task) if task is chain.last else None
            windows = {at: results[each] for at, each in task.sources.items() if each in results}
            for call in task.calls:
                inputs = [windows.get(at, body.current(x)) for at, x in enumerate(call.inputs)]
                result = body.emit_launch(function, inputs, (*call.tile, band), result)
            results[task] = result
    return results[chain.last]


def _band_kernel(task: Task, chain: Chain) -> Kernel:
    """Rows count from the band's first. A window is indexed by those, and all else by the old."""
    kernel, part = task.calls[0].kernel, chain.parts[task]
    old, band = kernel.axes[part.axis], Axis.new(BAND, chain.count)
    new = Axis.new(old.var.name, _rows(old.size, part))
    row = band.var * part.advance + new.var + part.first
    inputs, output, windows = list(kernel.inputs), kernel.output, {}
    for at, source in task.sources.items():
        if (theirs := chain.parts.get(source)) is not None:
            shift = part.reaches[at].start(part.first) - theirs.origin
            inputs[at] = new_buffer("x", [theirs.window], str(inputs[at].dtype))
            windows[kernel.inputs[at]] = inputs[at], shift
    index = substitute(kernel.index, {old.var: row if part.written is None else new.var})
    if part.written is not None:
        output = new_buffer("y", [part.window], str(output.dtype))
        windows[kernel.output] = output, 0

    tests = [row >= 0] * (part.first < 0)
    end = (chain.count - 1) * part.advance + part.first + part.rows
    tests += [row < old.extent] * (end > old.extent and not isinstance(old.size, Size))
    kernel = kernel.map_expressions(
        lambda expr: substitute(_in_windows(expr, windows, {old.var: new.var}), {old.var: row})
    )
    tests += [] if kernel.predicate is None else [kernel.predicate]
    b, m, n = (new if axis is old else axis for axis in kernel.axes)
    return dataclasses.replace(
        kernel,
        inputs=tuple(inputs),
        output=output,
        b=b,
        m=m,
        n=n,
        index=index,
        predicate=tirx.all(*tests) if tests else None,
        tile_axes=(*kernel.tile_axes, band),
    )


def _rows(total: Extent, part: Part) -> Extent:
    if not isinstance(total, Size):
        return part.rows
    name = f"rows of {total.key} by {part.advance} from {part.first}"
    return sizes.of(BandRows(name, 0, part.rows, total - part.first, part.advance))


def _in_windows(
    expr: ir.Expr, windows: Mapping[ir.Var, tuple[ir.Var, int]], rows: Mapping[ir.Var, ir.Var]
) -> ir.Expr:
    def moved(at: ir.TensorLoad) -> ir.Expr:
        if at.source not in windows:
            return at
        window, shift = windows[at.source]
        return load(window, [substitute(at.indices[0], rows) + shift])

    return map_loads(expr, moved)
