"""How the runtime spends a budget on staging, slots and kept pages, asked of the runtime itself."""

import array
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flashmem_tvm.package.encoding import encode
from flashmem_tvm.package.file import VERSION
from flashmem_tvm.package.program import Entry, Plan, Program
from flashmem_tvm.runtime.host import call, call_for_json, local_host


@dataclass(frozen=True)
class Allotment:
    """`slots` is by class, and counts even for a class whose pages are all kept."""

    staging_chunks: int
    slots: tuple[int, ...]
    kept: frozenset[int]
    size_bytes: int
    cache_slots: tuple[int, ...] = ()  # for chosen pages, by class


class Needs:
    """What a program's staging, slots and pages take. Their part of a budget is its room."""

    def __init__(self, program: Program) -> None:
        module = call(local_host().module["create_allotter"], encode(_paging(program), VERSION))
        self._assign, self._spend = module["assign"], module["spend"]
        fields = call_for_json(module["needs"])
        self.staging_bytes: int = fields["staging_bytes"]
        self.min_room_bytes: int = fields["min_room_bytes"]
        self.class_of = [page.slot_class for page in program.pages]
        self.page_bytes: list[int] = fields["page_bytes"]
        self.slot_bytes: list[int] = fields["slot_bytes"]  # These three are by class.
        self.class_bytes: list[int] = fields["class_bytes"]
        self.min_slots: list[int] = fields["min_slots"]

    def assign(self, staging_chunks: int, slots: Sequence[int], kept: Iterable[int]) -> Allotment:
        """A class whose other pages take no more room than its slots is kept whole."""
        return _allotment(self._assign, staging_chunks, _pack(slots), _pack(kept))

    def spend(self, plan: Plan, room_bytes: int, readers: int) -> Allotment:
        """The allotment of a model that has an engine to itself."""
        orders = _pack(plan.keep_order), plan.budget_bytes != 0, _pack(plan.stream_order)
        return _allotment(self._spend, plan.lookahead_bytes, *orders, int(room_bytes), readers)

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


def _paging(program: Program) -> Program:
    """Without what takes long to encode and has no bearing on an allotment."""
    entries = tuple(
        Entry("", each.arena_bytes, each.inputs, each.outputs, each.lookups, (), each.visits, ())
        for each in program.entries
    )
    return replace(
        program, kernels=program.kernels[:1], entries=entries, plan=Plan(0, ()), options=""
    )


def _pack(numbers: Iterable[int]) -> bytes:
    return array.array("I", numbers).tobytes()


def _allotment(function: Any, *arguments: Any) -> Allotment:
    fields = call_for_json(function, *arguments)
    slots, kept = tuple(fields["slots"]), frozenset(fields["kept"])
    return Allotment(
        fields["staging_chunks"], slots, kept, fields["size_bytes"], tuple(fields["cache_slots"])
    )
