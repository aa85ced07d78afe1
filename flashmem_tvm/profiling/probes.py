"""Packages that exist to be timed. They are ordinary ones, so they also run behind a tracker."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh64_intdigest

from flashmem_tvm import runtime
from flashmem_tvm.package.course import Course
from flashmem_tvm.package.file import Writer, replace_program
from flashmem_tvm.package.program import (
    STAGING_STEP,
    Argument,
    ArgumentKind,
    Entry,
    Format,
    Launch,
    Operation,
    Page,
    Plan,
    Program,
    SlotClass,
    Tensor,
    Term,
    Visit,
)
from flashmem_tvm.profiling.probe_kernels import (
    COPY_GROUP_SIZE,
    WIDTH_TEXELS,
    copy_kernel,
    spin_kernel,
)
from flashmem_tvm.profiling.profile import Traits
from flashmem_tvm.runtime.allotment import Needs

PAGE_BYTES = 4 << 20
COPIED_BYTES = 32 << 20
CHAINED_LAUNCHES = 400
_LOADS_BYTES = (512 << 10, 2 << 20, 8 << 20)
_REPEATS = 3
_READS_PER_THREAD = 16

_ARENA = Argument(ArgumentKind.ARENA)
_NOTHING = Launch(0, 1, 0, (_ARENA, Argument(ArgumentKind.SCALAR, 0)))
_WAIT = Launch(0, 1, 0, (_ARENA, Argument(ArgumentKind.INPUT_SCALAR, 0)))
_STEPS = Tensor("steps", "int32", (), 0)


def has_images(program: Program) -> bool:
    return any(each.format is not Format.BUFFER for each in program.slot_classes)


def _entry(name: str, launches: list[Launch], visits: list[Visit] | None = None) -> Entry:
    return Entry(name, 16, (), (), (), (), tuple(visits or ()), tuple(launches))


def _slot_class(is_image: bool, capacity_bytes: int) -> SlotClass:
    if is_image:
        return SlotClass(Format.FLOAT32, WIDTH_TEXELS, capacity_bytes)
    return SlotClass(Format.BUFFER, 0, capacity_bytes)


def _noise(size_bytes: int) -> bytes:
    return np.random.default_rng(0).random(size_bytes // 4, np.float32).tobytes()


def _streaming_budget(path: Path, program: Program) -> int:
    """What the plan's staging and slots need, and so no room to keep a page."""
    needs, steps = Needs(program), program.plan.stream_order
    sizes = (needs.slot_bytes[step - 1] if step else needs.staging_bytes for step in steps)
    return runtime.inspect(path).min_budget_bytes + sum(sizes)


class DeviceProbe:
    """One file of noise, which `arrange` gives a program for each size of read and of staging."""

    def __init__(self, path: Path, pages: int, like: Program) -> None:
        self._path, self._has_images, self._data = path, has_images(like), _noise(PAGE_BYTES)
        self._kernels = (spin_kernel(like), *[copy_kernel(like)] * self._has_images)
        with open(path, "wb") as file:
            writer = Writer(file)
            self._offsets = [writer.add_page(0, self._data).file_offset for _ in range(pages)]
            # Only a package can be given another program.
            nothing = Plan(0, (), 1, ())
            writer.finish(
                Program("probe", 0, writer.chunk_bytes, 0, "", (), (), (), (), (), nothing)
            )

    def arrange(self, chunk_bytes: int, staging_chunks: int) -> int:
        """Returns the budget to load it with."""
        view = memoryview(self._data)
        checksums = tuple(
            xxh64_intdigest(view[at : at + chunk_bytes]) for at in range(0, PAGE_BYTES, chunk_bytes)
        )
        count = len(self._offsets)
        pages = [Page(at, o, PAGE_BYTES, checksums) for at in (0, 1) for o in self._offsets]
        # Enough for each thread to read many times, and more than the slots hold.
        read = min(max(_READS_PER_THREAD * staging_chunks * chunk_bytes // PAGE_BYTES, 4), count)

        def reading(name: str, first: int, pages: int) -> Entry:
            return _entry(
                name, [_NOTHING] * pages, [Visit(first + at, at, at) for at in range(pages)]
            )

        tensor = Tensor("data", "uint8", (COPIED_BYTES,), 0)
        word = dataclasses.replace(tensor, shape=(4,))
        large = dataclasses.replace(_entry("", [_NOTHING]), arena_bytes=COPIED_BYTES)
        entries = [
            reading("images", 0, read),
            reading("buffers", count, 2),
            _entry("chain", [_NOTHING] * CHAINED_LAUNCHES),
            dataclasses.replace(large, name="words", inputs=(word,), outputs=(word,)),
            dataclasses.replace(large, name="in", inputs=(tensor,), outputs=(word,)),
            dataclasses.replace(large, name="out", inputs=(word,), outputs=(tensor,)),
        ]
        if self._has_images:
            arguments = Argument(ArgumentKind.PAGE, 0), Argument(ArgumentKind.SCRATCH, 0)
            copy = Launch(1, PAGE_BYTES // 16 // COPY_GROUP_SIZE, 0, arguments)
            entries.append(_entry("copy", [copy] * 5, [Visit(count, 0, 4)]))
        steps = (STAGING_STEP,) * (staging_chunks - 1) + (1, 1)
        program = Program(
            "probe",
            0,
            chunk_bytes,
            0,
            "",
            self._kernels,
            (_slot_class(self._has_images, PAGE_BYTES), _slot_class(False, PAGE_BYTES)),
            tuple(pages),
            (),
            tuple(entries),
            # Staging that fewer readers leave unbought must not keep a page that is timed.
            Plan(0, tuple(reversed(range(len(pages)))), 1, steps),
            scratch=(0,) * self._has_images,
        )
        replace_program(self._path, program)
        return _streaming_budget(self._path, program)


@dataclass(frozen=True)
class LaunchProbe:
    """Entry "wait" spins for `steps`. Entry "launches" has each distinct launch of a package.

    Each comes several times in a row behind a spin: once alone, and then with pages of several
    sizes gated on the spin's end. The spin lets the host queue the launches and read the page.
    """

    budget_bytes: int
    subjects: dict[int, Traits]  # by the probe's launch number


@dataclass(frozen=True)
class Probed:
    """A launch, the entry whose visits it names, and the values of its TERM arguments."""

    entry: Entry
    launch: Launch
    terms: Mapping[int, int]


def distinct_launches(program: Program, course: Course) -> list[Probed]:
    """Those that are the same in any run, and those of this run whose sizes are known."""
    fixed = (
        Probed(entry, launch, {})
        for entry in program.entries
        for launch in entry.launches
        if launch.live is None and all(a.kind is not ArgumentKind.TERM for a in launch.arguments)
    )
    # A loop's first pass stands for the others.
    places = {number: at for at, number in reversed(list(enumerate(course.launches)))}
    live = (
        Probed(course.entry, course.entry.launches[at], terms)
        for at in sorted(places.values())
        if (terms := course.terms[at]) is not None
    )
    return list({(e.launch.kernel, e.launch.groups): e for e in (*fixed, *live)}.values())


def write_launch_probe(
    path: Path, package: Path, program: Program, distinct: Sequence[Probed], readers: int
) -> LaunchProbe:
    classes = (*program.slot_classes, _slot_class(has_images(program), _LOADS_BYTES[-1]))
    # A kernel's time hardly depends on its weights' values, so one real page stands for each class.
    largest = {
        page.slot_class: page for page in sorted(program.visited_pages, key=lambda p: p.size_bytes)
    }
    stand_ins = {slot_class: number for number, slot_class in enumerate(largest)}

    terms = [Term(Operation.CONSTANT, 0)]

    def argument(probed: Probed, old: Argument) -> Argument:
        if old.kind is ArgumentKind.TERM:
            if (value := probed.terms[old.value]) >= 0:
                return Argument(ArgumentKind.SCALAR, value)
            terms.extend(
                [Term(Operation.CONSTANT, -value), Term(Operation.SUBTRACT, 0, len(terms))]
            )
            return Argument(old.kind, len(terms) - 1)
        if old.kind is ArgumentKind.PAGE:
            page = program.pages[probed.entry.visits[old.value].page]
            return Argument(old.kind, stand_ins[page.slot_class])
        return Argument(ArgumentKind.SCALAR) if old.kind is ArgumentKind.INPUT_SCALAR else old

    launches: list[Launch] = []
    loads: list[Visit] = []
    gates = [0] * len(stand_ins)
    subjects: dict[int, Traits] = {}
    for probed in distinct:
        launch = probed.launch
        arguments = tuple(argument(probed, each) for each in launch.arguments)
        for load in (None, *range(len(_LOADS_BYTES))):
            launches.append(_WAIT)
            gate = len(launches)
            launches += [Launch(launch.kernel + 1, launch.groups, 0, arguments)] * _REPEATS
            subjects |= dict.fromkeys(range(gate, len(launches)), Traits.of(program, launch))
            if load is not None:
                loads.append(Visit(len(stand_ins) + load, len(launches), len(launches)))
                gates.append(gate)
            launches.append(_NOTHING)
    visits = [Visit(page, 0, len(launches) - 1) for page in stand_ins.values()] + loads
    arena_bytes = max(16, *(entry.arena_bytes for entry in program.entries))
    entries = tuple(
        dataclasses.replace(entry, arena_bytes=arena_bytes, inputs=(_STEPS,), terms=tuple(terms))
        for entry in (_entry("wait", [_WAIT]), _entry("launches", launches, visits))
    )

    with open(package, "rb") as source, open(path, "wb") as file:
        writer, pages = Writer(file, program.chunk_bytes), []
        for slot_class, page in largest.items():
            source.seek(page.file_offset)
            data = source.read(page.size_bytes).ljust(classes[slot_class].capacity_bytes, b"\0")
            pages.append(writer.add_page(slot_class, data))
        pages += (writer.add_page(len(classes) - 1, _noise(size)) for size in _LOADS_BYTES)
        steps = (STAGING_STEP,) * (2 * readers - 1)
        probe = dataclasses.replace(
            program,
            kernels=(spin_kernel(program), *program.kernels),
            slot_classes=classes,
            pages=tuple(pages),
            tables=(),
            sets=(),
            entries=entries,
            plan=Plan(0, tuple(reversed(range(len(pages)))), 1, steps, ((), tuple(gates))),
            options="",
        )
        writer.finish(probe)
    return LaunchProbe(_streaming_budget(path, probe), subjects)
