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
from flashmem_tvm.frontends.onnx_format import decoder
from flashmem_tvm.frontends.onnx_format.wire import parse_model
from flashmem_tvm.frontends.tflite_format.file import read_model
from flashmem_tvm.frontends.tflite_format.signatures import signature_of
from flashmem_tvm.support.extras import require

Arrays = Mapping[str, np.ndarray]


def run_reference(
    model_path: str | os.PathLike[str],
    inputs: Arrays,
    is_decoder: bool = False,
    entry: str | None = None,
) -> dict[str, np.ndarray]:
    """The model's outputs, under the names that a package compiled from it uses.

    A decoder starts with an empty cache, and its new cache is left out. The name of the package's
    `entry` tells which signature of a TFLite file to run.
    """
    path = Path(model_path)
    match model_format(path):
        case "onnx":
            with _explained("onnxruntime", path):
                return _run_onnx(path, inputs, is_decoder, None)
        case "tflite":
            with _explained("LiteRT", path):
                return _run_tflite(path, inputs, entry, None)
    with _explained("PyTorch", path):
        return _run_torch(path, inputs)


def reference_layers(
    path: Path,
    inputs: Arrays,
    names: Sequence[str],
    is_decoder: bool = False,
    entry: str | None = None,
) -> dict[str, np.ndarray]:
    """Those of the named inner tensors that the model has. PyTorch's have no lasting names."""
    match model_format(path):
        case "onnx":
            with _explained("onnxruntime", path):
                return _run_onnx(path, inputs, is_decoder, names)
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


def _run_onnx(
    path: Path, inputs: Arrays, is_decoder: bool, layers: Sequence[str] | None
) -> dict[str, np.ndarray]:
    # onnxruntime reads this when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    graph = parse_model(path).graph
    source: Path | bytes = path
    names = [output.name for output in graph.output]
    if layers is not None:
        made = {name for node in graph.node for name in node.output}
        extra = [onnx.ValueInfoProto(name=n) for n in layers if n in made and n not in names]
        names = [name for name in layers if name in made]
        # Protobuf merges messages that follow each other.
        addition = onnx.ModelProto(graph=onnx.GraphProto(output=extra))
        source = path.read_bytes() + addition.SerializeToString()
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(path.parent))
    feed = _inputs_left_out(graph, inputs, is_decoder) | dict(inputs)
    names = [name for name in names if not (is_decoder and decoder.PRESENT.fullmatch(name))]
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip(names, session.run(names, feed), strict=False))


def _inputs_left_out(
    graph: onnx.GraphProto, inputs: Arrays, is_decoder: bool
) -> dict[str, np.ndarray]:
    """What a package does not take: empty inputs, and a decoder's mask and positions."""
    batch, count = next(iter(inputs.values())).shape[:2] if is_decoder else (1, 0)
    supplied = {
        decoder.MASK: np.ones((batch, count)),
        decoder.POSITIONS: np.tile(np.arange(count), (batch, 1)),
        decoder.USE_CACHE: np.array([False]),
    }
    constants, arrays = {tensor.name for tensor in graph.initializer}, {}
    for entry in graph.input:
        if entry.name in inputs or entry.name in constants:
            continue
        dtype = onnx.helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)
        sizes = [size.dim_value for size in entry.type.tensor_type.shape.dim]
        unknown = [axis for axis, size in enumerate(sizes) if size <= 0]
        if is_decoder and entry.name in supplied:
            arrays[entry.name] = supplied[entry.name].astype(dtype)
        elif unknown:
            shape = [batch if size <= 0 else size for size in sizes]
            shape[unknown[-1]] = 0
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
