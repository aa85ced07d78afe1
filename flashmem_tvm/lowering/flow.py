"""A graph and its regions, after the passes, as one list of launches and one of steps."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir

from flashmem_tvm.ir import graph as controls
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.calls import control_operands, is_control, packed_name
from flashmem_tvm.ir.choices import Tally, tally_bytes
from flashmem_tvm.ir.declared import Declared
from flashmem_tvm.ir.graph import CHOOSE, GUARDS, Graph, Region, Requirement
from flashmem_tvm.ir.sizes import Extent, Shape, Variable
from flashmem_tvm.lowering import choices
from flashmem_tvm.lowering.row_pages import RowPages, Tile
from flashmem_tvm.lowering.terms import Terms
from flashmem_tvm.package import program
from flashmem_tvm.package.program import Origin, Step
from flashmem_tvm.passes.annotate_launches import FREE_PAGE, FREE_TENSOR, NEED_PAGE
from flashmem_tvm.passes.body import Body, KernelCall, Weights
from flashmem_tvm.passes.choose_members import Choice
from flashmem_tvm.passes.copies import copy_kernel
from flashmem_tvm.passes.pack_pages import PageLayout, read_pages
from flashmem_tvm.passes.read_rows import READ_ROWS


@dataclass(eq=False)
class Storage:
    """Room for a tensor, in the arena or the state, from launch `first` to launch `last`."""

    elements: int
    dtype: str
    first: int
    last: int

    @property
    def size_bytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class InPage:
    visit: int
    offset_bytes: int


@dataclass(frozen=True)
class Call:
    """A launch, with where its inputs lie and then its output. `layer` is in the model's graph."""

    kernel: KernelCall
    operands: tuple[Storage | InPage, ...]
    layer: int | None = None


@dataclass(frozen=True)
class DeclaredCall:
    """A launch of a declared kernel. Each operand lies in a storage, after so many bytes."""

    kernel: Declared
    operands: Mapping[str, tuple[Storage, int]]
    sizes: Mapping[str, Extent]
    chosen: Tile | None = None  # of the stack in its lanes


@dataclass(frozen=True)
class Lookup:
    table: str
    input: int
    rows: Storage


@dataclass(frozen=True)
class ReadBack:
    """The step, before its tensor has an offset."""

    source: Storage
    variable: int
    count: int = 1


class Flow:
    """Everything of an entry that does not depend on schedules or offsets.

    `inputs` has the live shapes of the named inputs. Tensors pass into and out of a region by
    copies, so that no pass needs to know where a region is used.
    """

    def __init__(
        self, graph: Graph, weights: Weights, inputs: Sequence[Shape], stacks: RowPages
    ) -> None:
        self._weights, self.terms, self.stacks = weights, Terms(), stacks
        # The choices whose counts the run has at this point, and their tally.
        self._tallied: tuple[Storage, Storage] | None = None
        self.storages: list[Storage] = []
        self.calls: list[Call | DeclaredCall] = []
        self.steps: list[Step | ReadBack] = []
        self.visits: list[list[int]] = []
        self.pages: list[PageLayout] = []
        self.lookups: list[Lookup] = []
        self._copies = functools.cache(_copy_call)
        self._launched = 0  # how many of the calls the steps cover
        self._known: set[Variable] = set()
        for number, shape in enumerate(inputs):
            for axis, size in enumerate(shape):
                if isinstance(variable := sizes.as_atom(size), Variable):
                    self.terms.declare(variable, Origin.SHAPE, number, axis)
                    self._known.add(variable)
        body = Body(graph.module, weights)
        given = [self._storage(each.ty, -1) for each in body.inputs]
        self.inputs, self.states = given[: len(inputs)], given[len(inputs) :]
        self.storages = list(self.inputs)
        results = self._graph(graph, given)
        self._flush()
        for each in results:
            each.last = len(self.calls)
        self.guards = _guards(graph, results)
        self.outputs = results[: len(graph.output_names)]

    def _storage(self, kind: ir.Type, first: int) -> Storage:
        (elements,) = map(int, kind.shape.values)
        self.storages.append(Storage(elements, str(kind.dtype), first, first))
        return self.storages[-1]

    def _use(self, *storages: Storage) -> None:
        """They are needed up to now."""
        for each in storages:
            each.last = max(each.last, len(self.calls) - 1)

    def _flush(self) -> None:
        if self._launched < len(self.calls):
            self.steps.append(program.Launches(len(self.calls) - self._launched))
            self._launched = len(self.calls)

    def _step(self, step: Step | ReadBack) -> int:
        self._flush()
        self.steps.append(step)
        return len(self.steps) - 1

    def _here(self) -> int:
        """The number of the next step, as a jump's target."""
        self._flush()
        return len(self.steps)

    def _require(self, pending: Sequence[Requirement]) -> list[Requirement]:
        """Checks each as soon as its variables have values. Returns the others."""
        later = [e for e in pending if not self._known.issuperset(sizes.variables_of(e.condition))]
        for each in pending:
            if each not in later:
                self._step(program.Require(self.terms.term(each.condition), each.message))
        return later

    def _graph(self, graph: Graph, inputs: Sequence[Storage]) -> list[Storage]:
        body = Body(graph.module, self._weights)
        tensors = dict(zip(body.inputs, inputs, strict=True))
        tuples: dict[ir.Var, list[Storage]] = {}
        pages, first_page = read_pages(graph.module), len(self.pages)
        self.pages += pages
        page_of = {name: number for number, page in enumerate(pages) for name in page.offsets}
        visiting: dict[int, int] = {}

        def operand(tensor: ir.Expr) -> Storage | InPage:
            if tensor in tensors:
                return tensors[tensor]
            page = page_of[tensor.name]
            return InPage(visiting[page], pages[page].offsets[tensor.name])

        pending, self._tallied = self._require(graph.requirements), None
        for variable, value in body:
            function = packed_name(value)
            if (call := body.kernel_call(value)) is not None:
                # A later tile writes into the tensor that the first one made.
                is_first = call.previous is None
                tensors[variable] = (
                    self._storage(variable.ty, len(self.calls))
                    if is_first
                    else tensors[call.previous]
                )
                operands = tuple(map(operand, (*call.inputs, variable)))
                self.calls.append(Call(call, operands, body.layer(variable)))
            elif isinstance(value, ir.TupleGetItem):
                tensors[variable] = tuples[value.tuple_value][value.index]
            elif function == CHOOSE:
                choice = self._weights[value.args[1].name]
                assert isinstance(choice, Choice)
                given = [tensors[each] for each in control_operands(value)]
                tuples[variable] = [self._choose(choice, given, value.ty.fields[0])]
            elif is_control(value):
                given = [tensors[each] for each in control_operands(value)]
                control = graph.controls[int(value.args[1])]
                tuples[variable] = self._control(control, given, value.ty.fields)
                pending = self._require(pending)
            elif function == READ_ROWS:
                rows = tensors[variable] = self._storage(variable.ty, len(self.calls) - 1)
                indices = self.inputs.index(tensors[value.args[2]])
                self._step(program.LookUp(len(self.lookups)))
                self.lookups.append(Lookup(value.args[1].name, indices, rows))
            elif function == NEED_PAGE:
                visiting[int(value.args[1])] = len(self.visits)
                self.visits.append([first_page + int(value.args[1]), len(self.calls)])
            elif function == FREE_PAGE:
                self.visits[visiting.pop(int(value.args[1]))].append(len(self.calls) - 1)
            elif function == FREE_TENSOR:
                self._use(tensors[value.args[1]])
        assert not pending
        self._tallied = None
        return [tensors[each] for each in body.outputs()]

    def _control(
        self, control: controls.Control, operands: list[Storage], kinds: Sequence[ir.Type]
    ) -> list[Storage]:
        results = [self._storage(kind, len(self.calls)) for kind in kinds]
        if isinstance(control, controls.ReadBack):
            self._read_back(control.variable, operands[0], control.message)
        elif isinstance(control, controls.Write):
            self._copy(operands[1], operands[0], control.count, control.start)
        elif isinstance(control, controls.Launch):
            self._launch(control, [*operands, *results])
        elif isinstance(control, controls.Branch):
            self._branch(control, operands, results)
        else:
            self._loop(control, operands, results)
        self._use(*operands, *results)
        return results

    def _launch(self, launch: controls.Launch, storages: Sequence[Storage]) -> None:
        operands = {
            name: (storages[at], offset * np.dtype(storages[at].dtype).itemsize)
            for name, (at, offset) in launch.operands.items()
        }
        self.calls.append(DeclaredCall(launch.kernel, operands, launch.sizes))

    def _choose(self, choice: Choice, given: Sequence[Storage], kind: ir.Type) -> Storage:
        tally, y = self._tally(given[0], choice), self._storage(kind, len(self.calls))
        named = dict(zip(("choices", "x"), given, strict=False)) | {"tally": tally, "y": y}
        operands = {name: (storage, 0) for name, storage in named.items()}
        tiles = self.stacks.add(choice.stack)
        kernel = choices.for_rows(choice.kernel, tiles[0].rows)
        for tile in tiles:
            self._step(choices.choose_step(choice.kernel, choice.sizes, tile.page, 1, self.terms))
            own = {**choice.sizes, "first": tile.first, "rows": tile.rows}
            self.calls.append(DeclaredCall(kernel, operands, own, tile))
            self._launched += 1
        self._use(*named.values())
        return y

    def _tally(self, chosen: Storage, choice: Choice) -> Storage:
        if self._tallied is None or self._tallied[0] is not chosen:
            members = choice.kernel.members
            tally = Storage(tally_bytes(members, chosen.elements), "uint8", len(self.calls), 0)
            self.storages.append(tally)
            operands = {"choices": (chosen, 0), "tally": (tally, 0)}
            self.calls.append(DeclaredCall(Tally(members), operands, choice.sizes))
            self._step(ReadBack(tally, choices.first_variable(self.terms, members), members))
            self._tallied = chosen, tally
        return self._tallied[1]

    def _read_back(self, variable: Variable, source: Storage, message: str) -> None:
        self._known.add(variable)
        if source in self.inputs:
            self.terms.declare(variable, Origin.VALUE, self.inputs.index(source), message=message)
            return
        if source in self.states:  # Only the arena can be read back.
            source = self._spare_copy(source, 1)
        self._step(ReadBack(source, self.terms.declare(variable, message=message)))
        self._use(source)

    def _spare_copy(self, source: Storage, count: Extent) -> Storage:
        self.storages.append(spare := Storage(source.elements, source.dtype, len(self.calls), 0))
        self._copy(source, spare, count)
        return spare

    def _region(self, region: Region, operands: Sequence[Storage]) -> list[Storage]:
        """Returns the outputs. Its guards are checked here, so only in runs that get here."""
        outputs = self._graph(region.graph, [operands[at] for at in region.operands])
        for flag, message in _guards(region.graph, outputs):
            self._read_back(Variable(f"guard {len(self.steps)}", 0, 0), flag, message)
        return outputs

    def _copy(self, source: Storage, target: Storage, count: Extent, start: Extent = 0) -> None:
        call = self._copies(source.elements, target.elements, source.dtype, count, start)
        self.calls.append(Call(call, (source, target)))
        self._use(source, target)

    def _branch(
        self, branch: controls.Branch, operands: list[Storage], results: list[Storage]
    ) -> None:
        jumps = []
        for condition, region in zip((branch.condition, 0), branch.regions, strict=True):
            jumps.append((self._step(program.Jump(0, 0)), self.terms.term(condition)))
            outputs = self._region(region, operands)
            for result, at in zip(results, region.results, strict=True):
                if at is not None:
                    self._copy(outputs[at], result, region.volumes[at])
        for (step, term), target in zip(jumps, (jumps[1][0] + 1, self._here()), strict=True):
            self.steps[step] = program.Jump(term, target)

    def _assign(self, variable: Variable, value: Extent, message: str = "") -> None:
        self._known.add(variable)
        number = self.terms.declare(variable, message=message)
        self._step(program.Assign(number, self.terms.term(value)))

    def _loop(self, loop: controls.Loop, operands: list[Storage], results: list[Storage]) -> None:
        carried, body, done = results[: len(loop.first)], loop.body, sizes.of(loop.done)
        for each in loop.sizes:
            self._assign(each.variable, each.first, loop.too_long)
        for result, first in zip(carried, loop.first, strict=True):
            if first is not None:
                self._copy(operands[first.operand], result, first.volume)
        self._assign(loop.done, 0)
        top = self._step(program.Jump(0, 0))
        self._assign(loop.step, done, loop.too_long)
        outputs = self._region(body, [*carried, *operands])
        # What a step leaves must fit before it is copied, and must not change under the copies.
        following = [
            Variable(f"next {each.variable}", *each.variable.bounds()) for each in loop.sizes
        ]
        for variable, each in zip(following, loop.sizes, strict=True):
            self._assign(variable, each.following, loop.too_long)
        moves = [
            (outputs[at], result, body.volumes[at])
            for result, at in zip(results, body.results, strict=True)
            if at is not None and outputs[at] is not result
        ]
        for number, (source, result, count) in enumerate(moves):
            if result not in carried:
                self._copy(source, result, count, sizes.of(loop.step) * count)
            elif source in carried:
                moves[number] = self._spare_copy(source, count), result, count
        for source, result, count in moves:
            if result in carried:
                self._copy(source, result, count)
        for variable, each in zip(following, loop.sizes, strict=True):
            self._assign(each.variable, sizes.of(variable))
        self._assign(loop.done, done + 1)
        self._step(program.Jump(self.terms.term(0), top))
        self.steps[top] = program.Jump(self.terms.term(loop.condition), self._here())


def _guards(graph: Graph, outputs: Sequence[Storage]) -> list[tuple[Storage, str]]:
    """Each guard's flag and message."""
    messages = [str(each) for each in graph.module["main"].attrs[GUARDS]]
    return list(zip(outputs[len(outputs) - len(messages) :], messages, strict=True))


def _copy_call(source: int, target: int, dtype: str, count: Extent, start: Extent) -> KernelCall:
    kernel = copy_kernel(source, target, dtype, count, start)
    return KernelCall(ir.GlobalVar("copy"), kernel, (), (), None)
