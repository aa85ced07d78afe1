"""Writes a model of the catalogue as ONNX, with inputs and expected outputs."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.models.cached import export_with_cache
from benchmarks.models.catalogue import MODELS
from benchmarks.models.seeding import seeded
from benchmarks.models.spec import Inputs
from flashmem_tvm.errors import Error

_OPSET = 17
# Protobuf's limit is 2 GiB, and the exporter may store a tied table twice.
_SINGLE_FILE_BYTES = 1_700_000_000
_ALIGNMENT = 4096
# By the number of axes: tokens, and images.
_OPEN_SIZES = {2: {1: "sequence"}, 4: {2: "height", 3: "width"}}


def build(
    name: str, tiny: bool = False, pretrained: bool = False
) -> tuple[torch.nn.Module, Inputs]:
    """The model in evaluation mode, and its inputs."""
    spec = MODELS[name]
    size = spec.tiny if tiny else spec.full
    if not pretrained:
        model = seeded(size.module, spec.gain)
    elif spec.pretrained is None:
        raise Error(f"{name} has no published weights here; leave out --pretrained")
    else:
        try:
            model = spec.pretrained()
        except OSError as failure:
            raise Error(f"cannot download {name} ({failure}); leave out --pretrained") from failure
    torch.manual_seed(0)
    return model.eval(), size.inputs()


def export(
    name: str,
    out: Path,
    *,
    tiny: bool = False,
    dynamo: bool = False,
    pretrained: bool = False,
    expected: bool = True,
    open_batch: bool = False,
    open_sizes: bool = False,
) -> Path:
    """Writes NAME.onnx, NAME.inputs.npz and NAME.expected.npz, and returns the first."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{name}.onnx"
    model, inputs = build(name, tiny, pretrained)
    axes = {
        key: ({0: "batch"} if open_batch else {})
        | (_OPEN_SIZES.get(x.ndim, {}) if open_sizes else {})
        for key, x in inputs.items()
    }
    axes = axes if any(axes.values()) else None
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if dynamo or sum(p.nbytes for p in model.parameters()) <= _SINGLE_FILE_BYTES:
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=list(MODELS[name].outputs),
                dynamic_axes=axes,
                dynamo=dynamo,
                opset_version=None if dynamo else _OPSET,
                verbose=False,
            )
        else:
            _export_large(model, inputs, MODELS[name].outputs, path, axes)
    del model
    arrays = {key: value.numpy() for key, value in inputs.items()}
    np.savez(out / f"{name}.inputs.npz", **arrays)
    if expected:
        np.savez(out / f"{name}.expected.npz", **_expected(path, arrays))
    return path


def export_decoder(name: str, out: Path, *, tiny: bool = False, pretrained: bool = False) -> Path:
    """Writes a language model with its cache as NAME.cached.onnx."""
    model = getattr(build(name, tiny, pretrained)[0], "model", None)
    if model is None or not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        raise Error(f"{name} is not a language model, and has no cache; leave out --cache")
    out.mkdir(parents=True, exist_ok=True)
    export_with_cache(model, out / f"{name}.cached.onnx")
    return out / f"{name}.cached.onnx"


def _expected(path: Path, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Not through `flashmem_tvm`, so that exporting works where TVM is not installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def _export_large(
    model: torch.nn.Module,
    inputs: Inputs,
    outputs: Sequence[str],
    path: Path,
    axes: dict[str, dict[int, str]] | None,
) -> None:
    """Exports the graph alone and writes the weights beside it, so that none is ever copied."""
    buffer = io.BytesIO()
    torch.onnx.export(
        model,
        tuple(inputs.values()),
        buffer,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=axes,
        dynamo=False,
        opset_version=_OPSET,
        export_params=False,
        do_constant_folding=False,
    )
    proto, state = onnx.load_from_string(buffer.getvalue()), model.state_dict()
    data_path = path.with_name(path.name + ".data")
    with data_path.open("wb") as data:
        for entry in proto.graph.input[len(inputs) :]:
            array = state[entry.name].contiguous().numpy()
            offset = data.seek(-(-data.tell() // _ALIGNMENT) * _ALIGNMENT)
            data.write(array.data)
            tensor = proto.graph.initializer.add(
                name=entry.name,
                dims=array.shape,
                data_type=entry.type.tensor_type.elem_type,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": data_path.name, "offset": offset, "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
    del proto.graph.input[len(inputs) :]
    path.write_bytes(proto.SerializeToString())
