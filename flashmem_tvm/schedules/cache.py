"""Reading and writing a cache's keys and values, whatever its type."""

from collections.abc import Callable

from tvm import ir, tirx

from flashmem_tvm.ir.declared import Cache, CacheType
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.schedules.expressions import (
    Index,
    bits_as,
    lanes,
    largest,
    mod,
    real,
    spread,
    total,
    vector,
    word,
)
from flashmem_tvm.schedules.writer import Writer

_TYPES = {CacheType.FP32: "float32", CacheType.FP16: "float16", CacheType.INT8: "uint32"}
_LARGEST_HALF = 65504.0


class CacheRows:
    """`head` counts the keys' heads and then the values'."""

    def __init__(self, w: Writer, cache: Cache) -> None:
        self._w, self._cache = w, cache
        self._memory = w.memory("cache", _TYPES[cache.type])
        self.quads = cache.head_size // LANES
        self._token_quads = cache.token_bytes // (LANES * cache.type.size_bytes)
        # How many quads one load can bring.
        self.run = 2 if cache.type is CacheType.FP16 and self.quads % 2 == 0 else 1

    def _row(self, position: Index) -> ir.Expr:
        return self._w.let(mod(position, self._cache.capacity) * self._token_quads, "row")

    def _scale_at(self, row: ir.Expr, head: Index) -> ir.Expr:
        return row + 2 * self._cache.heads * self.quads + head

    def reader(
        self, position: Index, head: Index, run: int = 1
    ) -> Callable[[Index], list[ir.Expr]]:
        """Gives the head's `run` quads that have a given number among such runs."""
        w, memory, row = self._w, self._memory, self._row(position)
        first = w.let(row + head * self.quads, "first")
        if self._cache.type is not CacheType.INT8:

            def floats(at: Index) -> list[ir.Expr]:
                if run == 1:
                    return [memory.load(first + at, LANES)]
                both = lanes(memory.load((first >> 1) + at, 2 * LANES))
                return [w.let(vector(both[:LANES])), w.let(vector(both[LANES:]))]

            return floats
        scale = w.let(bits_as("float32", memory.load(self._scale_at(row, head))), "scale")

        def codes(at: Index) -> list[ir.Expr]:
            stored = memory.load(first + at)
            signed = (
                bits_as("int32", stored << word(24 - 8 * lane)) >> 24 for lane in range(LANES)
            )
            return [w.let(vector([each.astype("float32") for each in signed]) * spread(scale))]

        return codes

    def store(
        self, position: Index, head: Index, quad: ir.Expr, quad_of: Callable[[Index], ir.Expr]
    ) -> None:
        """Stores one quad. `quad_of` gives any of the head's."""
        w, row, value = self._w, self._row(position), quad_of(quad)
        if self._cache.type is CacheType.FP16:
            limit = real(_LARGEST_HALF)
            value = vector([tirx.max(tirx.min(each, limit), -limit) for each in lanes(value)])
        elif self._cache.type is CacheType.INT8:
            peak = w.private(1, spread(0))
            with w.loop(self.quads) as other:
                peak[0] = largest([peak[0], tirx.abs(quad_of(other))])
            scale = w.let(largest([*lanes(peak[0]), real(1e-30)]) * real(1 / 127), "scale")
            with w.when(tirx.EQ(quad, 0)):
                self._memory.store(self._scale_at(row, head), bits_as("uint32", scale))
            codes = (tirx.nearbyint(each / scale).astype("int32") & 0xFF for each in lanes(value))
            value = total(code.astype("uint32") << word(8 * at) for at, code in enumerate(codes))
        self._memory.store(row + head * self.quads + quad, value)
