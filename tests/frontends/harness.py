"""Small ONNX models for tests, and two ways to run an imported graph."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import relax

import flashmem_tvm as flashmem
from flashmem_tvm.frontends import Graph, load_model
from flashmem_tvm.passes import Legalize
from flashmem_tvm.passes.fold_weights import folded_outputs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

Arrays = Mapping[str, np.ndarray]


def floats(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Arrays,
    constants: Arrays | None = None,
    outputs: Sequence[str] = ("y",),
    opset: int = 21,
) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()],
    )
    domains = {node.domain: 1 for node in nodes} | {"": opset}
    imports = [helper.make_opsetid(*entry) for entry in domains.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def microsoft_model(
    op: str, operands: Sequence, given: Sequence[int] = (0,), outputs: int = 1, **attributes: object
) -> tuple[onnx.ModelProto, Arrays]:
    """One of onnxruntime's own operators, and its inputs: the operands at the positions `given`."""
    arrays = {at: np.asarray(x) for at, x in enumerate(operands) if x is not None}
    names = [f"x{at}" if at in arrays else "" for at in range(len(operands))]
    inputs = {names[at]: x for at, x in arrays.items() if at in given}
    constants = {names[at]: x for at, x in arrays.items() if at not in given}
    results = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(op, names, results, domain="com.microsoft", **attributes)
    return make_model([node], inputs, constants, results), inputs


def operators_of(model: onnx.ModelProto) -> set[str]:
    return {node.op_type for node in model.graph.node}


def saved_by_onnxruntime(model: onnx.ModelProto, level: str, folder: Path) -> onnx.ModelProto:
    """After the optimisations of a session."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(folder / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "saved.onnx")


def run_onnxruntime(model: onnx.ModelProto, inputs: Arrays) -> dict[str, np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def on_host(graph: Graph) -> Callable[[Arrays], dict[str, np.ndarray]]:
    """Through LLVM, which compiles ten times faster than PoCL, and tests the front end alone."""
    module = Legalize()(relax.transform.DecomposeOpsForInference()(graph.module))
    target = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    machine = relax.VirtualMachine(relax.build(module, target), tvm.cpu())
    parameters, count = graph.module["main"].params, int(graph.module["main"].attrs["num_input"])
    kinds = [parameter.ty for parameter in parameters[len(graph.input_names) : count]]
    state = [np.zeros(list(map(int, kind.shape.values)), str(kind.dtype)) for kind in kinds]

    def run(inputs: Arrays) -> dict[str, np.ndarray]:
        arrays = [*(inputs[name] for name in graph.input_names), *state]
        arrays += [graph.weights[parameter.name].read() for parameter in parameters[count:]]
        results = machine["main"](*(tvm.runtime.tensor(np.array(x, order="C")) for x in arrays))
        results = [x.numpy() for x in results]
        state[:] = results[len(graph.output_names) :][: len(state)]
        outputs = dict(zip(graph.output_names, results, strict=False))
        empty = graph.empty_outputs.items()
        return outputs | {name: np.empty(shape, outputs[name].dtype) for name, shape in empty}

    return run


def run_on_host(graph: Graph, inputs: Arrays) -> dict[str, np.ndarray]:
    return on_host(graph)(inputs)


def run_on_constants(model: onnx.ModelProto, inputs: Arrays) -> dict[str, np.ndarray]:
    """What the compiler makes of `model` when its inputs are constants."""
    bound = onnx.ModelProto()
    bound.CopyFrom(model)
    bound.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in inputs.items())
    graph = load_model(bound)
    if (arrays := folded_outputs(graph)) is None:  # A large broadcast, say, is left for a run.
        with tempfile.TemporaryDirectory() as folder:
            return dict(run_on_device(bound, {}, Path(folder)))
    kinds = graph.module["main"].ret_ty.fields
    named = zip(graph.output_names, arrays, kinds, strict=False)
    return {name: np.asarray(x, str(kind.dtype)) for name, x, kind in named}


def run_on_device(model: object, inputs: Arrays, folder: Path, **options: object) -> Arrays:
    flashmem.compile(model, folder / "model.fmem", **options)
    with flashmem.load(folder / "model.fmem") as loaded:
        return loaded.run(inputs)


def assert_close(actual: Arrays, expected: Arrays, tolerance: float = 1e-5) -> None:
    """Floats may differ by `tolerance` times the largest expected value; others must be equal."""
    assert sorted(actual) == sorted(expected)
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual[name], wanted, 0, tolerance * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def assert_matches_onnxruntime(
    model: onnx.ModelProto, inputs: Arrays, tolerance: float = 1e-5
) -> Graph:
    graph = load_model(model)
    assert_close(run_on_host(graph, inputs), run_onnxruntime(model, inputs), tolerance)
    return graph
