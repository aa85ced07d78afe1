"""Many tokens times a matrix, with nothing staged: a work item decodes its own rows.

That serves a GPU whose local memory is no faster than the rest, and 8-bit activations anywhere,
whose codes need almost no decoding.
"""

import itertools
from collections.abc import Sequence

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.decoding import QUADS, Block, EncodedRows
from flashmem_tvm.schedules.epilogue import finish
from flashmem_tvm.schedules.expressions import (
    bits_as,
    div,
    dot,
    integer,
    lanes,
    least,
    mod,
    real,
    spread,
)
from flashmem_tvm.schedules.product import Band, Product, Staging, Tiling
from flashmem_tvm.schedules.writer import Array, Writer


def product_recipe(
    kernel: declared.Product, target: Target, tiling: Tiling | None = None
) -> Product:
    """A `tiling` is for a product that stages."""
    if target.stages and not kernel.is_quantised:
        return Product(kernel, target, tiling)
    rows = 4 if kernel.is_quantised and target.register_quads >= 8 else 2
    return DirectProduct(kernel, target, Tiling(8, 8, 4, rows))


class DirectProduct(Product):
    def staging(self, w: Writer) -> Staging | None:
        return None

    def write_band(self, w: Writer, staging: Staging | None, band: Band) -> None:
        kernel, t = self.kernel, self.tiling
        first_token = w.let(band.number * self.tokens + div(w.item, t.across) * t.tokens, "token")
        first_row = w.let(band.group * self.rows + mod(w.item, t.across) * t.rows, "row")
        tokens = [first_token + number for number in range(t.tokens)]
        x = w.memory("x", "uint32" if kernel.is_quantised else "float32")
        starts = [w.let(x.row(band.x_row(least(each, band.tokens - 1)), LANES)) for each in tokens]
        # A tile has whole quads of rows, so an item has all of its own or none.
        row = w.let(least(first_row, w.size("rows") - t.rows), "row")
        sums = w.private(t.tokens * t.rows, real(0))
        add = self._add_codes if kernel.is_quantised else self._add_floats
        matrix = EncodedRows(w, band.matrix, kernel.encoding, kernel.columns)
        with w.loop(matrix.blocks, unroll=1) as block:
            texels = matrix.fetch_all([(row + number, block) for number in range(t.rows)])
            add(w, sums, [Block(matrix, each, block) for each in texels], starts, block)
        for number, token in enumerate(tokens):
            with w.when(tirx.all(token < band.tokens, first_row < w.size("rows"))):
                own = [sums[number * t.rows + at] for at in range(t.rows)]
                finish(w, kernel, band.y_row(token), row, own, band.member)

    def _add_floats(
        self,
        w: Writer,
        sums: Array,
        blocks: Sequence[Block],
        starts: Sequence[ir.Expr],
        block: ir.Expr,
    ) -> None:
        quads = self.kernel.columns // LANES
        for quad in range(QUADS):
            at, weights = w.let(block * QUADS + quad), [each.weights(quad) for each in blocks]
            is_ragged = quads % QUADS != 0 and quad >= quads % QUADS
            for token, start in enumerate(starts):
                x = w.memory("x").load(start + (least(at, quads - 1) if is_ragged else at), LANES)
                x = w.let(tirx.Select(at < quads, x, spread(0))) if is_ragged else x
                for place, each in enumerate(weights, token * len(blocks)):
                    sums[place] = dot(x, each, sums[place])

    def _add_codes(
        self,
        w: Writer,
        sums: Array,
        blocks: Sequence[Block],
        starts: Sequence[ir.Expr],
        block: ir.Expr,
    ) -> None:
        weights = [[each.signed_bytes(quad) for quad in range(QUADS)] for each in blocks]
        parts = [each.byte_parts for each in blocks]
        for token, start in enumerate(starts):
            first = w.let(start + block * (declared.QUANTISED_WORDS // LANES))
            *codes, scale, low, high, both = itertools.chain.from_iterable(
                lanes(w.memory("x").load(first + at, LANES)) for at in range(3)
            )
            for place, (own, row_parts) in enumerate(
                zip(weights, parts, strict=True), token * len(blocks)
            ):
                for part in row_parts:
                    found = integer(0)
                    for quad in part.quads:
                        found = w.let(
                            Intrinsic.ADD_BYTE_PRODUCTS("int32", found, codes[quad], own[quad])
                        )
                    value = (
                        sums[place]
                        + found.astype("float32") * bits_as("float32", scale) * part.scale
                    )
                    if part.offset is not None:
                        whole = both if len(part.quads) == QUADS else high if part.quads[0] else low
                        value += bits_as("float32", whole) * part.offset
                    sums[place] = value
