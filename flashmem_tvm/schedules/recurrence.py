"""Recurrences. Each element of a state is read once and written once, by the same work item."""

from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import recurrence
from flashmem_tvm.ir.declared import Activation
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.epilogue import activated
from flashmem_tvm.schedules.expressions import (
    QUAD,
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
from flashmem_tvm.schedules.writer import Array, Writer

_ITEMS = 64
_STAGED_BYTES = 8 << 10
_EPSILON = 1e-6  # added to a query's or key's squared length


class Convolution(Recipe[recurrence.Convolution]):
    """A work item for each channel of each token. The first token's also renews the state."""

    name = "convolution"

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["tokens"] * self.kernel.channels, _ITEMS)

    def flops(self, sizes: Sizes) -> Extent:
        return 2 * sizes["tokens"] * self.kernel.channels * self.kernel.taps

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        rows = 4 if self.kernel.is_gated else 2
        return 4 * rows * sizes["tokens"] * self.kernel.channels + 2 * self.kernel.state_bytes

    def write(self, w: Writer) -> None:
        kernel, tokens, kept = self.kernel, w.size("tokens"), self.kernel.taps - 1
        with w.launch(_ITEMS) as (group, item):
            number = w.let(group * _ITEMS + item, "number")
            token, channel = (w.let(each(number, kernel.channels)) for each in (div, mod))

            def row(name: str, at: ir.Expr) -> ir.Expr:
                return w.memory(name).load(w.memory(name).row(at) + channel)

            def signal(at: ir.Expr) -> ir.Expr:
                return w.let(row("x", at) * row("before", at)) if kernel.is_gated else row("x", at)

            def finish(at: ir.Expr, signals: list[ir.Expr]) -> None:
                taps = (w.memory("taps").load(place + channel) for place in places)
                value = total(tap * each for tap, each in zip(taps, signals, strict=True))
                value = w.let(value + w.memory("bias").load(channel) if kernel.has_bias else value)
                if kernel.activation is not None:
                    value = activated(value, kernel.activation)
                value = value * row("after", at) if kernel.is_gated else value
                w.memory("y").store(w.memory("y").row(at) + channel, value)

            places = range(0, kernel.taps * kernel.channels, kernel.channels)
            with w.when(tirx.all(token >= kept, token < tokens)):
                finish(token, [signal(token - age) for age in range(kept, -1, -1)])
            if not kept:
                return
            # All the tokens that need the state are left to the work item that overwrites it.
            with w.when(tirx.all(tirx.EQ(token, 0), tokens > 0)):
                state, old = w.memory("state"), w.private(kept, real(0))
                with w.when(w.size("start") > 0):
                    for at in range(kept):
                        old[at] = state.load(places[at] + channel)
                signals = [old[at] for at in range(kept)]
                signals += (signal(least(at, tokens - 1)) for at in range(kept))
                for at in range(kept):
                    with w.when(at < tokens):
                        finish(w.let(at), signals[at : at + kernel.taps])
                for at in range(kept):
                    value = signal(tirx.max(tokens - kept + at, 0))
                    for few in range(1, kept - at):
                        value = tirx.Select(tirx.EQ(tokens, few), signals[at + few], value)
                    state.store(places[at] + channel, value)


class DeltaRule(Recipe[recurrence.DeltaRule]):
    """A group for a few `columns` of a head's state, which stay in its registers.

    The `shares` of a column are added up at one barrier for each token. That is enough because
    the result follows from the old state: query @ new = query @ old + (query @ key) * change.
    Tokens are `staged` in local memory a few at a time.
    """

    name = "delta_rule"
    operator_class = OperatorClass.CONTRACTION

    def __init__(self, kernel: recurrence.DeltaRule, target: Target) -> None:
        super().__init__(kernel, target)
        self.quads = kernel.key_size // LANES
        self.shares = max(count for count in range(1, 9) if self.quads % count == 0)
        self.columns = min(16, target.max_group_size // 8)
        self.pieces = ceil_div(kernel.value_size, self.columns)
        self.staged = max(1, min(8, _STAGED_BYTES // (8 * kernel.key_size)))

    def groups(self, sizes: Sizes) -> Extent:
        return self.kernel.value_heads * self.pieces

    def flops(self, sizes: Sizes) -> Extent:
        return 2 * sizes["tokens"] * self.kernel.state_bytes

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        kernel = self.kernel
        width = kernel.key_heads * kernel.key_size + kernel.value_heads * kernel.value_size
        return 2 * kernel.state_bytes + 8 * sizes["tokens"] * width

    def write(self, w: Writer) -> None:
        kernel, state, tokens = self.kernel, w.memory("state"), w.size("tokens")
        with w.launch(self.shares * self.columns) as (group, item):
            head, share = w.let(div(group, self.pieces), "head"), w.let(div(item, self.columns))
            left = w.let(mod(group, self.pieces) * self.columns, "left")
            column = w.let(left + mod(item, self.columns), "column")
            exists = w.let(column < kernel.value_size, "exists")
            corner = w.let((head * kernel.key_size + share * LANES) * kernel.value_size + column)
            places = [
                [corner + (quad * LANES + lane) * kernel.value_size for lane in range(LANES)]
                for quad in range(0, self.quads, self.shares)
            ]
            own, stage = w.private(len(places), spread(0)), _Stage(w, self, head, left)
            sums = w.local(2 * w.group_size, "float32x2")
            with w.when(tirx.all(exists, w.size("start") > 0)):
                for number, quad in enumerate(places):
                    own[number] = vector([state.load(place) for place in quad])
            with w.loop(div(tokens + (self.staged - 1), self.staged), unroll=1) as step:
                first = w.let(step * self.staged, "first")
                count = w.let(least(tokens - first, self.staged), "count")
                stage.fill(first, count)
                with w.loop(count, unroll=1) as at:
                    result = self._advance(w, stage, own, sums, at, w.let(mod(first + at, 2)))
                    with w.when(tirx.all(exists, tirx.EQ(share, 0))):
                        y = w.memory("y")
                        y.store(y.row(first + at) + head * kernel.value_size + column, result)
            with w.when(exists):
                for number, quad in enumerate(places):
                    for place, value in zip(quad, lanes(own[number]), strict=True):
                        state.store(place, value)

    def _advance(
        self, w: Writer, stage: "_Stage", own: Array, sums: Array, at: ir.Expr, side: ir.Expr
    ) -> ir.Expr:
        """Tokens take turns at the sides of `sums`. Nothing staged is read after the barrier."""
        column = w.let(mod(w.item, self.columns))
        first = w.let(at * self.quads + div(w.item, self.columns))
        places = [first + quad for quad in range(0, self.quads, self.shares)]
        keys, olds = [stage.keys[p] for p in places], [own[n] for n in range(len(places))]
        products = (
            w.let(total(each * old for each, old in zip(quads, olds, strict=True)))
            for quads in (keys, [stage.queries[place] for place in places])
        )
        sums[side * w.group_size + w.item] = vector([total(lanes(each)) for each in products])
        decay, strength, key_factor, query_factor = lanes(stage.factors[at])
        value, overlap = stage.values[at * self.columns + column], stage.overlaps[at]
        w.barrier()
        others = range(0, w.group_size, self.columns)
        recalled, answer = lanes(
            w.let(total(sums[side * w.group_size + column + o] for o in others))
        )
        change = w.let((value - recalled * decay * key_factor) * strength * key_factor, "change")
        for number, (old, key) in enumerate(zip(olds, keys, strict=True)):
            own[number] = old * spread(decay) + key * spread(change)
        return (answer * decay + overlap * change) * query_factor


class _Stage:
    """A few tokens in local memory. `queries` and `keys` still lack their `factors`."""

    def __init__(self, w: Writer, recipe: DeltaRule, head: ir.Expr, left: ir.Expr) -> None:
        self._w, self._recipe, self._head, self._left = w, recipe, head, left
        self.queries, self.keys = (w.local(recipe.staged * recipe.quads, QUAD) for _ in range(2))
        self.values = w.local(recipe.staged * recipe.columns)
        self.factors, self.overlaps = w.local(recipe.staged, QUAD), w.local(recipe.staged)
        self._products = w.local(recipe.staged * recipe.shares, QUAD)

    def fill(self, first: ir.Expr, count: ir.Expr) -> None:
        w, recipe, kernel, x = self._w, self._recipe, self._recipe.kernel, self._w.memory("x")
        gates = w.private(2, real(0))
        with w.when(w.item < count):
            for number, memory in enumerate(map(w.memory, ("decay", "strength"))):
                gates[number] = memory.load(memory.row(first + w.item) + self._head)
        values = 2 * kernel.key_heads * kernel.key_size + self._head * kernel.value_size
        with w.shared_loop(recipe.staged * recipe.columns) as number:
            at = w.let(div(number, recipe.columns))
            column = least(self._left + mod(number, recipe.columns), kernel.value_size - 1)
            with w.when(at < count):
                self.values[number] = x.load(x.row(first + at) + values + column)
        with w.when(w.item < count * recipe.shares):
            self._copy_share(first)
        w.barrier()
        with w.when(w.item < count):
            shares = (self._products[w.item * recipe.shares + s] for s in range(recipe.shares))
            key_square, query_square, self.overlaps[w.item], _ = lanes(w.let(total(shares)))
            softplus = tirx.max(gates[0], real(0)) + tirx.log1p(tirx.exp(-tirx.abs(gates[0])))
            factors = (
                tirx.exp(w.memory("rates").load(self._head) * softplus),
                activated(gates[1], Activation.SIGMOID),
                tirx.rsqrt(key_square + real(_EPSILON)),
                tirx.rsqrt(query_square + real(_EPSILON)) * real(kernel.key_size**-0.5),
            )
            self.factors[w.item] = vector(factors)
        w.barrier()

    def _copy_share(self, first: ir.Expr) -> None:
        """The item's share of one token's query and key, and of their three products."""
        w, recipe, kernel, x = self._w, self._recipe, self._recipe.kernel, self._w.memory("x")
        at, share = w.let(div(w.item, recipe.shares)), w.let(mod(w.item, recipe.shares))
        owner = div(self._head, kernel.value_heads // kernel.key_heads)
        owner = mod(self._head, kernel.key_heads) if kernel.cycles_keys else owner
        start, found = w.let(x.row(first + at, LANES) + owner * recipe.quads + share), []
        for quad in range(0, recipe.quads, recipe.shares):
            query = x.load(start + quad, LANES)
            key = x.load(start + kernel.key_heads * recipe.quads + quad, LANES)
            place = w.let(at * recipe.quads + share + quad)
            self.queries[place], self.keys[place] = query, key
            found.append(
                w.let(vector([dot(key, key), dot(query, query), dot(query, key), real(0)]))
            )
        self._products[w.item] = total(found)
