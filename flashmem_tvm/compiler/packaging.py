"""The last stage: scheduling lowered graphs, and writing them into one package."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import BinaryIO

import tvm
from xxhash import xxh3_128, xxh3_128_digest

from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.compiler.sets import SetWriter
from flashmem_tvm.compiler.stages import Lowered
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.declared import Declared
from flashmem_tvm.lowering.default_plan import default_plan
from flashmem_tvm.lowering.entry import PlacedEntry, place_entry
from flashmem_tvm.lowering.flow import Call, Flow, Storage
from flashmem_tvm.package import program
from flashmem_tvm.package.file import Writer
from flashmem_tvm.package.provenance import Provenance
from flashmem_tvm.passes.body import Weights
from flashmem_tvm.passes.pack_pages import PageLayout, size_bytes
from flashmem_tvm.passes.read_rows import Table
from flashmem_tvm.schedules import Scheduled, rule_for, schedule
from flashmem_tvm.schedules.declared import Written, write_declared
from flashmem_tvm.schedules.rule import Rule, Setting, without_textures
from flashmem_tvm.support.parallel import in_parallel
from flashmem_tvm.support.progress import Progress, track

# Gives a setting that is known to be good for a kernel, or None to use the rule's default.
Settings = Callable[[Rule], Setting | None]


@dataclass(frozen=True)
class _Stored:
    """The package's number for each page and table of one lowered graph."""

    pages: list[int]
    tables: list[int]


@dataclass(frozen=True)
class Compiled:
    """What a package was made from, for tools that go on to change its kernels."""

    entries: Sequence[Lowered]
    settings: Settings | None


@dataclass(frozen=True)
class Extras:
    """What a package holds for the text library, and the name of the model that it came from."""

    attachments: Mapping[str, bytes] = field(default_factory=dict)
    reserved_bytes: int = 0
    source: str | None = None


class PackageBuilder:
    """Writes a package an entry at a time. Entries share equal kernels, pages and tables."""

    def __init__(self, file: BinaryIO, progress: Progress | None = None) -> None:
        self._writer, self._progress = Writer(file), progress
        self._sets = SetWriter(self._writer)
        self._kernels: dict[program.Kernel, int] = {}
        self._classes: dict[program.SlotClass, int] = {}
        self._pages: list[program.Page] = []
        self._tables: list[program.Table] = []
        self._entries: list[program.Entry] = []
        self._placed: list[PlacedEntry] = []
        self._stored: dict[Lowered, _Stored] = {}
        self._by_content: dict[tuple[object, bytes], int] = {}
        self._weight_bytes = 0

    def add_entry(self, name: str, lowered: Lowered, settings: Settings | None = None) -> None:
        scheduled: dict[tvm.ir.GlobalVar, tuple[Scheduled, int]] = {}
        flow = lowered.flow()
        distinct = {c.kernel.function: c.kernel.kernel for c in flow.calls if isinstance(c, Call)}
        elsewhere = _outside_arena(flow)
        for function in track(list(distinct), "Generating kernels", self._progress):
            rule = rule_for(distinct[function], lowered.options.target)
            setting = (settings and settings(rule)) or rule.default()
            if elsewhere[function].intersection(rule.viewed(setting)):
                setting = without_textures(setting)
            result = schedule(rule, setting)
            number = self._kernels.setdefault(result.code, len(self._kernels))
            scheduled[function] = result, number

        def written_for(kernel: Declared) -> tuple[Written, int]:
            written = write_declared(kernel, lowered.options.target)
            return written, self._kernels.setdefault(written.code, len(self._kernels))

        placed = place_entry(
            flow, lowered.signature, lambda call: scheduled[call.function], written_for
        )
        if self._placed and placed.state_shapes != self._placed[0].state_shapes:
            raise Error(f"entry {name} has another state than the first; give all one batch size")
        self._placed.append(placed)
        if lowered not in self._stored:
            self._stored[lowered] = self._store(lowered.weights, flow.pages, placed.tables)
        entry, stored = placed.entry, self._stored[lowered]
        visits = (replace(visit, page=stored.pages[visit.page]) for visit in entry.visits)
        lookups = (replace(lookup, table=stored.tables[lookup.table]) for lookup in entry.lookups)
        sets = self._sets.add_all(flow.stacks.sets, self._progress)
        steps = tuple(
            replace(step, page_set=sets[step.page_set])
            if isinstance(step, program.Choose)
            else step
            for step in entry.steps
        )
        entry = replace(entry, name=name, alias=lowered.graph.alias, steps=steps)
        self._entries.append(replace(entry, visits=tuple(visits), lookups=tuple(lookups)))

    @property
    def state_offsets(self) -> tuple[int, ...]:
        return self._placed[0].state_offsets

    def finish(self, extras: Extras | None = None) -> None:
        extras = extras or Extras()
        classes, options = tuple(self._classes), next(iter(self._stored)).options
        provenance = Provenance(
            min(lowered.narrowest_bits for lowered in self._stored),
            tuple(placed.layers for placed in self._placed),
            next(iter(self._stored)).graph.values,
            options.rounding(),
            extras.source,
            max(self._placed, key=lambda placed: placed.entry.arena_bytes).peak,
        )
        rest = program.Program(
            options.target.name,
            self._weight_bytes,
            self._writer.chunk_bytes,
            self._placed[0].state_bytes,
            prelude(options.target),
            tuple(self._kernels),
            classes,
            tuple(self._pages),
            tuple(self._tables),
            tuple(self._entries),
            default_plan(self._pages, classes),
            provenance.to_json(),
            half_arithmetic=options.target.capabilities.half_arithmetic,
            reserved_bytes=extras.reserved_bytes,
            launch_flops=options.target.launch_flops,
            attachments=tuple(starmap(self._writer.add_attachment, extras.attachments.items())),
        )
        self._writer.finish(self._sets.added_to(rest, options.storage))

    def _store(self, weights: Weights, layouts: list[PageLayout], tables: list[str]) -> _Stored:
        stored = _Stored([], [])
        contents = in_parallel(lambda layout: layout.assemble(weights), layouts)
        for layout in track(layouts, "Packing weights", self._progress):
            data = next(contents)
            key: tuple[object, bytes] = (layout.slot_class, xxh3_128_digest(data))
            # Within one entry equal pages stay apart, since their visits may overlap.
            if key not in self._by_content or self._by_content[key] in stored.pages:
                self._by_content[key] = len(self._pages)
                slot_class = self._classes.setdefault(layout.slot_class, len(self._classes))
                names = (weights[name].name for name in layout.offsets)
                self._pages.append(self._writer.add_page(slot_class, data, names))
                self._weight_bytes += sum(size_bytes(weights[name]) for name in layout.offsets)
            stored.pages.append(self._by_content[key])
        for name in track(tables, "Packing tables", self._progress):
            table, digest = weights[name], xxh3_128()
            assert isinstance(table, Table)
            for block in table.blocks():
                digest.update(block.data)
            key = (table.shape, digest.digest())
            if key not in self._by_content:
                self._by_content[key] = len(self._tables)
                self._tables.append(self._writer.add_table(table.blocks()))
                self._weight_bytes += size_bytes(table)
            stored.tables.append(self._by_content[key])
        return stored


def _outside_arena(flow: Flow) -> dict[tvm.ir.GlobalVar, set[int]]:
    """For each function, the operands that some launch has in a page or in the state."""
    found, states = defaultdict(set), set(flow.states)
    for call in (each for each in flow.calls if isinstance(each, Call)):
        for at, operand in enumerate(call.operands):
            if not isinstance(operand, Storage) or operand in states:
                found[call.kernel.function].add(at)
    return found
