"""Merging sorted runs, collecting by key, and non-maximum suppression."""

import operator
from collections.abc import Callable

from tvm import ir, tirx

from flashmem_tvm.ir import ordering
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.ir.stage import Reducer
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.expressions import div, integer, lanes, least, mod, most, real
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.writer import Array, Writer

_ITEMS = 64
_REDUCERS = {"add": Reducer.SUM, "mul": Reducer.PRODUCT, "max": Reducer.MAX, "min": Reducer.MIN}


def _count(w: Writer, length: ir.Expr, holds: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """For how many of `length` places `holds` is true. Those come first."""
    found = w.private(1, integer(0))
    with w.loop(w.size("steps"), unroll=1) as step:
        tried = w.let(found[0] + (integer(1) << w.size("steps") - 1 - step), "tried")
        with w.when(tried <= length), w.when(holds(tried - 1)):
            found[0] = tried
    return found[0]


class MergeRuns(Recipe[ordering.MergeRuns]):
    """A work item for each entry, which finds how many of the other run's come before it."""

    name = "merge_runs"

    def _entries(self, sizes: Sizes) -> Extent:
        return sizes["rows"] * sizes["runs"] * sizes["width"]

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(self._entries(sizes), _ITEMS)

    def flops(self, sizes: Sizes) -> Extent:
        return self._entries(sizes) * sizes["steps"]

    def write(self, w: Writer) -> None:
        x, y = w.memory("x", "int32"), w.memory("y", "int32")
        runs, width, merged = map(w.size, ("runs", "width", "merged"))

        def filled(run: ir.Expr) -> ir.Expr:
            return w.let(least(most(w.size("length") - run * w.size("span"), 0), width), "filled")

        with w.launch(_ITEMS) as (group, item):
            number = w.let(group * _ITEMS + item, "number")
            with w.when(number < w.size("rows") * runs * width):
                at, whole = w.let(mod(number, width), "at"), w.let(div(number, width))
                row, run = w.let(div(whole, runs), "row"), w.let(mod(whole, runs), "run")
                with w.when(at < filled(run)):
                    key, is_second = x.load(2 * number), w.let(mod(run, 2))
                    first = w.let((row * runs + (run ^ 1)) * width, "first")

                    def is_before(place: ir.Expr) -> ir.Expr:
                        other = x.load(2 * (first + place))
                        return tirx.any(other < key, tirx.all(other <= key, is_second > 0))

                    rank = w.let(at + _count(w, filled(run ^ 1), is_before), "rank")
                    with w.when(rank < merged):
                        place = w.let(2 * ((row * div(runs + 1, 2) + div(run, 2)) * merged + rank))
                        y.store(place, key)
                        y.store(place + 1, x.load(2 * number + 1))


class Collect(Recipe[ordering.Collect]):
    """A work item for each key."""

    name = "collect"

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["rows"] * sizes["keys"], _ITEMS)

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["rows"] * (2 * sizes["keys"] * sizes["steps"] + sizes["length"])

    def write(self, w: Writer) -> None:
        kernel, x, length = self.kernel, w.memory("x", "int32"), w.size("length")
        y = w.memory("y", kernel.dtype)
        with w.launch(_ITEMS) as (group, item):
            number = w.let(group * _ITEMS + item, "number")
            with w.when(number < w.size("rows") * w.size("keys")):
                row, key = (w.let(each(number, w.size("keys"))) for each in (div, mod))
                own = w.let(x.row(row), "own")
                first, end = (
                    _count(w, length, lambda at, test=test: test(x.load(own + 2 * at), key))  # type: ignore[misc]
                    for test in (operator.lt, operator.le)
                )
                if kernel.reduction is None:
                    found = w.private(1, integer(-1))
                    with w.when(first < end):
                        found[0] = x.load(own + 2 * end - 1)
                else:
                    found = w.private(1, w.memory("start", kernel.dtype).load(number))
                    with w.loop(end - first, unroll=1) as step:
                        place = row * length + x.load(own + 2 * (first + step) + 1)
                        update = w.memory("updates", kernel.dtype).load(place)
                        found[0] = _REDUCERS[kernel.reduction].combine(found[0], update)
                y.store(number, found[0])


class Suppress(Recipe[ordering.Suppress]):
    """A group for each row. Each item lists its own boxes that are left, so rounds get shorter."""

    name = "suppress"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["rows"]

    def flops(self, sizes: Sizes) -> Extent:
        return 16 * sizes["rows"] * sizes["length"] * sizes["most"]

    def write(self, w: Writer) -> None:
        y, length, scores = w.memory("y", "int32"), w.size("length"), w.memory("scores")
        with w.launch(_ITEMS) as (row, item):
            is_live = w.let(row < w.size("rows"), "is_live")
            picks = w.let(row * (w.size("most") + length), "picks")
            listed, first = w.let(picks + w.size("most") + item, "listed"), w.let(row * length)
            boxes = w.let(div(row, w.size("classes")) * length, "boxes")
            shared_scores, shared_boxes = w.local(_ITEMS), w.local(_ITEMS, "int32")
            left, last = w.private(1, integer(0)), w.private(1, integer(-1))
            with w.when(is_live), w.loop(div(most(length - item, 0) + _ITEMS - 1, _ITEMS)) as step:
                box = w.let(step * _ITEMS + item, "box")
                with w.when(scores.load(first + box) > real(-float("inf"))):
                    y.store(listed + left[0] * _ITEMS, box)
                    left[0] = left[0] + 1
            with w.loop(w.size("most"), unroll=1) as turn:
                best, kept = _Best(w), w.private(1, integer(0))
                with w.loop(left[0], unroll=1) as step:
                    box = y.load(listed + step * _ITEMS)
                    overlaps = _overlaps(w, boxes + box, boxes + most(last[0], 0))
                    is_dropped = tirx.any(tirx.EQ(box, last[0]), tirx.all(turn > 0, overlaps))
                    with w.when(tirx.Not(is_dropped)):
                        y.store(listed + kept[0] * _ITEMS, box)
                        kept[0] = kept[0] + 1
                        best.offer(scores.load(first + box), box)
                left[0] = kept[0]
                shared_scores[item], shared_boxes[item] = best.score[0], best.box[0]
                w.barrier()
                with w.loop(_ITEMS, unroll=1) as other:
                    best.offer(shared_scores[other], shared_boxes[other])
                last[0] = best.box[0]
                with w.when(tirx.all(is_live, tirx.EQ(item, 0))):
                    y.store(picks + turn, last[0])
                w.barrier()


class _Best:
    """The highest score so far, and its box or -1. A tie goes to the earlier box."""

    def __init__(self, w: Writer) -> None:
        self._w = w
        self.score: Array = w.private(1, real(-float("inf")))
        self.box: Array = w.private(1, integer(-1))

    def offer(self, score: ir.Expr, box: ir.Expr) -> None:
        wins_tie = tirx.all(score >= self.score[0], box < self.box[0])
        with self._w.when(tirx.any(score > self.score[0], wins_tie)):
            self.score[0], self.box[0] = score, box


def _overlaps(w: Writer, one: ir.Expr, other: ir.Expr) -> ir.Expr:
    a, b = (lanes(w.memory("boxes").load(at, LANES)) for at in (one, other))
    high, wide = (tirx.min(a[at + 2], b[at + 2]) - tirx.max(a[at], b[at]) for at in (0, 1))
    both = w.let(tirx.max(high, real(0)) * tirx.max(wide, real(0)), "both")
    either = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both
    return tirx.all(both > real(0), both / either > w.memory("limits").load(0))
