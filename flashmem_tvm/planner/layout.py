"""How the runtime spends a budget on staging, slots and kept pages.

This mirrors runtime/src/layout.cc, and a test holds the two together.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flashmem_tvm.package.program import STAGING_STEP, Entry, Plan, Program
from flashmem_tvm.planner.costs import tensor_bytes

SLOT_RECORD_BYTES = 256
_BLOCK_BYTES = 4096
_ROWS_PER_PIECE = 16
_STAGED_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Layout:
    """`slots` is by class, and counts even for a class whose pages are all kept."""

    staging_chunks: int
    slots: tuple[int, ...]
    kept: frozenset[int]
    size_bytes: int


class Needs:
    """What a program's staging, slots and pages take. Their part of a budget is its room."""

    def __init__(self, program: Program) -> None:
        self.program = program
        rows = (-(-table.row_bytes // _BLOCK_BYTES) * _BLOCK_BYTES for table in program.tables)
        self.staging_bytes = max([program.chunk_bytes, *rows]) + 2 * _BLOCK_BYTES
        self.class_of = [page.slot_class for page in program.pages]
        self.page_bytes = [page.size_bytes + SLOT_RECORD_BYTES for page in program.pages]
        self.slot_bytes = [each.capacity_bytes + SLOT_RECORD_BYTES for each in program.slot_classes]
        self.class_bytes = [0] * len(self.slot_bytes)
        for slot_class, size_bytes in zip(self.class_of, self.page_bytes, strict=True):
            self.class_bytes[slot_class] += size_bytes
        self.min_slots = [0] * len(self.slot_bytes)
        for entry in program.entries:
            present: Counter[int] = Counter()
            changes = [(visit.first_launch, 1, visit.page) for visit in entry.visits]
            changes += ((visit.last_launch + 1, -1, visit.page) for visit in entry.visits)
            for _, change, page in sorted(changes):
                slot_class = self.class_of[page]
                present[slot_class] += change
                self.min_slots[slot_class] = max(self.min_slots[slot_class], present[slot_class])
        self.min_room_bytes = self.layout(1, self.min_slots, ()).size_bytes

    def layout(self, staging_chunks: int, slots: Sequence[int], kept: Iterable[int]) -> Layout:
        """A class whose other pages take no more room than its slots is kept whole."""
        kept, rest = set(kept), list(self.class_bytes)
        for page in kept:
            rest[self.class_of[page]] -= self.page_bytes[page]
        size_bytes = staging_chunks * self.staging_bytes + sum(self.class_bytes) - sum(rest)
        for slot_class, rest_bytes in enumerate(rest):
            streaming_bytes = slots[slot_class] * self.slot_bytes[slot_class]
            size_bytes += min(rest_bytes, streaming_bytes)
            if 0 < rest_bytes <= streaming_bytes:
                kept.update(page for page, own in enumerate(self.class_of) if own == slot_class)
        return Layout(staging_chunks, tuple(slots), frozenset(kept), size_bytes)

    def spend(self, plan: Plan, room_bytes: int, readers: int) -> Layout:
        """The layout of a model that has an engine to itself."""
        purse = _Purse(self, room_bytes)
        if not plan.budget_bytes:
            purse.stream_by_default(plan.lookahead_bytes, readers)
            kept = [page for page in plan.keep_order if purse.keep(page)]
        elif all(purse.take(step, 2 * readers) for step in plan.stream_order):
            kept = []
            for page in plan.keep_order:
                if not purse.keep(page):
                    break
                kept.append(page)
        else:
            kept = []
        return self.layout(purse.staging_chunks, purse.slots, kept)

    def slot_order(self) -> list[int]:
        """The class of each extra slot: next is the one whose extra slots cover least of it."""
        ranked = [
            (extra * size / total, -total, slot_class)
            for slot_class, (size, total) in enumerate(
                zip(self.slot_bytes, self.class_bytes, strict=True)
            )
            for extra in range(math.ceil(total / size) - self.min_slots[slot_class])
        ]
        return [slot_class for *_, slot_class in sorted(ranked)]


class _Purse:
    """Each method takes what it is asked for, if that fits."""

    def __init__(self, needs: Needs, room_bytes: int) -> None:
        self._needs, self._left_bytes = needs, room_bytes - needs.min_room_bytes
        self._unkept_bytes = list(needs.class_bytes)
        self.staging_chunks, self.slots = 1, list(needs.min_slots)

    def _pay(self, size_bytes: int) -> bool:
        fits = size_bytes <= self._left_bytes
        self._left_bytes -= size_bytes * fits
        return fits

    def _growth(self, slot_class: int, slots: int, kept_bytes: int) -> int:
        unkept, size = self._unkept_bytes[slot_class], self._needs.slot_bytes[slot_class]
        now = self.slots[slot_class]
        return kept_bytes + min(unkept - kept_bytes, (now + slots) * size) - min(unkept, now * size)

    def take(self, step: int, max_staging: int) -> bool:
        if step == STAGING_STEP and self.staging_chunks >= max_staging:
            return True
        if step == STAGING_STEP:
            self.staging_chunks += (fits := self._pay(self._needs.staging_bytes))
        else:
            self.slots[step - 1] += (fits := self._pay(self._growth(step - 1, 1, 0)))
        return fits

    def keep(self, page: int) -> bool:
        slot_class, size_bytes = self._needs.class_of[page], self._needs.page_bytes[page]
        fits = self._pay(self._growth(slot_class, 0, size_bytes))
        self._unkept_bytes[slot_class] -= size_bytes * fits
        return fits

    def stream_by_default(self, lookahead_bytes: int, readers: int) -> None:
        needs, program = self._needs, self._needs.program
        pieces = max(_count_pieces(program, entry) for entry in program.entries)

        def add_staging(chunks: int) -> None:
            for _ in range(chunks):
                self.take(STAGING_STEP, min(chunks, pieces))

        def add_slots(most_extra: float) -> None:
            nonlocal lookahead_bytes
            extras: Counter[int] = Counter()
            for slot_class in needs.slot_order():
                extras[slot_class] += 1
                capacity = program.slot_classes[slot_class].capacity_bytes
                is_wanted = (
                    self.slots[slot_class] - needs.min_slots[slot_class]
                    < extras[slot_class]
                    <= most_extra
                )
                is_wanted &= capacity <= lookahead_bytes and self._growth(slot_class, 1, 0) > 0
                if is_wanted and self.take(slot_class + 1, 0):
                    lookahead_bytes -= capacity

        rest_bytes = sum(needs.class_bytes) + needs.staging_bytes - needs.min_room_bytes
        if self._pay(rest_bytes):  # Staging never displaces the last page.
            add_staging(2 * readers)
            self._left_bytes += rest_bytes
            return
        add_staging(2)
        add_slots(1)
        add_staging(readers)
        add_slots(math.inf)
        add_staging(2 * readers)


def _count_pieces(program: Program, entry: Entry) -> int:
    pieces = sum(len(program.pages[visit.page].checksums) for visit in entry.visits)
    for lookup in entry.lookups:
        rows = program.chunk_bytes // program.tables[lookup.table].row_bytes
        count = math.prod(entry.inputs[lookup.input].shape)
        pieces += -(-count // min(max(rows, 1), _ROWS_PER_PIECE))
    sizes = (tensor_bytes((output,)) for output in entry.outputs)
    return pieces + sum(
        size // program.chunk_bytes for size in sizes if size > _STAGED_OUTPUT_BYTES
    )
