"""The doctor's checks as the bytes that follow its program.

docs/format.md describes them, and runtime/doctor/suite.cc reads them.
"""

import importlib.metadata
import itertools
import struct
from collections.abc import Iterator

from flashmem_tvm.package.program import ALIGNMENT_BYTES
from flashmem_tvm.tools.doctor import declared, graphs

_MAGIC = b"FMCHECK1"


def suite_for(target: str) -> bytes:
    blocks: dict[bytes, int] = {}
    lines = [f"{importlib.metadata.version('flashmem-tvm')}, with kernels for {target}\n"]
    for check in (*graphs.checks(target), *declared.checks(target)):
        runs = ",".join(f"{number}*{count}" for number, count in _runs(check.package, blocks))
        facts = check.needs, check.tolerance, len(check.package), runs
        lines.append(" ".join(map(str, (check.name, ",".join(check.kernels), *facts))) + "\n")
    data, index = b"".join(blocks), "".join(lines).encode()
    return data + index + struct.pack("<QQ", len(data), len(index)) + _MAGIC


def _runs(package: bytes, blocks: dict[bytes, int]) -> Iterator[tuple[int, int]]:
    """Each block's number and how often it comes in a row, which keeps a large package small."""
    starts = range(0, len(package), ALIGNMENT_BYTES)
    own = (package[at : at + ALIGNMENT_BYTES].ljust(ALIGNMENT_BYTES, b"\0") for at in starts)
    for block, run in itertools.groupby(own):
        yield blocks.setdefault(block, len(blocks)), sum(1 for _ in run)
