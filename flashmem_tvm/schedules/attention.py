"""Attention for many tokens, which keeps a running softmax and never stores its scores.

A group takes some queries that share a head of the cache, and goes through the positions that they
see, a *stretch* at a time. A work item has four queries. It scores a few positions of the stretch,
and then adds up one quad of each *slice* of the values.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared, sizes
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.cache import CacheRows
from flashmem_tvm.schedules.epilogue import capped
from flashmem_tvm.schedules.expressions import (
    QUAD,
    Index,
    div,
    dot,
    lanes,
    largest,
    least,
    mod,
    most,
    real,
    spread,
    total,
    vector,
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.rule import power_of_two_above
from flashmem_tvm.schedules.writer import Writer

# Stands for the score of a position that a query does not see. Infinity would give NaN.
LOWEST_SCORE = -1e30
_PHONE_ITEMS = 64


class Attention(Recipe[declared.Attention]):
    """A group has `down` by `across` items. Each scores `positions` for its row's queries."""

    name = "attention"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: declared.Attention, target: Target) -> None:
        super().__init__(kernel, target)
        self.down, self.across, self.positions = 8, 16, LANES
        if target.is_phone:  # Its registers hold the sums of one slice, and few keys.
            wanted = power_of_two_above(kernel.cache.head_size // LANES)
            self.across = min(max(wanted, 8), _PHONE_ITEMS)
            self.down, self.positions = _PHONE_ITEMS // self.across, 2
        self.queries = kernel.query_heads // kernel.cache.heads  # of one token, for one head

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["tokens"] * self.queries, self.down * LANES) * self.kernel.cache.heads

    def _seen(self, given: Sizes) -> Extent:
        capacity = self.kernel.cache.capacity
        return sizes.minimum(given["start"] + given["tokens"], self.kernel.window or capacity)

    def flops(self, sizes: Sizes) -> Extent:
        width = self.kernel.query_heads * self.kernel.cache.head_size
        return 4 * sizes["tokens"] * self._seen(sizes) * width

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        width = self.kernel.query_heads * self.kernel.cache.head_size
        return self._seen(sizes) * self.kernel.cache.token_bytes + 8 * sizes["tokens"] * width

    def write(self, w: Writer) -> None:
        with w.launch(self.down * self.across) as (group, _):
            own = _Group(w, self, group)
            stretch = self.across * self.positions
            with w.loop(div(own.last - own.first, stretch) + 1, unroll=1) as step:
                first = w.let(own.first + step * stretch, "first")
                own.add_values(first, own.weigh(own.score(first)))
            own.store()


@dataclass(frozen=True)
class _Query:
    exists: ir.Expr
    position: ir.Expr
    head: ir.Expr  # among all the tokens' heads
    start: ir.Expr


class _Group:
    def __init__(self, w: Writer, recipe: Attention, group: ir.Expr) -> None:
        kernel, across, queries = recipe.kernel, recipe.across, recipe.queries
        self._w, self._kernel, self._across = w, kernel, across
        self._rows, heads = CacheRows(w, kernel.cache), kernel.cache.heads
        quads, start = self._rows.quads, w.size("start")
        self._slices = [min(across, quads - at) for at in range(0, quads, across)]
        self._head = w.let(mod(group, heads), "head")
        self._x, self._y = w.let(mod(w.item, across)), w.let(div(w.item, across))
        count, size = w.let(w.size("tokens") * queries, "count"), recipe.down * LANES
        # The last queries see the most, so their groups go first.
        top = w.let((div(count - 1, size) - div(group, heads)) * size, "top")
        self.last = w.let(start + div(least(top + size, count) - 1, queries), "last")
        window = kernel.window
        self.first = w.let(0 if window is None else most(start + div(top, queries) + 1 - window, 0))
        self._top, self._count, self._sharing = top, count, queries
        self._kept = None if recipe.target.is_phone else self._find_queries()
        own = self._queries() if kernel.has_sinks else []
        sinks = [w.memory("sinks").load(mod(each.head, kernel.query_heads)) for each in own]
        self._is_phone, self._own = recipe.target.is_phone, recipe.positions
        self._stretch = across * recipe.positions
        if not self._is_phone:
            self._staged = w.local(self._stretch * (across + 1), QUAD)
        self._weights = w.local(recipe.down * (self._stretch + 1), QUAD)
        self._shared = w.local(recipe.down * across, QUAD)
        self._sums = w.private(LANES * len(self._slices), spread(0))
        # These two have a lane for each query. A phone needs its registers for other things.
        if self._is_phone:
            self._peak, self._mass = (w.local(recipe.down * across, QUAD) for _ in range(2))
            self._at: Index = w.item
            self._peak[w.item], self._mass[w.item] = spread(LOWEST_SCORE), spread(0)
        else:
            self._peak, self._mass = w.private(1, spread(LOWEST_SCORE)), w.private(1, spread(0))
            self._at = 0
        if sinks:
            self._peak[self._at] = vector(sinks)
            self._mass[self._at] = spread(tirx.Select(self._x < 1, real(1), real(0)))

    def _find_queries(self) -> list[_Query]:
        w, queries, found = self._w, self._sharing, []
        for number in [w.let(self._top + self._y * LANES + lane) for lane in range(LANES)]:
            inside = w.let(least(number, self._count - 1))
            token = w.let(div(inside, queries), "token")
            position = w.let(w.size("start") + token, "position")
            head = (token * self._kernel.cache.heads + self._head) * queries + mod(inside, queries)
            start = w.let(head * self._rows.quads, "start")
            found.append(_Query(number < self._count, position, head, start))
        return found

    def _queries(self) -> list[_Query]:
        """The item's own. A phone finds them anew each time, so that they take no registers."""
        return self._kept or self._find_queries()

    def _stage(
        self, first: ir.Expr, head: ir.Expr, number: int
    ) -> Callable[[ir.Expr, ir.Expr], ir.Expr]:
        """Gives the quads of one slice of a stretch's keys or values. A phone stages nothing."""
        w, quads = self._w, self._slices[number]
        if self._is_phone:
            return lambda at, quad: self._rows.reader(least(first + at, self.last), head)(
                number * self._across + quad
            )[0]
        count = self._stretch * quads
        with w.shared_loop(count, unroll=ceil_div(count, w.group_size)) as each:
            at, quad = w.let(div(each, quads)), w.let(mod(each, quads))
            read = self._rows.reader(least(first + at, self.last), head)
            self._staged[at * (self._across + 1) + quad] = read(number * self._across + quad)[0]
        w.barrier()
        return lambda at, quad: self._staged[at * (self._across + 1) + quad]

    def score(self, first: ir.Expr) -> list[ir.Expr]:
        """For each of the item's positions, with a lane for each query."""
        w, across = self._w, self._across
        sums, queries = w.private(self._own * LANES, real(0)), self._queries()
        for number, quads in enumerate(self._slices):
            if number and not self._is_phone:
                w.barrier()
            key_at = self._stage(first, self._head, number)
            with w.loop(quads, unroll=min(quads, 1 if self._is_phone else 4)) as quad:
                keys = [key_at(self._x + k * across, quad) for k in range(self._own)]
                for lane, each in enumerate(queries):
                    query = w.memory("q").load(each.start + number * across + quad, LANES)
                    for k, key in enumerate(keys):
                        sums[k * LANES + lane] = dot(query, key, sums[k * LANES + lane])
        found, window = [], self._kernel.window
        for k in range(self._own):
            key, scores = w.let(first + self._x + k * across), []
            for lane, position in enumerate(each.position for each in queries):
                is_seen = (
                    key <= position
                    if window is None
                    else tirx.all(key <= position, position - key < window)
                )
                score = capped(sums[k * LANES + lane], self._kernel.soft_cap)
                scores.append(tirx.Select(is_seen, score, real(2 * LOWEST_SCORE)))
            found.append(w.let(vector(scores), "scores"))
        return found

    def _gathered(self, value: ir.Expr, join: Callable[[list[ir.Expr]], ir.Expr]) -> list[ir.Expr]:
        """The values of all items with the same queries. A phone has room only for their `join`."""
        w, first = self._w, self._y * self._across
        self._shared[w.item] = value
        w.barrier()
        if not self._is_phone:
            return [self._shared[first + x] for x in range(self._across)]
        joined = w.private(1, self._shared[first])
        with w.loop(self._across - 1, unroll=1) as x:
            joined[0] = join([joined[0], self._shared[first + x + 1]])
        return [joined[0]]

    def _weight_at(self, at: ir.Expr) -> ir.Expr:
        return self._y * (self._stretch + 1) + at

    def weigh(self, scores: list[ir.Expr]) -> ir.Expr:
        """Shares the weights. Returns the factor for what has been added up so far."""
        w, old = self._w, self._peak[self._at]
        others = self._gathered(largest(scores), largest)
        peak = self._peak[self._at] = w.let(largest([old, *others]), "peak")
        factor = w.let(tirx.exp(old - peak), "factor")
        weights = [w.let(tirx.exp(score - peak), "weight") for score in scores]
        self._mass[self._at] = self._mass[self._at] * factor + total(weights)
        for k, weight in enumerate(weights):
            self._weights[self._weight_at(self._x + k * self._across)] = weight
        if self._is_phone:
            w.barrier()
        return factor

    def add_values(self, first: ir.Expr, factor: ir.Expr) -> None:
        w, sums = self._w, self._sums
        for number, quads in enumerate(self._slices):
            value_at = self._stage(first, self._kernel.cache.heads + self._head, number)
            for at, each in enumerate(lanes(factor), number * LANES):
                sums[at] = sums[at] * spread(each)
            quad = w.let(least(self._x, quads - 1))
            with w.loop(self._stretch, unroll=8) as position:
                value = value_at(position, quad)
                weights = self._weights[self._weight_at(position)]
                for at, weight in enumerate(lanes(weights), number * LANES):
                    sums[at] = sums[at] + value * spread(weight)
            w.barrier()

    def store(self) -> None:
        w = self._w
        factors = lanes(w.let(spread(1) / total(self._gathered(self._mass[self._at], total))))
        for number, quads in enumerate(self._slices):
            for lane, query in enumerate(self._queries()):
                with w.when(tirx.all(query.exists, self._x < quads)):
                    value = self._sums[number * LANES + lane] * spread(factors[lane])
                    w.memory("y").store(query.start + number * self._across + self._x, value)
