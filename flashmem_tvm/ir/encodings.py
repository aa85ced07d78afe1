"""How a language model's matrices and any stack are stored: each row with its own scales.

A row is cut into *blocks* of 32 weights, and the last is padded with zeros. A block has *fields*.
A row stores the first field of all its blocks, then the second of all, and so on, and ends at a
whole texel. The widest fields come first, so none straddles a texel.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

BLOCK = 32
# A nested scale's outer part serves this many blocks.
NEST = 8
TEXEL_BYTES = 16


class Scaling(Enum):
    """How a code becomes a weight. Each comment gives the fields that this takes."""

    NONE = "none"  # The weights are floats.
    HALF = "half"  # scale, a float16: code * scale
    HALF_OFFSET = "half_offset"  # scale, two float16: code * first + second
    FLOAT = "float"  # scale, a float32: code * scale
    FLOAT_OFFSET = "float_offset"  # scale, two float32: code * first + second
    POWER = "power"  # scale, a byte: code * 2 ** (scale - 128)
    # outer, a float16 for NEST blocks; scale, an int8 for each 16 weights: code * outer * scale
    NESTED = "nested"
    # outer, two float16; scale, two bytes: code * outer[0] * scale[0] - outer[1] * scale[1]
    NESTED_OFFSET = "nested_offset"
    # The same with a byte for each 16 weights, whose low half is scale[0] and high half scale[1].
    NESTED_NIBBLES = "nested_nibbles"


@dataclass(frozen=True)
class Field:
    """One item of `size_bytes` serves `blocks` blocks."""

    name: str
    size_bytes: int
    blocks: int = 1


_SCALE_FIELDS = {
    Scaling.NONE: (),
    Scaling.HALF: (Field("scale", 2),),
    Scaling.HALF_OFFSET: (Field("scale", 4),),
    Scaling.FLOAT: (Field("scale", 4),),
    Scaling.FLOAT_OFFSET: (Field("scale", 8),),
    Scaling.POWER: (Field("scale", 1),),
    Scaling.NESTED: (Field("scale", 2), Field("outer", 2, NEST)),
    Scaling.NESTED_OFFSET: (Field("scale", 2), Field("outer", 4, NEST)),
    Scaling.NESTED_NIBBLES: (Field("scale", 2), Field("outer", 4, NEST)),
}


@dataclass(frozen=True)
class Encoding:
    """A code is `table[stored]` if there is a table, and else `stored - zero`.

    Weights of 8 bits or more lie in order, in the fields part0, part1, ... of a texel each.
    Narrower ones have their low 2 or 4 bits in the field `low`, and any others in `high`. Byte j
    of a field's little-endian words belongs to weight 4q + j, where q goes from 0 to 7:

    | bits in the field | word  | first bit in the byte |
    | 4                 | q % 4 | 4 * (q // 4)          |
    | 2                 | q // 4| 2 * (q % 4)           |
    | 1                 | 0     | q                     |
    """

    name: str
    bits: int
    scaling: Scaling = Scaling.NONE
    zero: int = 0
    table: tuple[int, ...] = ()

    @property
    def planes(self) -> dict[str, int]:
        """The bits that each field holds of a narrow code, lowest first."""
        if self.bits >= 8:
            return {}
        low = 4 if self.bits >= 4 else 2
        return {"low": low} | ({"high": self.bits - low} if self.bits > low else {})

    @functools.cached_property
    def fields(self) -> tuple[Field, ...]:
        """In the order in which a row stores them."""
        codes = [Field(name, bits * BLOCK // 8) for name, bits in self.planes.items()]
        parts = range(0 if codes else self.bits * BLOCK // 8 // TEXEL_BYTES)
        codes += (Field(f"part{number}", TEXEL_BYTES) for number in parts)
        fields = (*codes, *_SCALE_FIELDS[self.scaling])
        return tuple(sorted(fields, key=lambda each: -each.size_bytes))

    def offsets(self, columns: int) -> dict[str, int]:
        """The first byte of each field in a row, and under "end" the first after them."""
        blocks, found, at = -(-columns // BLOCK), {}, 0
        for each in self.fields:
            found[each.name] = at
            at += -(-blocks // each.blocks) * each.size_bytes
        return found | {"end": at}

    def row_bytes(self, columns: int) -> int:
        return -(-self.offsets(columns)["end"] // TEXEL_BYTES) * TEXEL_BYTES


_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_MXFP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# By GGUF's names. Q6_N, which is Q5_K with one more bit, is ours alone.
ENCODINGS = {
    each.name: each
    for each in (
        Encoding("F32", 32),
        Encoding("F16", 16),
        Encoding("BF16", 16),
        Encoding("Q4_0", 4, Scaling.HALF, zero=8),
        Encoding("Q4_1", 4, Scaling.HALF_OFFSET),
        Encoding("Q5_0", 5, Scaling.HALF, zero=16),
        Encoding("Q5_1", 5, Scaling.HALF_OFFSET),
        Encoding("Q8_0", 8, Scaling.HALF, zero=128),
        Encoding("Q2_K", 2, Scaling.NESTED_NIBBLES),
        Encoding("Q3_K", 3, Scaling.NESTED, zero=4),
        Encoding("Q4_K", 4, Scaling.NESTED_OFFSET),
        Encoding("Q5_K", 5, Scaling.NESTED_OFFSET),
        Encoding("Q6_K", 6, Scaling.NESTED, zero=32),
        Encoding("Q6_N", 6, Scaling.NESTED_OFFSET),
        Encoding("IQ4_NL", 4, Scaling.HALF, table=_IQ4_NL),
        Encoding("MXFP4", 4, Scaling.POWER, table=_MXFP4),
    )
}


@dataclass(frozen=True, eq=False)
class Source:
    """A matrix as the model's file has it, with a row for each result. `kind` is GGUF's name.

    `read` takes row numbers and gives those rows' bytes, as uint8 [rows, bytes]. It is safe from
    any thread, and leaves nothing of the file in memory.
    """

    name: str
    rows: int
    columns: int
    kind: str
    read: Callable[[np.ndarray], np.ndarray]

    def take(self, rows: np.ndarray | range) -> "Source":
        """These rows, in this order."""

        def read(at: np.ndarray) -> np.ndarray:
            return self.read(rows.start + rows.step * at if isinstance(rows, range) else rows[at])

        return Source(self.name, len(rows), self.columns, self.kind, read)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix as a package stores it. `read` is like a source's, and gives encoded rows."""

    name: str
    rows: int
    columns: int
    encoding: Encoding
    read: Callable[[np.ndarray], np.ndarray]

    @property
    def row_bytes(self) -> int:
        return self.encoding.row_bytes(self.columns)


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape and encoding, of which a run reads only those that it chooses.

    Stacks of one `owner` are chosen together, so each member of all may share a page. Stacks with
    one `identity` hold the same values.
    """

    members: tuple[Matrix, ...] = field(compare=False)
    owner: Hashable
    identity: Hashable

    @property
    def rows(self) -> int:
        return self.members[0].rows

    @property
    def row_bytes(self) -> int:
        return self.members[0].row_bytes
