"""Say in the IR what each launch needs before it runs, and what it frees."""

import bisect
import itertools
from collections import defaultdict

import tvm
from tvm import ir, relax

from flashmem_tvm.ir.bands import is_banded
from flashmem_tvm.ir.calls import packed_name
from flashmem_tvm.ir.graph import FORK
from flashmem_tvm.package.program import SlotClass
from flashmem_tvm.passes.body import Body, Weights
from flashmem_tvm.passes.pack_pages import read_pages

NEED_PAGE = "flashmem.need_page"
FREE_PAGE = "flashmem.free_page"
FREE_TENSOR = "flashmem.free_tensor"
# A page is freed and read again when this many others of its class start between two of its uses.
_PAGES_BETWEEN_VISITS = 3


def AnnotateLaunches(weights: Weights) -> tvm.transform.Pass:
    """Takes a module whose pages are packed. Lowering makes visits and lifetimes of the notes."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.AnnotateLaunches")
    def annotate(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        needs, frees, last_uses = _lifetimes(Body(module, weights))
        body = Body(module, weights)

        def note(function: str, operand: ir.Expr) -> None:
            body.emit(relax.call_pure_packed(function, operand, ty_args=ir.TupleType([])))

        for position, (variable, value) in enumerate(body):
            for page in needs[position]:
                note(NEED_PAGE, relax.prim_value(page))
            body.keep(variable, value)
            for page in frees[position]:
                note(FREE_PAGE, relax.prim_value(page))
            for tensor in last_uses[position]:
                note(FREE_TENSOR, body.current(tensor))
        return body.finish()

    return annotate


def _lifetimes(
    body: Body,
) -> tuple[dict[int, list[int]], dict[int, list[int]], dict[int, list[ir.Var]]]:
    """By binding: the pages that it needs, the pages that it frees, the tensors that it frees."""
    pages = read_pages(body.module)
    page_of = {name: number for number, page in enumerate(pages) for name in page.offsets}
    uses: dict[int, list[int]] = defaultdict(list)
    last_use: dict[ir.Var, int] = {}
    forks: list[int] = []
    unbanded: list[int] = []
    for position, (_, value) in enumerate(body):
        if packed_name(value) == FORK:
            forks.append(position)
        if (call := body.kernel_call(value)) is None or not is_banded(call.kernel):
            unbanded.append(position)
        for operand in body.reads(value):
            if body.weight(operand) is None:
                last_use[operand] = position
            else:
                uses[page_of[operand.name]].append(position)

    starts: dict[SlotClass, list[int]] = defaultdict(list)
    for page, positions in uses.items():
        starts[pages[page].slot_class] += positions[:1]
    needs, frees, last_uses = defaultdict(list), defaultdict(list), defaultdict(list)
    for page, positions in uses.items():
        others = starts[pages[page].slot_class]
        needs[positions[0]].append(page)
        for use, next_use in itertools.pairwise(positions):
            between = bisect.bisect(others, next_use) - bisect.bisect(others, use)
            crosses_fork = bisect.bisect(forks, use) != bisect.bisect(forks, next_use)
            # Every band of a chain needs all its pages.
            in_chain = bisect.bisect_left(unbanded, use) == bisect.bisect(unbanded, next_use)
            if (between >= _PAGES_BETWEEN_VISITS and not in_chain) or crosses_fork:
                frees[use].append(page)
                needs[next_use].append(page)
        frees[positions[-1]].append(page)
    outputs = set(body.outputs())
    for tensor, position in last_use.items():
        if tensor not in outputs:
            last_uses[position].append(tensor)
    return needs, frees, last_uses
