"""Getting new tokens' heads ready, and putting their keys and values in a cache."""

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared
from flashmem_tvm.ir.encodings import TEXEL_BYTES
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.schedules.cache import CacheRows
from flashmem_tvm.schedules.expressions import (
    QUAD,
    Index,
    div,
    dot,
    lanes,
    least,
    mod,
    real,
    spread,
    total,
    vector,
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.writer import Writer

_ITEMS = 64
# Work items that share the sum of a head's squares.
_TEAM = 8


def bundle_size(cache: declared.Cache, heads: declared.Heads, room_bytes: int, extra: int) -> int:
    """How many of the queries that share a head of the cache can be in one work group.

    Each takes `extra` bytes of local memory beside what `NewHeads` does.
    """
    queries, head_bytes = heads.query_heads // cache.heads, 4 * (cache.head_size + LANES + _TEAM)
    most = (room_bytes - 2 * head_bytes) // (head_bytes + extra)
    return max((n for n in range(1, most + 1) if queries % n == 0), default=1)


class NewHeads:
    """A bundle of one token's queries, then their key and their value, in local memory.

    They are ready after the group's next barrier. Bundles that share a head of the cache append
    the same values to it.
    """

    def __init__(
        self,
        w: Writer,
        cache: declared.Cache,
        heads: declared.Heads,
        token: Index,
        bundle: ir.Expr,
        queries: int,
    ) -> None:
        self._w, self._cache, self._heads, self._token = w, cache, heads, token
        self.bundle, self.queries, self.quads = bundle, queries, cache.head_size // LANES
        self.head = w.let(div(bundle, heads.query_heads // cache.heads // queries), "head")
        self._count = self.queries + 2 * heads.appends
        self._stride = self.quads | 1  # so that one quad of each head is in different banks
        self._ready = w.local(self._count * self._stride, QUAD)
        if heads.epsilon is not None:
            self._squares = w.local(self._count * _TEAM)
            with w.shared_loop(self._count * _TEAM) as number:
                self._sum_squares(number)
            w.barrier()
        with w.shared_loop(self._count * self.quads) as number:
            which, quad = w.let(div(number, self.quads)), w.let(mod(number, self.quads))
            for name, chosen in self._kinds(which).items():
                with w.when(chosen):
                    self._ready[which * self._stride + quad] = self._prepared(name, which, quad)

    def quad(self, which: Index, quad: Index) -> ir.Expr:
        return self._ready[which * self._stride + quad]

    def append(self, rows: CacheRows, position: ir.Expr) -> None:
        w = self._w
        with w.shared_loop(2 * self.quads) as number:
            side, quad = w.let(div(number, self.quads)), w.let(mod(number, self.quads))
            head = w.let(side * self._cache.heads + self.head)
            rows.store(position, head, quad, lambda at: self.quad(self.queries + side, at))

    def _kinds(self, which: ir.Expr) -> dict[str, ir.Expr | bool]:
        if not self._heads.appends:
            return {"q": True}
        key = self.queries
        return {"q": which < key, "k": tirx.EQ(which, key), "v": which > key}

    def _start(self, name: str, which: ir.Expr) -> ir.Expr:
        """In quads."""
        head = self.bundle * self.queries + which if name == "q" else self.head
        return self._w.let(self._w.memory(name).row(self._token, LANES) + head * self.quads)

    def _sum_squares(self, number: ir.Expr) -> None:
        w = self._w
        which, member, own = w.let(div(number, _TEAM)), mod(number, _TEAM), w.private(1, real(0))
        for name, chosen in self._kinds(which).items():
            with w.when(chosen), w.loop(ceil_div(self.quads, _TEAM)) as step:
                quad = w.let(step * _TEAM + member)
                with w.when(self.quads % _TEAM == 0 or quad < self.quads):
                    value = w.memory(name).load(self._start(name, which) + quad, LANES)
                    own[0] = dot(value, value, own[0])
        self._squares[number] = own[0]

    def _prepared(self, name: str, which: ir.Expr, quad: ir.Expr) -> ir.Expr:
        w, heads, start = self._w, self._heads, self._start(name, which)
        has_gain = heads.epsilon is not None and name != "v"
        value = w.memory(name).load(start + quad, LANES)
        if has_gain:
            value = w.let(value * w.memory(f"{name}_gain").load(quad, LANES))
        if heads.pairs and name != "v":

            def element(at: ir.Expr) -> ir.Expr:
                other = w.memory(name).load(start * LANES + at)
                return other * w.memory(f"{name}_gain").load(at) if has_gain else other

            rotated = []
            for lane, own in enumerate(lanes(value)):
                place = w.let(quad * LANES + lane)
                at = w.let(least(place, 2 * heads.pairs - 1))
                is_first = w.let(tirx.EQ(at & 1, 0) if heads.is_interleaved else at < heads.pairs)
                apart = 1 if heads.is_interleaved else heads.pairs
                other = element(w.let(tirx.Select(is_first, at + apart, at - apart)))
                pair = div(at, 2) if heads.is_interleaved else tirx.Select(is_first, at, at - apart)
                cos, sin = (
                    w.memory(e).load(self._token * heads.pairs + pair) for e in ("cos", "sin")
                )
                turned = own * cos + other * tirx.Select(is_first, -sin, sin)
                rotated.append(w.let(tirx.Select(place < 2 * heads.pairs, turned, own)))
            value = vector(rotated)
        factor = real(heads.scale if name == "q" else 1)
        if heads.epsilon is not None and (name != "v" or heads.normalises_values):
            square = total(self._squares[which * _TEAM + member] for member in range(_TEAM))
            factor *= tirx.rsqrt(square * real(1 / self._cache.head_size) + real(heads.epsilon))
        if heads.growth is not None and name == "q":
            steps = div(w.size("start") + self._token, heads.growth[1]).astype("float32")
            factor *= real(1) + real(heads.growth[0]) * tirx.log(real(1) + steps)
        return value * spread(factor)


class Append(Recipe[declared.Append]):
    """A group for each token and each bundle of queries."""

    name = "append"

    def __init__(self, kernel: declared.Append, target: Target) -> None:
        super().__init__(kernel, target)
        self.queries = bundle_size(kernel.cache, kernel.heads, target.local_bytes, 0)
        self.bundles = kernel.heads.query_heads // self.queries

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["tokens"] * self.bundles

    def flops(self, sizes: Sizes) -> Extent:
        cache = self.kernel.cache
        return sizes["tokens"] * (self.kernel.heads.query_heads + 2 * cache.heads) * cache.head_size

    def write(self, w: Writer) -> None:
        cache = self.kernel.cache
        with w.launch(_ITEMS) as (group, _):
            token, bundle = w.let(div(group, self.bundles)), w.let(mod(group, self.bundles))
            new = NewHeads(w, cache, self.kernel.heads, token, bundle, self.queries)
            w.barrier()
            count = new.queries * new.quads
            with w.shared_loop(count) as number:
                value = new.quad(div(number, new.quads), mod(number, new.quads))
                w.memory("y").store(group * count + number, value)
            if self.kernel.heads.appends:
                new.append(CacheRows(w, cache), w.size("start") + token)


class MoveRows(Recipe[declared.MoveRows]):
    """A group for each position."""

    name = "move_rows"

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["count"]

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["count"] * (self.kernel.token_bytes // 4)

    def write(self, w: Writer) -> None:
        kernel, texels = self.kernel, self.kernel.token_bytes // TEXEL_BYTES
        with w.launch(_ITEMS) as (group, _), w.when(group < w.size("count")):
            position = w.let(w.size("first") + group, "position")
            with w.shared_loop(texels) as at:
                value = w.memory("x", "uint32").load(
                    mod(position, kernel.x_capacity) * texels + at, LANES
                )
                w.memory("y", "uint32").store(mod(position, kernel.y_capacity) * texels + at, value)
