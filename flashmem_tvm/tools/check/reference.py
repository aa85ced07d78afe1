"""Runs a model in its own format's runtime, on the CPU, to give the answer that we must match."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import torch_format
from flashmem_tvm.frontends.model_file import model_format
from flashmem_tvm.frontends.onnx_format.wire import parse_model
from flashmem_tvm.frontends.tflite_format.file import read_model
from flashmem_tvm.frontends.tflite_format.signatures import signature_of
from flashmem_tvm.support.extras import require

Arrays = Mapping[str, np.ndarray]


def run_reference(
    model_path: str | os.PathLike[str],
    inputs: Arrays,
    entry: str | None = None,
) -> dict[str, np.ndarray]:
    """The model's outputs, under the names that a package compiled from it uses.

    The name of the package's `entry` tells which signature of a TFLite file to run.
    """
    path = Path(model_path)
    match model_format(path):
        case "onnx":
            return OnnxReference(path).run(inputs)
        case "tflite":
            with _explained("LiteRT", path):
                return _run_tflite(path, inputs, entry, None)
    with _explained("PyTorch", path):
        return _run_torch(path, inputs)


def reference_layers(
    path: Path,
    inputs: Arrays,
    names: Sequence[str],
    entry: str | None = None,
) -> dict[str, np.ndarray]:
    """Those of the named inner tensors that the model has. PyTorch's have no lasting names."""
    match model_format(path):
        case "onnx":
            found = OnnxReference(path, names).run(inputs)
            return {name: found[name] for name in names if name in found}
        case "tflite":
            with _explained("LiteRT", path):
                return _run_tflite(path, inputs, entry, names)
    return {}


@contextlib.contextmanager
def _explained(runtime: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as failure:
        raise Error(
            f"{runtime} cannot run {path} ({failure}); check that the inputs are this model's"
        ) from failure


class OnnxReference:
    """A session that gives the model's outputs, and those of the inner `layers` that it has."""

    def __init__(self, path: Path, layers: Sequence[str] = ()) -> None:
        # onnxruntime reads this when it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._path, self._graph = path, parse_model(path).graph
        self.input_names = {entry.name for entry in self._graph.input}
        made = {name for node in self._graph.node for name in node.output}
        outputs = [output.name for output in self._graph.output]
        extra = [name for name in layers if name in made and name not in outputs]
        self._names, source = [*outputs, *extra], None
        if extra:
            # Protobuf merges messages that follow each other.
            entries = [onnx.ValueInfoProto(name=name) for name in extra]
            addition = onnx.ModelProto(graph=onnx.GraphProto(output=entries))
            source = path.read_bytes() + addition.SerializeToString()
            folder = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder, str(path.parent))
        with _explained("onnxruntime", path):
            self._session = onnxruntime.InferenceSession(
                source or path, options, providers=["CPUExecutionProvider"]
            )

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        with _explained("onnxruntime", self._path):
            results = self._session.run(
                self._names, _empty_inputs(self._graph, inputs) | dict(inputs)
            )
        return dict(zip(self._names, results, strict=True))


def _empty_inputs(graph: onnx.GraphProto, inputs: Arrays) -> dict[str, np.ndarray]:
    """A package does not take an input that has no elements."""
    constants, arrays = {tensor.name for tensor in graph.initializer}, {}
    for entry in graph.input:
        sizes = [size.dim_value for size in entry.type.tensor_type.shape.dim]
        unknown = [axis for axis, size in enumerate(sizes) if size <= 0]
        if unknown and entry.name not in inputs and entry.name not in constants:
            shape = [max(size, 1) for size in sizes]
            shape[unknown[-1]] = 0
            dtype = onnx.helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)
            arrays[entry.name] = np.zeros(shape, dtype)
    return arrays


def _run_tflite(
    path: Path, inputs: Arrays, entry: str | None, layers: Sequence[str] | None
) -> dict[str, np.ndarray]:
    model = read_model(path)
    signature = signature_of(model, entry)
    interpreter = require("ai_edge_litert.interpreter", "tflite").Interpreter(
        str(path), experimental_preserve_all_tensors=layers is not None
    )
    tensors = model.subgraphs[signature.subgraph].tensors
    if signature.key is not None:
        outputs = interpreter.get_signature_runner(signature.key)(
            **{name: inputs[name] for name in signature.inputs}
        )
    else:
        for name, record in signature.inputs.items():
            if inputs[name].shape != record.shape:
                interpreter.resize_tensor_input(tensors.index(record), inputs[name].shape)
        interpreter.allocate_tensors()
        for name, record in signature.inputs.items():
            interpreter.set_tensor(tensors.index(record), inputs[name])
        interpreter.invoke()
        outputs = {
            n: interpreter.get_tensor(tensors.index(x)) for n, x in signature.outputs.items()
        }
    if layers is None:
        return dict(outputs)
    wanted = {each.name: at for at, each in enumerate(tensors) if each.name in layers}
    return {name: interpreter.get_tensor(at, signature.subgraph) for name, at in wanted.items()}


def _run_torch(path: Path, inputs: Arrays) -> dict[str, np.ndarray]:
    torch, tree = require("torch", "torch"), require("torch.utils._pytree", "torch")
    program = torch_format.load_program(path)
    types = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    tensors = {
        name: torch.tensor(inputs[name].copy(), dtype=types[name].dtype)
        for name in torch_format.input_names(program)
    }
    # An argument that is no tensor was fixed at export, and the signature holds its value.
    leaves = [tensors.get(entry, entry) for entry in program.graph_signature.user_inputs]
    args, kwargs = tree.tree_unflatten(leaves, program.call_spec.in_spec)
    with torch.no_grad():
        results = tree.tree_leaves(program.module()(*args, **kwargs))
    arrays = [
        (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        for x in results
        if torch.is_tensor(x)
    ]
    return dict(zip(torch_format.output_names(program), arrays, strict=True))
