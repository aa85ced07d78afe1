"""The ONNX front end."""

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.onnx_format.decoder import Decoder, WindowsFound
from flashmem_tvm.frontends.onnx_format.functions import opset_versions
from flashmem_tvm.frontends.onnx_format.tensors import TensorReader
from flashmem_tvm.frontends.onnx_format.walk import Refused, Scope, Walker
from flashmem_tvm.frontends.onnx_format.wire import parse_model
from flashmem_tvm.frontends.operators.node import Value, numpy_type
from flashmem_tvm.frontends.refusals import Refusals
from flashmem_tvm.frontends.shapes import Declared, InputShapes
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.weights import Weight


def import_onnx_file(path: Path, given: Inputs) -> Graph:
    return import_onnx(parse_model(path), given, path=path)


def import_onnx(
    model: onnx.ModelProto,
    given: Inputs,
    path: Path | None = None,
    weights: Mapping[str, Weight] | None = None,
) -> Graph:
    """`path` locates external data. `weights` gives values to names that the model leaves open.

    With a maximum length the model is a decoder, whose past and present tensors become state.
    """
    return import_decoder(model, given, path, weights)[0]


def import_decoder(
    model: onnx.ModelProto,
    given: Inputs,
    path: Path | None = None,
    weights: Mapping[str, Weight] | None = None,
) -> tuple[Graph, Decoder | None]:
    """Like `import_onnx`, and with what it learned of the caches."""
    graph = model.graph
    opsets = opset_versions(model.opset_import)
    _check_model(graph, opsets)
    values: dict[str, Value | Refused] = {
        name: Tensor.from_weight(weight) for name, weight in (weights or {}).items()
    }
    constants = {*values, *(tensor.name for tensor in graph.initializer)}
    inputs = {entry.name: entry.type for entry in graph.input if entry.name not in constants}
    tensors = {name: kind for name, kind in inputs.items() if kind.HasField("tensor_type")}
    pinned = given.constants(
        {
            n: (declared_shape(kind), element_type(kind) if n in given.values else "")
            for n, kind in tensors.items()
        }
    )
    # An input that is no tensor needs no shape: it is refused below.
    shapes = {**dict.fromkeys(inputs.keys() - tensors.keys(), ()), **given.shapes}
    shapes |= {name: array.shape for name, array in pinned.items()}
    declared = {name: declared_shape(kind) for name, kind in inputs.items()}
    decoder = None
    if given.max_length is not None:
        types = {name: element_type(kind) for name, kind in inputs.items()}
        decoder = Decoder(graph, declared, types, given.max_length, given.cache)
    fixed = InputShapes(declared, shapes) if decoder is None else decoder.open_shapes(shapes)

    def fill() -> dict[str, Tensor]:
        fixed.require_steps(builder)
        for name, shape in fixed.items():
            values[name] = (
                Tensor.from_array(pinned[name], name=name) if name in pinned else Refused()
            )
            if name not in pinned:
                with refusals.collecting(f"input {name!r}"):
                    values[name] = builder.add_input(name, shape, element_type(inputs[name]))
        return walk({}) if decoder is None else decoder.run(builder, fixed, walk, given.siblings)

    def walk(supplied: Mapping[str, Tensor]) -> dict[str, Tensor]:
        walker = Walker(builder, model, TensorReader(path), refusals)
        results = walker.graph(graph, Scope(ChainMap({**values, **supplied}), opsets))
        outputs = {}
        for entry, result in zip(graph.output, results, strict=True):
            if isinstance(result, Tensor) and entry.name in presents:
                outputs[entry.name] = result
            elif not isinstance(result, Refused):
                with refusals.collecting(f"output {entry.name!r}"):
                    outputs[entry.name] = _output(builder, result, entry.type)
        refusals.check(builder.sizing_inputs)
        return outputs

    presents = () if decoder is None else decoder.presents.values()
    while True:
        builder, refusals = Builder(given.max_extent), Refusals()
        with contextlib.suppress(WindowsFound):
            return replace(builder.graph(fill), values=pinned), decoder


def _check_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
    if not graph.output:
        raise Error("the model has no outputs; export it again")
    if not all(isinstance(entry.name, str) for entry in (*graph.input, *graph.output)):
        raise Error("an input or output name is not valid UTF-8; export the model again")
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise Error(
            f"the model uses opset {opsets['']}, and the installed onnx package knows only up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade onnx, or export with an older opset"
        )


def declared_shape(kind: onnx.TypeProto) -> Declared:
    if not kind.tensor_type.HasField("shape"):
        return None
    return [_size(size) for size in kind.tensor_type.shape.dim]


def _size(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return None if size.dim_param in ("", "?", "-1", "None") else size.dim_param


def element_type(kind: onnx.TypeProto) -> str:
    if not kind.HasField("tensor_type"):
        name = (kind.WhichOneof("value") or "undefined").removesuffix("_type")
        raise Unsupported(f"type {name} is not supported")
    return numpy_type(kind.tensor_type.elem_type).name


def _output(builder: Builder, result: Value, kind: onnx.TypeProto) -> Tensor:
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        element_type(kind)
    if not isinstance(result, Tensor):
        raise Unsupported(f"type {'optional' if result is None else 'sequence'} is not supported")
    is_half = kind.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    return builder.as_output(result, "float16" if is_half else result.dtype)
