"""The TFLite front end.

Quantised weights stay compressed. A quantised activation is computed in float32 and rounded to the
values that its type can hold, so results follow LiteRT's integer kernels closely but not exactly.
"""

from dataclasses import replace
from pathlib import Path

from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.operators.quantised import dequantise, quantise
from flashmem_tvm.frontends.refusals import Refusals
from flashmem_tvm.frontends.shapes import InputShapes
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format import (  # noqa: F401 (importing registers translators)
    arithmetic,
    images,
    movement,
)
from flashmem_tvm.frontends.tflite_format.call import TRANSLATORS, Call
from flashmem_tvm.frontends.tflite_format.file import (
    ModelRecord,
    OperatorRecord,
    TensorRecord,
    read_model,
)
from flashmem_tvm.ir.graph import Graph


def import_tflite(path: Path, given: Inputs) -> Graph:
    """As in LiteRT, an open size that is not given keeps the model's default."""
    model, builder = read_model(path), Builder(given.max_extent)
    inputs = {name: model.tensors[index] for name, index in model.inputs.items()}
    pinned = given.constants({name: (each.open_shape, each.dtype) for name, each in inputs.items()})
    shapes = {**{name: record.shape for name, record in inputs.items()}, **given.shapes}
    shapes |= {name: array.shape for name, array in pinned.items()}
    fixed = InputShapes({name: record.open_shape for name, record in inputs.items()}, shapes)

    def fill() -> dict[str, Tensor]:
        values, refusals = _Values(builder, model), Refusals()
        fixed.require_steps(builder)
        for name, index in model.inputs.items():
            values.refused.add(index)
            with refusals.collecting(f"input {name!r}"):
                if name in pinned:
                    values.store(index, Tensor.from_array(pinned[name], name=name))
                else:
                    values.store(index, builder.add_input(name, fixed[name], inputs[name].dtype))
        for operator in model.operators:
            values.refused.update(operator.outputs)
            place = model.tensors[operator.outputs[0]].name if operator.outputs else ""
            with refusals.collecting(operator.name, place):
                builder.place = f"{operator.name} {place!r}"
                _translate(builder, model, operator, values)
        outputs = {}
        for name, index in model.outputs.items():
            if index not in values.refused:
                with refusals.collecting(f"output {name!r}"):
                    outputs[name] = builder.as_output(
                        values.stored(index), model.tensors[index].dtype
                    )
        refusals.check()
        return outputs

    return replace(builder.graph(fill), values=pinned)


class _Values:
    """The model's tensors by index, both as they are stored and as the values they stand for."""

    def __init__(self, builder: Builder, model: ModelRecord) -> None:
        self._builder, self._records = builder, model.tensors
        self._stored: dict[int, Tensor] = {}
        self._real: dict[int, Tensor] = {}
        self.refused: set[int] = set()

    def store(self, index: int, stored: Tensor) -> None:
        self._stored[index] = stored
        self.refused.discard(index)

    def store_real(self, index: int, real: Tensor) -> None:
        record = self._records[index]
        # A weight that is only expanded or rearranged keeps the codes that it has.
        coded = real.weight is not None and real.weight.codes is not None
        if record.quantisation is None or real.dtype != "float32" or coded:
            self.store(index, real)
            return
        self.store(index, quantise(self._builder, real, *_parameters(record, record.dtype)))

    def stored(self, index: int) -> Tensor:
        if index not in self._stored:
            record = self._records[index]
            if record.weight is None:
                raise Unsupported(
                    f"its operand {record.name!r}, of type {record.dtype}, has no value"
                )
            self._stored[index] = Tensor.from_weight(record.weight)
        return self._stored[index]

    def real(self, index: int) -> Tensor:
        record, stored = self._records[index], self.stored(index)
        if record.quantisation is None or stored.dtype == "float32":
            return stored
        if index not in self._real:
            self._real[index] = dequantise(self._builder, stored, *_parameters(record, "int64"))
        return self._real[index]


def _parameters(record: TensorRecord, zero_type: str) -> tuple[Tensor, Tensor, int]:
    assert record.quantisation is not None
    scale, zero = record.quantisation.scale, record.quantisation.zero.astype(zero_type)
    # Converters leave the kernel's axis on a bias, which has only one.
    axis = record.quantisation.axis if len(record.shape) > 1 else 0
    return Tensor.from_array(scale, "float32"), Tensor.from_array(zero), axis


def _translate(
    builder: Builder, model: ModelRecord, operator: OperatorRecord, values: _Values
) -> None:
    if operator.name not in TRANSLATORS:
        raise Unsupported("operator is not supported")
    if values.refused.intersection(operator.inputs):
        return
    call = Call(
        builder,
        operator.name,
        [None if index == -1 else values.real(index) for index in operator.inputs],
        operator.options,
        output_count=len(operator.outputs),
        result_type=model.tensors[operator.outputs[0]].dtype,
        custom_options=operator.custom_options,
    )
    results = TRANSLATORS[operator.name](call)
    results = [results] if isinstance(results, Tensor) else results
    for index, result in zip(operator.outputs, results, strict=True):
        values.store_real(index, result)
        builder.name_layer(model.tensors[index].name, values.stored(index))
