"""From an annotated module to an entry point: launches, their arguments, visits and the arena."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.graph import GUARDS
from flashmem_tvm.lowering.arena import Lifetime, place_tensors
from flashmem_tvm.lowering.convention import Place, launch_of
from flashmem_tvm.package import program
from flashmem_tvm.package.program import ArgumentKind
from flashmem_tvm.package.provenance import Layer
from flashmem_tvm.passes.annotate_launches import FREE_PAGE, FREE_TENSOR, NEED_PAGE
from flashmem_tvm.passes.body import (
    Body,
    KernelCall,
    Weights,
    packed_name,
    tensor_dtype,
    tensor_shape,
)
from flashmem_tvm.passes.fusion import LAYER_LAYOUTS
from flashmem_tvm.passes.pack_pages import read_pages
from flashmem_tvm.passes.read_rows import READ_ROWS
from flashmem_tvm.schedules import Scheduled

_MAX_ARENA_BYTES = (1 << 31) - 1


@dataclass(frozen=True)
class Signature:
    """The names and shapes of a model's inputs and outputs, which fusion has made flat."""

    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    outputs: tuple[tuple[str, tuple[int, ...]], ...]
    layer_names: tuple[str, ...]


@dataclass(frozen=True)
class PlannedEntry:
    """`tables` are parameter names. Entries that have state must agree on `state_shapes`."""

    entry: program.Entry
    tables: list[str]
    layers: tuple[Layer, ...]
    state_shapes: tuple[tuple[tuple[int, ...], str], ...]
    state_bytes: int


def plan_entry(
    module: tvm.IRModule,
    weights: Weights,
    signature: Signature,
    kernel_for: Callable[[KernelCall], tuple[Scheduled, int]],
) -> PlannedEntry:
    """`kernel_for` gives a launch's scheduled kernel, and its number in the package."""
    body = Body(module, weights)
    calls: list[tuple[KernelCall, ir.Var, dict[int, int]]] = []
    visits: list[list[int]] = []
    visiting: dict[int, int] = {}
    lookups: list[tuple[ir.Var, ir.Var, ir.Var]] = []
    # A later tile writes into the tensor that the first one made.
    storage = {each: each for each in body.inputs}
    given, states = body.inputs[: len(signature.inputs)], body.inputs[len(signature.inputs) :]
    firsts, lasts = dict.fromkeys(given, -1), {}
    for variable, value in body:
        function = packed_name(value)
        if (call := body.kernel_call(value)) is not None:
            storage[variable] = variable if call.previous is None else storage[call.previous]
            if call.previous is None:
                firsts[variable] = len(calls)
            calls.append((call, variable, dict(visiting)))
        elif function == READ_ROWS:
            storage[variable], firsts[variable] = variable, -1
            lookups.append((value.args[1], value.args[2], variable))
        elif function == NEED_PAGE:
            visiting[int(value.args[1])] = len(visits)
            visits.append([int(value.args[1]), len(calls)])
        elif function == FREE_PAGE:
            visits[visiting.pop(int(value.args[1]))].append(len(calls) - 1)
        elif function == FREE_TENSOR:
            lasts[storage[value.args[1]]] = len(calls) - 1

    outputs = body.outputs()
    lasts |= {storage[each]: len(calls) for each in outputs}
    lifetimes = [
        Lifetime(_size_bytes(t), first, lasts.get(t, first)) for t, first in firsts.items()
    ]
    places, arena_bytes = place_tensors(lifetimes)
    state_places, state_bytes = place_tensors([Lifetime(_size_bytes(t), 0, 0) for t in states])
    if max(arena_bytes, state_bytes) > _MAX_ARENA_BYTES:
        raise Error(
            f"the model's activations or state need {max(arena_bytes, state_bytes) >> 20} MiB at "
            f"once and at most {_MAX_ARENA_BYTES >> 20} MiB can be addressed; use smaller shapes"
        )
    state_starts = dict(zip(states, state_places, strict=True))
    starts = dict(zip(firsts, places, strict=True)) | state_starts
    offsets = {tensor: starts[owner] for tensor, owner in storage.items()}
    pages = read_pages(module)
    page_of = {name: number for number, page in enumerate(pages) for name in page.offsets}

    def place(tensor: ir.Var, visit_of: dict[int, int]) -> Place:
        if tensor in offsets:
            kind = ArgumentKind.STATE if storage[tensor] in state_starts else ArgumentKind.ARENA
            return Place(kind, offsets[tensor])
        page = page_of[tensor.name]
        return Place(ArgumentKind.PAGE, pages[page].offsets[tensor.name], visit_of[page])

    def launch(call: KernelCall, result: ir.Var, visit_of: dict[int, int]) -> program.Launch:
        places = [place(tensor, visit_of) for tensor in (*call.inputs, result)]
        return launch_of(*kernel_for(call), places, call.tile, int)

    def tensors(
        named: Sequence[tuple[str, tuple[int, ...]]], variables: Sequence[ir.Var]
    ) -> tuple[program.Tensor, ...]:
        return tuple(
            program.Tensor(name, tensor_dtype(variable), shape, offsets[variable])
            for (name, shape), variable in zip(named, variables, strict=True)
        )

    tables = list(dict.fromkeys(table.name for table, _, _ in lookups))
    guards = zip(outputs[body.next_states().stop :], body.attributes[GUARDS], strict=True)
    entry = program.Entry(
        "main",
        arena_bytes,
        tensors(signature.inputs, given),
        tensors(signature.outputs, outputs[: len(signature.outputs)]),
        tuple(
            program.Lookup(tables.index(table.name), body.inputs.index(indices), offsets[rows])
            for table, indices, rows in lookups
        ),
        tuple(program.Guard(offsets[flag], str(message)) for flag, message in guards),
        tuple(program.Visit(*visit) for visit in visits),
        tuple(launch(*each) for each in calls),
    )
    layouts = body.attributes[LAYER_LAYOUTS]
    layers = tuple(
        Layer(
            signature.layer_names[layer],
            number,
            offsets[result],
            tensor_dtype(result),
            *(tuple(map(int, sizes)) for sizes in layouts[str(layer)]),
        )
        for number, (_, result, _) in enumerate(calls)
        if (layer := body.layer(result)) is not None
    )
    state_shapes = tuple((tensor_shape(each), tensor_dtype(each)) for each in states)
    return PlannedEntry(entry, tables, layers, state_shapes, state_bytes)


def _size_bytes(tensor: ir.Var) -> int:
    return math.prod(tensor_shape(tensor)) * np.dtype(tensor_dtype(tensor)).itemsize
