"""The calling convention: from a scheduled kernel and the places of its operands to a launch.

The bindings come first: the memory of each input, and then of the output. The constants follow:
each of those operands' offsets, the tile numbers, and the sizes. An offset counts vectors in a
buffer, and strips in a texture. A declared kernel names its operands and its sizes instead, and its
offsets count elements or texels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.ir.kernel import LANES, TEXTURE_SCOPE
from flashmem_tvm.ir.sizes import Extent, Size, bound, is_fixed
from flashmem_tvm.lowering.traffic import live_traffic_bytes, traffic_bytes
from flashmem_tvm.package.program import Argument, ArgumentKind, Format, Launch, Live
from flashmem_tvm.schedules import Scheduled
from flashmem_tvm.schedules.declared import Written


@dataclass(frozen=True)
class Place:
    """Where an operand lies: in the ARENA, in the STATE, or in the PAGE of a visit.

    For the state, `visit` is the number of its buffer, and for a CHOSEN page that of its lane.
    """

    memory: ArgumentKind
    offset_bytes: int
    visit: int = 0
    start_bytes: Extent = 0  # of a chosen page in its slot's memory, to be added


def launch_of(
    scheduled: Scheduled,
    number: int,
    places: Sequence[Place],
    tile: Sequence[int],
    term_for: Callable[[Extent], int],
) -> Launch:
    """`number` is the kernel's in the package, and `places` has each input's and the output's.

    `term_for` gives the number of a term with a size's value, which may be a constant. It is not
    called for a kernel of fixed sizes.
    """
    kernel = scheduled.kernel
    offsets = []
    for buffer, place in zip((*kernel.inputs, kernel.output), places, strict=True):
        elements = LANES * LANES if buffer.scope() == TEXTURE_SCOPE else LANES
        offsets.append(place.offset_bytes // (elements * np.dtype(str(buffer.dtype)).itemsize))
    bindings = [Argument(place.memory, place.visit) for place in places]
    for at in scheduled.viewed:
        assert places[at].memory is ArgumentKind.ARENA
        is_half = str(kernel.inputs[at].dtype) == "float16"
        bindings[at] = Argument(ArgumentKind.VIEW, Format.FLOAT16 if is_half else Format.FLOAT32)
    arguments = (
        *bindings,
        *(Argument(ArgumentKind.SCALAR, each) for each in (*offsets, *tile)),
        *(Argument(ArgumentKind.TERM, term_for(size)) for size in scheduled.sizes),
    )
    figures = scheduled.groups, kernel.live_flops, live_traffic_bytes(kernel)
    return Launch(
        number,
        max(bound(scheduled.groups), 1),
        kernel.flops,
        arguments,
        scheduled.operator_class,
        traffic_bytes(kernel),
        None if is_fixed(figures) else Live(*map(term_for, figures)),
    )


def declared_launch_of(
    written: Written,
    number: int,
    places: Mapping[str, Place],
    sizes: Mapping[str, Extent],
    term_for: Callable[[Extent], int],
) -> Launch:
    """Like `launch_of`. Places and sizes that the kernel does not take are passed over."""
    own, offsets = [places[memory.name] for memory in written.memories], []
    for memory, place in zip(written.memories, own, strict=True):
        assert place.offset_bytes % (memory.unit_bytes * memory.widest) == 0, memory.name
        offsets.append(
            place.start_bytes // memory.unit_bytes + place.offset_bytes // memory.unit_bytes
        )
    bound_to = {each.pointer: place for each, place in zip(written.memories, own, strict=True)}
    arguments = [Argument(place.memory, place.visit) for place in bound_to.values()]
    for value in (*offsets, *(sizes[name] for name in written.sizes)):
        is_term = isinstance(value, Size)
        kind = ArgumentKind.TERM if is_term else ArgumentKind.SCALAR
        arguments.append(Argument(kind, term_for(value) if is_term else int(value)))
    recipe = written.recipe
    figures = recipe.groups(sizes), recipe.flops(sizes), recipe.traffic_bytes(sizes)
    groups, flops, traffic = map(bound, figures)
    live = None if is_fixed(figures) else Live(*map(term_for, figures))
    return Launch(
        number, max(groups, 1), flops, tuple(arguments), recipe.operator_class, traffic, live
    )
