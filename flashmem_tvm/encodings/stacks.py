"""A graph's stack of weights, as the matrices that a package stores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128

from flashmem_tvm.encodings.matrices import encode
from flashmem_tvm.encodings.precision import Precision
from flashmem_tvm.encodings.rows import pack_rows
from flashmem_tvm.ir.encodings import BLOCK, ENCODINGS, Encoding, Matrix, Scaling, Source, Stack
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.weights import Codes, Reader, Weight
from flashmem_tvm.support.notices import notify

_KINDS = {"float16": "F16", "bfloat16": "BF16"}

# Takes one member of a stack, or of a part of its codes, and gives it as [rows, columns].
Move = Callable[[np.ndarray], np.ndarray]
# Takes a member's number.
_Read = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class _Members:
    name: str
    count: int
    rows: int
    columns: int

    def stack(self, matrix: Callable[[int, str], Matrix], *parts: _Read) -> Stack:
        matrices = tuple(matrix(number, f"{self.name}[{number}]") for number in range(self.count))
        digest = xxh3_128()
        for number in range(self.count):
            for read in parts:
                digest.update(np.ascontiguousarray(read(number)).view(np.uint8).data)
        identity = self.count, self.rows, matrices[0].encoding, digest.digest()
        return Stack(matrices, identity, identity)


class StackEncoder:
    """Rows and columns are padded to whole quads. A stack is read a member at a time."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._readers = Reader(), Reader(), Reader()

    def encode(self, weight: Weight, move: Move, rows: int, columns: int) -> Stack:
        """Codes that are as narrow as the precision keep their values."""
        members = _Members(
            weight.name, weight.shape[0], round_up(rows, LANES), round_up(columns, LANES)
        )

        def reading(part: Weight, reader: Reader) -> _Read:
            return lambda number: move(reader(part)[number])

        if (codes := weight.codes or _as_codes(weight)) is None:
            return self._of_floats(members, weight.dtype, reading(weight, self._readers[0]))
        values, scale, zero = map(reading, (codes.values, codes.scale, codes.zero), self._readers)
        # Integers that are not a weight's codes must stay what they are.
        if codes.bits <= self._precision.bits or weight.codes is None:
            if encoding := _keeping(members, codes.bits, scale, zero):
                return _of_codes(members, encoding, values, scale, zero)
            notify(
                f"the scales of {weight.name!r} change within {BLOCK} inputs, so its codes cannot "
                f"be kept; quantise it in blocks of {BLOCK} or more, or give `--weights int8`"
            )
        return self._of_floats(members, "float32", lambda n: (values(n) - zero(n)) * scale(n))

    def _of_floats(self, members: _Members, dtype: str, read: _Read) -> Stack:
        def matrix(number: int, name: str) -> Matrix:
            def rows(wanted: np.ndarray) -> np.ndarray:
                return _padded(read(number), wanted, members.columns).view(np.uint8)

            source = Source(name, members.rows, members.columns, _KINDS.get(dtype, "F32"), rows)
            return encode(source, self._precision)

        return members.stack(matrix, read)


def _as_codes(weight: Weight) -> Codes | None:
    if weight.dtype not in ("int8", "uint8"):
        return None
    zero = 128 * (weight.dtype == "int8")

    def full(value: int) -> Weight:
        return Weight.from_array(weight.name, np.broadcast_to(np.float32(value), weight.shape))

    def values() -> np.ndarray:
        return weight.read().view(np.uint8) ^ np.uint8(zero)

    return Codes(8, Weight(weight.name, weight.shape, "uint8", values), full(1), full(zero))


def _keeping(members: _Members, bits: int, scale: _Read, zero: _Read) -> Encoding | None:
    """The smallest encoding that holds these scales and zeros, if one does."""
    middle, is_half, is_centred = 1 << bits - 1, True, True
    for number in range(members.count):
        scales, zeros = scale(number), zero(number)
        for part in (scales, zeros):
            if (part != part[:, ::BLOCK].repeat(BLOCK, 1)[:, : part.shape[1]]).any():
                return None
        with np.errstate(over="ignore"):
            is_half &= np.array_equal(scales[:, ::BLOCK], scales[:, ::BLOCK].astype(np.float16))
        is_centred &= bool((zeros[:, ::BLOCK] == middle).all())
    if not is_centred:
        return Encoding(f"U{bits}", bits, Scaling.FLOAT_OFFSET)
    return ENCODINGS[f"Q{bits}_0"] if is_half else Encoding(f"S{bits}", bits, Scaling.FLOAT, middle)


def _of_codes(
    members: _Members, encoding: Encoding, values: _Read, scale: _Read, zero: _Read
) -> Stack:
    blocks = -(-members.columns // BLOCK)

    def matrix(number: int, name: str) -> Matrix:
        def rows(wanted: np.ndarray) -> np.ndarray:
            scales, zeros = (_padded(x(number)[:, ::BLOCK], wanted, blocks) for x in (scale, zero))
            if encoding.scaling is Scaling.FLOAT_OFFSET:
                scales = np.stack([scales, -zeros * scales], 2)
            scales = scales.astype(np.float16 if encoding.scaling is Scaling.HALF else np.float32)
            codes = _padded(values(number), wanted, blocks * BLOCK)
            return pack_rows(encoding, members.columns, codes, {"scale": scales})

        return Matrix(name, members.rows, members.columns, encoding, rows)

    return members.stack(matrix, values, *(_by_block(read) for read in (scale, zero)))


def _by_block(read: _Read) -> _Read:
    return lambda number: read(number)[:, ::BLOCK]


def _padded(matrix: np.ndarray, wanted: np.ndarray, columns: int) -> np.ndarray:
    """These rows, with zeros where the matrix has no values."""
    rows, exists = np.zeros((len(wanted), columns), matrix.dtype), wanted < len(matrix)
    rows[exists, : matrix.shape[1]] = matrix[wanted[exists]]
    return rows
