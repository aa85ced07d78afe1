"""Products and unpacking for the members of a stack that are in a launch's lanes."""

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import choices, declared
from flashmem_tvm.ir.encodings import BLOCK
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.decoding import QUADS, Block, EncodedRows
from flashmem_tvm.schedules.direct_product import product_recipe
from flashmem_tvm.schedules.expressions import Index, div, integer, least, mod
from flashmem_tvm.schedules.product import Band, Product, Tiling
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.vector_product import Task, VectorProduct
from flashmem_tvm.schedules.writer import Lanes, Writer

_ITEMS = 64


def chosen_recipe(kernel: choices.Chosen, target: Target) -> Recipe[choices.Chosen]:
    match inner := kernel.kernel:
        case declared.Product():
            # A member has few of a prompt's tokens.
            tiling = (
                Tiling(8, 8, 4, 4, unroll=1) if target.is_phone else Tiling(8, 16, 4, 4, unroll=4)
            )
            return _Many(kernel, product_recipe(inner, target, tiling))
        case declared.VectorProduct():
            # Only some of a token's members may be there, and these should fill the device too.
            return _Few(kernel, VectorProduct(inner, target, min(kernel.lanes, 2)))
    return _Rows(kernel, inner, target)


def _lanes(w: Writer, kernel: choices.Chosen, lane: ir.Expr, skipped: Index = 0) -> Lanes:
    return Lanes(w, kernel.lanes, lane, kernel.storage is Storage.TEXTURE, skipped)


def _find_lane(w: Writer, kernel: choices.Chosen, pair: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """A pair's member, and its lane or -1."""
    member = w.memory("choices", "int32").load(least(pair, w.size("pairs") - 1))
    lane = integer(-1)
    for number in range(kernel.lanes):
        is_here = tirx.all(number < w.size("live"), tirx.EQ(w.size(f"member{number}"), member))
        lane = w.let(tirx.Select(is_here, integer(number), lane), "lane")
    return member, lane


class _Few(Recipe[choices.Chosen]):
    """Every pair has its groups, and those whose member is in no lane pass."""

    name = "chosen_vector_product"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: choices.Chosen, inner: VectorProduct) -> None:
        super().__init__(kernel, inner.target)
        self._inner = inner

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["pairs"] * self._inner.groups(sizes)

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["live"] * self._inner.flops(sizes)

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        return sizes["live"] * self._inner.traffic_bytes(sizes)

    def write(self, w: Writer) -> None:
        with w.launch(self._inner.group_size) as (group, _):
            pair = w.let(mod(group, w.size("pairs")), "pair")
            member, lane = _find_lane(w, self.kernel, pair)
            lane = w.let(tirx.Select(w.size("stride") > 0, integer(0), lane), "lane")
            matrix = _lanes(w, self.kernel, lane, w.let(member * w.size("stride")))
            own, x_row = div(group, w.size("pairs")), w.let(div(pair, self.kernel.sharing))
            self._inner.write_group(w, Task(matrix, own, x_row, pair, member, is_live=lane >= 0))


class _Many(Recipe[choices.Chosen]):
    """Every lane has its groups, which go through its member's pairs a band at a time."""

    name = "chosen_product"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: choices.Chosen, inner: Product) -> None:
        super().__init__(kernel, inner.target)
        self._inner = inner

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["live"] * ceil_div(sizes["rows"], self._inner.rows)

    def _usual(self, sizes: Sizes) -> Sizes:
        return {**sizes, "tokens": ceil_div(sizes["pairs"], self.kernel.members)}

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["live"] * self._inner.flops(self._usual(sizes))

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        return sizes["live"] * self._inner.traffic_bytes(self._usual(sizes))

    def write(self, w: Writer) -> None:
        kernel, inner, tally = self.kernel, self._inner, w.memory("tally", "int32")
        with w.launch(inner.group_size) as (group, _):
            lane, member = w.let(mod(group, w.size("live")), "lane"), w.size("member0")
            for number in range(1, kernel.lanes):
                member = w.let(tirx.Select(lane < number, member, w.size(f"member{number}")))
            count, start = tally.load(member), tally.load(kernel.members + member)
            matrix, staging = _lanes(w, kernel, lane), inner.staging(w)

            def pair(number: ir.Expr) -> ir.Expr:
                return tally.load(2 * kernel.members + start + number)

            def x_row(number: ir.Expr) -> ir.Expr:
                return div(pair(number), kernel.sharing)

            with w.loop(div(count + inner.tokens - 1, inner.tokens), unroll=1) as number:
                own = div(group, w.size("live"))
                inner.write_band(w, staging, Band(matrix, number, own, count, x_row, pair, member))


class _Rows(Recipe[choices.Chosen]):
    """A work item for each block of each pair's tile."""

    name = "chosen_rows"

    def __init__(self, kernel: choices.Chosen, inner: declared.Unpack, target: Target) -> None:
        super().__init__(kernel, target)
        self._inner, self._blocks = inner, ceil_div(inner.columns, BLOCK)

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["pairs"] * ceil_div(sizes["rows"] * self._blocks, _ITEMS)

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["pairs"] * sizes["rows"] * self._inner.columns

    def write(self, w: Writer) -> None:
        quads, y = self._inner.columns // LANES, w.memory("y")
        with w.launch(_ITEMS) as (group, item):
            pair = w.let(mod(group, w.size("pairs")), "pair")
            _, lane = _find_lane(w, self.kernel, pair)
            number = w.let(div(group, w.size("pairs")) * _ITEMS + item)
            row, block = w.let(div(number, self._blocks)), w.let(mod(number, self._blocks))
            matrix = _lanes(w, self.kernel, lane)
            rows = EncodedRows(w, matrix, self._inner.encoding, self._inner.columns)
            with w.when(tirx.all(lane >= 0, row < w.size("rows"))):
                start = w.let(y.row(pair, LANES) + (w.size("first") + row) * quads)
                for at, value in enumerate(Block(rows, rows.fetch(row, block), block).values()):
                    with w.when(quads % QUADS == 0 or block * QUADS + at < quads):
                        y.store(start + block * QUADS + at, value)
