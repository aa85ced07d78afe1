"""One operator with its operands, as a converter sees it, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import onnx

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.refusals import RunTimeOperand
from flashmem_tvm.frontends.tensor import Misfit, Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent, NotFixed, Size

# Sequences and absent optionals exist only at compile time, as a list and as None.
Value = Tensor | list[Tensor] | None
MICROSOFT = "com.microsoft"
_STANDARD_OPSET = 21


@dataclass(frozen=True)
class Node:
    """An ONNX operator. `attrs` includes defaults; a subgraph is a function that emits it."""

    builder: Builder
    op: str
    inputs: Sequence[Value]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    opset: int = _STANDARD_OPSET
    output_count: int = 1
    domain: str = ""

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise Unsupported(f"operand {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, list):
            raise Unsupported(f"operand {position} is a sequence, not a tensor")
        return value

    @property
    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def known(self, tensor: Tensor, what: str) -> np.ndarray:
        """The values of an operand that must be known at compile time."""
        if tensor.is_constant and tensor.size <= limits.MAX_FOLDED_ELEMENTS:
            return tensor.array()
        if tensor.sizes is not None:
            raise NotFixed(f"its {what} must be a constant, but depends on a size in a range")
        inputs = self.builder.inputs_behind(tensor)
        source = f"input {', '.join(map(repr, inputs))}" if inputs else "a large tensor"
        raise RunTimeOperand(f"its {what} must be a constant, but depends on {source}", inputs)

    def numbers(self, position: int, name: str) -> list[Any] | None:
        """A list that newer opsets give as an operand, and older ones as the attribute `name`."""
        tensor = self.optional(position)
        if tensor is not None:
            return list(self.known(tensor, name).reshape(-1).tolist())
        value = self.attrs.get(name)
        return None if value is None else list(np.ravel(value).tolist())

    def sizes(self, position: int, name: str) -> list[Any] | None:
        """Like `numbers`, for a list that may follow from sizes that a run chooses."""
        tensor = self.optional(position)
        if tensor is None or tensor.sizes is None or tensor.dtype == "float32":
            return self.numbers(position, name)
        return list(tensor.sizes.flat)

    def required_sizes(self, position: int, name: str) -> list[Any]:
        return self.sizes(position, name) or self.required(position, name)

    def required(self, position: int, name: str) -> list[Any]:
        values = self.numbers(position, name)
        if values is None:
            raise Unsupported(f"its {name} is missing")
        return values

    def axis(self, rank: int | None = None) -> int:
        """The attribute `axis`, counted from the front of the first operand or of `rank` axes."""
        return from_front(self.attrs["axis"], self[0].rank if rank is None else rank)

    def choice(self, name: str, *supported: Any) -> Any:
        """The attribute `name`, which must be one of `supported`; the first is the default."""
        value = self.attrs.get(name, supported[0])
        if value not in supported:
            raise Unsupported(f"{name}={value!r} is not supported")
        return value

    def as_standard(self, op: str, *inputs: Value, **attrs: Any) -> list[Tensor]:
        """The results of the standard's operator `op`, with those of our attributes that it has."""
        declared = onnx.defs.get_schema(op, _STANDARD_OPSET).attributes
        shared = {name: value for name, value in self.attrs.items() if name in declared}
        return cast(list[Tensor], convert(standard_node(self.builder, op, inputs, shared | attrs)))


def standard_node(
    builder: Builder, op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], outputs: int = 1
) -> Node:
    """The standard's operator `op`, with its defaults for the attributes that are not given."""
    defaults = {
        name: onnx.helper.get_attribute_value(entry.default_value)
        for name, entry in onnx.defs.get_schema(op, _STANDARD_OPSET).attributes.items()
        if entry.default_value.type
    }
    defaults = {k: v.decode() if isinstance(v, bytes) else v for k, v in defaults.items()}
    return Node(builder, op, inputs, {**defaults, **attrs}, output_count=outputs)


Converter = Callable[[Node], Tensor | Sequence[Value]]
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*ops: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, op): converter for op in ops})
        return converter

    return register


def convert(node: Node) -> Sequence[Value]:
    results = CONVERTERS[node.domain, node.op](node)
    return [results] if isinstance(results, Tensor) else results


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Misfit(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def along(axis: int, rank: int) -> list[int]:
    """The shape that broadcasts a vector along `axis`."""
    return [-1 if other == axis else 1 for other in range(rank)]


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def numpy_type(onnx_type: int) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(onnx_type)
    except KeyError:
        raise Unsupported(f"type number {onnx_type} is not a known ONNX type") from None


def tensor_type(shape: Sequence[Extent], dtype: str) -> onnx.TypeProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_type_proto(
        element, [str(n) if isinstance(n, Size) else n for n in shape]
    )
