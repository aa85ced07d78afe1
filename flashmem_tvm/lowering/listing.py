"""From a listing to an entry point: a launch for each tile, and a place for each operand."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.choices import Chosen
from flashmem_tvm.ir.declared import Declared, VectorProduct
from flashmem_tvm.ir.encodings import Matrix, Stack
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.listing import Call, Listing, Port, Room, Rows, Vector
from flashmem_tvm.ir.sizes import Extent, Variable
from flashmem_tvm.lowering import choices
from flashmem_tvm.lowering.arena import ALIGNMENT_BYTES, Lifetime, check_addressable, place_tensors
from flashmem_tvm.lowering.convention import Place
from flashmem_tvm.lowering.row_pages import RowPages, Tile
from flashmem_tvm.lowering.terms import Terms
from flashmem_tvm.package import program
from flashmem_tvm.package.program import ArgumentKind, Origin
from flashmem_tvm.schedules.declared import Written

# The largest buffer that Android assures.
_ASSURED_BYTES = 128 << 20


@dataclass(frozen=True)
class Shared:
    """What all entries of a package agree on."""

    pages: RowPages
    state: Mapping[Room, Place]
    tables: Sequence[Matrix]
    write: Callable[[Declared, frozenset[str]], Written]
    number: Callable[[program.Kernel], int]


@dataclass(frozen=True)
class _Launch:
    written: Written
    operands: Mapping[str, Room | Rows | Tile]
    sizes: Mapping[str, Extent]
    chosen: Tile | None = None  # of the stack in its lanes

    @property
    def page_set(self) -> int | None:
        return None if self.chosen is None else self.chosen.page

    def rooms(self, is_written: bool | None = None) -> Iterator[Room]:
        for memory in self.written.memories:
            operand = self.operands.get(memory.name)
            if isinstance(operand, Room | Rows) and is_written in (None, memory.is_written):
                yield operand.room if isinstance(operand, Rows) else operand


def place_state(rooms: Sequence[Room]) -> tuple[dict[Room, Place], tuple[int, ...]]:
    """Each room's place, and the size of each buffer."""
    places, parts = {}, [0]
    remedy = "compile with a smaller max_length, or a narrower cache"
    for room in rooms:
        check_addressable(room.size_bytes, "one layer's cache needs", remedy)
        if parts[-1] and parts[-1] + room.size_bytes > _ASSURED_BYTES:
            parts.append(0)
        places[room] = Place(ArgumentKind.STATE, parts[-1], len(parts) - 1)
        parts[-1] += round_up(room.size_bytes, ALIGNMENT_BYTES)
    return places, tuple(parts)


def place_listing(listing: Listing, shared: Shared) -> program.Entry:
    launches = _needed([x for call in listing.calls for x in _launches(call, shared)], listing)
    offsets, arena_bytes = _place_rooms(listing, launches)
    check_addressable(arena_bytes, "the activations need", "compile with a smaller chunk")
    visits, terms = _visits(launches), Terms()
    visit_of = {visit.page: number for number, visit in enumerate(visits)}

    def place(operand: Room | Rows | Tile) -> Place:
        if isinstance(operand, Tile):
            return Place(ArgumentKind.PAGE, operand.offset_bytes, visit_of[operand.page])
        if isinstance(operand, Rows):
            whole = place(operand.room)
            return replace(whole, offset_bytes=whole.offset_bytes + 4 * operand.offset)
        return shared.state.get(operand) or Place(ArgumentKind.ARENA, offsets[operand])

    def tensor(port: Port) -> program.Tensor:
        length = sizes.of(port.length) if isinstance(port.length, Variable) else port.length
        live = () if isinstance(length, int) else (terms.term(length),)
        offset = 0 if port.room is None else offsets[port.room]
        shape = (sizes.bound(length),)
        return program.Tensor(port.name, port.dtype, shape, offset, live, port.room is None)

    def launch(each: _Launch) -> program.Launch:
        places = {name: place(operand) for name, operand in each.operands.items()}
        number = shared.number(each.written.code)
        return choices.chosen_launch_of(
            each.written, number, places, each.sizes, each.chosen, terms
        )

    for number, port in enumerate(listing.inputs):
        if isinstance(port.length, Variable):
            terms.declare(port.length, Origin.SHAPE, number)
        if port.value is not None:
            terms.declare(port.value, Origin.VALUE, number)
    lookups = tuple(
        program.Lookup(shared.tables.index(x.matrix), listing.inputs.index(x.ids), offsets[x.room])
        for x in listing.lookups
        if x.room in offsets
    )
    steps: list[program.Step] = [
        program.Require(terms.term(size), message) for size, message in listing.requirements
    ]
    steps += [*map(program.LookUp, range(len(lookups))), *_steps(launches, offsets, terms)]
    inputs, outputs = (tuple(map(tensor, each)) for each in (listing.inputs, listing.outputs))
    placed = tuple(map(launch, launches))
    return program.Entry(
        listing.name,
        arena_bytes,
        inputs,
        outputs,
        lookups,
        (),
        visits,
        placed,
        terms.variables,
        terms.terms,
        tuple(steps),
    )


def _launches(call: Call, shared: Shared) -> Iterator[_Launch]:
    matrix, tiles = call.operands.get("matrix"), shared.pages.tiles
    cuts = tiles[matrix] if isinstance(matrix, Matrix | Stack) else []
    kernel = choices.for_rows(call.kernel, cuts[0].rows) if cuts else call.kernel
    written = shared.write(kernel, _bound_together(call))
    taken = {memory.name for memory in written.memories}
    operands = {
        name: tiles[x][0] if isinstance(x, Matrix | Stack | Vector) else x
        for name, x in call.operands.items()
        if name in taken
    }
    if not cuts:
        yield _Launch(written, operands, call.sizes)
    for tile in cuts:
        own = {**call.sizes, "first": tile.first, "rows": tile.rows}
        if isinstance(kernel, Chosen):
            yield _Launch(written, operands, own, tile)
        else:
            yield _Launch(written, operands | {"matrix": tile}, own)


def _steps(
    launches: Sequence[_Launch], offsets: Mapping[Room, int], terms: Terms
) -> Iterator[program.Step]:
    for page_set, group in itertools.groupby(launches, lambda launch: launch.page_set):
        run, count = list(group), 0
        if page_set is not None:
            kernel = run[0].written.recipe.kernel
            step = choices.choose_step(kernel, run[0].sizes, page_set, len(run), terms)
            is_single = isinstance(kernel.kernel, VectorProduct)
            yield replace(step, whole_members=sizes.bound(run[0].sizes["pairs"]) * is_single)
            continue
        for launch in run:
            count += 1
            if isinstance(tally := launch.operands.get("tally"), Room):
                members = launch.written.recipe.kernel.members
                yield program.Launches(count)
                first = choices.first_variable(terms, members)
                yield program.ReadBack(offsets[tally], first, members)
                count = 0
        if count:
            yield program.Launches(count)


def _reaches(launches: Sequence[_Launch]) -> Iterator[tuple[_Launch, int, int]]:
    """Each launch, and the first and last that its operands must stay for.

    A choice repeats its launches, so theirs stay from the launch before it to the one after.
    """
    for page_set, group in itertools.groupby(enumerate(launches), lambda each: each[1].page_set):
        run = list(group)
        for at, launch in run:
            yield (launch, at, at) if page_set is None else (launch, run[0][0] - 1, run[-1][0] + 1)


def _bound_together(call: Call) -> frozenset[str]:
    """One token's kernels wait for the host, whose driver spends time on every binding.

    For many tokens it matters more that the compiler knows the operands to be apart.
    """
    if call.sizes.get("tokens", 1) != 1:
        return frozenset()
    rooms = {name: x.room if isinstance(x, Rows) else x for name, x in call.operands.items()}
    return frozenset(name for name, x in rooms.items() if isinstance(x, Room) and not x.is_kept)


def _needed(launches: Sequence[_Launch], listing: Listing) -> list[_Launch]:
    """Those that an output or the state depends on."""
    read, kept = {port.room for port in listing.outputs}, []
    for launch in reversed(launches):
        if any(room.is_kept or room in read for room in launch.rooms(is_written=True)):
            kept.append(launch)
            read.update(launch.rooms())
    return kept[::-1]


def _place_rooms(listing: Listing, launches: Sequence[_Launch]) -> tuple[dict[Room, int], int]:
    spans: dict[Room, tuple[int, int]] = {}

    def use(room: Room | None, at: int) -> None:
        if room is not None and not room.is_kept:
            first, last = spans.get(room, (at, at))
            spans[room] = min(first, at), max(last, at)

    tally = None
    for launch, first, last in _reaches(launches):
        for room in launch.rooms():
            use(room, first)
            use(room, last)
        if isinstance(own := launch.operands.get("tally"), Room):
            tally = own
        if launch.chosen is not None:  # A run may put the read-back off until here.
            use(tally, last)
    for port in listing.inputs:
        use(port.room, -1)
    for lookup in listing.lookups:
        if lookup.room in spans:
            use(lookup.room, -1)
    for port in listing.outputs:
        use(port.room, len(launches))
    offsets, total = place_tensors([Lifetime(x.size_bytes, *span) for x, span in spans.items()])
    return dict(zip(spans, offsets, strict=True)), total


def _visits(launches: Sequence[_Launch]) -> tuple[program.Visit, ...]:
    spans: dict[int, tuple[int, int]] = {}
    for launch, first, last in _reaches(launches):
        for operand in launch.operands.values():
            if isinstance(operand, Tile):
                spans[operand.page] = spans.get(operand.page, (first,))[0], last
    return tuple(program.Visit(page, *span) for page, span in spans.items())
