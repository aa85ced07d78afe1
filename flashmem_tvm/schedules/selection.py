"""Choosing the best few of many logits, with three barriers in each of two launches.

A work group sees its logits in buckets, and each bucket's best is its head. Nothing below the nth
best head is among the best n, so only the few that reach it are ranked, by counting their betters.
Neighbouring tokens go to different buckets, so that a run of likely or tied ones adds few to those.
"""

from collections.abc import Callable, Iterable

from tvm import ir, tirx

from flashmem_tvm.ir import selection
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.selection import KEY_BYTES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.expressions import Index, bits_as, div, integer, least, mod, real, word
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.writer import Array, Memory, Writer

# A key orders tokens as the selection does: its upper half is the logit, and its lower the token.
KEY = "uint64"
Keyed = tuple[ir.Expr, ir.Expr]  # a logit and its key
_BUCKETS = 128
_RUN = 4  # neighbouring tokens that go to one part, or keys that are loaded together
_SIGN, _INFINITY, _NAN = 1 << 31, 0x7F800000, 0x7FC00000
_UNROLL = 16


def key_of(w: Writer, logit: ir.Expr, token: ir.Expr) -> ir.Expr:
    bits = w.let(bits_as("uint32", logit))
    size = w.let(bits & word(_SIGN - 1))
    order = tirx.Select(bits < word(_SIGN), word(_SIGN) + size, word(_SIGN) - size)
    order = tirx.Select(size > word(_INFINITY), word(_SIGN + _NAN), order)
    return w.let(order.astype(KEY) << 32 | (~token.astype("uint32")).astype(KEY), "key")


def logit_of(w: Writer, key: ir.Expr) -> ir.Expr:
    order = w.let((key >> 32).astype("uint32"))
    bits = tirx.Select(order < word(_SIGN), word(0) - order, order - word(_SIGN))
    return w.let(bits_as("float32", bits), "logit")


def token_of(key: ir.Expr) -> ir.Expr:
    return (~key.astype("uint32")).astype("int32")


class _Ranking:
    """A work group's best `count` keys. Keys all differ, so no result depends on timing.

    The steps are `rank_heads`, `enter` and `finish`. The keys that are entered are
    kept in local memory, or if they would not fit, in `spare` from `spare_at` on.
    """

    def __init__(
        self, w: Writer, count: int, most: int, spare: Memory | None = None, spare_at: int = 0
    ) -> None:
        self._w, self._count, self._spare, self._spare_at = w, count, spare, spare_at
        self._keys = w.local(1 if spare else most, KEY)
        self._entered, self._masses = w.local(1, "int32"), w.local(w.group_size)
        self._inverse_temperature = w.memory("sampling").load(0)

    def rank_heads(self, heads: list[ir.Expr], buckets: int) -> list[ir.Expr]:
        """Of the item's buckets, which are a group apart. Sets `best` and the key `bar`."""
        w = self._w
        shared, ends = w.local(buckets, KEY), w.local(2, KEY)
        for number, head in enumerate(heads):
            with w.when(buckets >= w.group_size or w.item < buckets):
                shared[number * w.group_size + w.item] = head
        with w.when(tirx.EQ(w.item, 0)):
            self._entered[0], ends[1] = integer(0), tirx.const(0, KEY)
        w.barrier()
        ranks = [self._betters(head, shared.__getitem__, buckets) for head in heads]
        for head, rank in zip(heads, ranks, strict=True):
            for end, wanted in enumerate((0, self._count - 1)):
                with w.when(tirx.all(w.item < buckets, tirx.EQ(rank, wanted))):
                    ends[end] = head
        w.barrier()
        self.best, self.bar = logit_of(w, ends[0]), ends[1]
        return ranks

    def enter(self, key: ir.Expr) -> None:
        place = self._entered.count_up(0)
        if self._spare:
            self._spare.store(self._spare_at + place, key)
        else:
            self._keys[place] = key

    def weight(self, logit: ir.Expr) -> ir.Expr:
        weight = tirx.exp((logit - self.best) * self._inverse_temperature)
        return tirx.Select(tirx.EQ(logit, real(float("-inf"))), real(0), weight)

    def finish(
        self,
        mass: ir.Expr,
        store_key: Callable[[ir.Expr, ir.Expr], None],
        store_mass: Callable[[ir.Expr], None],
    ) -> None:
        """Stores each of the best keys by its rank, and the sum of every item's `mass`."""
        w = self._w
        self._masses[w.item] = mass
        w.barrier(covers_operands=self._spare is not None)
        entered = self._entered[0]
        with w.loop(div(entered + (w.group_size - 1) - w.item, w.group_size), unroll=1) as step:
            key = self._key(step * w.group_size + w.item)
            rank = self._betters(key, self._key, entered)
            with w.when(rank < self._count):
                store_key(rank, key)
        with w.when(tirx.EQ(w.item, w.group_size - 1)):
            whole = w.private(1, real(0))
            with w.loop(w.group_size, _UNROLL) as at:
                whole[0] = whole[0] + self._masses[at]
            store_mass(whole[0])

    def _key(self, at: Index) -> ir.Expr:
        return self._spare.load(self._spare_at + at) if self._spare else self._keys[at]

    def _betters(self, key: ir.Expr, other: Callable[[Index], ir.Expr], count: Index) -> ir.Expr:
        found = self._w.private(1, integer(0))
        with self._w.loop(count, _UNROLL) as at:
            found[0] = found[0] + (other(at) > key).astype("int32")
        return found[0]


class SelectParts(Recipe[selection.SelectParts]):
    """A group for each part, which is filled up with tokens that lose to every real one."""

    name = "select_parts"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return self.kernel.parts

    def flops(self, sizes: Sizes) -> Extent:
        return self.kernel.width

    def write(self, w: Writer) -> None:
        kernel, parts = self.kernel, w.memory("parts", KEY)
        depth = ceil_div(kernel.width, kernel.parts * _BUCKETS)
        with w.launch(min(_BUCKETS, self.target.max_group_size)) as (part, item):
            first = w.let((div(item, _RUN) * kernel.parts + part) * _RUN + mod(item, _RUN), "first")
            ranking = _Ranking(w, kernel.count, kernel.count * depth)
            own, keyed = _BUCKETS // w.group_size, self._keyed(w, first, depth)
            heads = w.private(own, tirx.const(0, KEY))
            for number, (_, key) in enumerate(keyed()):
                heads[number % own] = tirx.max(heads[number % own], key)
            ranking.rank_heads([heads[number] for number in range(own)], _BUCKETS)
            mass = w.private(1, real(0))
            for logit, key in keyed():
                mass[0] = mass[0] + ranking.weight(logit)
                with w.when(key >= ranking.bar):
                    ranking.enter(key)

            def store(row: Index, value: ir.Expr) -> None:
                parts.store(row * kernel.parts + part, value)

            def store_mass(whole: ir.Expr) -> None:
                store(kernel.count, bits_as("uint32", whole).astype(KEY))

            ranking.finish(mass[0], store, store_mass)

    def _keyed(self, w: Writer, first: ir.Expr, depth: int) -> Callable[[], Iterable[Keyed]]:
        """Passes over the item's tokens. A phone lacks the registers to keep them in between."""

        def read(start: Index, count: int) -> list[Keyed]:
            places = range(0, count * _BUCKETS, w.group_size)
            tokens = [w.let(start + place * self.kernel.parts, "token") for place in places]
            logits = self._penalised(w, tokens)
            return [(logits[at], key_of(w, logits[at], token)) for at, token in enumerate(tokens)]

        def read_again() -> Iterable[Keyed]:
            with w.loop(depth, unroll=1) as step:
                yield from read(first + step * (_BUCKETS * self.kernel.parts), 1)

        if self.target.is_phone:
            return read_again
        kept = read(first, depth)
        return lambda: kept

    def _penalised(self, w: Writer, tokens: list[ir.Expr]) -> Array:
        width, words = self.kernel.width, w.size("seen_words")
        logits, penalty = w.private(len(tokens), real(0)), w.memory("sampling").load(1)
        for number, token in enumerate(tokens):
            logit = w.memory("x").load(least(token, width - 1))
            logits[number] = tirx.Select(token < width, logit, real(float("-inf")))
        with w.when(words > 0):
            seen = w.memory("seen", "uint32")
            found = [seen.load(least(div(token, 32), words - 1)) for token in tokens]
            for number, (token, bits) in enumerate(zip(tokens, found, strict=True)):
                bit = bits >> mod(token, 32).astype("uint32") & word(1)
                with w.when(tirx.all(div(token, 32) < words, bit > word(0))):
                    logit = logits[number]
                    logits[number] = tirx.Select(logit > real(0), logit / penalty, logit * penalty)
        return logits


class JoinSelection(Recipe[selection.JoinSelection]):
    """One group, whose buckets are the parts. They are sorted, so few are read far."""

    name = "join_selection"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return 1

    def flops(self, sizes: Sizes) -> Extent:
        return self.kernel.parts.parts * self.kernel.parts.count

    def write(self, w: Writer) -> None:
        kernel, memory, y = self.kernel.parts, w.memory("parts", KEY), w.memory("y", "int32")
        count, parts = kernel.count, kernel.parts
        fits = (kernel.most_ranked + parts + 2 * _BUCKETS) * KEY_BYTES <= self.target.local_bytes
        with w.launch(min(_BUCKETS, self.target.max_group_size)) as (_, item):
            own = [w.let(least(item + at, parts - 1)) for at in range(0, parts, w.group_size)]

            def run(part: ir.Expr, first: Index) -> list[ir.Expr]:
                rows = (least(first + number, count - 1) for number in range(_RUN))
                return [memory.load(row * parts + part) for row in rows]

            runs = [run(part, 0) for part in own]
            masses = [memory.load(count * parts + part).astype("uint32") for part in own]
            spare = None if fits else memory
            ranking = _Ranking(w, count, kernel.most_ranked, spare, (count + 1) * parts)
            ranks = ranking.rank_heads([keys[0] for keys in runs], parts)
            mass, taken = w.private(1, real(0)), w.private(1, integer(0))

            def take(keys: list[ir.Expr], rank: ir.Expr) -> None:
                for key in keys:
                    with w.when(tirx.all(key >= ranking.bar, taken[0] + rank < count)):
                        ranking.enter(key)
                        taken[0] = taken[0] + 1

            for part, keys, bits, rank in zip(own, runs, masses, ranks, strict=True):
                with w.when(parts >= w.group_size or item < parts):
                    weight = ranking.weight(logit_of(w, keys[0]))
                    mass[0], taken[0] = mass[0] + bits_as("float32", bits) * weight, integer(0)
                    take(keys, rank)
                    with (
                        w.when(tirx.EQ(taken[0], _RUN)),
                        w.loop(ceil_div(count, _RUN) - 1, unroll=1) as step,
                        w.when(tirx.EQ(taken[0], (step + 1) * _RUN)),
                    ):
                        take(run(part, taken[0]), rank)

            def store(rank: ir.Expr, key: ir.Expr) -> None:
                y.store(rank, token_of(key))
                y.store(count + rank, bits_as("int32", logit_of(w, key)))

            ranking.finish(mass[0], store, lambda sum_: y.store(2 * count, bits_as("int32", sum_)))
