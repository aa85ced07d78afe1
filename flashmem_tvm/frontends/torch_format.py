"""The PyTorch front end.

PyTorch's own exporter lowers the program to ONNX operators in memory, so that one set of converters
serves both formats. The weights are never serialised: they are read from the tensors in place.
"""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx.helper import make_node

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.onnx_format import import_onnx
from flashmem_tvm.frontends.shapes import Given, checked_shape
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.support.extras import require


def import_module(module: Any, given: Inputs, example_inputs: Any) -> Graph:
    """`example_inputs` is a tensor or array, a sequence of them, or a mapping by argument name."""
    torch = require("torch", "torch")
    if example_inputs is None:
        raise Error(
            "a torch.nn.Module has no input shapes of its own; pass example_inputs=(x, ...)"
        )
    if any(part.training and _behaves_differently_in_training(part) for part in module.modules()):
        raise Error("the module is in training mode; call its eval() method first")

    def as_tensor(value: Any) -> Any:
        return torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value

    if isinstance(example_inputs, Mapping):
        args, kwargs = (), {name: as_tensor(x) for name, x in example_inputs.items()}
    else:
        listed = example_inputs if isinstance(example_inputs, Sequence) else [example_inputs]
        args, kwargs = tuple(map(as_tensor, listed)), {}
    with _quietly("torch.export cannot trace the module", "make it pass torch.export.export"):
        examples = inspect.signature(module.forward).bind(*args, **kwargs)
        open_sizes = torch.export.ShapesCollection()
        for name, shape in given.shapes.items():
            axes = [at for at, n in enumerate(checked_shape(name, shape)) if isinstance(n, range)]
            if axes and isinstance(examples.arguments.get(name), torch.Tensor):
                # PyTorch fixes a size whose example is 1.
                x = examples.arguments[name]
                x = x.repeat([1 + (at in axes and n == 1) for at, n in enumerate(x.shape)])
                examples.arguments[name] = x
                open_sizes[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        if len(open_sizes):
            args, kwargs = examples.args, examples.kwargs
        dynamic = open_sizes if len(open_sizes) else None
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    return import_program(program, given)


def _behaves_differently_in_training(module: Any) -> bool:
    return "Dropout" in type(module).__name__ or getattr(module, "track_running_stats", False)


def load_program(path: Path) -> Any:
    torch = require("torch", "torch")
    with _quietly(f"PyTorch cannot load {path}", "save it again with torch.export.save"):
        return torch.export.load(path)


def import_program(program: Any, given: Inputs) -> Graph:
    torch = require("torch", "torch")
    require("onnxscript", "torch")
    from flashmem_tvm.frontends.torch_operators import TRANSLATIONS

    with _quietly("PyTorch cannot lower the program", "replace the operator that it names"):
        exported = torch.onnx.export(
            program,
            dynamo=True,
            optimize=False,
            verbose=False,
            custom_translation_table=TRANSLATIONS,
        )
    signature = exported.exported_program.graph_signature
    if changed := [
        *signature.buffers_to_mutate.values(),
        *signature.user_inputs_to_mutate.values(),
    ]:
        raise Error(
            f"the program changes {', '.join(changed)} in place; call eval() before exporting, and "
            "pass any state in as an input and out as an output"
        )
    graph = exported.model.graph
    weights = {name: _weight(name, value.const_value) for name, value in graph.initializers.items()}
    graph.initializers.clear()
    proto, names = exported.model_proto, (input_names(program), output_names(program))
    own = [entry.name for entry in proto.graph.input]
    if tuple(map(len, names)) != (len(own), len(proto.graph.output)):
        raise Error("the program has inputs or outputs that are not tensors; use only tensors")
    for at, entry in enumerate(proto.graph.output):
        # One tensor may be returned several times, and each time needs a name of its own.
        if any(entry.name == earlier.name for earlier in proto.graph.output[:at]):
            proto.graph.node.append(make_node("Identity", [entry.name], [f"{entry.name}:{at}"]))
            entry.name = f"{entry.name}:{at}"
    shapes = _with_exported_ranges(program, given.shapes)
    imported = import_onnx(proto, replace(given, shapes=shapes), weights=weights)
    renamed = dict(zip(own, names[0], strict=True))
    # The seed of random operators is no argument of the program's.
    inputs = tuple(renamed.get(name, name) for name in imported.input_names)
    return replace(imported, input_names=inputs, output_names=names[1])


def _with_exported_ranges(program: Any, shapes: Given) -> Given:
    """A dynamic size that the user does not give takes the range that it was exported with."""
    tensors = {node.name: node.meta.get("val") for node in program.graph.nodes}
    sizes = {name: list(tensors[name].shape) for name in input_names(program)}
    found = {str(symbol): ends for symbol, ends in program.range_constraints.items()}
    chosen: dict[str, int | range] = {
        name: range(int(ends.lower), int(ends.upper) + 1)
        for name, ends in found.items()
        if ends.upper.is_Integer
    }
    for name in sizes.keys() & shapes.keys():
        for own, size in zip(sizes[name], checked_shape(name, shapes[name]), strict=False):
            ends = found.get(str(own))
            # PyTorch says 2 for a size that has no lower end.
            if (
                isinstance(size, range)
                and ends
                and (size[-1] > ends.upper or 2 < ends.lower > size[0])
            ):
                raise Error(
                    f"the {size} given for {name!r} leaves the {ends.lower} to {ends.upper} that "
                    "the program was exported for; narrow it, or export the program again"
                )
            chosen[str(own)] = size
    defaults = {
        name: [size if isinstance(size, int) else chosen[str(size)] for size in own]
        for name, own in sizes.items()
        if all(isinstance(size, int) or str(size) in chosen for size in own)
    }
    return {**defaults, **shapes}


def _weight(name: str, tensor: Any) -> Weight:
    return Weight(name, tensor.shape.numpy(), tensor.dtype.numpy().name, tensor.numpy)


def input_names(program: Any) -> tuple[str, ...]:
    """The names of the arguments of `forward` that are tensors."""
    return tuple(
        spec.arg.name
        for spec in program.graph_signature.input_specs
        if spec.kind.name == "USER_INPUT" and type(spec.arg).__name__ == "TensorArgument"
    )


def output_names(program: Any) -> tuple[str, ...]:
    """`output` for one tensor, the keys of a mapping, and `output_0`, ... for a sequence."""
    tree = require("torch.utils._pytree", "torch")
    results = program.graph_signature.user_outputs
    leaves = [index if isinstance(result, str) else None for index, result in enumerate(results)]
    places, _ = tree.tree_flatten_with_path(tree.tree_unflatten(leaves, program.call_spec.out_spec))
    names = []
    for path, leaf in places:
        if leaf is not None:
            steps = [str(step).strip("[].'") for step in path]
            names.append("_".join(["output"] * (not steps or steps[0].isdecimal()) + steps))
    return tuple(names)


@contextlib.contextmanager
def _quietly(cause: str, remedy: str) -> Iterator[None]:
    """Keeps PyTorch's progress and advice off the terminal, and makes its failures ours."""
    logged = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except Error:
        raise
    except Exception as failure:
        root: BaseException = failure
        while root.__cause__ is not None:
            root = root.__cause__
        detail = (str(root).strip().splitlines() or [type(root).__name__])[0]
        raise Error(f"{cause} ({detail[:400]}); {remedy}") from failure
    finally:
        logging.disable(logged)
