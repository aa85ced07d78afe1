"""Choosing each token's experts, sorting the choices, and adding the experts' results up."""

import numpy as np
from tvm import ir, tirx

from flashmem_tvm.ir import choices
from flashmem_tvm.ir.declared import Activation
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.epilogue import activated
from flashmem_tvm.schedules.expressions import (
    Index,
    div,
    integer,
    largest,
    least,
    real,
    spread,
    total,
)
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.rowwise import Elementwise
from flashmem_tvm.schedules.rule import power_of_two_above
from flashmem_tvm.schedules.writer import Array, Writer

_LOWEST = float(np.finfo(np.float32).min)
_ITEMS, _UNROLL = 64, 16


def _one_if(condition: ir.Expr) -> ir.Expr:
    return tirx.Select(condition, integer(1), integer(0))


class Route(Recipe[choices.Route]):
    """A group for each token. A member's rank is the number of those that beat it."""

    name = "route"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return sizes["tokens"]

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["tokens"] * self.kernel.members**2

    def write(self, w: Writer) -> None:
        kernel, x = self.kernel, w.memory("x")
        items = min(power_of_two_above(kernel.members), self.target.max_group_size)
        with w.launch(items) as (token, _):
            values, keys = w.local(kernel.members), w.local(kernel.members)
            best = w.local(kernel.used, "int32")
            with w.shared_loop(kernel.members) as member:
                value = x.load(x.row(token) + member)
                value = w.let(activated(value, Activation.SIGMOID)) if kernel.is_sigmoid else value
                values[member] = value
                key = value + w.memory("bias").load(member) if kernel.has_bias else value
                keys[member] = largest([key, real(_LOWEST)])  # NaN has no order.
            w.barrier()
            with w.shared_loop(kernel.members) as member:
                rank = self._rank(w, keys, member)
                with w.when(rank < kernel.used):
                    best[rank] = member
                if kernel.tallies:
                    w.memory("tally", "int32").store(member, _one_if(rank < kernel.used))
            w.barrier()
            with w.shared_loop(kernel.used) as rank:
                pair, member = w.let(token * kernel.used + rank, "pair"), best[rank]
                w.memory("choices", "int32").store(pair, member)
                w.memory("weights").store(pair, self._weight(w, values, best, member))

    def _rank(self, w: Writer, keys: Array, member: ir.Expr) -> ir.Expr:
        own, rank = keys[member], w.private(1, integer(0))
        with w.loop(self.kernel.members, unroll=min(self.kernel.members, _UNROLL)) as other:
            key = keys[other]
            rank[0] = rank[0] + _one_if(tirx.any(key > own, tirx.all(key >= own, other < member)))
        return rank[0]

    def _weight(self, w: Writer, values: Array, best: Array, member: ir.Expr) -> ir.Expr:
        kernel, peak = self.kernel, values[best[0]]

        def score(at: Index) -> ir.Expr:
            return values[at] if kernel.is_sigmoid else tirx.exp(values[at] - peak)

        weight = score(member) * real(kernel.scale)
        if kernel.normalises or not kernel.is_sigmoid:
            whole = w.private(1, real(0))
            with w.loop(kernel.used if kernel.normalises else kernel.members) as at:
                whole[0] = whole[0] + score(best[at] if kernel.normalises else at)
            weight /= whole[0] + real(kernel.epsilon)
        return weight * w.memory("scales").load(member) if kernel.has_scales else weight


class Tally(Recipe[choices.Tally]):
    """A group for each member. Each item takes a run of the pairs, so their order is kept."""

    name = "tally"
    operator_class = OperatorClass.ROWS

    def groups(self, sizes: Sizes) -> Extent:
        return self.kernel.members

    def flops(self, sizes: Sizes) -> Extent:
        return sizes["pairs"] * self.kernel.members

    def write(self, w: Writer) -> None:
        members, pairs = self.kernel.members, w.size("pairs")
        chosen, tally = w.memory("choices", "int32"), w.memory("tally", "int32")
        with w.launch(_ITEMS) as (member, item):
            step = w.let(div(pairs + _ITEMS - 1, _ITEMS))
            first = w.let(least(item * step, pairs), "first")
            length, own = w.let(least(step, pairs - first)), w.private(2, integer(0))
            with w.loop(length) as at:
                choice = chosen.load(first + at)
                own[0] = own[0] + _one_if(choice < member)
                own[1] = own[1] + _one_if(tirx.EQ(choice, member))
            lower, equal = w.local(_ITEMS, "int32"), w.local(_ITEMS, "int32")
            lower[item], equal[item] = own[0], own[1]
            w.barrier()
            sums = w.private(2, integer(0))
            with w.loop(_ITEMS) as other:
                sums[0] = sums[0] + lower[other]
                sums[1] = sums[1] + equal[other] * _one_if(other < item)
            with w.loop(length) as at, w.when(tirx.EQ(chosen.load(first + at), member)):
                tally.store(2 * members + sums[0] + sums[1], first + at)
                sums[1] = sums[1] + 1
            with w.when(tirx.EQ(item, _ITEMS - 1)):
                tally.store(member, sums[1])
                tally.store(members + member, sums[0])


class Mix(Elementwise[choices.Mix]):
    name = "mix"

    @property
    def per_token(self) -> int:
        return self.kernel.width // LANES

    def write_piece(self, w: Writer, token: Index, piece: Index) -> None:
        kernel = self.kernel

        def quad(name: str, row: Index) -> ir.Expr:
            return w.memory(name).load(w.memory(name).row(row, LANES) + piece, LANES)

        pairs = [w.let(token * kernel.used + rank) for rank in range(kernel.used)]
        value = total(quad("x", pair) * spread(w.memory("weights").load(pair)) for pair in pairs)
        if kernel.has_shared:
            shared = quad("shared", token)
            if kernel.has_gate:
                gate = w.memory("gate").load(w.memory("gate").row(token))
                shared *= spread(activated(gate, Activation.SIGMOID))
            value += shared
        value *= spread(kernel.scale)
        value = value + quad("residual", token) if kernel.has_residual else value
        w.memory("y").store(w.memory("y").row(token, LANES) + piece, value)
