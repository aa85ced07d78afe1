"""Translates a subgraph, an operator at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.refusals import Refusals, RefusedRegion
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format import quantisation
from flashmem_tvm.frontends.tflite_format.call import TRANSLATORS, Call, Complex
from flashmem_tvm.frontends.tflite_format.coverage import REFUSED
from flashmem_tvm.frontends.tflite_format.records import ModelRecord, OperatorRecord, TensorRecord
from flashmem_tvm.frontends.tflite_format.variables import Assignments, Handle, Variables

Value = Tensor | Handle | Complex
# Operators that call subgraphs or touch variables. They take and give values as they are stored.
Step = Callable[["Walk", OperatorRecord, list[Value]], Sequence[Value]]
STEPS: dict[str, Step] = {}
_ON_EACH_PART = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
_OF_COMPLEX = ("COMPLEX_ABS", "REAL", "IMAG")


@dataclass
class Walk:
    """The translation of one entry."""

    builder: Builder
    model: ModelRecord
    assignments: Assignments
    variables: Variables
    # The elements of each short vector of integers that was packed on the device.
    packed: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    # So that a weight is stored once, however often its subgraph is called.
    real_weights: dict[tuple[object, TensorRecord], Tensor] = field(default_factory=dict)
    depth: int = 0
    operator_count: int = 0

    def call(self, number: int, operands: Sequence[Value]) -> list[Value]:
        graph, refusals, place = self.model.subgraphs[number], Refusals(), self.builder.place
        scope = Scope(self, dict(zip(graph.inputs, operands, strict=True)))
        self.depth += 1
        try:
            limits.check_nesting(self.depth)
            scope.run(number, refusals)
        finally:
            self.depth -= 1
            self.builder.place = place
        if refusals.lines():
            raise RefusedRegion(refusals)
        return [scope.stored(record) for record in graph.outputs]

    def codes(self, value: Value, record: TensorRecord) -> Tensor:
        """`value` in the type that `record` declares."""
        if not isinstance(value, Tensor):
            raise Unsupported(f"type {record.dtype} is not supported here")
        return quantisation.codes(self.builder, value, record.quantisation, record.dtype)


class Scope:
    """The tensors of one call of a subgraph.

    Each is held as it is stored, except that a weight that was only expanded or rearranged is held
    as real values, which keep the codes that they came from.
    """

    def __init__(self, walk: Walk, given: Mapping[TensorRecord, Value]) -> None:
        self._walk, self._stored = walk, dict(given)
        self._real: dict[tuple[object, TensorRecord], Tensor] = {}
        self.refused: set[TensorRecord] = set()

    def run(self, number: int, refusals: Refusals) -> None:
        walk = self._walk
        operators = walk.model.subgraphs[number].operators
        walk.operator_count += len(operators) + 1
        if walk.operator_count > limits.MAX_OPERATORS:
            raise limits.LimitExceeded(
                f"the model expands to more than {limits.MAX_OPERATORS:,} operators; convert it "
                "with shorter loops"
            )
        for operator in operators:
            is_stranded = not self.refused.isdisjoint(operator.inputs)
            self.refused.update(operator.outputs)
            place = operator.outputs[0].name if operator.outputs else ""
            with refusals.collecting(operator.name, place):
                if operator.name not in TRANSLATORS and operator.name not in STEPS:
                    raise Unsupported(_why_not(operator.name))
                if not is_stranded:
                    walk.builder.place = f"{operator.name} {place!r}"
                    self._translate(operator)

    def stored(self, record: TensorRecord) -> Value:
        if record in self._walk.variables:
            return self._walk.variables[record]
        if record not in self._stored:
            if record.weight is None:
                raise Unsupported(
                    f"its operand {record.name!r}, of type {record.dtype}, has no value"
                )
            self._stored[record] = Tensor.from_weight(record.weight)
        return self._stored[record]

    def _translate(self, operator: OperatorRecord) -> None:
        walk, results = self._walk, list[Value]()
        if operator.name in STEPS:
            operands = [self.stored(record) for record in operator.inputs if record]
            results += STEPS[operator.name](walk, operator, operands)
        else:
            results += self._computed(operator)
        for record, result in zip(operator.outputs, results, strict=True):
            self._stored[record] = result
            self.refused.discard(record)
            if not walk.depth:
                walk.builder.name_layer(record.name, result)

    def _computed(self, operator: OperatorRecord) -> Sequence[Value]:
        walk, on_codes = self._walk, quantisation.works_on_codes(operator)
        first, *rest = (
            self._operand(operator, x, on_codes) if x else None for x in operator.inputs
        )

        def translated(*operands: Tensor | Complex | None) -> list[Tensor | Complex]:
            call = Call(
                walk.builder,
                operator.name,
                [list(x) if isinstance(x, Complex) else x for x in operands],
                operator.options,
                output_count=len(operator.outputs),
                record=operator,
                on_codes=on_codes,
                variables=walk.variables,
                packed=walk.packed,
            )
            results = TRANSLATORS[operator.name](call)
            return [results] if isinstance(results, Tensor | Complex) else list(results)

        if isinstance(first, Complex) and operator.name in _ON_EACH_PART:
            return [Complex(*(translated(part, *rest)[0] for part in first))]  # type: ignore[arg-type]
        results = translated(first, *rest)
        for at, (record, x) in enumerate(zip(operator.outputs, results, strict=True)):
            if isinstance(x, Tensor) and not on_codes and not (x.weight and x.weight.codes):
                results[at] = quantisation.result_codes(walk.builder, x, operator, record)
        return results

    def _operand(
        self, operator: OperatorRecord, record: TensorRecord, on_codes: bool
    ) -> Tensor | Complex:
        walk = self._walk
        if record.is_variable:
            return walk.variables[record]
        stored = self.stored(record)
        if isinstance(stored, Complex) and operator.name in (*_ON_EACH_PART, *_OF_COMPLEX):
            return stored
        if on_codes or not isinstance(stored, Tensor):
            return walk.codes(stored, record)
        by = quantisation.heeded(operator, record)
        if by is not record.quantisation or by is None:
            return quantisation.real_values(walk.builder, stored, by)
        key = stored.weight, record
        if key not in walk.real_weights and key not in self._real:
            if quantisation.is_signed_in_disguise(operator, record):
                stored, by = quantisation.as_signed(stored), by.of(by.scale.read(), 0, by.axis)
            real = quantisation.real_values(walk.builder, stored, by)
            (walk.real_weights if real.is_constant else self._real)[key] = real
        return walk.real_weights.get(key) or self._real[key]


def _why_not(name: str) -> str:
    if name.startswith("Flex"):
        return "operator is not supported: it is TensorFlow's; convert with builtin operators only"
    return "operator is not supported" + (f": {REFUSED[name]}" if name in REFUSED else "")
