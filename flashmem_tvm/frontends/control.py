"""Branches and loops that a run decides, for any front end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from flashmem_tvm.frontends import shape_arithmetic
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.refusals import RefusedRegion, RunTimeOperand
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported, require_device_type
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.graph import (
    FORK,
    READ_BACK,
    Branch,
    Carried,
    First,
    Graph,
    Loop,
    ReadBack,
    Region,
    Requirement,
)
from flashmem_tvm.ir.sizes import Extent, Size, Variable

MAX_STEPS = (1 << 31) - 2
# A loop of no more known steps is unrolled, so that they fuse.
MAX_SHORT_STEPS = 16
# How often a body is traced again to find which of its sizes change, and how far.
_MAX_TRACES = 6
_Place = tuple[int, int]  # a carried tensor, and one of its axes

# Takes the step's number and the carried tensors. Returns whether to go on, then the carried
# tensors, then those to stack.
Body = Callable[[Extent, Sequence[Tensor]], tuple[Extent, Sequence[Tensor]]]


def value_as_size(b: Builder, x: Tensor) -> Extent:
    """The one element of an integer or bool tensor. Beyond 32 bits, it may stop at their ends."""
    if x.size != 1:
        x = b.reshape(x, ())
    if (known := shape_arithmetic.elements(x)) is not None:
        return known.item()
    dtype = x.dtype
    if x.var not in set(b.inputs.values()) or dtype == "uint64":
        limit = np.iinfo("int32")
        x = x if dtype == "bool" else b.clip(b.cast(x, "int64"), limit.min, limit.max)
        x = b.cast(x, "int32")
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    variable = b.new_variable("value", int(low), int(high))
    b.emit_control(READ_BACK, ReadBack(variable), [x])
    return sizes.of(variable)


@dataclass(frozen=True)
class _Traced:
    """A region, and what it returned. `results` is None if it cannot fit its shapes."""

    graph: Graph
    inputs: list[Tensor]
    results: Sequence[Tensor] | None

    def region(self, operands: list[Tensor], kept: Sequence[int]) -> Region:
        """Adds its inputs to `operands`. `kept` are the results that the control returns."""
        numbers = {x.var: number for number, x in enumerate(operands)}
        operands += [x for x in self.inputs if x.var not in numbers]
        numbers = {x.var: number for number, x in enumerate(operands)}
        filled = [at for at, x in enumerate(self.results or ()) if x.size != 0]
        outputs = tuple(filled.index(at) if at in filled else None for at in kept)
        volumes = tuple(x.size for x in self.results or () if x.size != 0)
        return Region(self.graph, tuple(numbers[x.var] for x in self.inputs), outputs, volumes)


def _trace(b: Builder, fill: Callable[[], Sequence[Tensor]]) -> _Traced:
    results: list[Tensor] = []

    def filled() -> list[Tensor]:
        results.extend(fill())
        return [x for x in results if x.size != 0]

    return _Traced(*b.region(filled), results)


def _trace_branch(b: Builder, fill: Callable[[], Sequence[Tensor]]) -> _Traced | RefusedRegion:
    try:
        return _trace(b, fill)
    except RefusedRegion as refusal:
        if not refusal.is_misfit:
            raise
        return refusal


def _failing(b: Builder, refusal: RefusedRegion) -> _Traced:
    message = (
        f"the inputs take a branch of {b.place} that does not fit the shapes that the package was "
        f"compiled for ({refusal}); compile it for shapes that suit that branch"
    )
    graph = replace(b.region(list)[0], requirements=(Requirement(0, message),))
    return _Traced(graph, [], None)


def branch(
    b: Builder,
    condition: Extent,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
    decided_by: Sequence[str] = (),
) -> list[Tensor]:
    """A branch that cannot fit its shapes fails the runs that take it.

    `decided_by` are the model's inputs on which the condition depends.
    """
    tried = [_trace_branch(b, fill) for fill in (then, otherwise)]
    if isinstance(tried[0], RefusedRegion) and isinstance(tried[1], RefusedRegion):
        raise tried[0]
    sides = [each if isinstance(each, _Traced) else _failing(b, each) for each in tried]
    yes, no = (sides[at].results or sides[1 - at].results or () for at in (0, 1))
    pairs = list(zip(yes, no, strict=True))
    if any((x.rank, x.dtype) != (y.rank, y.dtype) for x, y in pairs):
        raise RunTimeOperand(
            "its branches give results of different types or numbers of axes, so its condition "
            "must be a constant; fix it with --value or with a shape that is no range",
            decided_by,
        )
    results = [_merged(condition, *pair) for pair in pairs]
    kept = [at for at, x in enumerate(results) if x.size != 0 and not _is_known(x)]
    operands: list[Tensor] = []
    first, second = (side.region(operands, kept) for side in sides)
    types = [(results[at].shape, results[at].dtype) for at in kept]
    made = b.emit_control(FORK, Branch(condition, (first, second)), operands, types)
    return [dict(zip(kept, made, strict=True)).get(at, x) for at, x in enumerate(results)]


def _is_known(x: Tensor) -> bool:
    return x.sizes is not None or x.is_constant


def _merged(condition: Extent, yes: Tensor, no: Tensor) -> Tensor:
    """The result itself where it is shape arithmetic, and else only its shape and type."""
    if yes.shape == no.shape and yes.dtype != "float32":
        known = shape_arithmetic.evaluate(relax.op.where, Tensor.from_sizes(condition), yes, no)
        if known is not None:
            return known
    pairs = zip(yes.shape, no.shape, strict=True)
    return Tensor(tuple(sizes.choose(condition, *pair) for pair in pairs), yes.dtype)


def loop(
    b: Builder,
    count: Extent | None,
    going: Extent,
    first: Sequence[Tensor],
    body: Body,
    stacks: bool,
    counted_by: Sequence[str] = (),
) -> list[Tensor]:
    """At most `count` steps, while `going` and then what `body` returns are not 0.

    Returns the carried tensors, then the stacked ones, of which `stacks` says if there are any.
    `counted_by` are the model's inputs that decide the number of steps.
    """
    count = MAX_STEPS + 1 if count is None else sizes.minimum(count, MAX_STEPS + 1)
    count = sizes.maximum(count, 0)
    most = max(min(sizes.bound(count), MAX_STEPS), 1)
    if stacks and most == MAX_STEPS:
        most = _max_extent(b, "number of steps", counted_by)
    older = len(b.variables)
    step = b.new_variable("step", 0, most - 1)
    limits: dict[_Place, int] = {}
    for _ in range(_MAX_TRACES):
        changing = {place: b.new_variable("size", 0, high) for place, high in limits.items()}
        carried = [_carried(b, x, number, changing) for number, x in enumerate(first)]
        traced, goes_on = _trace_body(b, body, sizes.of(step) if most > 1 else 0, carried)
        following = traced.results or ()
        wider = _limits(b, first, following, changing, most, counted_by)
        if wider == limits:
            break
        limits = wider
    else:
        raise Unsupported("the shapes that it carries from step to step never settle")
    stacked = following[len(first) :]
    used = {variable for x in stacked for size in x.shape for variable in sizes.variables_of(size)}
    if used.intersection(b.variables[older:]):
        raise Unsupported("the values that it stacks change their shape from step to step")

    done, flag = b.new_variable("steps", 0, most), b.new_variable("going", 0, 1)
    steps = count if going == goes_on == 1 and sizes.bound(count) <= most else sizes.of(done)
    results = [*carried, *(Tensor((steps, *x.shape), x.dtype) for x in stacked)]
    kept = [at for at, x in enumerate(results) if x.size != 0]
    held = [at for at in kept if at < len(first)]
    started = [at for at in held if first[at].size != 0]
    operands = [*(carried[at] for at in held), *(first[at] for at in started)]
    changes = (
        Carried(variable, first[at].shape[axis], following[at].shape[axis])
        for (at, axis), variable in changing.items()
    )
    control = Loop(
        sizes.minimum(sizes.less(sizes.of(done), count), sizes.of(flag)),
        done,
        step,
        f"{b.place} takes more steps, or grows a tensor further, than the package has room for; "
        "compile the model with a larger --max-extent",
        (Carried(flag, going, goes_on), *changes),
        tuple(First(started.index(at), first[at].size) if at in started else None for at in held),
        traced.region(operands, kept),
    )
    types = [(results[at].shape, results[at].dtype) for at in kept]
    made = dict(zip(kept, b.emit_control(FORK, control, operands[len(held) :], types), strict=True))
    return [made.get(at) or Tensor.empty(x.shape, x.dtype) for at, x in enumerate(results)]


def recurrence(
    b: Builder,
    count: Extent,
    state: Sequence[Tensor],
    advance: Callable[[Extent, Sequence[Tensor]], Sequence[Tensor]],
    backward: bool,
) -> Sequence[Tensor]:
    """The last state, and then what each of `count` times shows, stacked in order of time.

    `advance` takes a time and the state. It returns the next state, and then the tensor to show,
    which is like the state's first.
    """

    def body(step: Extent, carried: Sequence[Tensor]) -> tuple[Extent, Sequence[Tensor]]:
        return 1, advance(count - 1 - step if backward else step, carried)

    if isinstance(count, Size) or count > MAX_SHORT_STEPS:
        *state, history = loop(b, count, 1, state, body, stacks=True)
        return [*state, b.slice(history, {0: Span.backwards(count)}) if backward else history]
    if count == 0:
        return [*state, Tensor.empty((0, *state[0].shape), "float32")]
    shown = []
    for step in range(count):
        *state, last = body(step, state)[1]
        shown.append(last)
    return [*state, b.stack(shown[::-1] if backward else shown, 0)]


def _carried(b: Builder, first: Tensor, number: int, changing: dict[_Place, Variable]) -> Tensor:
    shape = tuple(
        sizes.of(changing[number, axis]) if (number, axis) in changing else size
        for axis, size in enumerate(first.shape)
    )
    require_device_type(first.dtype)
    return b.placeholder("carried", shape, first.dtype) if 0 not in shape else first


def _trace_body(
    b: Builder, body: Body, step: Extent, carried: Sequence[Tensor]
) -> tuple[_Traced, Extent]:
    goes_on: Extent = 1

    def fill() -> Sequence[Tensor]:
        nonlocal goes_on
        b.loop_steps.append(step)
        try:
            goes_on, results = body(step, carried)
        finally:
            b.loop_steps.pop()
        return results

    return _trace(b, fill), goes_on


def _limits(
    b: Builder,
    first: Sequence[Tensor],
    following: Sequence[Tensor],
    changing: dict[_Place, Variable],
    most_steps: int,
    counted_by: Sequence[str],
) -> dict[_Place, int]:
    """A bound for each carried size that a step changes."""
    limits = {}
    for number, (before, after) in enumerate(zip(first, following, strict=False)):
        if (before.rank, before.dtype) != (after.rank, after.dtype):
            raise Unsupported("a step changes the type or the number of axes of what it carries")
        for axis, (start, size) in enumerate(zip(before.shape, after.shape, strict=True)):
            place, variable = (number, axis), changing.get((number, axis))
            if variable is None:
                if size != start:
                    limits[place] = max(sizes.bound(start), sizes.bound(size), 1)
                continue
            growth = size - sizes.of(variable)
            is_steady = not set(changing.values()).intersection(sizes.variables_of(growth))
            if sizes.bound(size) <= variable.high:
                limits[place] = variable.high
            elif is_steady and most_steps < MAX_STEPS:
                limits[place] = sizes.bound(start) + sizes.bound(growth) * most_steps
            else:
                most = _max_extent(b, "size of a growing tensor", counted_by)
                limits[place] = max(most, sizes.bound(start))
    return limits


def _max_extent(b: Builder, what: str, inputs: Sequence[str]) -> int:
    if b.max_extent is None:
        raise RunTimeOperand(
            f"its {what} has no bound; give one with --max-extent (in Python, max_extent=)", inputs
        )
    return b.max_extent
