"""Keeps a message to a few lines, whatever the size of the model."""

import textwrap
from collections.abc import Iterable


def listed(items: Iterable[str], most: int = 8, separator: str = ", ") -> str:
    """The first items, and how many more there are."""
    every = list(items)
    if len(every) <= most + 1:
        return separator.join(every)
    return f"{separator.join(every[:most])} and {len(every) - most} more"


def last_line(failure: BaseException) -> str:
    """Where TVM and numpy put the cause."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    return textwrap.shorten(lines[-1], 300, placeholder=" ...")
