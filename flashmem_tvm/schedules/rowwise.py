"""The small kernels of a decoder, which work on each token's row by itself."""

import functools
import math

from tvm import ir, tirx

from flashmem_tvm.ir import declared
from flashmem_tvm.ir.encodings import BLOCK
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.decoding import QUADS, Block, EncodedRows
from flashmem_tvm.schedules.epilogue import activated
from flashmem_tvm.schedules.expressions import (
    Index,
    bits_as,
    div,
    dot,
    integer,
    lanes,
    least,
    mod,
    most,
    real,
    spread,
    total,
    vector,
    word,
)
from flashmem_tvm.schedules.recipe import K, Recipe, Sizes
from flashmem_tvm.schedules.rule import power_of_two_above
from flashmem_tvm.schedules.writer import Writer

_ITEMS = 64
_FAN_IN = 16


class Elementwise(Recipe[K]):
    """A work item for each of `per_token` pieces of each token."""

    @property
    def per_token(self) -> int:
        raise NotImplementedError

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        raise NotImplementedError

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["tokens"] * self.per_token

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["tokens"] * self.per_token, _ITEMS)

    def write(self, w: Writer) -> None:
        with w.launch(_ITEMS) as (group, item):
            number = w.let(group * _ITEMS + item, "number")
            token = w.let(div(number, self.per_token), "token")
            with w.when(token < w.size("tokens")):
                self.write_piece(w, token, w.let(mod(number, self.per_token), "piece"))


class Unpack(Elementwise[declared.Unpack]):
    name = "unpack"

    @property
    def per_token(self) -> int:
        return ceil_div(self.kernel.columns, BLOCK)

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        kernel, y = self.kernel, w.memory("y")
        rows = EncodedRows(w, w.memory("x", "uint32"), kernel.encoding, kernel.columns)
        for number, value in enumerate(Block(rows, rows.fetch(token, piece), piece).values()):
            quad = w.let(piece * QUADS + number)
            with w.when(kernel.columns % BLOCK == 0 or quad < kernel.columns // LANES):
                y.store(y.row(token, LANES) + quad, value * spread(kernel.scale))


class Quantise(Elementwise[declared.Quantise]):
    name = "quantise"

    @property
    def per_token(self) -> int:
        return ceil_div(self.kernel.columns, BLOCK)

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        x, y, quads = w.memory("x"), w.memory("y", "uint32"), self.kernel.columns // LANES
        start = w.let(x.row(token, LANES), "start")

        def quad_of(number: Index) -> ir.Expr:
            at = w.let(piece * QUADS + number)
            if quads % QUADS == 0:
                return x.load(start + at, LANES)
            return w.let(
                tirx.Select(at < quads, x.load(start + least(at, quads - 1), LANES), spread(0))
            )

        # As integers, the sizes of floats keep their order, and NaN is the largest.
        peak = w.private(1, integer(0))
        with w.loop(QUADS, unroll=2) as number:
            sizes = (bits_as("int32", each) & 0x7FFFFFFF for each in lanes(quad_of(number)))
            peak[0] = functools.reduce(most, sizes, peak[0])
        scale = w.let(bits_as("float32", peak[0]) * real(1 / 127), "scale")
        factor = w.let(tirx.Select(scale > real(1e-37), real(1) / scale, real(0)), "factor")
        first, sums = w.let(y.row(token, LANES) + piece * (declared.QUANTISED_WORDS // LANES)), []
        for half in range(2):
            codes = [
                w.let(tirx.nearbyint(each * factor).astype("int32"), "code")
                for number in range(LANES)
                for each in lanes(quad_of(half * LANES + number))
            ]
            words = [
                bits_as("uint32", code & 0xFF) << word(at % LANES * 8)
                for at, code in enumerate(codes)
            ]
            y.store(
                first + half, vector([total(words[at : at + LANES]) for at in range(0, 16, LANES)])
            )
            sums.append(w.let(total(codes).astype("float32") * scale, "sum"))
        y.store(
            first + 2, vector([bits_as("uint32", each) for each in (scale, *sums, total(sums))])
        )


class Map(Elementwise[declared.Map]):
    name = "map"

    @property
    def per_token(self) -> int:
        return self.kernel.width

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        xs, y = [w.memory(f"x{number}") for number in range(self.kernel.operands)], w.memory("y")
        values = [x.load(x.row(token) + piece) for x in xs]
        y.store(y.row(token) + piece, self.kernel.function(*values))


class Angles(Elementwise[declared.Angles]):
    name = "angles"

    @property
    def per_token(self) -> int:
        return self.kernel.pairs

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        pairs = self.kernel.pairs
        frequency = w.memory("frequencies").load(w.size("is_long") * pairs + piece)
        angle = w.let((w.size("start") + token).astype("float32") * frequency, "angle")
        values = _turned(w, angle) if self.target.is_phone else (tirx.cos(angle), tirx.sin(angle))
        for name, value in zip(("cos", "sin"), values, strict=True):
            w.memory(name).store(token * pairs + piece, value * real(self.kernel.scale))


def _turned(w: Writer, angle: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The cosine and the sine, without the library's, which Mesa's phone compilers cannot link.

    Pieces of a quarter turn have so few bits that their multiples are exact up to 200,000 radians.
    Beyond that the error is like the angle's own rounding.
    """
    quarters, left = w.let(tirx.nearbyint(angle * real(2 / math.pi)), "quarters"), math.pi / 2
    for scale in (2**6, 2**13, 2**20, 2**50):
        left -= (piece := math.floor(left * scale) / scale)
        angle = w.let(angle - quarters * real(piece), "rest")
    square, turn = w.let(angle * angle), w.let(quarters.astype("int32"))

    def series(first: int) -> ir.Expr:
        terms = (real((-1) ** n / math.factorial(2 * n + first)) for n in reversed(range(6)))
        return w.let(functools.reduce(lambda rest, term: term + rest * square, terms))

    cos, sin = series(0), w.let(series(1) * angle)

    def sine(turn: ir.Expr) -> ir.Expr:
        value = w.let(tirx.Select(tirx.EQ(turn & 1, 0), sin, cos))
        return tirx.Select(tirx.EQ(turn & 2, 0), value, -value)

    return sine(turn + 1), sine(turn)


class Normalise(Recipe[declared.Normalise]):
    """A group for each head of each token."""

    name = "normalise"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["tokens"] * self.kernel.heads

    def flops(self, sizes: Sizes) -> Extent:
        return self.groups(sizes) * self.kernel.width

    def write(self, w: Writer) -> None:
        kernel, quads = self.kernel, self.kernel.width // LANES
        items = min(max(power_of_two_above(quads), _FAN_IN), self.target.max_group_size)
        with w.launch(items) as (group, item):
            token, head = w.let(div(group, kernel.heads)), w.let(mod(group, kernel.heads))

            def start(name: str) -> Index:
                return w.let(w.memory(name).row(token, LANES) + head * quads, name)

            x, first, own = w.memory("x"), start("x"), w.private(1, real(0))
            with w.shared_loop(quads) as quad:
                value = x.load(first + quad, LANES)
                own[0] = dot(value, value, own[0])
            squares, fewer = w.local(items), w.local(_FAN_IN)
            squares[item] = own[0]
            w.barrier()
            with w.when(item < _FAN_IN):
                fewer[item] = total(squares[item + at] for at in range(0, items, _FAN_IN))
            w.barrier()
            mean = total(fewer[at] for at in range(_FAN_IN)) * real(1 / kernel.width)
            factor = w.let(tirx.rsqrt(mean + real(kernel.epsilon)), "factor")
            with w.shared_loop(quads) as quad:
                value = x.load(first + quad, LANES) * spread(factor)
                value *= w.memory("gain").load(quad, LANES)
                if kernel.is_gated:
                    gates = lanes(w.memory("gate").load(start("gate") + quad, LANES))
                    value *= vector([activated(each, declared.Activation.SILU) for each in gates])
                if kernel.has_residual:
                    value += w.memory("residual").load(start("residual") + quad, LANES)
                w.memory("y").store(start("y") + quad, value * spread(kernel.scale))
