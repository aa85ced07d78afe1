"""A legalised module as one graph of stages."""

import dataclasses
import math
from dataclasses import dataclass, field

from tvm import ir, relax, tirx

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.expr import Axis, cast, load, loads_in, map_loads, new_buffer, shape_of
from flashmem_tvm.ir.narrow import UnsupportedTir, compute_dtype
from flashmem_tvm.ir.stage import Stage, read_operator, rebound
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body, operator_of, packed_name, tensor_dtype, tensor_shape

# Kernels index with int32, and ragged edges reach a little past a tensor's end.
_MAX_ELEMENTS = 1 << 30


@dataclass(eq=False)
class Node:
    stage: Stage
    operator: str
    position: int
    loads: list[ir.TensorLoad]
    consumers: list["Node"] = field(default_factory=list)


@dataclass
class StageGraph:
    """Every buffer is written by a node, is a weight, or is a tensor that the runtime supplies."""

    nodes: dict[ir.Var, Node]
    weights: dict[ir.Var, Weight]
    supplied: dict[ir.Var, ir.Var]
    outputs: list[ir.Var]
    # The Relax variable that a node's buffer stands for, unless it is inside an operator.
    variables: dict[ir.Var, ir.Var] = field(default_factory=dict)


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
        self._operators: dict[ir.GlobalVar, list[Stage]] = {}
        for position, old in enumerate(list(body.inputs)):
            body.inputs[position] = relax.Var(old.name, _flat_type(old))
            self._graph.supplied[self._buffer(old)] = body.inputs[position]

    def read(self, variable: ir.Var, value: ir.Expr) -> None:
        if isinstance(value, ir.TupleGetItem):
            self._buffers[variable] = [self._buffers[value.tuple_value][value.index]]
        elif packed_name(value):
            function, table, indices = value.args
            supplied = self._graph.supplied[self._buffer(indices)]
            rows = relax.call_pure_packed(function, table, supplied, ty_args=_flat_type(variable))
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
        needed, live = set(graph.outputs), []
        for stage, operator in reversed(self._stages):
            if stage.output in needed:
                live.append((stage, operator, loads_in(stage.value)))
                needed.update(at.source for at in live[-1][2])
        for position, (stage, operator, loads) in enumerate(reversed(live)):
            node = graph.nodes[stage.output] = Node(stage, operator, position, loads)
            for source in dict.fromkeys(at.source for at in loads):
                if source in graph.nodes:
                    graph.nodes[source].consumers.append(node)
        return graph

    def _read_call(self, variable: ir.Var, call: ir.Call) -> None:
        name, arguments = call.args[0], call.args[1].fields
        function = self._body.module[name]
        if name not in self._operators:
            self._operators[name] = read_operator(function, {})
        if not all(isinstance(argument.ty, relax.TensorType) for argument in arguments):
            raise UnsupportedTir("one of its sizes is known only at run time")
        stages = self._operators[name]
        buffers = dict(zip(function.params, map(self._buffer, arguments), strict=False))
        if any(buffer.name == "unsupported" for buffer in buffers.values()):
            return self.skip(variable)
        for stage in stages:
            buffers[stage.output] = _checked_buffer(shape_of(stage.output), str(stage.output.dtype))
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
            buffer = _checked_buffer(tensor_shape(tensor), dtype)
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
        copy = new_buffer("t", shape_of(buffer), str(buffer.dtype))
        axes = tuple(Axis.new("i", size) for size in shape_of(buffer))
        index = tuple(axis.var for axis in axes)
        value = cast(load(buffer, index), compute_dtype(str(buffer.dtype)))
        self._add(Stage(copy, index, value, axes), "copy")
        return copy


def _checked_buffer(shape: tuple[int, ...], dtype: str) -> ir.Var:
    if not 0 < math.prod(shape) <= _MAX_ELEMENTS:
        raise Error(
            f"the model has a tensor of shape {shape}; a tensor must have between 1 and "
            f"{_MAX_ELEMENTS} elements, so use other input shapes"
        )
    return new_buffer("t", shape, dtype)


def _flat_type(tensor: ir.Expr) -> relax.TensorType:
    return relax.TensorType([math.prod(tensor_shape(tensor))], tensor_dtype(tensor))
