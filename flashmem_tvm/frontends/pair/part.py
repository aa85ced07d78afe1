"""One ONNX file of a pair, which can be written into any entry."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.onnx_format import declared_shape, element_type
from flashmem_tvm.frontends.onnx_format.functions import opset_versions
from flashmem_tvm.frontends.onnx_format.pasts import USE_CACHE, all_nodes
from flashmem_tvm.frontends.onnx_format.tensors import TensorReader
from flashmem_tvm.frontends.onnx_format.walk import Scope, Walker
from flashmem_tvm.frontends.onnx_format.wire import parse_model
from flashmem_tvm.frontends.refusals import Refusals
from flashmem_tvm.frontends.tensor import Tensor, compute_type


class Part:
    def __init__(self, path: Path) -> None:
        self.path, self._model = path, parse_model(path)
        graph = self._model.graph
        constants = {tensor.name for tensor in graph.initializer}
        kinds = {entry.name: entry.type for entry in graph.input if entry.name not in constants}
        self.shapes = {name: declared_shape(kind) for name, kind in kinds.items()}
        self.types = {name: element_type(kind) for name, kind in kinds.items()}

    def reads_with_cache(self, name: str) -> bool:
        """Whether a step that has a cache reads this input. A merged model takes it in any case."""
        graph = self._model.graph
        for node in graph.node:
            if node.op_type == "If" and node.input[0] == USE_CACHE and len(graph.node) == 1:
                graph = next(each.g for each in node.attribute if each.name == "then_branch")
        return any(name in node.input for node in all_nodes(graph))

    def run(self, b: Builder, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its outputs, in order. It takes those of `given` that it has, in its own types."""
        if missing := [name for name in self.types if name not in given]:
            raise Error(
                f"{self.path} takes {missing[0]!r}, which generating cannot supply; export the "
                "model with `optimum-cli export onnx`"
            )
        values = {name: b.cast(given[name], compute_type(own)) for name, own in self.types.items()}
        refusals, graph = Refusals(), self._model.graph
        scope = Scope(ChainMap({**values}), opset_versions(self._model.opset_import))
        results = Walker(b, self._model, TensorReader(self.path), refusals).graph(graph, scope)
        refusals.check(b.sizing_inputs)
        pairs = zip(graph.output, results, strict=True)
        return {entry.name: result for entry, result in pairs if isinstance(result, Tensor)}
