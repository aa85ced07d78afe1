"""Attention for one token. Its positions are split among groups, so that it fills the device."""

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import declared, sizes
from flashmem_tvm.ir.declared import SPLIT_POSITIONS
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.append import NewHeads, bundle_size
from flashmem_tvm.schedules.attention import LOWEST_SCORE
from flashmem_tvm.schedules.cache import CacheRows
from flashmem_tvm.schedules.epilogue import capped
from flashmem_tvm.schedules.expressions import (
    QUAD,
    Index,
    div,
    lanes,
    largest,
    least,
    mod,
    real,
    spread,
    total,
    vector,
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.rule import power_of_two_above
from flashmem_tvm.schedules.writer import Array, Writer

Part = tuple[ir.Expr, ir.Expr, ir.Expr]  # a weighted sum, its largest score, and its weights' sum
_STRIDE = SPLIT_POSITIONS + 1  # of one query's scores, so that queries use different banks
_SIDE = 8  # work items that first share the search for a query's largest score
_UNROLL = 16
# Adreno would run a larger group in fewer and wider waves.
_PHONE_ITEMS = 128


def _seen(sizes_given: Sizes, span: int) -> Extent:
    return sizes.minimum(sizes_given["start"] + 1, span)


class SplitAttention(Recipe[declared.SplitAttention]):
    """A group for each bundle of queries and each split. The last split's also appends."""

    name = "split_attention"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: declared.SplitAttention, target: Target) -> None:
        super().__init__(kernel, target)
        self.most_items = (
            min(target.max_group_size, _PHONE_ITEMS) if target.is_phone else target.max_group_size
        )
        room_bytes = target.local_room(self.most_items) - 4 * (LANES + 1) * self.most_items
        extra = 4 * (2 * _STRIDE + _SIDE + 1)
        self.queries = bundle_size(kernel.attention.cache, kernel.heads, room_bytes, extra)
        self.bundles = kernel.heads.query_heads // self.queries

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(_seen(sizes, self.kernel.span), SPLIT_POSITIONS) * self.bundles

    def flops(self, sizes: Sizes) -> Extent:
        attention = self.kernel.attention
        return (
            4 * _seen(sizes, self.kernel.span) * attention.query_heads * attention.cache.head_size
        )

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        return _seen(sizes, self.kernel.span) * self.kernel.attention.cache.token_bytes

    def write(self, w: Writer) -> None:
        kernel, cache, queries = self.kernel, self.kernel.attention.cache, self.queries
        with w.launch(min(queries * SPLIT_POSITIONS, self.most_items)) as (group, _):
            split, bundle = w.let(div(group, self.bundles)), w.let(mod(group, self.bundles))
            last, rows = w.size("start"), CacheRows(w, cache)
            first = w.let(
                last + 1 - least(last + 1, kernel.span) + split * SPLIT_POSITIONS, "first"
            )
            new = NewHeads(w, cache, kernel.heads, 0, bundle, queries)
            w.barrier()
            if kernel.heads.appends:
                with w.when(last < first + SPLIT_POSITIONS):
                    new.append(rows, last)
                w.barrier(covers_operands=True)
            weights, peaks = self._weigh(w, new, rows, first)
            self._add_values(w, rows, weights, peaks, first, new, split)

    def _weigh(
        self, w: Writer, new: NewHeads, rows: CacheRows, first: ir.Expr
    ) -> tuple[Array, Array]:
        """Each query's weight for each position, and its largest score."""
        queries, head, last = new.queries, new.head, w.size("start")
        scores, weights = w.local(queries * _STRIDE), w.local(queries * _STRIDE)
        with w.shared_loop(queries * SPLIT_POSITIONS) as number:
            query, at = w.let(mod(number, queries)), w.let(div(number, queries))
            key, own = rows.reader(least(first + at, last), head, rows.run), w.private(1, spread(0))
            runs = rows.quads // rows.run
            with w.loop(runs, unroll=min(runs, _UNROLL)) as run:
                for offset, quad in enumerate(key(run)):
                    own[0] = own[0] + quad * new.quad(query, run * rows.run + offset)
            score = capped(total(lanes(own[0])), self.kernel.attention.soft_cap)
            scores[query * _STRIDE + at] = tirx.Select(
                first + at <= last, score, real(LOWEST_SCORE)
            )
        w.barrier()
        nearly, peaks = w.local(queries * _SIDE), w.local(queries)
        with w.shared_loop(queries * _SIDE) as number:
            start = w.let(div(number, _SIDE) * _STRIDE + mod(number, _SIDE))
            nearly[number] = largest(scores[start + at] for at in range(0, SPLIT_POSITIONS, _SIDE))
        w.barrier()
        with w.shared_loop(queries * SPLIT_POSITIONS) as number:
            query, at = w.let(div(number, SPLIT_POSITIONS)), w.let(mod(number, SPLIT_POSITIONS))
            peak = w.let(largest(nearly[query * _SIDE + each] for each in range(_SIDE)), "peak")
            weights[query * _STRIDE + at] = tirx.exp(scores[query * _STRIDE + at] - peak)
            with w.when(tirx.EQ(at, 0)):
                peaks[query] = peak
        w.barrier()
        return weights, peaks

    def _add_values(
        self,
        w: Writer,
        rows: CacheRows,
        weights: Array,
        peaks: Array,
        first: ir.Expr,
        new: NewHeads,
        split: ir.Expr,
    ) -> None:
        kernel, cache, quads = self.kernel, self.kernel.attention.cache, rows.quads
        queries, head = new.queries, new.head
        results = queries * quads
        shares = min(power_of_two_above(w.group_size // results + 1) // 2 or 1, _UNROLL)
        steps = SPLIT_POSITIONS // shares

        def store(result: ir.Expr, value: ir.Expr, weight: ir.Expr) -> None:
            query, quad = w.let(div(result, quads)), w.let(mod(result, quads))
            number, peak = w.let(new.bundle * queries + query), peaks[query]
            if kernel.attention.has_sinks:  # A sink joins the first split.
                sink = tirx.Select(split < 1, w.memory("sinks").load(number), real(LOWEST_SCORE))
                both = [(value, peak, weight), (spread(0), w.let(sink), real(1))]
                value, peak, weight = _joined(w, both)
            start = w.let((number * kernel.splits + split) * (quads + 1))
            w.memory("parts").store(start + quad, value)
            with w.when(tirx.EQ(quad, 0)):
                w.memory("parts").store(start + quads, vector([peak, weight] * 2))

        if shares > 1:
            sums, masses = w.local(shares * results, QUAD), w.local(shares * results)
        with w.shared_loop(shares * results) as number:
            result, share = w.let(mod(number, results)), w.let(div(number, results))
            own, mass = w.private(1, spread(0)), w.private(1, real(0))
            with w.loop(steps, unroll=min(steps, _UNROLL)) as step:
                at = w.let(step * shares + share)
                value = rows.reader(least(first + at, w.size("start")), cache.heads + head)
                weight = weights[div(result, quads) * _STRIDE + at]
                own[0] = own[0] + value(mod(result, quads))[0] * spread(weight)
                mass[0] = mass[0] + weight
            if shares > 1:
                sums[number], masses[number] = own[0], mass[0]
            else:
                store(result, own[0], mass[0])
        if shares > 1:
            w.barrier()
            with w.shared_loop(results) as result:
                places = [result + share * results for share in range(shares)]
                store(result, total(sums[at] for at in places), total(masses[at] for at in places))


class JoinSplits(Recipe[declared.JoinSplits]):
    """A group for each few quads of a head. Its items share the splits, and are joined in turn."""

    name = "join_splits"
    operator_class = OperatorClass.ROWS
    _QUADS, _SHARES = 4, 16

    def groups(self, sizes: Sizes) -> Extent:
        return self.kernel.query_heads * ceil_div(self.kernel.head_size // LANES, self._QUADS)

    def flops(self, sizes: Sizes) -> Extent:
        splits = ceil_div(_seen(sizes, self.kernel.span), SPLIT_POSITIONS)
        return splits * self.kernel.query_heads * self.kernel.head_size

    def write(self, w: Writer) -> None:
        kernel = self.kernel
        quads, splits = kernel.head_size // LANES, ceil_div(kernel.span, SPLIT_POSITIONS)
        pieces, items = ceil_div(quads, self._QUADS), self._QUADS * self._SHARES
        with w.launch(items) as (group, item):
            head, share = w.let(div(group, pieces)), w.let(div(item, self._QUADS))
            quad = w.let(
                least(mod(group, pieces) * self._QUADS + mod(item, self._QUADS), quads - 1)
            )
            own = join_share(
                w,
                kernel,
                head,
                quad,
                share,
                self._SHARES,
                together=2 if self.target.is_phone else 4,
            )
            shared = w.local(items, QUAD), w.local(items), w.local(items)
            for array, value in zip(shared, own, strict=True):
                array[item] = value
            w.barrier()
            with w.when(
                tirx.all(item < self._QUADS, mod(group, pieces) * self._QUADS + item < quads)
            ):
                value, _, weight = self._join_shares(w, shared, min(splits, self._SHARES))
                w.memory("y").store(head * quads + quad, value * spread(real(1) / weight))

    def _join_shares(self, w: Writer, shared: tuple[Array, Array, Array], count: int) -> Part:
        def share(number: Index) -> Part:
            at = w.item + number * self._QUADS
            return shared[0][at], shared[1][at], shared[2][at]

        if not self.target.is_phone or count == 1:
            return _joined(w, list(map(share, range(count))))
        # A phone has no registers for all of them at once.
        own = [w.private(1, each) for each in share(0)]
        with w.loop(count - 1, unroll=1) as number:
            joined = _joined(w, [(own[0][0], own[1][0], own[2][0]), share(number + 1)])
            for array, value in zip(own, joined, strict=True):
                array[0] = value
        return own[0][0], own[1][0], own[2][0]


def join_share(
    w: Writer,
    kernel: declared.JoinSplits,
    head: Index,
    quad: Index,
    share: Index,
    shares: int,
    together: int,
) -> Part:
    """Joins one in every `shares` splits. `together` are loaded at once, as each load is a wait."""
    parts, quads = w.memory("parts"), kernel.head_size // LANES
    splits = ceil_div(kernel.span, SPLIT_POSITIONS)
    live = w.let(div(least(w.size("start"), kernel.span - 1), SPLIT_POSITIONS) + 1, "live")
    own, peak, mass = (w.private(1, e) for e in (spread(0), real(LOWEST_SCORE), real(0)))
    together = min(ceil_div(splits, shares), together)
    with w.loop(div(live - 1, together * shares) + 1, unroll=1) as step:
        found = [(own[0], peak[0], mass[0])]
        for number in range(together):
            split = w.let((step * together + number) * shares + share)
            start = w.let((head * splits + least(split, live - 1)) * (quads + 1))
            score, weight = lanes(parts.load((start + quads) * 2, 2))
            score = w.let(tirx.Select(split < live, score, real(2 * LOWEST_SCORE)))
            found.append((parts.load(start + quad, LANES), score, weight))
        own[0], peak[0], mass[0] = _joined(w, found)
    return own[0], peak[0], mass[0]


def _joined(w: Writer, parts: list[Part]) -> Part:
    peak = w.let(largest(score for _, score, _ in parts), "peak")
    scaled = [(value, weight, w.let(tirx.exp(score - peak))) for value, score, weight in parts]
    value = w.let(total(value * spread(factor) for value, _, factor in scaled))
    return value, peak, w.let(total(weight * factor for _, weight, factor in scaled))
