"""Moving a file out of the system's page cache, or into it."""

import os
from pathlib import Path


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(path: Path) -> None:
    """Bring a file into the page cache."""
    with open(path, "rb", buffering=0) as file:
        block = bytearray(4 << 20)
        while file.readinto(block):
            pass
