"""The budget at which a package is profiled and planned."""

from flashmem_tvm.errors import Error
from flashmem_tvm.support.units import format_size


def streaming_budget(min_budget_bytes: int, weight_bytes: int, asked_bytes: int | None) -> int:
    """The one that was asked for, or else the smallest plus a tenth of the weights."""
    if asked_bytes is None:
        return min_budget_bytes + weight_bytes // 10
    if asked_bytes < min_budget_bytes:
        raise Error(
            f"budget {format_size(asked_bytes)} is too small for the package: it needs at "
            f"least {min_budget_bytes} bytes, or {format_size(min_budget_bytes)}; "
            "raise it, or compile with a smaller page size"
        )
    return asked_bytes
