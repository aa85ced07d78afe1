"""What a decoder's entries share: its weights in their stored form, and its state."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.encodings import Precision, encode
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language.description import Decoder, Linear, Mixture
from flashmem_tvm.ir.encodings import Encoding, Matrix, Source, Stack
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.listing import Room, Vector


@dataclass(frozen=True)
class Kept:
    """A part of the state, with room for `tokens` tokens. A recurrent state counts as one."""

    room: Room
    token_bytes: int
    tokens: int


@dataclass(frozen=True)
class Merged:
    """Several linear maps as one."""

    matrix: Matrix
    bias: Vector | None


def padded(width: int) -> int:
    return round_up(width, LANES)


class Stock:
    """Each thing is made when it is first asked for."""

    def __init__(self, decoder: Decoder, precision: Precision) -> None:
        self._precision = precision
        self._vocabularies = {decoder.embedding, decoder.head.matrix}
        mixtures = [each for each in decoder.blocks if isinstance(each, Mixture)]
        # A router is small, and rounding it would change which experts are chosen.
        self._exact = {each.router.linear.matrix for each in mixtures}
        self._exact.update(each.shared_gate.matrix for each in mixtures if each.shared_gate)
        self._stacks: dict[Hashable, tuple[Stack, Vector | None]] = {}
        self._encoded: dict[Source, Matrix] = {}
        self._matrices: dict[tuple[tuple[Source, ...], bool], Matrix] = {}
        self._vectors: dict[Hashable, Vector] = {}
        self.kept: dict[Hashable, Kept] = {}

    def encoding(self, source: Source) -> Encoding:
        return self._encode(source).encoding

    def matrix(self, *sources: Source, in_turns: bool = False) -> Matrix:
        """Sources of one encoding, each padded to whole quads: one after another, or in turns."""
        if (sources, in_turns) not in self._matrices:
            parts = list(map(self._encode, sources))
            owners, rows = _order(tuple(part.rows for part in parts), in_turns)

            def read(wanted: np.ndarray) -> np.ndarray:
                found = np.zeros((len(wanted), parts[0].row_bytes), np.uint8)
                for number, part in enumerate(parts):
                    if len(own := np.flatnonzero(owners[wanted] == number)):
                        found[own] = part.read(rows[wanted[own]])
                return found

            name = " + ".join(dict.fromkeys(part.name for part in parts))
            matrix = Matrix(name, len(rows), padded(parts[0].columns), parts[0].encoding, read)
            self._matrices[sources, in_turns] = matrix
        return self._matrices[sources, in_turns]

    def merged(self, parts: Sequence[Linear], in_turns: bool = False) -> Merged:
        matrix = self.matrix(*(part.matrix for part in parts), in_turns=in_turns)
        if all(part.bias is None for part in parts):
            return Merged(matrix, None)
        owners, rows = _order(tuple(part.matrix.rows for part in parts), in_turns)
        bias = np.zeros(len(rows), np.float32)
        for number, part in enumerate(parts):
            if part.bias is not None:
                bias[owners == number] = part.bias[rows[owners == number]]
        return Merged(matrix, self.vector((*parts, in_turns), bias))

    def stack(
        self, members: Sequence[Sequence[Linear]], owner: Hashable
    ) -> tuple[Stack, Vector | None]:
        """Each member's parts merged in turns, and their biases with a row for each member."""
        if (key := tuple(members[0])) not in self._stacks:
            merged = [self.merged(parts, in_turns=True) for parts in members]
            if len({self.encoding(part.matrix) for parts in members for part in parts}) > 1:
                raise Error(
                    f"the experts beside {merged[0].matrix.name} are stored in several types; "
                    "save them all in one"
                )
            biases = [each.bias.values for each in merged if each.bias is not None]
            stack = Stack(tuple(each.matrix for each in merged), owner, key)
            self._stacks[key] = stack, Vector(np.concatenate(biases)) if biases else None
        return self._stacks[key]

    def vector(self, owner: Hashable, values: np.ndarray) -> Vector:
        return self._vectors.setdefault(owner, Vector(np.asarray(values, np.float32).ravel()))

    def state(self, owner: Hashable, token_bytes: int, tokens: int = 1) -> Room:
        room = Room(token_bytes * tokens, is_kept=True)
        return self.kept.setdefault(owner, Kept(room, token_bytes, tokens)).room

    def _encode(self, source: Source) -> Matrix:
        if source not in self._encoded:
            is_vocabulary = source in self._vocabularies
            precision = Precision.SOURCE if source in self._exact else self._precision
            self._encoded[source] = encode(source, precision, is_vocabulary=is_vocabulary)
        return self._encoded[source]


@functools.lru_cache(maxsize=64)
def _order(heights: tuple[int, ...], in_turns: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each merged row, the part that it comes from or -1 for padding, and its row there."""
    rows = [np.arange(padded(height), dtype=np.int32) for height in heights]
    owners = [np.where(rows[at] < height, at, -1).astype("i1") for at, height in enumerate(heights)]
    if in_turns:
        return np.stack(owners, 1).ravel(), np.stack(rows, 1).ravel()
    return np.concatenate(owners), np.concatenate(rows)
