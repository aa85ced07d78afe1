"""The plan that a package gets when nothing is known about its device."""

from collections.abc import Sequence

from flashmem_tvm.package.program import Page, Plan, SlotClass

# Beyond the slot in use: one being filled, and one to absorb uneven launches.
_SPARE_SLOTS = 2


def spread_evenly(pages: Sequence[int]) -> list[int]:
    """An order whose every start is spread evenly over `pages`, beginning with the first.

    Reading then overlaps computing from end to end; keeping a prefix would leave the flash idle.
    """
    bits = max(len(pages) - 1, 1).bit_length()
    return [pages[at] for at in sorted(range(len(pages)), key=lambda at: f"{at:0{bits}b}"[::-1])]


def default_plan(pages: Sequence[Page], slot_classes: Sequence[SlotClass]) -> Plan:
    lookahead = _SPARE_SLOTS * sum(each.capacity_bytes for each in slot_classes)
    return Plan(lookahead, tuple(spread_evenly(range(len(pages)))))
