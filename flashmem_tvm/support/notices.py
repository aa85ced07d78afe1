"""Notices: what a user should know about work that still succeeded."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any


class Notice(UserWarning):
    """The category of FlashMem's own warnings."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


@contextlib.contextmanager
def printed_as_notes() -> Iterator[None]:
    """Each different notice becomes one plain line on standard error."""
    show_other, shown = warnings.showwarning, set[str]()

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, Notice):
            show_other(message, category, *place)
        elif (line := " ".join(str(message).split())) not in shown:
            shown.add(line)
            print(f"note: {line}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = show  # type: ignore[assignment]
        yield
