"""The ranges of a Relax function's symbolic sizes."""

from collections.abc import Sequence

from tvm import ir, relax, tirx

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.emitter import Emitter
from flashmem_tvm.frontends.shapes import Given, InputShapes
from flashmem_tvm.ir.expr import nodes_in
from flashmem_tvm.ir.sizes import Extent

# The attributes by which TVM's own memory planner learns the same.
_UPPER, _LOWER = "tir_var_upper_bound", "tir_var_lower_bound"


def symbol_sizes(
    function: relax.Function, inputs: Sequence[ir.Var], shapes: Given, emitter: Emitter
) -> dict[ir.Var, Extent]:
    """From `shapes`, which is by parameter name, or else from the function's attributes."""
    attributes = dict(function.attrs.items())
    upper, lower = (
        {str(k): int(v) for k, v in attributes.get(n, {}).items()} for n in (_UPPER, _LOWER)
    )
    names: dict[ir.Var, str] = {}
    declared: dict[str, list[int | str | None]] = {}
    given = {name: shape for name, shape in shapes.items() if name in {x.name for x in inputs}}
    for parameter in inputs:
        for place, kind in enumerate(nodes_in(parameter.ty, relax.TensorType)):
            own: list[int | str | None] = []
            for size in kind.shape.values:
                if isinstance(size, ir.Var):
                    unique = size.name  # Different sizes may have one name.
                    while unique in names.values():
                        unique += "'"
                    own.append(names.setdefault(size, unique))
                else:
                    own.append(size.value if isinstance(size, tirx.IntImm) else None)
            declared[parameter.name + f"[{place}]" * (place > 0)] = own
    found: dict[str, int | range] = {
        name: range(lower.get(symbol.name, 1), upper[symbol.name] + 1)
        for symbol, name in names.items()
        if symbol.name in upper
    }
    InputShapes({name: declared[name] for name in given}, given)  # These must fit as they are.
    for name, shape in given.items():
        found |= {
            n: size for n, size in zip(declared[name], shape, strict=True) if isinstance(n, str)
        }
    used = {symbol for each in inputs for symbol in nodes_in(each.ty, ir.Var)}
    if missing := sorted(symbol.name for symbol in used if names.get(symbol) not in found):
        raise Error(
            f"the symbolic size {', '.join(missing)} has no range; give one like "
            f"shapes={{'{inputs[0].name}': (1, range(1, 513))}}, for a parameter that has it "
            f"alone on an axis, or bound it in the function's attribute {_UPPER}"
        )
    sizes = InputShapes({name: [name] for name in found}, {name: [n] for name, n in found.items()})
    sizes.require_steps(emitter)
    return {symbol: sizes[name][0] for symbol, name in names.items()}
