"""Deciding which stages share a kernel.

Each reduction takes as many of the stages after it as it can. Every other stage is computed inside
the kernels that read it, unless that would repeat real work.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat

from tvm import ir

from flashmem_tvm.ir.expr import (
    Simplifier,
    linear_form,
    live_volume,
    nodes_in,
    offset_of,
    row_major_strides,
    variables_in,
    volume,
)
from flashmem_tvm.ir.sizes import Extent, Shape, bound
from flashmem_tvm.passes.fusion.contraction import Attention, Contraction, find_contraction
from flashmem_tvm.passes.fusion.costs import CHEAP_OPERATIONS, MAX_COST, cost_of, operations_of
from flashmem_tvm.passes.fusion.graph import Node, StageGraph, downstream

# Views cost nothing, but each is a level of recursion while it is inlined.
_MAX_DEPTH = 24
# A reshape uses each of its indices several times, so a chain of them multiplies the copies of the
# last one's. This many, in the index of one load, are still simplified in a moment.
_MAX_INDEX_COPIES = 48
# An input is 12 bytes of a kernel's arguments, of which OpenCL promises only 1,024.
_MAX_INPUTS = 32
# A row's work group also writes the row's results, so there must not be many more than it read.
_MAX_BROADCAST = 8

# For each axis of a stage, how far one step along it moves in the first reduction's flat result.
Steps = Shape


@dataclass(eq=False)
class Group:
    """One kernel. It stores `end`; its reductions come first in `steps`, in order."""

    end: Node
    steps: dict[Node, Steps] = field(default_factory=dict)
    contraction: Contraction | None = None

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.steps if node.stage.reducer is not None]


def find_groups(graph: StageGraph, bare_operands: bool = False) -> list[Group]:
    """In an order in which they can run. A stage that ends no group is inlined where it is read.

    With `bare_operands`, no arithmetic is inlined in a matmul's or a convolution's inner loop.
    """
    owners: dict[Node, Group] = {}
    for node in graph.nodes.values():
        if node.stage.reducer is not None and node not in owners:
            group = _grow(graph, node, owners)
            owners |= dict.fromkeys(group.steps, group)
    _store_reused(graph, owners, bare_operands)
    _store_large(graph, owners)
    _store_wide(graph, owners)
    return sorted(set(owners.values()), key=lambda group: group.end.position)


def _depth(node: Node, inlined: dict[ir.Var, int]) -> int:
    return 1 + max((inlined.get(at.source, 0) for at in node.loads), default=0)


def _copies(node: Node, inlined: dict[ir.Var, list[int]]) -> list[int]:
    """For each axis, how often the index of a load may hold it once `inlined` stages are."""
    most = Counter[ir.Var]()
    for at in node.loads:
        found = Counter[ir.Var]()
        for index, times in zip(at.indices, inlined.get(at.source, repeat(1)), strict=False):
            for variable in nodes_in(index, ir.Var):
                found[variable] += times
        most |= found
    return [most[axis.var] for axis in node.stage.axes]


def _contraction_of(graph: StageGraph, node: Node) -> Contraction | None:
    return node.attention or find_contraction(node.stage, graph.weights)


def _grow(graph: StageGraph, first: Node, owners: dict[Node, Group]) -> Group:
    """Take consumers in order until one does not fit, and keep the longest run with one result."""
    contraction = _contraction_of(graph, first)
    rows = live_volume(first.stage.axes)
    max_volume = bound(rows) * (
        1 if contraction else volume(first.stage.reduce_axes) * _MAX_BROADCAST
    )
    steps = {first: row_major_strides([axis.size for axis in first.stage.axes])}
    best, node, costs = Group(first, dict(steps), contraction), first, {first.stage.output: 1}
    later = downstream(first)
    depths: dict[ir.Var, int] = {}
    copies: dict[ir.Var, list[int]] = {}
    read = {at.source for at in first.loads}
    while node.stage.output not in graph.exposed:
        node, is_only_end = next(later)
        stage = node.stage
        if node in owners or volume(stage.axes) > max_volume or cost_of(node, costs) > MAX_COST:
            break
        depths[stage.output] = 0 if stage.reducer else _depth(node, depths)
        read.update(at.source for at in node.loads if graph.nodes.get(at.source) not in steps)
        if depths[stage.output] > _MAX_DEPTH or len(read) > _MAX_INPUTS:
            break
        if stage.reducer is None:
            copies[stage.output] = _copies(node, copies)
        if sum(copies.get(stage.output, ())) > _MAX_INDEX_COPIES:
            break
        if stage.reducer is not None and (
            contraction or live_volume(stage.axes) != rows or _contraction_of(graph, node)
        ):
            break
        if (found := _steps_of(graph, node, steps, rows)) is None:
            break
        steps[node] = found
        costs[stage.output] = 1 if stage.reducer else cost_of(node, costs)
        # A view is free for its readers, and a contraction may keep partial sums in its result.
        is_view = isinstance(stage.value, ir.TensorLoad) and stage.output not in graph.exposed
        holds_sums = not contraction or str(stage.output.dtype) == "float32"
        if is_only_end and holds_sums and (stage.reducer or not is_view):
            best = Group(node, dict(steps), contraction)
    return best


def _steps_of(
    graph: StageGraph, node: Node, members: dict[Node, Steps], rows: Extent
) -> Steps | None:
    """None unless each element of `node` needs one row of the group, and every row is needed."""
    stage = node.stage
    axes = stage.axes + stage.reduce_axes
    analyzer = Simplifier(axes)
    forms = [
        linear_form(analyzer.simplify(offset_of(at.indices, members[source])), axes)
        for at in node.loads
        if (source := graph.nodes.get(at.source)) in members and source is not None
    ]
    form = forms[0]
    if form is None or any(other != form for other in forms):
        return None
    if any(step != 0 for step in form[len(stage.axes) :]):
        return None
    steps = tuple(step * (axis.size != 1) for step, axis in zip(form, stage.axes, strict=False))
    covered: Extent = 1
    for step, axis in sorted(zip(steps, stage.axes, strict=True), key=lambda pair: bound(pair[0])):
        if step not in (0, covered):
            return None
        covered *= 1 if step == 0 else axis.size
    return steps if covered == rows else None


def _store_reused(graph: StageGraph, owners: dict[Node, Group], bare_operands: bool) -> None:
    """Give a kernel to each free stage whose work would otherwise be done more than once."""
    readers: dict[Node, set[Group]] = {}
    repeated: dict[Node, bool] = {}
    operands: set[Node] = set()
    chain: dict[Node, int] = {}
    for node in reversed(graph.nodes.values()):
        if node in owners:
            group = owners[node]
            readers[node], repeated[node], chain[node] = {group}, False, 0
            if group.contraction and node.stage.reducer:
                operands.add(node)
            continue
        readers[node] = set().union(*(readers[each] for each in node.consumers))
        repeated[node] = any(repeated[each] or _rereads(each, node) for each in node.consumers)
        is_operand = any(each in operands for each in node.consumers)
        own = operations_of(node)
        chain[node] = own + max((chain[each] for each in node.consumers), default=0)
        is_shared = len(readers[node]) > 1 or repeated[node] or is_operand
        # A contraction's inner loop has no time for a second load, be it only a concatenation.
        is_slow = len(node.loads) > 1 and (is_operand or (own > 0 and len(readers[node]) > 1))
        is_slow |= is_shared and own > 0 and chain[node] > CHEAP_OPERATIONS
        if bare_operands and is_operand and own > 0:
            is_slow |= not any(isinstance(each.contraction, Attention) for each in readers[node])
        if is_slow or node.stage.output in graph.exposed:
            owners[node] = Group(node)
            readers[node], repeated[node], chain[node] = {owners[node]}, False, 0
        elif is_operand:
            operands.add(node)


def _rereads(consumer: Node, producer: Node) -> bool:
    """Whether `consumer` reads elements of `producer` several times, as a broadcast does."""
    axes = consumer.stage.axes + consumer.stage.reduce_axes
    loads = [at for at in consumer.loads if at.source.same_as(producer.stage.output)]
    used = _variables(index for at in loads for index in at.indices)
    ignores_axis = any(axis.extent > 1 and axis.var not in used for axis in axes)
    return ignores_axis or volume(axes) >= 2 * volume(producer.stage.axes)


def _variables(expressions: Iterable[ir.Expr]) -> set[ir.Var]:
    return set().union(*map(variables_in, expressions))


def _store_large(graph: StageGraph, owners: dict[Node, Group]) -> None:
    """Give a kernel to each free stage that has grown too large to inline."""
    costs: dict[ir.Var, int] = {}
    depths: dict[ir.Var, int] = {}
    copies: dict[ir.Var, list[int]] = {}
    for node in graph.nodes.values():
        if node in owners:
            continue
        cost, depth, own = cost_of(node, costs), _depth(node, depths), _copies(node, copies)
        is_costly = cost > MAX_COST or (cost > MAX_COST // 8 and _is_read_often(node))
        if is_costly or depth > _MAX_DEPTH or sum(own) > _MAX_INDEX_COPIES:
            owners[node] = Group(node)
        else:
            costs[node.stage.output], depths[node.stage.output] = cost, depth
            copies[node.stage.output] = own


def _store_wide(graph: StageGraph, owners: dict[Node, Group]) -> None:
    """Give kernels to the free stages that would bring one kernel too many inputs."""
    inputs: dict[Node | Group, set[ir.Var]] = {}

    def brought(source: ir.Var) -> set[ir.Var]:
        node = graph.nodes.get(source)
        return {source} if node is None or node in owners else inputs[node]

    for node in graph.nodes.values():
        group = owners.get(node)
        own = inputs.setdefault(group or node, set())
        for source in dict.fromkeys(at.source for at in node.loads):
            if group is not None and graph.nodes.get(source) in group.steps:
                continue
            if len(brought(source)) > 1 and len(own | brought(source)) > _MAX_INPUTS:
                owners[graph.nodes[source]] = Group(graph.nodes[source])
            own |= brought(source)


def _is_read_often(node: Node) -> bool:
    output = node.stage.output
    return sum(at.source.same_as(output) for each in node.consumers for at in each.loads) > 4
