"""Join matmuls that multiply one tensor by different weights, as query, key and value do."""

import math
from collections import defaultdict
from dataclasses import dataclass

import tvm
from tvm import ir, relax

from flashmem_tvm.ir.calls import live_shape, operator_of, tensor_dtype, tensor_shape
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.passes.body import Body, Weights

# A merged result lives until its last part is used, so distant matmuls stay apart.
_MAX_DISTANCE = 24


@dataclass(frozen=True, eq=False)
class _Branch:
    position: int
    weight: ir.Expr
    bias: ir.Expr | None
    result: ir.Var

    @property
    def columns(self) -> int:
        return tensor_shape(self.weight)[1]


def MergeMatmuls(weights: Weights, max_elements: int) -> tvm.transform.Pass:
    """Merges while the joined weight has at most `max_elements`; `FoldWeights` then joins them."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.MergeMatmuls")
    def merge(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        groups = _groups(Body(module, weights), max_elements)
        body = Body(module, weights)
        merged: dict[ir.Var, ir.Var] = {}
        for position, (variable, value) in enumerate(body):
            if position in groups:
                merged |= _emit_merged(body, value, groups[position])
            if variable in merged:
                body.replace(variable, merged[variable])
            else:
                body.keep(variable, value)
        return body.finish()

    return merge


def _groups(body: Body, max_elements: int) -> dict[int, list[_Branch]]:
    """Branches to merge, keyed by the position of the first."""
    bindings = list(body)
    biases = {
        value.args[side]: (value.args[1 - side], variable)
        for variable, value in bindings
        if operator_of(value) == "add"
        for side in (0, 1)
        if body.weight(value.args[1 - side]) is not None
    }
    candidates: dict[tuple[object, ...], list[list[_Branch]]] = defaultdict(lambda: [[]])
    for position, (variable, value) in enumerate(bindings):
        weight = body.weight(value.args[1]) if operator_of(value) == "matmul" else None
        if weight is None or len(weight.shape) != 2 or weight.shape[1] % LANES:
            continue
        bias, result = biases.get(variable, (None, variable))
        if bias is not None and tensor_shape(bias) != weight.shape[1:]:
            bias, result = None, variable
        types = tensor_dtype(value.args[1]), tensor_dtype(value)
        groups = candidates[value.args[0], bias is None, types]
        size = sum(math.prod(tensor_shape(each.weight)) for each in groups[-1])
        if groups[-1] and (
            size + math.prod(weight.shape) > max_elements
            or position - groups[-1][-1].position > _MAX_DISTANCE
        ):
            groups.append([])
        groups[-1].append(_Branch(position, value.args[1], bias, result))
    return {
        group[0].position: group
        for groups in candidates.values()
        for group in groups
        if len(group) > 1
    }


def _emit_merged(body: Body, first: ir.Call, group: list[_Branch]) -> dict[ir.Var, ir.Var]:
    op, emit = relax.op, body.emit
    weight = emit(op.concat([branch.weight for branch in group], 1))
    whole = emit(ir.Call(first.op, [first.args[0], weight], first.attrs))
    if group[0].bias is not None:
        whole = emit(op.add(whole, emit(op.concat([branch.bias for branch in group], 0))))
    last, start, parts = len(live_shape(whole)) - 1, 0, {}
    for branch in group:
        parts[branch.result] = emit(
            op.strided_slice(whole, [last], [start], [start + branch.columns])
        )
        start += branch.columns
    return parts
