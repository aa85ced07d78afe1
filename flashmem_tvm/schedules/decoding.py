"""From encoded rows to floats, with integer operations. `ir.encodings` has the layout."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir.encodings import BLOCK, TEXEL_BYTES, Encoding, Field, Scaling
from flashmem_tvm.ir.expr import ceil_div, dtype_of
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.expressions import (
    Index,
    bits_as,
    div,
    lanes,
    mod,
    real,
    spread,
    total,
    vector,
    word,
)
from flashmem_tvm.schedules.writer import Lanes, Memory, Writer

QUADS = BLOCK // LANES  # in a block
_EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class Part:
    """Weights that share a scale: each is its code times `scale`, plus `offset`."""

    quads: range
    scale: ir.Expr | None = None
    offset: ir.Expr | None = None


class EncodedRows:
    """Fetching is apart from decoding, so that a kernel can work while its texels arrive."""

    def __init__(
        self,
        w: Writer,
        memory: Memory | Lanes,
        encoding: Encoding,
        columns: int,
        skipped: Index = 0,
    ) -> None:
        self._skipped = skipped
        self.w, self.encoding, self.offsets = w, encoding, encoding.offsets(columns)
        self.blocks = ceil_div(columns, BLOCK)
        self._memory, self._texels = memory, encoding.row_bytes(columns) // TEXEL_BYTES

    def fetch(self, row: Index, block: Index) -> list[ir.Expr]:
        """The texel that holds each of a block's fields."""
        return self.fetch_all([(row, block)])[0]

    def fetch_all(
        self, wanted: Sequence[tuple[Index, Index]], fields: Sequence[Field] = ()
    ) -> list[list[ir.Expr]]:
        """The same for several rows and blocks, and perhaps only some `fields`."""
        fields, places = fields or self.encoding.fields, []
        for row, block in wanted:
            first = self.w.let(row * self._texels + self._skipped, "first")
            places += [first + self.texel_of(field, block) for field in fields]
        texels = self._memory.load_texels(places)
        return [texels[at : at + len(fields)] for at in range(0, len(texels), len(fields))]

    @functools.cached_property
    def paired_fields(self) -> tuple[Field, ...]:
        """The last ones, of which an even block and the next one need the same word."""
        small = (e for e in self.encoding.fields if e.size_bytes <= 2 or e.blocks % 2 == 0)
        fields = tuple(small)
        is_last = fields == self.encoding.fields[len(self.encoding.fields) - len(fields) :]
        is_aligned = all(
            self.offsets[each.name] % min(2 * each.size_bytes, 4) == 0 for each in fields
        )
        return fields if is_last and is_aligned and self.blocks % 2 == 0 else ()

    def words_of(self, field: Field, texel: ir.Expr, block: Index) -> list[ir.Expr]:
        """Those of its texel that hold a block's field."""
        words, let, byte = lanes(texel), self.w.let, self.byte_of(field, block)
        for size in (8, 4):
            if field.size_bytes <= size:
                is_low, count = let(tirx.EQ(byte & size, 0)), size // 4
                pairs = zip(words[:count], words[count:], strict=True)
                words = [let(tirx.Select(is_low, low, high), field.name) for low, high in pairs]
        return words

    def byte_of(self, field: Field, block: Index) -> ir.Expr:
        return self.offsets[field.name] + div(block, field.blocks) * field.size_bytes

    def texel_of(self, field: Field, block: Index) -> Index:
        if field.size_bytes == TEXEL_BYTES:
            return self.offsets[field.name] // TEXEL_BYTES + block
        return div(self.byte_of(field, block), TEXEL_BYTES)


def _moved(value: ir.Expr, up: int) -> ir.Expr:
    return value << word(up) if up > 0 else value >> word(-up)


class Block:
    """One fetched block. A field may come as the one word that holds it, in place of its texel."""

    def __init__(self, rows: EncodedRows, texels: list[ir.Expr], block: Index) -> None:
        self._w, self._encoding = rows.w, rows.encoding
        self._words = {
            field.name: self._select(rows, field, texel, block)
            for field, texel in zip(rows.encoding.fields, texels, strict=True)
        }
        encoding = rows.encoding
        # Signed bytes hold a code less this. Where that is not 0, they hold it in their top bits.
        middle = 1 << encoding.bits - 1
        self._middle = middle * (
            not encoding.table and (encoding.bits == 8 or encoding.zero == middle)
        )
        self._lift = 8 - encoding.bits if self._middle else 0
        self._parts_as_stored = self._parts()

    @functools.cached_property
    def parts(self) -> list[Part]:
        """For `codes`."""
        target, encoding = self._w.target, self._encoding
        if not target.is_phone or encoding.scaling is Scaling.NONE or encoding.table:
            return self._parts_as_stored
        return self._lifted(self._lift + 24 * bool(self._middle and not target.converts_bytes))

    @functools.cached_property
    def byte_parts(self) -> list[Part]:
        """For `signed_bytes`."""
        return self._lifted(self._lift)

    def _lifted(self, lift: int) -> list[Part]:
        found, rest = [], self._middle - self._encoding.zero
        for part in self._parts_as_stored:
            assert part.scale is not None
            terms = [part.scale * real(rest)] * bool(rest) + (
                [] if part.offset is None else [part.offset]
            )
            offset = self._w.let(total(terms), "offset") if terms else None
            found.append(
                Part(part.quads, self._w.let(part.scale * real(2.0**-lift), "scale"), offset)
            )
        return found

    def signed_bytes(self, quad: int) -> ir.Expr:
        """Of the weights from 4 * quad on, as a word of four int8."""
        encoding, let = self._encoding, self._w.let
        stored, shift = self._centred(quad)
        mask = (1 << encoding.bits) - 1
        if encoding.table:
            places = (let(stored >> word(shift + 8 * lane) & word(mask)) for lane in range(LANES))
            entries = (self._entry(each) << word(8 * lane) for lane, each in enumerate(places))
            return let(functools.reduce(tirx.BitwiseOr, entries) ^ word(128 * _EVERY_BYTE), "bytes")
        return let(
            _moved(stored, self._lift - shift) & word((mask << self._lift) * _EVERY_BYTE), "bytes"
        )

    def _centred(self, quad: int) -> tuple[ir.Expr, int]:
        """A word, and the bit in each of its bytes from which a code less the middle lies."""
        stored, shift, flipped = self._bytes(quad), 0, self._middle
        if self._encoding.planes == {"low": 4}:  # Both halves of a word share one flip.
            stored, shift, flipped = self._words["low"][quad % 4], quad // 4 * 4, flipped * 0x11
        return self._w.let(stored ^ word(flipped * _EVERY_BYTE) if flipped else stored), shift

    def _converted(self, quad: int) -> list[ir.Expr]:
        """One instruction cuts a code out and another converts it, or one does both."""
        bits, shifts = self._encoding.bits, range(0, 32, 8)
        if self._w.target.converts_bytes:
            stored = self.signed_bytes(quad)
            return [bits_as("int32", _moved(stored, 24 - at)) >> 24 for at in shifts]
        (stored, shift), mask = self._centred(quad), (1 << bits) - 1
        top = (32 - bits) * bool(self._middle)
        return [
            bits_as("int32", _moved(stored, top - shift - at) & word(mask << top)) for at in shifts
        ]

    def codes(self, quad: int) -> ir.Expr:
        """Of the weights from 4 * quad on, as floats."""
        encoding, let = self._encoding, self._w.let
        if encoding.scaling is Scaling.NONE:
            return let(self._floats(quad), "codes")
        if self._w.target.is_phone and not encoding.table:
            return let(vector([each.astype("float32") for each in self._converted(quad)]), "codes")
        stored, mask = let(self._bytes(quad), "bytes"), (1 << encoding.bits) - 1
        if encoding.table:
            places = (let(stored >> word(8 * lane) & word(mask)) for lane in range(LANES))
            return let(vector([self._look_up(place) for place in places]), "codes")
        # A code is set into the mantissa of a power of two, since converting is slow on some GPUs.
        values = []
        for half in (stored, let(stored >> word(16))):
            for shift in (0, 8):
                power = 23 - shift
                placed = half & word(mask << shift) | word(127 + power << 23)
                values.append(bits_as("float32", placed) - real((1 << power) + encoding.zero))
        return let(vector(values), "codes")

    def values(self) -> list[ir.Expr]:
        """A quad of weights each."""
        return [self.weights(quad) for quad in range(QUADS)]

    def weights(self, quad: int) -> ir.Expr:
        part = next(each for each in self.parts if quad in each.quads)
        value = self.codes(quad)
        value = value if part.scale is None else value * spread(part.scale)
        value = value if part.offset is None else value + spread(part.offset)
        return self._w.let(value, "weights")

    def _select(
        self, rows: EncodedRows, field: Field, texel: ir.Expr, block: Index
    ) -> list[ir.Expr]:
        """A field's words. A short one is at the low end, below bits of its neighbours."""
        words = [texel] if dtype_of(texel) == "uint32" else rows.words_of(field, texel, block)
        if field.size_bytes < 4:
            shift = (mod(rows.byte_of(field, block), 4) * 8).astype("uint32")
            return [self._w.let(words[0] >> shift, field.name)]
        return words

    def _halves(self, value: ir.Expr) -> list[ir.Expr]:
        return lanes(self._w.let(Intrinsic.HALVES("float32x2", value), "halves"))

    def _floats(self, quad: int) -> ir.Expr:
        if self._encoding.bits == 32:
            return vector([bits_as("float32", each) for each in self._words[f"part{quad}"]])
        words = self._words[f"part{quad // 2}"][quad % 2 * 2 :][:2]
        if self._encoding.name == "F16":
            return vector([value for each in words for value in self._halves(each)])
        parts = (part for each in words for part in (each << word(16), each & word(0xFFFF0000)))
        return vector([bits_as("float32", part) for part in parts])

    def _bytes(self, quad: int) -> ir.Expr:
        """A word with a code in the low bits of each byte."""
        planes = self._encoding.planes
        if not planes:
            return self._words[f"part{quad // LANES}"][quad % LANES]
        pieces, below = [], 0
        places = {4: (quad % 4, quad // 4 * 4), 2: (quad // 4, quad % 4 * 2), 1: (0, quad)}
        for name, bits in planes.items():
            at, shift = places[bits]
            piece = _moved(self._words[name][at], below - shift)
            mask = ((1 << bits) - 1 << below) * _EVERY_BYTE
            pieces.append(piece & word(mask) if len(planes) > 1 else piece)
            below += bits
        return functools.reduce(tirx.BitwiseOr, pieces)

    def _look_up(self, place: ir.Expr) -> ir.Expr:
        return bits_as("float32", self._entry(place) | word(127 + 23 << 23)) - real((1 << 23) + 128)

    def _entry(self, place: ir.Expr) -> ir.Expr:
        """Plus 128. The table is constants in the code, since no array may be indexed for free."""
        table = bytes(value + 128 for value in self._encoding.table)
        words = [word(int.from_bytes(table[at : at + 4], "little")) for at in range(0, 16, 4)]
        for bit in (4, 8):
            is_low = self._w.let(tirx.EQ(place & word(bit), word(0)))
            words = [tirx.Select(is_low, *words[at : at + 2]) for at in range(0, len(words), 2)]
        return words[0] >> (place & word(3)) * word(8) & word(0xFF)

    def _parts(self) -> list[Part]:
        scaling, let, whole = self._encoding.scaling, self._w.let, range(QUADS)
        if scaling is Scaling.NONE:
            return [Part(whole)]
        if scaling in (Scaling.FLOAT, Scaling.FLOAT_OFFSET):
            return [Part(whole, *(let(bits_as("float32", e)) for e in self._words["scale"]))]
        (scale,) = self._words["scale"]

        def number(shift: int, bits: int) -> ir.Expr:
            return (scale >> word(shift) & word((1 << bits) - 1)).astype("float32")

        if scaling is Scaling.POWER:
            power = let(scale & word(0xFF))
            bits = tirx.Select(power < word(2), word(1 << 21) << power, power - word(1) << word(23))
            return [Part(whole, let(bits_as("float32", bits), "scale"))]
        if scaling in (Scaling.HALF, Scaling.HALF_OFFSET):
            first, second = self._halves(scale)
            return [Part(whole, first, second if scaling is Scaling.HALF_OFFSET else None)]
        outer, lowest = self._halves(self._words["outer"][0])

        def with_offset(quads: range, shift: int, bits: int) -> Part:
            offset = lowest * number(shift + bits, bits) * real(-1)
            return Part(quads, let(outer * number(shift, bits), "scale"), let(offset, "offset"))

        if scaling is Scaling.NESTED_OFFSET:
            return [with_offset(whole, 0, 8)]
        halves = {0: whole[: QUADS // 2], 8: whole[QUADS // 2 :]}
        if scaling is Scaling.NESTED_NIBBLES:
            return [with_offset(quads, shift, 4) for shift, quads in halves.items()]
        signed = {shift: bits_as("int32", scale << word(24 - shift)) >> 24 for shift in halves}
        return [
            Part(quads, let(outer * signed[shift].astype("float32"), "scale"))
            for shift, quads in halves.items()
        ]
