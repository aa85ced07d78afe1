"""Kernel rewriting: a TIR pass that has a kernel's main loop copy a later page into a texture.

Every work item copies the same number of texels, and one beyond the page's end copies its last
texel again, so the copy adds no branch.
"""

import tvm
import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir.expr import as_index, cast, ceil_div
from flashmem_tvm.ir.kernel import LANES, TEXTURE_SCOPE
from flashmem_tvm.package.program import Format, SlotClass
from flashmem_tvm.schedules.expressions import QUAD

# The formats that a kernel can write, and the type in which it reads their pages.
CARRIED = {Format.FLOAT32: "float32", Format.FLOAT16: "float16", Format.UNORM8: "uint8"}


def CarryPage(image: SlotClass, has_live_groups: bool = False) -> tvm.transform.Pass:
    """Takes scheduled functions that have a main loop.

    Each gains two bindings, the page in a buffer and the texture, and a constant: the page's last
    texel. One whose work groups follow the sizes gains their number as well.
    """

    @tirx.transform.prim_func_pass(opt_level=0, name="flashmem.CarryPage")
    def carry_page(
        function: tirx.PrimFunc, _module: tvm.IRModule, _: tvm.transform.PassContext
    ) -> tirx.PrimFunc:
        page = ir.Var("page", ir.PointerType(ir.PrimType(CARRIED[image.format]), "global"))
        texture = ir.Var("texture", ir.PointerType(ir.PrimType("float32"), TEXTURE_SCOPE))
        last = ir.Var("last_texel", "int32")
        groups, items = function.body, function.body.body
        live = [ir.Var("groups", "int32")] * has_live_groups
        all_items = (tirx.max(live[0], 1) if live else groups.value) * items.value
        own = groups.node.var * items.value + items.node.var

        def copy(step: ir.Expr) -> tirx.Stmt:
            at = ir.Var("texel", "int32")
            x, y = (each(at, image.width_texels) for each in (tirx.truncmod, tirx.truncdiv))
            value = _read_texel(image.format, page, at)
            store = Intrinsic.WRITE_TEXEL("void", texture, x, y, value)
            index = tirx.Bind(at, tirx.min(step * all_items + own, last))
            return tirx.SeqStmt([index, tirx.Evaluate(store)])

        loop = main_loop(function)
        assert loop is not None
        texels = image.capacity_bytes // image.format.texel_bytes
        steps = ceil_div(texels, int(groups.value) * int(items.value))
        # The loop is cut into stretches that each begin with their share of the steps.
        divisors = (n for n in range(1, int(loop.extent) + 1) if int(loop.extent) % n == 0)
        stretches = min(divisors, key=lambda count: (count * ceil_div(steps, count), -count))
        share = tirx.truncdiv(texels - 1, all_items * stretches) + 1
        length = int(loop.extent) // stretches
        stretch, step, turn = (ir.Var(name, "int32") for name in ("stretch", "step", "turn"))
        work = tirx.stmt_seq(tirx.Bind(loop.loop_var, stretch * length + turn), loop.body)
        copying = _loop(step, share, copy(stretch * share + step))
        new = _loop(stretch, stretches, tirx.SeqStmt([copying, _loop(turn, length, work)]))

        body = tirx.stmt_seq(*(new if each.same_as(loop) else each for each in _top(function)))
        for scope in (items, groups):
            body = tirx.AttrStmt(scope.node, scope.attr_key, scope.value, body)
        bindings = [each for each in function.params if isinstance(each.ty, ir.PointerType)]
        parameters = [*bindings, page, texture, *function.params[len(bindings) :], last, *live]
        return tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)

    return carry_page


def main_loop(function: tirx.PrimFunc) -> tirx.For | None:
    """Of the loops of fixed length that every work item runs, the one that does most."""

    def work(loop: tirx.For) -> int:
        stores: list[tirx.Stmt] = []
        tvm_ffi.structural_walk(loop.body, [((tirx.BufferStore, tirx.Evaluate), stores.append)])
        return int(loop.extent) * len(stores)

    loops = (each for each in _top(function) if isinstance(each, tirx.For))
    fixed = (each for each in loops if isinstance(each.extent, tirx.IntImm))
    return max(fixed, key=work, default=None)


def _top(function: tirx.PrimFunc) -> list[tirx.Stmt]:
    """The statements just inside the two scopes that launch the groups and their items."""
    body = function.body.body.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _loop(variable: ir.Var, extent: ir.Expr | int, body: tirx.Stmt) -> tirx.For:
    return tirx.For(variable, as_index(0), as_index(extent), tirx.ForKind.SERIAL, body)


def _read_texel(kind: Format, page: ir.Var, at: ir.Expr) -> ir.Expr:
    """A value that the texture rounds back to the very bits of the page."""
    if kind is not Format.UNORM8:
        return Intrinsic.LOAD(QUAD, page, at)
    return cast(Intrinsic.LOAD(f"uint8x{LANES}", page, at), QUAD) / tirx.Broadcast(255.0, LANES)
