"""TFLite's operators that call subgraphs, or that read and assign variables.

A loop that surely ends within a few steps is unrolled, so that its steps fuse. So is a longer one
whose body needs its counter as a constant.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

from flashmem_tvm.frontends import control, limits, shape_arithmetic
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.records import OperatorRecord, Subgraph
from flashmem_tvm.frontends.tflite_format.variables import Handle
from flashmem_tvm.frontends.tflite_format.walk import STEPS, Step, Value, Walk
from flashmem_tvm.ir.sizes import Extent, NotFixed, Size

_MAX_COUNTED_STEPS = 1 << 24
_NOT_OF_VALUES = ("SHAPE", "READ_VARIABLE", "ASSIGN_VARIABLE")


def _step(name: str) -> Callable[[Step], Step]:
    return lambda step: STEPS.setdefault(name, step)


@_step("STABLEHLO_COMPOSITE")
def _composite(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    return walk.call(operator.subgraphs[0], operands)


@_step("CALL_ONCE")
def _call_once(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    """Its subgraph has been translated at the start of the entry."""
    return []


@_step("VAR_HANDLE")
def _var_handle(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    return [Handle.of(operator)]


@_step("READ_VARIABLE")
def _read_variable(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    if (handle := _handle(operands[0])) not in walk.variables:
        raise Unsupported(
            f"the variable {handle} has no value; compile the signature that assigns it too"
        )
    return [walk.variables[handle]]


@_step("ASSIGN_VARIABLE")
def _assign(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    record = operator.inputs[1]
    assert record is not None
    walk.variables.assign(_handle(operands[0]), walk.codes(operands[1], record))
    return []


def _handle(value: Value) -> Handle:
    if not isinstance(value, Handle):
        raise Unsupported("its first operand is not a variable")
    return value


def _truth(walk: Walk, value: Value) -> Extent:
    if not isinstance(value, Tensor):
        raise Unsupported("its condition is not a tensor")
    return control.value_as_size(walk.builder, walk.builder.cast(value, "bool"))


@_step("IF")
def _if(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    b, variables, (decider, *given) = walk.builder, walk.variables, operands
    condition = _truth(walk, decider)
    if not isinstance(condition, Size):
        return walk.call(operator.subgraphs[not condition], given)
    changed, before = list(walk.assignments.within(operator.subgraphs, given)), dict(variables)

    def side(number: int) -> list[Tensor]:
        try:
            results = list(map(walk.codes, walk.call(number, given), operator.outputs))
            return [*results, *(variables[key] for key in changed)]
        finally:
            variables.update(before)

    assert isinstance(decider, Tensor)
    then, otherwise = (functools.partial(side, number) for number in operator.subgraphs)
    results = control.branch(b, condition, then, otherwise, b.inputs_behind(decider))
    variables.update(zip(changed, results[len(operator.outputs) :], strict=True))
    return results[: len(operator.outputs)]


@_step("WHILE")
def _while(walk: Walk, operator: OperatorRecord, operands: list[Value]) -> Sequence[Value]:
    loop = _Loop(walk, operator, operands)
    if (most := loop.most_steps()) is None or most > control.MAX_SHORT_STEPS:
        with contextlib.suppress(Unsupported, NotFixed):
            return loop.rolled(most)
    for step in itertools.count(1):
        if isinstance(going := loop.goes_on(operands), Size):
            loop = _Loop(walk, operator, operands)
            return loop.rolled(loop.most_steps())
        if not going:
            break
        limits.check_unrolling("WHILE", step)
        operands = walk.call(operator.subgraphs[1], operands)
    return operands


class _Loop:
    """A WHILE that starts from the values `first`.

    TFLite passes everything through the body. Here a value that no step changes stays outside, so
    that a weight stays one, and a counter becomes a size, so that no step waits to read it back.
    """

    def __init__(self, walk: Walk, operator: OperatorRecord, first: list[Value]) -> None:
        self._walk, self._operator, self._first = walk, operator, first
        self._test, self._body = operator.subgraphs
        body = walk.model.subgraphs[self._body]
        self._counters: dict[int, tuple[Tensor, Extent, int]] = {}
        self._carried: list[int] = []
        for at, (x, old, new) in enumerate(zip(first, body.inputs, body.outputs, strict=True)):
            if old is new:
                continue
            self._carried.append(at)
            if isinstance(x, Tensor) and x.size == 1 and x.dtype in ("int32", "int64"):
                start, increment = shape_arithmetic.elements(x), _increment(body, at)
                if start is not None and increment is not None:
                    self._counters[at] = x, start.item(), increment

    def goes_on(self, values: Sequence[Value]) -> Extent:
        return _truth(self._walk, self._walk.call(self._test, values)[0])

    def most_steps(self) -> int | None:
        """A number of steps after which the counters alone make the condition false."""
        test = self._walk.model.subgraphs[self._test].operators
        # A step may change a shape or a variable too.
        if not self._counters or any(x.subgraphs or x.name in _NOT_OF_VALUES for x in test):
            return None
        enough = 1
        while not self._has_ended(enough):
            if (enough := enough * 4) > _MAX_COUNTED_STEPS:
                return None
        return bisect.bisect_left(range(enough), True, enough // 4, key=self._has_ended)

    def rolled(self, most: int | None) -> list[Value]:
        walk, records = self._walk, self._operator.outputs
        b, variables = walk.builder, walk.variables
        counted = {} if most is None else self._counters
        carried = [at for at in self._carried if at not in counted]
        changed = list(walk.assignments.within(self._operator.subgraphs, self._first))

        def gathered(values: Sequence[Value], count: Extent) -> list[Tensor]:
            tensors = [walk.codes(values[at], records[at]) for at in carried]
            counts = [Tensor.from_sizes(count, "int32")] * bool(counted)
            return [*tensors, *(variables[key] for key in changed), *counts]

        def spread(tensors: Sequence[Tensor], step: Extent) -> list[Value]:
            variables.update(zip(changed, tensors[len(carried) :], strict=False))
            own = dict(zip(carried, tensors, strict=False)) | (
                self._counts(step) if counted else {}
            )
            return [own.get(at, x) for at, x in enumerate(self._first)]

        def body(step: Extent, tensors: Sequence[Tensor]) -> tuple[Extent, Sequence[Tensor]]:
            values = walk.call(self._body, spread(tensors, step))
            return self.goes_on(values), gathered(values, step + 1)

        before = dict(variables)
        try:
            going = self.goes_on(self._first)
            results = control.loop(b, most, going, gathered(self._first, 0), body, stacks=False)
        except (Unsupported, NotFixed):
            variables.update(before)
            raise
        values = spread(results, 0)
        for at, (x, _, increment) in counted.items():
            values[at] = b.add(x, b.multiply(b.cast(results[-1], x.dtype), increment))
        return values

    def _counts(self, step: Extent) -> dict[int, Tensor]:
        b = self._walk.builder
        return {
            at: b.reshape(Tensor.from_sizes(start + increment * step, x.dtype), x.shape)
            for at, (x, start, increment) in self._counters.items()
        }

    def _has_ended(self, step: int) -> bool:
        """Translates the condition apart, with all else that changes unknown, and drops it."""
        walk, answers = self._walk, []
        b = walk.builder

        def fill() -> list[Tensor]:
            own: dict[int, Value] = {
                at: b.placeholder("carried", x.shape, x.dtype)
                for at in self._carried
                if isinstance(x := self._first[at], Tensor)
            }
            own |= self._counts(step)
            answers.append(self.goes_on([own.get(at, x) for at, x in enumerate(self._first)]))
            return []

        with contextlib.suppress(Unsupported, NotFixed, OverflowError):
            b.region(fill)
        return answers == [0]


def _increment(body: Subgraph, at: int) -> int | None:
    """The constant that the body adds to its operand number `at`, if that is all that it does."""
    for each in body.operators:
        if each.outputs == (body.outputs[at],) and not each.options.get("FusedActivationFunction"):
            others = [x for x in each.inputs if x is not body.inputs[at]]
            signs = {"ADD": 1} | ({"SUB": -1} if each.inputs[:1] == (body.inputs[at],) else {})
            if each.name in signs and len(each.inputs) == 2 and len(others) == 1:
                weight = others[0] and others[0].weight
                if weight and weight.shape in ((), body.inputs[at].shape):
                    return signs[each.name] * int(weight.read().item())
    return None
