"""From a flow to an entry point: offsets in the arena, and each launch's arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import ir

from flashmem_tvm.ir.bands import in_launch
from flashmem_tvm.ir.declared import Declared
from flashmem_tvm.ir.size_vars import read_size
from flashmem_tvm.ir.sizes import Extent, Shape, bound_shape, is_fixed
from flashmem_tvm.lowering.arena import Lifetime, check_addressable, place_tensors
from flashmem_tvm.lowering.choices import chosen_launch_of
from flashmem_tvm.lowering.convention import Place, launch_of
from flashmem_tvm.lowering.flow import Call, DeclaredCall, Flow, InPage, ReadBack, Storage
from flashmem_tvm.lowering.peak import peak_tensors
from flashmem_tvm.package import program
from flashmem_tvm.package.program import ArgumentKind
from flashmem_tvm.package.provenance import Layer, PeakTensor
from flashmem_tvm.passes.body import KernelCall
from flashmem_tvm.schedules import Scheduled
from flashmem_tvm.schedules.declared import Written

Named = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True)
class Signature:
    """The names and shapes of a model's inputs and outputs, which fusion has made flat.

    `layers` has the name of each of the model's own tensors that is stored, its shape and strides.
    """

    inputs: Named
    outputs: Named
    layers: dict[int, tuple[str, Sequence[Sequence[ir.Expr]]]]


@dataclass(frozen=True)
class PlacedEntry:
    """`tables` are parameter names. Entries that have state must agree on `state_shapes`."""

    entry: program.Entry
    tables: list[str]
    layers: tuple[Layer, ...]
    state_shapes: tuple[tuple[int, str], ...]
    state_offsets: tuple[int, ...]
    state_bytes: int
    peak: tuple[PeakTensor, ...]


def place_entry(
    flow: Flow,
    signature: Signature,
    kernel_for: Callable[[KernelCall], tuple[Scheduled, int]],
    written_for: Callable[[Declared], tuple[Written, int]],
) -> PlacedEntry:
    """The functions give a scheduled or a declared kernel, and its number in the package."""
    lifetimes = [Lifetime(each.size_bytes, each.first, each.last) for each in flow.storages]
    places, arena_bytes = place_tensors(lifetimes)
    state_places, state_bytes = place_tensors([Lifetime(t.size_bytes, 0, 0) for t in flow.states])
    largest_bytes = max(arena_bytes, state_bytes)
    check_addressable(largest_bytes, "the model's activations or state need", "use smaller shapes")
    offsets = dict(zip(flow.storages, places, strict=True))
    state_offsets = dict(zip(flow.states, state_places, strict=True))

    def place(operand: Storage | InPage) -> Place:
        if isinstance(operand, InPage):
            return Place(ArgumentKind.PAGE, operand.offset_bytes, operand.visit)
        if operand in state_offsets:
            return Place(ArgumentKind.STATE, state_offsets[operand])
        return Place(ArgumentKind.ARENA, offsets[operand])

    def within(storage: Storage, offset_bytes: int) -> Place:
        whole = place(storage)
        return replace(whole, offset_bytes=whole.offset_bytes + offset_bytes)

    def launch(call: Call | DeclaredCall) -> program.Launch:
        if isinstance(call, DeclaredCall):
            named = {name: within(*operand) for name, operand in call.operands.items()}
            return chosen_launch_of(
                *written_for(call.kernel), named, call.sizes, call.chosen, flow.terms
            )
        places, tile = list(map(place, call.operands)), call.kernel.tile
        return launch_of(
            *kernel_for(call.kernel), places, tile, lambda n: flow.terms.term(in_launch(n, tile))
        )

    def terms(sizes: Sequence[Extent]) -> tuple[int, ...]:
        return () if is_fixed(sizes) else tuple(map(flow.terms.term, sizes))

    def tensors(named: Named, storages: Sequence[Storage]) -> tuple[program.Tensor, ...]:
        return tuple(
            program.Tensor(name, each.dtype, bound_shape(shape), offsets[each], terms(shape))
            for (name, shape), each in zip(named, storages, strict=True)
        )

    def layer(number: int, call: Call, result: Storage) -> Layer:
        name, layout = signature.layers[call.layer or 0]
        shape, strides = (tuple(map(read_size, sizes)) for sizes in layout)
        bounds = bound_shape(shape), bound_shape(strides)
        return Layer(name, number, offsets[result], result.dtype, *bounds, terms(shape + strides))

    layers = tuple(
        layer(number, call, result)
        for number, call in enumerate(flow.calls)
        if isinstance(call, Call)
        and call.layer is not None
        and isinstance(result := call.operands[-1], Storage)
    )
    tables = list(dict.fromkeys(lookup.table for lookup in flow.lookups))
    steps = tuple(
        program.ReadBack(offsets[step.source], step.variable, step.count)
        if isinstance(step, ReadBack)
        else step
        for step in flow.steps
    )
    is_straight = all(isinstance(step, program.Launches | program.LookUp) for step in steps)
    entry = program.Entry(
        "main",
        arena_bytes,
        tensors(signature.inputs, flow.inputs),
        tensors(signature.outputs, flow.outputs),
        tuple(
            program.Lookup(tables.index(each.table), each.input, offsets[each.rows])
            for each in flow.lookups
        ),
        tuple(program.Guard(offsets[flag], message) for flag, message in flow.guards),
        tuple(program.Visit(*visit) for visit in flow.visits),
        tuple(map(launch, flow.calls)),
        flow.terms.variables,
        flow.terms.terms,
        () if is_straight else steps,
    )
    state_shapes = tuple((each.elements, each.dtype) for each in flow.states)
    named = zip((*flow.outputs, *flow.inputs), signature.outputs + signature.inputs, strict=True)
    names = {storage: name for storage, (name, _) in named}
    peak = peak_tensors(flow, names, {each.launch: each.name for each in layers})
    return PlacedEntry(entry, tables, layers, state_shapes, tuple(state_places), state_bytes, peak)
