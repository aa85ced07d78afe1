"""A model's variables: state on the device if a signature assigns them, and else constants."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm import relax

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.tensor import DEVICE_TYPES, Misfit, Tensor, Unsupported, compute_type
from flashmem_tvm.frontends.tflite_format.records import ModelRecord, OperatorRecord, TensorRecord


@dataclass(frozen=True)
class Handle:
    """The value of a resource tensor: the name of a variable that all subgraphs share."""

    container: bytes
    name: bytes

    @staticmethod
    def of(operator: OperatorRecord) -> "Handle":
        return Handle(*(operator.options.get(key) or b"" for key in ("Container", "SharedName")))

    def __str__(self) -> str:
        return repr(self.name.decode(errors="replace"))


# A variable tensor is its own key.
Key = Handle | TensorRecord
# For each variable, a tensor of its shape and type.
Layout = dict[Key, TensorRecord]


class Assignments:
    """Finds the variables that subgraphs may change, in themselves or in those that they call."""

    def __init__(self, model: ModelRecord) -> None:
        self._model = model
        self._found: dict[tuple[int, tuple[Handle | None, ...]], Layout] = {}
        calls = (each for graph in model.subgraphs for each in graph.operators)
        self.initialisers = tuple(
            dict.fromkeys(at for each in calls if each.name == "CALL_ONCE" for at in each.subgraphs)
        )

    def state(self, subgraphs: Iterable[int]) -> Layout:
        """What the entries for these subgraphs share. A variable is shaped like its first value."""
        first = self.within(self.initialisers)
        found = {key: first.get(key, like) for key, like in self.within(subgraphs).items()}
        # Another kind of variable fails only the signatures that assign it.
        return {
            key: like
            for key, like in found.items()
            if compute_type(like.dtype) in DEVICE_TYPES and 0 not in like.shape
        }

    def within(
        self, subgraphs: Iterable[int], given: Sequence[object] = (), depth: int = 0
    ) -> Layout:
        """`given` are the subgraphs' operands."""
        limits.check_nesting(depth)
        handles, found = tuple(x if isinstance(x, Handle) else None for x in given), Layout()
        for number in subgraphs:
            if (number, handles) not in self._found:
                self._found[number, handles] = self._search(number, handles, depth)
            found |= self._found[number, handles]
        return found

    def _search(self, number: int, given: Sequence[Handle | None], depth: int) -> Layout:
        graph, found = self._model.subgraphs[number], Layout()
        handles: dict[object, Handle | None] = dict(zip(graph.inputs, given, strict=False))
        for each in graph.operators:
            operands = [handles.get(x) for x in each.inputs]
            found |= {x: x for x in each.inputs if x and x.is_variable}
            match each.name, operands, each.inputs:
                case "VAR_HANDLE", _, _:
                    handles |= dict.fromkeys(each.outputs, Handle.of(each))
                case "ASSIGN_VARIABLE", [Handle() as handle, _], [_, TensorRecord() as value]:
                    found[handle] = value
                case "IF", _, _:
                    found |= self.within(each.subgraphs, operands[1:], depth + 1)
                case "WHILE" | "STABLEHLO_COMPOSITE", _, _:
                    found |= self.within(each.subgraphs, operands, depth + 1)
            if each.name == "WHILE":
                handles.update(zip(each.outputs, operands, strict=False))
        return found


class Variables(dict[Key, Tensor]):
    """The value of each variable, at the point that the translation has reached.

    A variable tensor holds real values, so that its zeros are the state's. Others hold what is
    assigned to them, as it is stored.
    """

    def __init__(self, builder: Builder, layout: Layout) -> None:
        self._builder = builder
        self._states: dict[Key, Tensor] = {}
        for key, like in layout.items():
            dtype = "float32" if key is like else compute_type(like.dtype)
            self._states[key] = builder.add_state(like.shape, dtype)
        self._has_begun = builder.add_state((1,), "int32") if layout else None
        self._is_initialised = self._is_running = False
        self.update(self._states)

    def assign(self, key: Key, value: Tensor) -> None:
        if (state := self._states.get(key)) is not None:
            if (value.rank, value.dtype) != (state.rank, state.dtype):
                raise Misfit(
                    f"a variable of {state.dtype} {state.shape} cannot take {value.dtype} "
                    f"{value.shape}"
                )
            value = self._builder.fit(value, dict(enumerate(state.shape)))
        elif self._is_running:
            raise Unsupported("a variable of its type, or with no elements, is not supported")
        self[key] = value

    def begin(self) -> None:
        """What was assigned so far holds only in the first run. The state itself starts as 0."""
        b, self._is_running = self._builder, True
        for key, state in self._states.items():
            value, self[key] = self[key], state
            if value is not state and not (value.is_constant and not value.array().any()):
                assert self._has_begun is not None
                has_begun = b.apply(relax.op.greater, b.reshape(self._has_begun, ()), 0)
                self[key] = b.apply(relax.op.where, has_begun, state, value)
                self._is_initialised = True

    def store(self) -> None:
        b = self._builder
        for key, state in self._states.items():
            b.update_state(state, self[key])
        if (flag := self._has_begun) is not None:
            b.update_state(flag, b.full((1,), 1, "int32") if self._is_initialised else flag)
