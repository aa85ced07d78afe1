"""Writes a model in a peer's format. Converters are noisy, so each runs in a process of its own."""

import contextlib
import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.peers.engines import starter_of

_SUFFIXES = {"onnxruntime": ".ort.onnx", "ncnn": ".param", "LiteRT": ".tflite"}
_LEAST_HALVED = 64  # bytes, so that epsilons and the like stay as they are
_STARTER = """
<ir_version: 8, opset_import: ["" : 17]>
starter (float[1, 4] x) => (float[1, 4] y) { y = Sigmoid(x) }
"""


def converted(source: Path, peer: str, is_half: bool = False) -> Path:
    """Weights that are kept apart have `.data` after that."""
    return source.with_suffix(".half" * is_half + _SUFFIXES[peer])


def _for_onnxruntime(source: Path, path: Path, is_half: bool) -> None:
    """It maps external weights, where it would parse and copy those inside the file."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(source)
    model = convert_float_to_float16(model, keep_io_types=True) if is_half else model
    onnx.save(onnx.parser.parse_model(_STARTER), starter_of(path))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def _for_ncnn(source: Path, path: Path, is_half: bool) -> None:
    """From TorchScript, since pnnx feeds an ONNX model token numbers that are out of range."""
    import pnnx
    import torch

    from benchmarks.models import build

    model, inputs = build(source.stem, tiny="--tiny" in sys.argv)
    (x,) = inputs.values()
    torch.jit.trace(model, x, check_trace=False).save("traced.pt")
    shape = f"[{','.join(map(str, x.shape))}]{'f32' if x.is_floating_point() else 'i32'}"
    flags = [
        f"inputshape={shape}",
        f"fp16={is_half:d}",
        f"ncnnparam={path}",
        f"ncnnbin={path}.data",
    ]
    subprocess.run([pnnx.EXEC_PATH, "traced.pt", *flags], check=True)


def _for_litert(source: Path, path: Path, is_half: bool) -> None:
    from onnx2tf.tflite_builder import export_tflite_model_flatbuffer_direct as write

    models = {starter_of(path): onnx.parser.parse_model(_STARTER), path: _with_fixed_shapes(source)}
    for target, model in models.items():
        written = write(
            onnx_graph=onnx.shape_inference.infer_shapes(model),
            output_folder_path="written",
            output_file_name="model",
            flatbuffer_direct_show_progress=False,
        )
        Path(written["float32_tflite_path"]).rename(target)
    if is_half:
        _halve_tflite_weights(path)


def _with_fixed_shapes(source: Path) -> onnx.ModelProto:
    """LiteRT's GPU refuses a graph that computes its shapes."""
    import onnxruntime

    model = onnx.load(source)
    if all(each.op_type != "Shape" for each in model.graph.node):
        return model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "folded.onnx"
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return onnx.load("folded.onnx")


def _halve_tflite_weights(path: Path) -> None:
    """As LiteRT's own converter does. onnx2tf's float16 files have operators that LiteRT lacks."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(path))
    (graph,), widening = model.subgraphs, schema.OperatorCodeT()
    widening.builtinCode = widening.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    widening.version = 3
    model.operatorCodes.append(widening)
    for number, tensor in enumerate(list(graph.tensors)):
        data = model.buffers[tensor.buffer].data
        if tensor.type != schema.TensorType.FLOAT32 or data is None or len(data) < _LEAST_HALVED:
            continue
        half, buffer, operator = copy.copy(tensor), schema.BufferT(), schema.OperatorT()
        buffer.data = np.frombuffer(bytes(data), np.float32).astype(np.float16).view(np.uint8)
        half.type, half.buffer, tensor.buffer = schema.TensorType.FLOAT16, len(model.buffers), 0
        operator.opcodeIndex = len(model.operatorCodes) - 1
        operator.inputs, operator.outputs = [len(graph.tensors)], [number]
        model.buffers.append(buffer)
        graph.tensors.append(half)
        graph.operators.insert(0, operator)
    for unused in set(range(len(model.buffers))) - {each.buffer for each in graph.tensors}:
        model.buffers[unused].data = None
    model.metadata = None
    flatbuffer_utils.write_model(model, str(path))


def main() -> None:
    peer, source = sys.argv[1], Path(sys.argv[2]).absolute()
    is_half = "--half" in sys.argv
    path = converted(source, peer, is_half)
    convert = {"onnxruntime": _for_onnxruntime, "ncnn": _for_ncnn, "LiteRT": _for_litert}[peer]
    with tempfile.TemporaryDirectory(dir=source.parent) as folder, contextlib.chdir(folder):
        convert(source, Path(path.name), is_half)
        # The model comes last, so that it is there only when all its files are.
        for name in (starter_of(path).name, f"{path.name}.data", path.name):
            if Path(name).exists():
                Path(name).rename(path.with_name(name))


if __name__ == "__main__":
    main()
