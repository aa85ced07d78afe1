"""Limits that stop a damaged or hostile model from taking all memory or time.

Each is far above what real models need. docs/models.md lists them.
"""

import math
from collections.abc import Sequence

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.sizes import Extent, bound, bound_shape

MAX_RANK = 16
MAX_ELEMENTS = 2**30
MAX_NESTING = 24
MAX_OPERATORS = 200_000
MAX_UNROLLED_STEPS = 4096
MAX_TABLE_ENTRIES = 2**24
MAX_FOLDED_ELEMENTS = 2**20


class LimitExceeded(Error):
    """The model passes one of the limits. Reading it stops at once."""


def check_shape(what: str, shape: Sequence[Extent]) -> None:
    if len(shape) > MAX_RANK:
        raise LimitExceeded(
            f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}; check that the model file "
            "is intact"
        )
    most = bound(math.prod(size for size in shape if size != 0))  # type: ignore[misc]
    if min(bound_shape(shape), default=0) < 0 or most > MAX_ELEMENTS:
        raise LimitExceeded(
            f"{what} has shape {tuple(shape)}, but a tensor may hold 0 to {MAX_ELEMENTS:,} "
            "elements; use smaller input shapes, and check that the model file is intact"
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitExceeded(
            f"subgraphs or functions are nested more than {MAX_NESTING} deep; flatten the model, "
            "and check that no function calls itself"
        )


def check_unrolling(operator: str, steps: int) -> None:
    if steps > MAX_UNROLLED_STEPS:
        raise LimitExceeded(
            f"{operator} would be unrolled into {steps:,} steps, and the limit is "
            f"{MAX_UNROLLED_STEPS:,}; compile fewer steps, and run the package repeatedly"
        )


def check_table(operator: str, entries: int) -> None:
    """Some operators are compiled into a table of positions along one axis."""
    if entries > MAX_TABLE_ENTRIES:
        raise LimitExceeded(
            f"{operator} needs a table of {entries:,} positions, and the limit is "
            f"{MAX_TABLE_ENTRIES:,}; use smaller input shapes"
        )
