"""Sizes and rates as people write them."""

import numbers
import re
from fractions import Fraction

from flashmem_tvm.errors import Error

# As a user may give it: in bytes, as text with a unit, or not at all.
Size = str | float | None
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(e\d{1,2})?\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?", re.ASCII)
_LIMIT_BYTES = 1 << 62


def parse_size(size: str | float) -> int:
    """Bytes in `64MiB`, `64 MB`, `0.5g` or a bare number.

    MB is 10^6 bytes and MiB is 2^20. A lone letter is binary, as in `docker run -m 64m`.
    """
    return _parse(size, size, "a size", "64MiB, 64 MB, 0.5g or a number of bytes")


def parse_rate(rate: str | float) -> int:
    """Bytes a second in `1.5GB/s`, or in anything that `parse_size` takes."""
    size = re.sub(r"(?i)\s*(/\s*s(ec)?|ps)\s*$", "", rate) if isinstance(rate, str) else rate
    return _parse(size, rate, "a rate", "1.5GB/s, 200 MiB/s or a number of bytes a second")


def format_size(size_bytes: float) -> str:
    """A short form for people, such as `20.5 MiB`."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} bytes"


def _parse(size: object, written: object, what: str, examples: str) -> int:
    amount: Fraction | float | None = None
    if isinstance(size, str):
        if len(size) < 100 and (match := _SIZE.fullmatch(size.strip().lower().replace("_", ""))):
            digits, exponent, prefix, suffix = match.groups("")
            power = "kmgt".index(prefix) + 1 if prefix else 0
            amount = Fraction(digits + exponent) * (1000 if suffix == "b" else 1024) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = int(size) if isinstance(size, numbers.Integral) else float(size)
    if amount is None:
        raise Error(f"{written!r} is not {what}; write it like {examples}")
    if not 1 <= amount <= _LIMIT_BYTES:
        raise Error(f"{written!r} is out of range for {what}; write it like {examples}")
    return int(amount)
