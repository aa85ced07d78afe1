"""The budget at which a package is profiled and planned, and what to do about one too small."""

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import ALIGNMENT_BYTES, Program
from flashmem_tvm.runtime.allotment import Needs
from flashmem_tvm.support.units import format_size


def streaming_budget(program: Program, min_budget_bytes: int, asked_bytes: int | None) -> int:
    """The one that was asked for, or else the smallest plus a tenth of the weights."""
    if asked_bytes is None:
        return min_budget_bytes + program.weight_bytes // 10
    if asked_bytes < min_budget_bytes:
        raise Error(
            f"budget {format_size(asked_bytes)} is too small for the package: it needs at "
            f"least {min_budget_bytes} bytes, or {format_size(min_budget_bytes)}; "
            + budget_remedy(program, min_budget_bytes - asked_bytes)
        )
    return asked_bytes


def budget_remedy(program: Program, missing_bytes: int) -> str:
    """Names only what could save that much, as the runtime's own message does."""
    needs = Needs(program)
    missing_bytes -= max(needs.min_room_bytes - needs.staging_bytes - 2 * ALIGNMENT_BYTES, 0)
    arena_bytes = max(entry.arena_bytes for entry in program.entries)
    if missing_bytes <= 0:
        return "raise it, or compile with a smaller page size"
    if missing_bytes >= arena_bytes + program.state_bytes:
        return "raise it"
    if program.state_bytes > arena_bytes:
        return "raise it, or compile with less state, as a lower maximum length gives"
    return "raise it, or compile for smaller inputs, which need fewer activations"
