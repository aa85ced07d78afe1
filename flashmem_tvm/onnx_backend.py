"""ONNX's backend interface, over `compile` and `load`, so that ONNX's own tests run against us."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import flashmem_tvm
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.refusals import UnsupportedModel


def specialise(
    model: onnx.ModelProto, inputs: Mapping[str, Any]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """`model` with every input that decides a shape made a constant, and the remaining inputs.

    ONNX lets axes, pads and sizes arrive at run time, whereas a package fixes them. Any other
    refusal is left to `compile`, whose options may remove its cause.
    """
    bound = onnx.ModelProto()
    bound.CopyFrom(model)
    remaining = {name: np.asarray(x) for name, x in inputs.items() if _is_tensor(x)}
    while True:
        deciding: set[str] = set()
        try:
            load_model(bound, {name: array.shape for name, array in remaining.items()})
        except UnsupportedModel as refusal:
            deciding = remaining.keys() & refusal.constant_inputs
        if not deciding:
            return bound, remaining
        for name in deciding:
            bound.graph.initializer.append(numpy_helper.from_array(remaining.pop(name), name))


def _is_tensor(value: Any) -> bool:
    return value is not None and not isinstance(value, list | dict)


class FlashMemRep(BackendRep):
    """Compiles on every run, when the shapes are known. An application should keep a package."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        model, arrays = specialise(self._model, self._by_name(inputs))
        with tempfile.TemporaryDirectory() as folder:
            package = Path(folder) / "model.fmem"
            shapes = {name: array.shape for name, array in arrays.items()}
            flashmem_tvm.compile(model, package, shapes=shapes, **self._options)
            with flashmem_tvm.load(package) as loaded:
                outputs = loaded.run(arrays)
        names = [output.name for output in model.graph.output]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        constants = {tensor.name for tensor in self._model.graph.initializer}
        names = [entry.name for entry in self._model.graph.input if entry.name not in constants]
        values = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(values) != len(names):
            raise Error(f"{len(values)} inputs were given; give one for each of {names}")
        return dict(zip(names, values, strict=True))


class FlashMemBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> FlashMemRep:
        """`kwargs` are options of `compile`."""
        if not cls.supports_device(device):
            raise Error(f"device {device!r} is not supported; use 'CPU'")
        return FlashMemRep(model, kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [
                onnx.helper.make_tensor_value_info(
                    name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in arrays.items()
            ],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", version)])
        # Inference gives the outputs their types, and so decides which of them are float16.
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX's "CPU" says where the arrays are. The work goes to the default OpenCL device."""
        return device.partition(":")[0] == "CPU"


prepare = FlashMemBackend.prepare
run_model = FlashMemBackend.run_model
run_node = FlashMemBackend.run_node
supports_device = FlashMemBackend.supports_device
