"""The block of a mixture of experts: routing, the chosen experts' products, and their sum."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from flashmem_tvm.frontends.language.description import Linear, Mixture, Router
from flashmem_tvm.frontends.language.net import Net, multiplied
from flashmem_tvm.ir import choices, declared
from flashmem_tvm.ir.declared import Activation
from flashmem_tvm.ir.listing import Operand, Room, Rows
from flashmem_tvm.ir.sizes import bound


@dataclass(frozen=True)
class _Routed:
    members: int
    used: int
    rooms: dict[str, Room]  # choices, weights and tally


def mix(net: Net, x: Rows, block: Mixture, residual: Rows | None, scale: float) -> Rows:
    """residual + scale * block(x). A block with norms after it takes neither."""
    router, gates = block.router, [block.shared_gate] if block.shared_gate else []
    logits, *gate = net.linears(net.norm(x, router.norm), router.linear, *gates)
    routed = _route(net, logits, router)
    # The shared expert computes while the chosen ones are read.
    shared = None
    if own := block.shared:
        y = net.norm(x, block.shared_norms[0])
        y = net.gated(y, own.gate, own.up, Activation(own.activation))
        shared = net.norm(net.linear(y, own.down), block.shared_norms[1])
    results, y = _experts(net, net.norm(x, block.norms[0]), block, routed), net.rows(x.width)
    joined, later = (shared, None) if block.norms[1] is None else (None, shared)
    kernel = choices.Mix(y.stride, router.used, scale, bool(residual), bool(joined), bool(gate))
    operands = {"x": results, "shared": joined, "gate": next(iter(gate), None), "y": y}
    net.call(kernel, {**operands, "weights": routed.rooms["weights"], "residual": residual})
    return net.norm(y, block.norms[1], residual=later)


def _route(net: Net, logits: Rows, router: Router) -> _Routed:
    members, pairs = logits.width, bound(net.tokens) * router.used
    rooms = {name: Room(4 * pairs) for name in ("choices", "weights")}
    rooms["tally"] = Room(choices.tally_bytes(members, pairs))
    given = {"bias": router.bias, "scales": router.scales}
    vectors = {n: net.stock.vector((router, n), x) for n, x in given.items() if x is not None}
    kernel = choices.Route(
        members,
        router.used,
        router.is_sigmoid,
        router.normalises,
        router.epsilon,
        router.scale,
        "bias" in vectors,
        "scales" in vectors,
        tallies=net.is_single,
    )
    net.call(kernel, {"x": logits, **rooms, **vectors})
    if not net.is_single:
        net.call(choices.Tally(members), rooms, pairs=net.tokens * router.used)
    return _Routed(members, router.used, rooms)


def _experts(net: Net, x: Rows, block: Mixture, routed: _Routed) -> Rows:
    first = block.experts[0]
    activation = Activation(first.activation)
    if first.clamp or net.stock.encoding(first.gate.matrix) == net.stock.encoding(first.up.matrix):
        both = [(each.gate, each.up) for each in block.experts]
        ending: dict[str, Any] = {"activation": activation, "is_gated": True, "clamp": first.clamp}
        y = _chosen(net, x, both, block, routed, routed.used, **ending)
    else:
        # A launch comes between these and the last product, which so needs pages of its own.
        gates, ups = [(e.gate,) for e in block.experts], [(e.up,) for e in block.experts]
        y = _chosen(net, x, gates, (block, "first"), routed, routed.used, activation=activation)
        other = _chosen(net, x, ups, (block, "first"), routed, routed.used)
        y = net.map(multiplied, y, other, per_token=routed.used)
    return _chosen(net, y, [(each.down,) for each in block.experts], block, routed, 1, is_last=True)


def _chosen(
    net: Net,
    x: Rows,
    members: Sequence[Sequence[Linear]],
    owner: Hashable,
    routed: _Routed,
    sharing: int,
    is_last: bool = False,
    **ending: Any,
) -> Rows:
    stack, bias = net.stock.stack(members, owner)
    matrix, storage, pairs = stack.members[0], net.choices.storage, net.tokens * routed.used
    product = declared.Product(
        matrix.encoding, storage, matrix.columns, matrix.rows, bias is not None, **ending
    )
    # A launch between two products of one page would have the page read twice.
    inner, sources = net.fitted(product, x, may_quantise=not is_last)
    lanes = min(bound(pairs), routed.members, choices.MOST_LANES)
    y = net.rows(members[0][0].matrix.rows, routed.used)
    operands: dict[str, Operand | None] = {"x": x, "matrix": stack, "bias": bias, "y": y}
    kernel = choices.Chosen(inner, storage, routed.members, lanes, sharing)
    net.call(kernel, operands | routed.rooms | sources, pairs=pairs, bias_stride=matrix.rows)
    return y
