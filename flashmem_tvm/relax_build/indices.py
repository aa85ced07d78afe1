"""Sees through the arithmetic that TVM's importers put before a gather, for negative indices.

Our gathers count those from the end themselves, and a table is read by row only at indices that
come straight from an input.
"""

from collections.abc import Mapping

from tvm import ir

from flashmem_tvm.ir.calls import operator_of

Bindings = Mapping[ir.Var, ir.Expr]


def plain_indices(take: ir.Call, bindings: Bindings) -> ir.Expr:
    """`i`, if the indices are `where(i < 0, i + size, i)` with the size of the gathered axis."""
    data, indices = take.args
    match _operands(indices, "where", bindings):
        case [negative, wrapped, plain] if take.attrs.mode == "fast":
            size = data.ty.shape.values[take.attrs.axis or 0]
            if _number_beside(plain, negative, "less", bindings) == 0:
                added = _number_beside(plain, wrapped, "add", bindings)
                if added is not None and added == getattr(size, "value", None):
                    return plain
    return indices


def _operands(expr: ir.Expr, operator: str, bindings: Bindings) -> list[ir.Expr]:
    value = bindings.get(expr, expr)
    return list(value.args) if operator_of(value) == operator else []


def _number_beside(left: ir.Expr, expr: ir.Expr, operator: str, bindings: Bindings) -> int | None:
    operands = _operands(expr, operator, bindings)
    return _number(operands[1], bindings) if operands and operands[0].same_as(left) else None


def _number(expr: ir.Expr, bindings: Bindings) -> int | None:
    """A scalar that is a constant, or a fixed size taken from a shape."""
    value = bindings.get(expr, expr)
    if expr.ty.ndim != 0 or str(expr.ty.dtype) not in ("int32", "int64"):
        return None
    if isinstance(value, ir.GenericConst):
        return int(value.value.numpy())
    if cast := _operands(value, "astype", bindings):
        return _number(cast[0], bindings)
    if taken := _operands(value, "take", bindings):
        shape, axis = _operands(taken[0], "shape_to_tensor", bindings), _number(taken[1], bindings)
        sizes = list(shape[0].ty.values or ()) if shape else []
        if axis is not None and -len(sizes) <= axis < len(sizes):
            return getattr(sizes[axis], "value", None)
    return None
