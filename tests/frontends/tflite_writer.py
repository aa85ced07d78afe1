"""Writes small TFLite files with LiteRT's own schema classes, and runs them in LiteRT."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass
class Writer:
    """One subgraph. Tensors are indices. LiteRT works out the shapes of results for itself."""

    tensors: list[Any] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=lambda: [schema.BufferT()])
    operators: list[Any] = field(default_factory=list)
    codes: list[Any] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    subgraphs: list[Any] = field(default_factory=lambda: [None])
    signatures: list[Any] = field(default_factory=list)
    number: int = 0

    def subgraph(self) -> "Writer":
        """Another subgraph of the same file, which must be finished."""
        self.subgraphs.append(None)
        shared = ("buffers", "codes", "subgraphs", "signatures")
        return Writer(**{key: vars(self)[key] for key in shared}, number=len(self.subgraphs) - 1)

    def tensor(self, dtype="float32", shape=(), scale=None, zero=0, axis=0) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = [zero] * np.size(scale)
            tensor.quantization.quantizedDimension = axis
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def input(self, example: np.ndarray, open_axes=(), **quantisation) -> int:
        self.inputs.append(self.tensor(example.dtype, example.shape, **quantisation))
        if open_axes:
            sizes = [-1 if axis in open_axes else n for axis, n in enumerate(example.shape)]
            self.tensors[-1].shapeSignature = sizes
        return self.inputs[-1]

    def variable(self, *shape: int, dtype="float32", **quantisation) -> int:
        index = self.tensor(dtype, shape, **quantisation)
        self.tensors[index].isVariable = True
        return index

    def handle(self, name: str) -> int:
        handle = [self.tensor("resource")]
        return self.apply("VAR_HANDLE", [], handle, "VarHandle", container="", sharedName=name)

    def constant(self, values, **quantisation) -> int:
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        index = self.tensor(array.dtype, array.shape, **quantisation)
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT())
        self.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        return index

    def apply(self, name: str, /, inputs, outputs=None, options: str = "", **fields) -> int:
        """`options` names the options table, less its suffix. Returns the first result."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if name == "BROADCAST_TO" else 1
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        operator.opcodeIndex, operator.inputs = len(self.codes), list(inputs)
        operator.outputs = [self.tensor()] if outputs is None else list(outputs)
        if options:
            table, union = getattr(schema, f"{options}OptionsT")(), "Options"
            union += "" if hasattr(schema.BuiltinOptions, f"{options}Options") else "2"
            kind = getattr(getattr(schema, f"Builtin{union}"), f"{options}Options")
            vars(operator).update({f"builtin{union}Type": kind, f"builtin{union}": table})
            assert set(fields) <= set(vars(table))
            vars(table).update(fields)
        self.codes.append(code)
        self.operators.append(operator)
        return operator.outputs[0] if operator.outputs else -1

    def finish(self, outputs, signature=None, key: str = "serving_default") -> int:
        """`signature` has the names of the inputs, and those of the outputs."""
        graph = self.subgraphs[self.number] = schema.SubGraphT()
        graph.tensors, graph.operators = self.tensors, self.operators
        graph.inputs, graph.outputs = self.inputs, list(outputs)
        if signature is not None:
            entry = schema.SignatureDefT()
            entry.signatureKey, entry.subgraphIndex = key, self.number
            entry.inputs = list(map(_named, signature[0], graph.inputs))
            entry.outputs = list(map(_named, signature[1], graph.outputs))
            self.signatures.append(entry)
        return self.number

    def save(self, path: Path, outputs, signature=None, key: str = "serving_default") -> Path:
        self.finish(outputs, signature, key)
        model = schema.ModelT()
        model.version, model.subgraphs, model.signatureDefs = 3, self.subgraphs, self.signatures
        model.buffers, model.operatorCodes = self.buffers, self.codes
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path


def _named(name: str, index: int) -> Any:
    entry = schema.TensorMapT()
    entry.name, entry.tensorIndex = name, index
    return entry


def litert(path: Path, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    """A function that runs the first subgraph. The plain kernels need no shapes on results."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    shapes = []

    def run(inputs):
        details = interpreter.get_input_details()
        if shapes != (new := [inputs[x["name"]].shape for x in details]) or not new:
            shapes[:] = new
            for x, shape in zip(details, shapes, strict=True):
                interpreter.resize_tensor_input(x["index"], shape)
            interpreter.allocate_tensors()
        for x in details:
            interpreter.set_tensor(x["index"], inputs[x["name"]])
        interpreter.invoke()
        outputs = interpreter.get_output_details()
        return {y["name"]: interpreter.get_tensor(y["index"]) for y in outputs}

    return run
