"""The TFLite front end.

Quantised weights stay compressed. A quantised activation is computed in float32 and rounded to the
values that its type can hold, so results follow LiteRT's integer kernels closely but not exactly.
"""

from dataclasses import replace

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.refusals import Refusals
from flashmem_tvm.frontends.shapes import InputShapes
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.frontends.tflite_format import (  # noqa: F401 (importing registers translators)
    arithmetic,
    control_flow,
    detection,
    images,
    indexing,
    movement,
    recurrent,
    resize,
    selecting,
    slices,
    spectra,
)
from flashmem_tvm.frontends.tflite_format.records import ModelRecord, Signature
from flashmem_tvm.frontends.tflite_format.variables import Assignments, Layout, Variables
from flashmem_tvm.frontends.tflite_format.walk import Scope, Walk
from flashmem_tvm.ir.graph import Graph


def import_signature(
    model: ModelRecord, signature: Signature, given: Inputs, state: Layout
) -> Graph:
    """As in LiteRT, an open size that is not given keeps the model's default."""
    b, inputs = Builder(given.max_extent), signature.inputs
    pinned = given.constants({name: (each.open_shape, each.dtype) for name, each in inputs.items()})
    shapes = {**{name: record.shape for name, record in inputs.items()}, **given.shapes}
    shapes |= {name: array.shape for name, array in pinned.items()}
    fixed = InputShapes({name: record.open_shape for name, record in inputs.items()}, shapes)

    def fill() -> dict[str, Tensor]:
        refusals, operands, outputs = Refusals(), {}, {}
        fixed.require_steps(b)
        for name, record in inputs.items():
            with refusals.collecting(f"input {name!r}"):
                operands[record] = (
                    Tensor.from_array(pinned[name], name=name)
                    if name in pinned
                    else b.add_input(name, fixed[name], record.dtype)
                )
        walk = Walk(b, model, Assignments(model), Variables(b, state))
        with refusals.collecting("CALL_ONCE"):
            _initialise(walk)
        scope = Scope(walk, operands)
        scope.refused.update(record for record in inputs.values() if record not in operands)
        scope.run(signature.subgraph, refusals)
        for name, record in signature.outputs.items():
            if record not in scope.refused:
                with refusals.collecting(f"output {name!r}"):
                    x = walk.codes(scope.stored(record), record)
                    outputs[name] = b.as_output(x, record.dtype)
        if not signature.outputs and not walk.assignments.within([signature.subgraph]):
            refusals.add("the model", "it has no outputs, and assigns no variable")
        refusals.check()
        walk.variables.store()
        return outputs

    return replace(b.graph(fill), values=pinned)


def _initialise(walk: Walk) -> None:
    """Every entry starts with what CALL_ONCE does, since any of them may be the first to run."""
    for number in walk.assignments.initialisers:
        walk.call(number, [])
    walk.variables.begin()
