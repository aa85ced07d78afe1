"""Refuses a Relax function that cannot be compiled, with all its reasons at once."""

from collections.abc import Collection, Iterator

from tvm import ir, relax, tirx

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.tensor import DEVICE_TYPES
from flashmem_tvm.ir.arithmetic import HALF_TYPES
from flashmem_tvm.ir.calls import operator_of
from flashmem_tvm.relax_build.to_graph import leaf_types

_MAX_REASONS = 20


def check_function(name: str, function: relax.Function) -> None:
    """Operators that have no GPU definition are left to the compiler, which lists them."""
    reasons: dict[str, None] = {}
    for parameter in function.params:
        reasons |= {f"parameter {parameter.name} {x}": None for x in _type_problems(parameter.ty)}
    # What is wrong with a parameter would otherwise be repeated for every value made from it.
    if not reasons:
        reasons = dict.fromkeys(_problems(function.body))
    if not reasons:
        reasons = {f"the result {x}": None for x in _type_problems(function.body.body.ty)}
    if reasons:
        listed = "".join(f"\n  {reason}" for reason in list(reasons)[:_MAX_REASONS])
        more = f"\n  and {len(reasons) - _MAX_REASONS} more" * (len(reasons) > _MAX_REASONS)
        raise Error(
            f"cannot compile {name}:{listed}{more}\n"
            "Change these, or move them to a function that functions=[...] leaves to TVM"
        )


def check_interface(name: str, function: relax.Function, weights: Collection[ir.Var]) -> None:
    inputs = [parameter.ty for parameter in function.params if parameter not in weights]
    if any(map(_has_bfloat16, (*inputs, function.body.body.ty))):
        raise Error(
            f"{name} takes or returns bfloat16, which only weights and inner values can be; "
            "take and return float32, and cast inside the function"
        )


def _has_bfloat16(kind: ir.Type) -> bool:
    return any(str(getattr(leaf, "dtype", "")) == "bfloat16" for leaf in leaf_types(kind))


def _problems(body: relax.SeqExpr) -> Iterator[str]:
    for block in body.blocks:
        for binding in block.bindings:
            yield from _binding_problems(binding)


def _binding_problems(binding: relax.Binding) -> Iterator[str]:
    value = binding.value
    if isinstance(value, relax.If):
        yield from (*_problems(value.true_branch), *_problems(value.false_branch))
    elif isinstance(value, relax.Function):
        yield "it defines a function at run time"
    elif isinstance(value, ir.Call):
        operator = operator_of(value)
        if operator in ("", "call_dps_packed", "call_pure_packed"):
            callee = value.args[0] if operator else value.op
            name = getattr(callee, "global_symbol", None) or getattr(callee, "name_hint", "a value")
            yield f"it calls {name}, which is not an operator or a TIR function"
        elif operator == "call_tir" and any(map(_has_bfloat16, (value.ty, value.args[1].ty))):
            yield "a TIR function uses bfloat16, which OpenCL lacks; transform before LegalizeOps"
        elif operator != "shape_of":
            yield from (f"the result of {operator} {x}" for x in _type_problems(value.ty))


def _type_problems(kind: ir.Type) -> Iterator[str]:
    if isinstance(kind, ir.TupleType):
        for field in kind.fields:
            yield from _type_problems(field)
    elif not isinstance(kind, relax.TensorType):
        yield "is not a tensor"
    elif not isinstance(kind.shape, relax.ShapeExpr):
        yield "has an unknown shape"
    elif any(isinstance(size, tirx.IntImm) and size.value == 0 for size in kind.shape.values):
        yield "has no elements"
    elif str(kind.dtype) not in (*DEVICE_TYPES, *HALF_TYPES):
        yield f"has the unsupported type {kind.dtype}"
