"""A package that launches one kernel in each of several ways."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.kernel import TEXTURE_SCOPE
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.lowering.arena import ALIGNMENT_BYTES
from flashmem_tvm.lowering.convention import Place, launch_of
from flashmem_tvm.lowering.terms import Terms
from flashmem_tvm.package import program
from flashmem_tvm.package.file import Writer
from flashmem_tvm.package.program import ArgumentKind
from flashmem_tvm.passes.pack_pages import PageLayout, slot_class_for
from flashmem_tvm.schedules import Scheduled

# A value for each variable of a run.
Values = Mapping[sizes.Variable, int]

_REPEATS = 9


def write_trial(
    file: BinaryIO,
    target: Target,
    trials: Sequence[tuple[Scheduled, Values]],
    arrays: list[np.ndarray],
    repeats: int = _REPEATS,
) -> dict[str, np.ndarray]:
    """A package with an entry for each trial of one kernel, and its inputs.

    The output is an input too, since a tile writes only part of it.
    """
    writer, kernel = Writer(file), trials[0][0].kernel
    pages: list[program.Page] = []
    classes: list[program.SlotClass] = []
    tensors: list[program.Tensor] = []
    places: list[Place] = []
    inputs, arena_bytes = {}, 0
    for number, (buffer, array) in enumerate(
        zip((*kernel.inputs, kernel.output), arrays, strict=True)
    ):
        if buffer.scope() == TEXTURE_SCOPE:
            weight = Weight.from_array("tile", array)
            slot_class = slot_class_for(
                weight, True, round_up(array.nbytes, program.ALIGNMENT_BYTES)
            )
            layout = PageLayout(slot_class, array.nbytes, {"tile": 0})
            places.append(Place(ArgumentKind.PAGE, 0, len(pages)))
            pages.append(writer.add_page(len(classes), layout.assemble({"tile": weight})))
            classes.append(slot_class)
            continue
        inputs[f"x{number}"] = array
        tensors.append(program.Tensor(f"x{number}", array.dtype.name, array.shape, arena_bytes))
        places.append(Place(ArgumentKind.ARENA, arena_bytes))
        arena_bytes += round_up(array.nbytes, ALIGNMENT_BYTES)
    tile = [axis.extent - 1 for axis in kernel.tile_axes]
    output = program.Tensor("y", tensors[-1].dtype, tensors[-1].shape, tensors[-1].arena_offset)
    kernels = list(dict.fromkeys(each.code for each, _ in trials))
    visits = tuple(program.Visit(page, 0, repeats - 1) for page in range(len(pages)))

    def entry(number: int, each: Scheduled, at: Values) -> program.Entry:
        terms = Terms()  # A trial has one set of sizes, so its terms are constants.

        def term_for(size: sizes.Extent) -> int:
            return terms.term(int(sizes.evaluate(size, at)))

        launches = (launch_of(each, kernels.index(each.code), places, tile, term_for),) * repeats
        return program.Entry(
            str(number),
            arena_bytes,
            tuple(tensors),
            (output,),
            (),
            (),
            visits,
            launches,
            terms=terms.terms,
        )

    entries = tuple(entry(number, *each) for number, each in enumerate(trials))
    plan = program.Plan(0, tuple(range(len(pages))))
    writer.finish(
        program.Program(
            target.name,
            0,
            writer.chunk_bytes,
            0,
            prelude(target),
            tuple(kernels),
            tuple(classes),
            tuple(pages),
            (),
            entries,
            plan,
            half_arithmetic=target.capabilities.half_arithmetic,
            launch_flops=target.launch_flops,
        )
    )
    return inputs
