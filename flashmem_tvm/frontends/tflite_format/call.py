"""One TFLite operator with its operands, as a translator sees it, and the table of translators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from flashmem_tvm.frontends.onnx_format.folding import fold
from flashmem_tvm.frontends.operators import convert
from flashmem_tvm.frontends.operators.node import Node
from flashmem_tvm.frontends.tensor import Tensor, Unsupported

_OPSET = 21


@dataclass(frozen=True)
class Call(Node):
    """`attrs` holds the operator's options. A quantised operand arrives as its real values."""

    result_type: str = "float32"
    custom_options: bytes = b""

    def option(self, name: str, default: Any = 0) -> Any:
        return self.attrs.get(name, default)

    def onnx_results(self, op: str, count: int, *operands: Any, **attributes: Any) -> list[Tensor]:
        """Applies an ONNX operator. An operand that is a list of sizes becomes a tensor."""
        inputs = [Tensor.from_sizes(x) if isinstance(x, list) else x for x in operands]
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        proto = onnx.helper.make_node(op, names, [f"y{i}" for i in range(count)], **attributes)
        defaults = {
            name: onnx.helper.get_attribute_value(entry.default_value)
            for name, entry in onnx.defs.get_schema(op, _OPSET).attributes.items()
            if entry.default_value.type not in (0, onnx.AttributeProto.STRING)
        }
        node = Node(self.builder, op, inputs, defaults | attributes, _OPSET, count)
        return [x for x in fold(proto, node) or convert(node) if isinstance(x, Tensor)]

    def onnx(self, op: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.onnx_results(op, 1, *operands, **attributes)[0]

    def activated(self, x: Tensor) -> Tensor:
        """`x` after the activation that TFLite fuses into many operators."""
        match self.option("FusedActivationFunction"):
            case 0:
                return x
            case 1:
                return self.onnx("Relu", x)
            case 2:
                return self.builder.clip(x, -1, 1)
            case 3:
                return self.builder.clip(x, 0, 6)
            case 4:
                return self.onnx("Tanh", x)
            case other:
                raise Unsupported(f"fused activation {other} is not supported")


Translator = Callable[[Call], Tensor | Sequence[Tensor]]
TRANSLATORS: dict[str, Translator] = {}


def translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register
