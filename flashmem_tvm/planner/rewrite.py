"""Puts a program's texture pages on the second upload route.

Such a page is uploaded to a buffer, and an earlier launch copies it to one of two scratch images,
where its own launches then find it. The stored bytes stay as they are.
"""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence

import tvm

from flashmem_tvm.codegen.kernels import generate
from flashmem_tvm.compiler.packaging import Settings
from flashmem_tvm.compiler.stages import Lowered
from flashmem_tvm.ir.sizes import Size
from flashmem_tvm.lowering.default_plan import default_plan
from flashmem_tvm.package.course import first_launches
from flashmem_tvm.package.program import (
    Argument,
    ArgumentKind,
    Entry,
    Format,
    Jump,
    Kernel,
    Launch,
    OperatorClass,
    Program,
    SlotClass,
    Visit,
)
from flashmem_tvm.passes.carry_page import CARRIED, CarryPage, main_loop
from flashmem_tvm.planner.costs import CARRIER_MARK
from flashmem_tvm.schedules import Scheduled, rule_for, schedule
from flashmem_tvm.schedules.rule import without_textures

# With two, a launch reads one and writes the other.
_IMAGES_PER_CLASS = 2


def rewrite_kernels(
    program: Program, entries: Sequence[Lowered], settings: Settings | None = None
) -> Program:
    """A page changes route if it has a single visit, and a contraction in its block carries it."""
    rewriter = _Rewriter(program)
    rewritten = [
        rewriter.rewrite(entry, _contractions(entry, lowered, settings))
        for entry, lowered in zip(program.entries, entries, strict=True)
    ]
    return rewriter.finish(rewritten) if rewriter.scratch else program


def _contractions(
    entry: Entry, lowered: Lowered, settings: Settings | None
) -> dict[int, Scheduled]:
    """By launch, as the compiler scheduled them. Declared kernels are left out."""
    calls = {
        launch: call
        for launch, call in enumerate(lowered.calls())
        if call and entry.launches[launch].operator_class is OperatorClass.CONTRACTION
    }
    kernels = {call.function: call.kernel for call in calls.values()}

    @functools.cache
    def scheduled(function: tvm.ir.GlobalVar, has_views: bool) -> Scheduled:
        rule = rule_for(kernels[function], lowered.options.target)
        setting = (settings and settings(rule)) or rule.default()
        return schedule(rule, setting if has_views else without_textures(setting))

    def has_views(launch: int) -> bool:
        return any(each.kind is ArgumentKind.VIEW for each in entry.launches[launch].arguments)

    return {launch: scheduled(call.function, has_views(launch)) for launch, call in calls.items()}


def _carrier(plain: Scheduled, image: SlotClass) -> Kernel:
    carry = CarryPage(image, has_live_groups=isinstance(plain.groups, Size))
    function = carry(tvm.IRModule({"main": plain.function}))["main"]
    prefix = plain.code.name + CARRIER_MARK + image.format.name.lower()
    return generate(function, plain.target, prefix, plain.code.group_size, plain.code.local_bytes)


def _block_starts(entry: Entry) -> list[int]:
    """The launches that a run may reach without having made the one before."""
    firsts = first_launches(entry.steps)
    jumps = [(at, step) for at, step in enumerate(entry.steps) if isinstance(step, Jump)]
    return sorted({0, *(firsts[each] for at, jump in jumps for each in (at, jump.step))})


def _carrying(launch: Launch, plain: Scheduled, visit: int, image: int, texels: int) -> Launch:
    """With the arguments that `CarryPage` adds."""
    count = len(plain.kernel.inputs) + 1
    arguments = [
        *launch.arguments[:count],
        Argument(ArgumentKind.PAGE, visit),
        Argument(ArgumentKind.SCRATCH, image),
        *launch.arguments[count:],
        Argument(ArgumentKind.SCALAR, texels - 1),
    ]
    if launch.live is not None and isinstance(plain.groups, Size):
        arguments.append(Argument(ArgumentKind.TERM, launch.live.groups))
    return dataclasses.replace(launch, arguments=tuple(arguments))


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._kernels = {kernel: number for number, kernel in enumerate(program.kernels)}
        self._classes = {each: number for number, each in enumerate(program.slot_classes)}
        self._pages = list(program.pages)
        self._visits = Counter(visit.page for entry in program.entries for visit in entry.visits)
        self._carriers: dict[tuple[Kernel, SlotClass], Kernel] = {}
        self.scratch: list[int] = []

    def rewrite(self, entry: Entry, scheduled: Mapping[int, Scheduled]) -> Entry:
        launches, visits = list(entry.launches), list(entry.visits)
        images: dict[int, int] = {}  # by visit
        read_until: dict[int, int] = {}  # by image
        can_carry = [
            number in scheduled and main_loop(scheduled[number].function) is not None
            for number in range(len(launches))
        ]
        starts = _block_starts(entry)
        for number, visit in enumerate(entry.visits):
            page = self._pages[visit.page]
            kind = list(self._classes)[page.slot_class]
            earlier = range(
                starts[bisect.bisect(starts, visit.first_launch) - 1], visit.first_launch
            )
            at = next((n for n in reversed(earlier) if can_carry[n]), None)
            if kind.format not in CARRIED or self._visits[visit.page] > 1 or at is None:
                continue
            if (image := self._free_image(page.slot_class, at, read_until)) is None:
                continue
            images[number], read_until[image], can_carry[at] = image, visit.last_launch, False
            visits[number] = Visit(visit.page, at, at)
            buffers = SlotClass(Format.BUFFER, 0, kind.capacity_bytes)
            slot_class = self._classes.setdefault(buffers, len(self._classes))
            self._pages[visit.page] = dataclasses.replace(page, slot_class=slot_class)
            if (key := (scheduled[at].code, kind)) not in self._carriers:
                self._carriers[key] = _carrier(scheduled[at], kind)
            texels = page.size_bytes // kind.format.texel_bytes
            launches[at] = dataclasses.replace(
                _carrying(launches[at], scheduled[at], number, image, texels),
                kernel=self._kernels.setdefault(self._carriers[key], len(self._kernels)),
                traffic_bytes=launches[at].traffic_bytes + 2 * page.size_bytes,
            )

        order = sorted(range(len(visits)), key=lambda number: visits[number].first_launch)
        places = {old: new for new, old in enumerate(order)}

        def bound(argument: Argument, launch: int) -> Argument:
            if argument.kind is not ArgumentKind.PAGE:
                return argument
            if argument.value in images and launch > visits[argument.value].last_launch:
                return Argument(ArgumentKind.SCRATCH, images[argument.value])
            return Argument(ArgumentKind.PAGE, places[argument.value])

        launches = [
            dataclasses.replace(each, arguments=tuple(bound(a, at) for a in each.arguments))
            for at, each in enumerate(launches)
        ]
        in_order = tuple(visits[number] for number in order)
        return dataclasses.replace(entry, visits=in_order, launches=tuple(launches))

    def _free_image(self, slot_class: int, launch: int, read_until: dict[int, int]) -> int | None:
        own = [image for image, each in enumerate(self.scratch) if each == slot_class]
        free = next((image for image in own if read_until.get(image, -1) < launch), None)
        if free is None and len(own) < _IMAGES_PER_CLASS:
            self.scratch.append(slot_class)
            return len(self.scratch) - 1
        return free

    def finish(self, entries: list[Entry]) -> Program:
        """Without the kernels that only their carrying versions replaced."""
        used = sorted({launch.kernel for entry in entries for launch in entry.launches})
        numbers, kernels = {old: new for new, old in enumerate(used)}, list(self._kernels)
        for at, entry in enumerate(entries):
            launches = (dataclasses.replace(e, kernel=numbers[e.kernel]) for e in entry.launches)
            entries[at] = dataclasses.replace(entry, launches=tuple(launches))
        return dataclasses.replace(
            self._program,
            kernels=tuple(kernels[number] for number in used),
            slot_classes=tuple(self._classes),
            pages=tuple(self._pages),
            entries=tuple(entries),
            plan=default_plan(self._pages, tuple(self._classes)),
            scratch=tuple(self.scratch),
        )
