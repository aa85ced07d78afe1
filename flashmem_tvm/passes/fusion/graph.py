"""A legalised module as one graph of stages."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tvm import ir, relax, tirx

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.calls import (
    control_operands,
    is_control,
    live_shape,
    operator_of,
    packed_name,
    tensor_dtype,
)
from flashmem_tvm.ir.expr import Axis, cast, load, loads_in, map_loads, new_buffer, shape_of
from flashmem_tvm.ir.narrow import UnsupportedTir, compute_dtype
from flashmem_tvm.ir.size_vars import read_size
from flashmem_tvm.ir.sizes import Extent, NotFixed, Shape, bound, bound_shape, product
from flashmem_tvm.ir.stage import Stage, read_operator, rebound
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body
from flashmem_tvm.passes.fusion.contraction import Attention

# Kernels index with int32, and ragged edges reach a little past a tensor's end.
_MAX_ELEMENTS = 1 << 30


@dataclass(eq=False)
class Node:
    stage: Stage
    operator: str
    position: int
    loads: list[ir.TensorLoad]
    consumers: list["Node"] = field(default_factory=list)
    # If set, the node computes this in place of its stage's value, and `loads` are this one's.
    attention: Attention | None = None


def downstream(first: Node) -> Iterator[tuple[Node, bool]]:
    """Each node that depends on `first`, in order, and whether every path so far ends there."""
    waiting = set(first.consumers)
    while waiting:
        waiting.remove(node := min(waiting, key=lambda each: each.position))
        yield node, not waiting
        waiting.update(node.consumers)


@dataclass(frozen=True)
class ControlCall:
    """It follows the nodes whose position is below `position`."""

    call: ir.Call
    operands: list[ir.Var]
    results: list[ir.Var]
    position: int


@dataclass
class StageGraph:
    """Every buffer is written by a node, is a weight, or is a tensor that the runtime supplies.

    A buffer has the shape of its bounds, and `shapes` has the live one.
    """

    nodes: dict[ir.Var, Node]
    weights: dict[ir.Var, Weight]
    supplied: dict[ir.Var, ir.Var]
    outputs: list[ir.Var]
    # The Relax variable that a node's buffer stands for, unless it is inside an operator.
    variables: dict[ir.Var, ir.Var] = field(default_factory=dict)
    shapes: dict[ir.Var, Shape] = field(default_factory=dict)
    controls: list[ControlCall] = field(default_factory=list)
    # The outputs and the controls' operands, which are stored row-major in their own type.
    exposed: set[ir.Var] = field(default_factory=set)

    def link(self, nodes: Sequence[Node]) -> None:
        """Keeps those of `nodes` that an exposed buffer needs, and tells each its consumers."""
        needed, live = set(self.exposed), []
        for node in reversed(nodes):
            if node.stage.output in needed:
                live.append(node)
                needed.update(at.source for at in node.loads)
        self.nodes = {}
        for node in reversed(live):
            self.nodes[node.stage.output], node.consumers = node, []
            for source in dict.fromkeys(at.source for at in node.loads):
                if source in self.nodes:
                    self.nodes[source].consumers.append(node)


def read_graph(body: Body) -> StageGraph:
    """Also makes the inputs of `body` flat, and emits the row reads, which need nothing else."""
    reader = _Reader(body)
    unsupported: dict[str, str] = {}
    for variable, value in body:
        try:
            reader.read(variable, value)
        except UnsupportedTir as error:
            unsupported[_operator_name(value)] = str(error)
            reader.skip(variable)
    if unsupported:
        reasons = "; ".join(f"{name}, because {reason}" for name, reason in unsupported.items())
        raise Error(
            f"these operators cannot run on the GPU: {reasons}. "
            "Replace them in the model, or cut the model before them"
        )
    return reader.finish()


def _operator_name(value: ir.Expr) -> str:
    if operator_of(value) == "call_tir":
        return str(value.args[0].name_hint).rstrip("0123456789")
    return operator_of(value) or "a call to another function"


class _Reader:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._graph = StageGraph({}, {}, {}, [])
        self._stages: list[tuple[Stage, str]] = []
        self._buffers: dict[ir.Expr, list[ir.Var]] = {}
        self._literals: dict[ir.Var, ir.Expr] = {}
        self._operators: dict[tuple[ir.GlobalVar, tuple[object, ...]], list[Stage]] = {}
        for position, old in enumerate(list(body.inputs)):
            body.inputs[position] = relax.Var(
                old.name, flat_type(live_shape(old), tensor_dtype(old))
            )
            if 0 not in live_shape(old):  # Otherwise it gives only its sizes.
                self._graph.supplied[self._buffer(old)] = body.inputs[position]

    def read(self, variable: ir.Var, value: ir.Expr) -> None:
        if isinstance(value, ir.TupleGetItem):
            self._buffers[variable] = [self._buffers[value.tuple_value][value.index]]
        elif is_control(value):
            operands = [self._on_device(self._buffer(each)) for each in control_operands(value)]
            kinds = (relax.Var("result", kind) for kind in value.ty.fields)
            results = self._buffers[variable] = list(map(self._buffer, kinds))
            self._graph.controls.append(ControlCall(value, operands, results, len(self._stages)))
        elif packed_name(value):
            function, table, indices = value.args
            supplied = self._graph.supplied[self._buffer(indices)]
            kind = flat_type(live_shape(variable), tensor_dtype(variable))
            rows = relax.call_pure_packed(function, table, supplied, ty_args=kind)
            self._graph.supplied[self._buffer(variable)] = self._body.emit(rows)
        elif operator_of(value) == "call_tir":
            self._read_call(variable, value)
        else:
            raise UnsupportedTir("it has no definition for these types and shapes")

    def skip(self, variable: ir.Var) -> None:
        """Stand in for an unsupported result, so that the rest of the model is checked too."""
        count = len(variable.ty.fields) if isinstance(variable.ty, ir.TupleType) else 1
        self._buffers[variable] = [new_buffer("unsupported", (), "float32")] * count

    def finish(self) -> StageGraph:
        graph = self._graph
        graph.outputs = [self._on_device(self._buffer(each)) for each in self._body.outputs()]
        graph.exposed = {*graph.outputs, *(x for each in graph.controls for x in each.operands)}
        stages = enumerate(self._stages)
        graph.link([Node(stage, name, at, loads_in(stage.value)) for at, (stage, name) in stages])
        return graph

    def _read_call(self, variable: ir.Var, call: ir.Call) -> None:
        name, arguments = call.args[0], call.args[1].fields
        function = self._body.module[name]
        known = _known_sizes(function, call)
        if (key := (name, tuple(known.values()))) not in self._operators:
            self._operators[key] = read_operator(function, known)
        stages = self._operators[key]
        buffers = {
            parameter: self._buffer(argument)
            for parameter, argument in zip(function.params, arguments, strict=False)
            if parameter not in known
        }
        if any(buffer.name == "unsupported" for buffer in buffers.values()):
            return self.skip(variable)
        for stage in stages:
            shape = tuple(axis.size for axis in stage.axes)
            buffers[stage.output] = self._new_buffer(shape, str(stage.output.dtype))
            self._add(rebound(stage, buffers), _operator_name(call))
        self._buffers[variable] = [buffers[each] for each in function.params[len(arguments) :]]
        if isinstance(variable.ty, relax.TensorType):
            self._graph.variables[self._buffers[variable][0]] = variable
        return None

    def _add(self, stage: Stage, operator: str) -> None:
        value = map_loads(stage.value, lambda at: self._literals.get(at.source, at))
        self._stages.append((dataclasses.replace(stage, value=value), operator))

    def _buffer(self, tensor: ir.Expr) -> ir.Var:
        if tensor not in self._buffers:
            dtype = tensor_dtype(tensor)
            buffer = self._new_buffer(live_shape(tensor), dtype)
            self._buffers[tensor] = [buffer]
            weight = self._body.weight(tensor)
            if weight is not None and math.prod(weight.shape) == 1:
                self._literals[buffer] = tirx.const(weight.read().item(), compute_dtype(dtype))
            elif weight is not None:
                self._graph.weights[buffer] = weight
        return self._buffers[tensor][0]

    def _on_device(self, buffer: ir.Var) -> ir.Var:
        """An output that is a weight has to be copied into the arena."""
        if buffer not in self._graph.weights and buffer not in self._literals:
            return buffer
        copy = self._new_buffer(shape_of(buffer), str(buffer.dtype))
        axes = tuple(Axis.new("i", size) for size in shape_of(buffer))
        index = tuple(axis.var for axis in axes)
        value = cast(load(buffer, index), compute_dtype(str(buffer.dtype)))
        self._add(Stage(copy, index, value, axes), "copy")
        return copy

    def _new_buffer(self, shape: Shape, dtype: str) -> ir.Var:
        if not 0 < bound(product(shape)) <= _MAX_ELEMENTS:
            raise Error(
                f"the model has a tensor of shape {shape}; a tensor must have between 1 and "
                f"{_MAX_ELEMENTS} elements, so use other input shapes"
            )
        buffer = new_buffer("t", bound_shape(shape), dtype)
        self._graph.shapes[buffer] = shape
        return buffer


def _known_sizes(function: tirx.PrimFunc, call: ir.Call) -> dict[ir.Var, Extent]:
    """What the variables in the shapes and among the parameters of `function` stand for."""
    kinds = call.ty.fields if isinstance(call.ty, ir.TupleType) else [call.ty]
    given = [*call.args[1].fields, *(relax.Var("result", kind) for kind in kinds)]
    known: dict[ir.Var, Extent] = {}
    for parameter, argument in zip(function.params, given, strict=True):
        if isinstance(argument.ty, relax.TensorType):
            pairs = zip(parameter.shape, live_shape(argument), strict=False)
            known |= {own: size for own, size in pairs if isinstance(own, ir.Var)}
            continue
        try:
            known[parameter] = read_size(argument)
        except NotFixed:
            raise UnsupportedTir("one of its sizes is known only at run time") from None
    return known


def flat_type(shape: Shape, dtype: str) -> relax.TensorType:
    return relax.TensorType([bound(product(shape))], dtype)
