"""Markdown tables, and the numbers in them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return ""
    value /= unit
    return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def spread(samples: Sequence[float]) -> str:
    """The median, with the least and the most."""
    ends = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
    return number(statistics.median(samples)) + ends


def megabytes(size_bytes: float) -> str:
    return number(size_bytes, 1e6)


def error(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.1e}".replace("e-0", "e-")
