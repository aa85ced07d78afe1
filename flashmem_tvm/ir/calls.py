"""Reading Relax calls and their types."""

from tvm import ir, relax

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.graph import CHOOSE, FORK, LAUNCH, READ_BACK
from flashmem_tvm.ir.size_vars import as_dimensions, read_size, sizes_in
from flashmem_tvm.ir.sizes import NotFixed, Shape

# The operators that give the same elements, in the same order, another shape.
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def live_shape(expr: ir.Expr) -> Shape:
    try:
        return tuple(map(read_size, expr.ty.shape.values))
    except (AttributeError, NotFixed) as error:
        raise Error(
            f"the model has a value of type {expr.ty}, whose shape depends on the data or is "
            "unknown; only tensors whose sizes follow from those of the inputs can be compiled"
        ) from error


def tensor_shape(expr: ir.Expr) -> tuple[int, ...]:
    """Of a weight, or of any tensor after fusion."""
    return tuple(map(int, live_shape(expr)))


def tensor_dtype(expr: ir.Expr) -> str:
    return str(expr.ty.dtype)


def tensor_type(shape: Shape, dtype: str) -> relax.TensorType:
    return relax.TensorType(as_dimensions(shape), dtype)


def operator_of(value: ir.Expr | None) -> str:
    """The name of the operator that `value` calls, without "relax.", or "" if it calls none."""
    if isinstance(value, ir.Call) and isinstance(value.op, ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def packed_name(value: ir.Expr) -> str:
    """The name of the runtime function that `value` calls, or "" if it calls none."""
    return str(value.args[0].global_symbol) if operator_of(value) == "call_pure_packed" else ""


def is_control(value: ir.Expr) -> bool:
    return packed_name(value) in (READ_BACK, LAUNCH, FORK, CHOOSE)


def control_operands(value: ir.Expr) -> list[ir.Expr]:
    """The tensors that a control reads. Any other value has none."""
    return list(value.args)[2:] if is_control(value) else []


def with_type(call: ir.Call, kind: ir.Type) -> ir.Call:
    arguments = [kind] if operator_of(call) == "call_tir" else call.ty_args
    return ir.Call(call.op, call.args, call.attrs, arguments, ret_ty=kind)


def with_plain_sizes(value: ir.Expr) -> ir.Expr:
    """A normalised value, with one variable for each size that TVM infers as an expression."""

    def plain(kind: ir.Type) -> ir.Type:
        if isinstance(kind, ir.TupleType):
            return ir.TupleType([plain(field) for field in kind.fields])
        if not isinstance(getattr(kind, "shape", None), relax.ShapeExpr):
            return kind
        return tensor_type(tuple(map(read_size, kind.shape.values)), str(kind.dtype))

    if not isinstance(value, ir.Call) or not sizes_in(value.ty):
        return value
    return with_type(value, plain(value.ty))
