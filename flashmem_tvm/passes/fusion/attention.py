"""Recognising attention: a contraction, a softmax of it, and a contraction of that.

The stages between the two contractions are written out as one expression, so it does not matter
which operators spelled them. Scales, masks, biases and caps are then just parts of the score, and
heads, windows and transposes just parts of the indices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from flashmem_tvm.ir.arithmetic import is_rounding
from flashmem_tvm.ir.expr import (
    Axis,
    Simplifier,
    analyzer_for,
    live_volume,
    load,
    loads_in,
    map_loads,
    nodes_in,
    offset_of,
    replaced,
    row_major_strides,
    substitute,
    unravel,
    variables_in,
    volume,
)
from flashmem_tvm.ir.stage import Reducer
from flashmem_tvm.passes.fusion.contraction import Attention, Contraction, find_contraction
from flashmem_tvm.passes.fusion.costs import MAX_COST, cost_of
from flashmem_tvm.passes.fusion.graph import Node, StageGraph, downstream

_MAX_STAGES = 64  # between the contractions
_MAX_MASK_STAGES = 256
_MAX_MASK_INPUTS = 16
# Learned queries or keys are read whole and not as tiles, so they must be small.
_MAX_WEIGHT_ELEMENTS = 1 << 16
# A work group goes through all the positions, so few queries over more than this leave a GPU idle.
_MAX_POSITIONS_OF_FEW = 256
_ZERO = tirx.const(0, "float32")


class _Mismatch(Exception):
    """The stages are not attention."""


@dataclass(frozen=True)
class _Path:
    """Everything that is computed from the result of `first` ends in `last`."""

    first: Node
    between: frozenset[Node]
    peak: Node
    mass: Node
    last: Node


def fuse_attention(graph: StageGraph) -> None:
    """Makes the second contraction of each attention compute all of it."""
    for node in list(graph.nodes.values()):
        try:
            path = _path_from(graph, node)
            found = _Reader(graph, path).attention()
        except _Mismatch:
            continue
        parts = (found.query, found.key, found.score, found.left, found.right)
        path.last.attention, path.last.loads = found, [at for e in parts for at in loads_in(e)]
    graph.link(list(graph.nodes.values()))


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _contraction(graph: StageGraph, node: Node) -> Contraction | None:
    """If the node is one whose operands attention can read."""
    found = None if node.attention else find_contraction(node.stage, graph.weights)
    if found is not None and found.weight is not None:
        _expect(volume((*found.b, *found.n, *node.stage.reduce_axes)) <= _MAX_WEIGHT_ELEMENTS)
    return found


def _path_from(graph: StageGraph, first: Node) -> _Path:
    _expect(_contraction(graph, first))
    later, is_only_end = downstream(first), False
    costs: dict[ir.Var, int] = {}
    node, between, statistics = first, set[Node](), []
    while node is first or not _contraction(graph, node):
        _expect(node.stage.output not in graph.exposed and len(between) < _MAX_STAGES)
        if node.stage.reducer is None:
            between.add(node)
            costs[node.stage.output] = cost_of(node, costs)
            _expect(costs[node.stage.output] <= 2 * MAX_COST)
        elif node is not first:
            statistics.append(node)
        node, is_only_end = next(later)
    reducers = [each.stage.reducer for each in statistics]
    _expect(is_only_end and reducers == [Reducer.MAX, Reducer.SUM])
    return _Path(first, frozenset(between), statistics[0], statistics[1], node)


class _Reader:
    """Writes each part over the axes of the last contraction, whose reduction is the positions."""

    def __init__(self, graph: StageGraph, path: _Path) -> None:
        self._graph, self._path = graph, path
        self._positions = path.last.stage.reduce_axes
        self._along = {axis.var for axis in self._positions}
        self._axes = path.last.stage.axes + self._positions
        self._analyzer = Simplifier(self._axes)
        self._share, self._mass = ir.Var("share", "float32"), ir.Var("mass", "float32")
        self._is_blank: ir.Expr | None = None

    def attention(self) -> Attention:
        path, factors = self._path, self._path.last.stage.value
        left, right = (self._written_out(each) for each in (factors.a, factors.b))
        if self._loads_of(path.mass, right):
            left, right = right, left
        left, score = self._softmax_in(left)
        scores = self._only_load(path.first, score)
        product = ir.Var("product", "float32")
        score = replaced(score, scores, product)
        for node in (path.first, path.peak, path.mass):
            _expect(not any(self._loads_of(node, each) for each in (score, left, right)))

        depth, terms = path.first.stage.reduce_axes, path.first.stage.at(scores.indices)
        query, key = sorted((terms.a, terms.b), key=self._varies_along)
        _expect(self._varies_along(key) and not self._varies_along(query))
        of_rows = set().union(*map(variables_in, (query, key, score, left)))
        of_keys = variables_in(key) | variables_in(right)
        axes = [axis for axis in path.last.stage.axes if axis.size != 1]
        m = tuple(axis for axis in axes if axis.var not in of_keys)
        n = tuple(axis for axis in axes if axis not in m and axis.var not in of_rows)
        b = tuple(axis for axis in axes if axis not in m + n)
        # Such few queries have fewer scores than there are keys, so storing them costs little.
        is_few = volume(m) <= volume(depth) and volume(self._positions) > _MAX_POSITIONS_OF_FEW
        _expect(n and m and not is_few)
        score, left = (self._with_masks_inlined(each, m) for each in (score, left))
        parts = (depth, query, key, product, score, self._share, self._mass, self._is_blank)
        return Attention(left, right, b, m, n, None, *parts)

    def _varies_along(self, expr: ir.Expr) -> bool:
        return not self._along.isdisjoint(variables_in(expr))

    def _inlined(self, expr: ir.Expr, wanted: Callable[[Node, ir.Expr], bool]) -> ir.Expr:
        def expand(at: ir.TensorLoad) -> ir.Expr:
            at = load(at.source, map(self._analyzer.simplify, at.indices))
            node = self._graph.nodes.get(at.source)
            if node is None or node.stage.reducer is not None or not wanted(node, at):
                return at
            return map_loads(node.stage.at(at.indices), expand)

        return map_loads(expr, expand)

    def _written_out(self, expr: ir.Expr) -> ir.Expr:
        between = self._path.between
        whole = self._inlined(expr, lambda node, at: node in between and len(loads_in(at)) == 1)
        _expect(between.isdisjoint(self._graph.nodes.get(at.source) for at in loads_in(whole)))
        return whole

    def _loads_of(self, node: Node, expr: ir.Expr) -> list[ir.TensorLoad]:
        return [at for at in loads_in(expr) if at.source.same_as(node.stage.output)]

    def _only_load(self, node: Node, expr: ir.Expr) -> ir.TensorLoad:
        found = self._loads_of(node, expr)
        _expect(found and all(tvm_ffi.structural_equal(at, found[0]) for at in found))
        _expect(len(loads_in(found[0])) == 1)
        return found[0]

    def _term(self, statistic: Node, at: ir.TensorLoad) -> ir.Expr:
        """What one row's statistic takes in at each position."""
        own = statistic.stage.reduce_axes
        _expect(not self._varies_along(at) and live_volume(own) == live_volume(self._positions))
        strides = row_major_strides([axis.size for axis in self._positions])
        position = offset_of([axis.var for axis in self._positions], strides)
        return self._written_out(substitute(statistic.stage.at(at.indices), unravel(position, own)))

    def _softmax_in(self, left: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """`left` with the share in place of the softmax, and the score."""
        mass, peak = (self._only_load(each, left) for each in (self._path.mass, self._path.peak))
        score, power = self._term(self._path.peak, peak), self._term(self._path.mass, mass)
        _expect(tvm_ffi.structural_equal(power, tirx.exp(tirx.Sub(score, peak))))
        reciprocal = tirx.Div(tirx.const(1, "float32"), mass)
        for each in tirx.Div(power, mass), tirx.Mul(power, reciprocal), tirx.Mul(reciprocal, power):
            left = replaced(left, each, self._share)
        return self._in_proportion(left), score

    def _in_proportion(self, expr: ir.Expr) -> ir.Expr:
        """Only what is in proportion to the share can be divided by the mass afterwards."""

        def has_share(part: ir.Expr) -> bool:
            return self._share in variables_in(part)

        if expr.same_as(self._share) or tvm_ffi.structural_equal(expr, _ZERO):
            return expr
        if is_rounding(expr):  # It only loses precision.
            return self._in_proportion(expr.value.value)
        if isinstance(expr, tirx.Mul | tirx.Div) and not has_share(expr.b):
            return type(expr)(self._in_proportion(expr.a), expr.b)
        if isinstance(expr, tirx.Mul) and not has_share(expr.a):
            return tirx.Mul(expr.a, self._in_proportion(expr.b))
        _expect(isinstance(expr, tirx.Select))
        yes, no = self._in_proportion(expr.true_value), self._in_proportion(expr.false_value)
        # A row with no finite score has NaN for every share, and models clear it in these two ways.
        if has_share(expr.condition):
            _expect(not has_share(yes) and self._tests_for_nan(expr.condition))
            self._is_blank = tirx.Not(self._mass > _ZERO)
            return no
        if self._is_blank is None:
            self._is_blank = tirx.EQ(self._mass, _ZERO)
        return tirx.Select(expr.condition, yes, no)

    def _tests_for_nan(self, condition: ir.Expr) -> bool:
        tests = (tirx.isnan(self._share), tirx.NE(self._share, self._share))

        def is_followed(is_nan: bool) -> bool:
            known = tirx.const(is_nan, "bool")
            rest = replaced(replaced(condition, tests[0], known), tests[1], known)
            return bool(tvm_ffi.structural_equal(analyzer_for(()).simplify(rest), known))

        return is_followed(True) and is_followed(False)

    def _with_masks_inlined(self, expr: ir.Expr, rows: Sequence[Axis]) -> ir.Expr:
        """A mask that was stored would be as large as one head's scores."""
        room = _MAX_MASK_STAGES

        def is_mask(_: Node, at: ir.Expr) -> bool:
            nonlocal room
            used = nodes_in(at, ir.Var)
            if not self._varies_along(at) or {axis.var for axis in rows}.isdisjoint(used):
                return False
            room -= 1 if len(used) <= MAX_COST else _MAX_MASK_STAGES
            return room > 0

        whole = self._inlined(expr, is_mask)
        fits = room > 0 and len({at.source for at in loads_in(whole)}) <= _MAX_MASK_INPUTS
        return whole if fits else expr
