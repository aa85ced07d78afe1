"""One TFLite operator with its operands, as a translator sees it, and the table of translators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from flashmem_tvm.frontends.onnx_format.folding import fold
from flashmem_tvm.frontends.operators import convert
from flashmem_tvm.frontends.operators.node import Node, standard_node
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.records import OperatorRecord
from flashmem_tvm.frontends.tflite_format.variables import Variables

_CLIPS: dict[int, tuple[Any, Any]] = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}


class Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor


@dataclass(frozen=True, kw_only=True)
class Call(Node):
    """`attrs` holds the operator's options.

    A quantised operand arrives as its real values, or with `on_codes` as its stored integers. A
    complex one arrives as a list of its two parts.
    """

    record: OperatorRecord
    on_codes: bool
    variables: Variables
    packed: dict[Tensor, list[Tensor]]

    @property
    def result_type(self) -> str:
        return self.record.outputs[0].dtype

    def zero(self) -> Tensor:
        """What stands for 0 in the result."""
        by = self.record.outputs[0].quantisation
        return Tensor.from_array(
            by.zero.read().item() if by and self.on_codes else 0, self[0].dtype
        )

    def elements(self, position: int) -> list[Tensor]:
        """Those of a vector. Any that were known before it was packed are still known."""
        x = self[position]
        return self.packed.get(x) or [self.builder.select(x, 0, at) for at in range(x.shape[0])]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.attrs.get(name, default)

    def onnx_results(self, op: str, count: int, *operands: Any, **attributes: Any) -> list[Tensor]:
        """Applies an ONNX operator. An operand that is a list of sizes becomes a tensor."""
        inputs = [Tensor.from_sizes(x) if isinstance(x, list) else x for x in operands]
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        proto = onnx.helper.make_node(op, names, [f"y{i}" for i in range(count)], **attributes)
        node = standard_node(self.builder, op, inputs, attributes, count)
        return [x for x in fold(proto, node) or convert(node) if isinstance(x, Tensor)]

    def onnx(self, op: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.onnx_results(op, 1, *operands, **attributes)[0]

    def activated(self, x: Tensor) -> Tensor:
        """`x` after the activation that TFLite fuses into many operators."""
        b, result, kind = (
            self.builder,
            self.record.outputs[0],
            self.option("FusedActivationFunction"),
        )
        if self.on_codes and result.quantisation and kind in _CLIPS:
            by, limit = result.quantisation, np.iinfo(x.dtype)
            steps = np.array(_CLIPS[kind], np.float32) / by.scale.read().item()
            ends = np.trunc(steps + np.copysign(0.5, steps)) + by.zero.read().item()
            return b.clip(x, *(int(end) for end in ends.clip(limit.min, limit.max)))
        match kind:
            case 0:
                return x
            case 1:
                return self.onnx("Relu", x)
            case 2 | 3:
                return b.clip(x, *_CLIPS[kind])
            case 4:
                return self.onnx("Tanh", x)
            case other:
                raise Unsupported(f"fused activation {other} is not supported")


Translator = Callable[[Call], Tensor | Complex | Sequence[Tensor]]
TRANSLATORS: dict[str, Translator] = {}


def translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register
