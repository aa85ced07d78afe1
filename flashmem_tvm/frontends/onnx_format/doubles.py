"""Values that pass through float64, which phones lack.

Such a value is kept in the type that it was cast from. It may be moved, go through one step of
arithmetic that float32 does as well as a later cast would keep, and be cast back. Anything more
would lose the precision that the model asked for, and is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flashmem_tvm.frontends.operators import convert
from flashmem_tvm.frontends.operators.node import Node, Value, numpy_type
from flashmem_tvm.frontends.tensor import Tensor, Unsupported

_MOVES = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Trilu"}
)
# These round nothing, and give the same whether their operands are rounded before or after.
_CHOICES = frozenset({"Concat", "Where", "Min", "Max", "Clip", "Relu", "Neg", "Abs", "Pad"})
# These keep a small relative error small.
_SCALINGS = frozenset({"Mul", "Div", "Sqrt", "Reciprocal"})
_WHOLE = frozenset({"Floor", "Ceil", "Round", "Sign"})
_ON_EXACT_OPERANDS = frozenset(
    {"Add", "Sub", "Pow", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid", "IsNaN", "IsInf"}
    | {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", *_WHOLE}
)
_REFUSAL = (
    "type float64 is not supported, beyond casts and one step of arithmetic between them; "
    "export the model with this part in float32"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Wide(Tensor):
    """`is_exact` unless `narrow` has been rounded. `is_computed` after a step that rounds."""

    narrow: Tensor
    is_exact: bool
    is_computed: bool


def _wide(narrow: Tensor, is_exact: bool = True, is_computed: bool = False) -> _Wide:
    return _Wide(narrow.shape, "float64", narrow=narrow, is_exact=is_exact, is_computed=is_computed)


def convert_wide(node: Node) -> Sequence[Value] | None:
    """The results of a node that makes or uses such a value, and None for any other node."""
    if node.domain or node.op in ("Shape", "Size"):
        return None
    if node.op in ("Cast", "CastLike"):
        return _cast(node)
    if not any(isinstance(x, _Wide) for x in node.inputs):
        return None
    if node.op in _MOVES and isinstance(first := node[0], _Wide):
        moved = _tensors(replace(node, inputs=[first.narrow, *node.inputs[1:]]))
        return [_wide(x, first.is_exact, first.is_computed) for x in moved]

    operands = [_as_float32(node, x) for x in node.inputs]
    wide = [x for x in operands if isinstance(x, _Wide)]
    is_exact, is_computed = all(x.is_exact for x in wide), any(x.is_computed for x in wide)
    if not (
        node.op in _CHOICES
        or (node.op in _SCALINGS and not is_computed)
        or (node.op in _ON_EXACT_OPERANDS and is_exact)
    ):
        raise Unsupported(_REFUSAL)
    narrowed = [x.narrow if isinstance(x, _Wide) else x for x in operands]
    (result,) = _tensors(replace(node, inputs=narrowed))
    if result.dtype != "float32":
        return [result]
    # Arithmetic on sizes stays at compile time only while it is exact.
    if node.op in _CHOICES | _WHOLE or (is_exact and result.sizes is not None):
        return [_wide(result, is_exact, is_computed)]
    return [_wide(result, False, True)]


def _tensors(node: Node) -> list[Tensor]:
    return [x for x in convert(node) if isinstance(x, Tensor)]


def _cast(node: Node) -> list[Value] | None:
    x = node[0]
    dtype = numpy_type(node.attrs["to"]).name if node.op == "Cast" else node[1].dtype
    if dtype == "float64":
        return [x if x.dtype == dtype else _wide(x)]
    if not isinstance(x, _Wide):
        return None
    if not x.is_exact and "float" not in dtype:
        raise Unsupported(_REFUSAL)
    return list(convert(replace(node, inputs=[x.narrow, *node.inputs[1:]])))


def _as_float32(node: Node, x: Value) -> Value:
    if isinstance(x, _Wide):
        narrow = node.builder.cast(x.narrow, "float32")
        fits = x.narrow.dtype == "float32" or np.can_cast(x.narrow.dtype, "float32")
        return _wide(narrow, x.is_exact and (fits or narrow.sizes is not None), x.is_computed)
    if not isinstance(x, Tensor) or x.dtype != "float64":
        return x
    if not x.is_small:
        raise Unsupported(_REFUSAL)
    with np.errstate(over="ignore"):
        values, rounded = x.array(), x.array().astype(np.float32)
    if not np.allclose(rounded, values, np.finfo(np.float32).eps, 0, equal_nan=True):
        raise Unsupported(_REFUSAL)
    return _wide(Tensor.from_array(rounded), np.array_equal(rounded, values, equal_nan=True))
