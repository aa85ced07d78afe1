"""An exception that nothing foresaw, such as one of TVM's, as an error that a user can act on."""

import contextlib
import traceback
from collections.abc import Iterator

from flashmem_tvm.errors import Error
from flashmem_tvm.support import progress
from flashmem_tvm.support.wording import last_line


@contextlib.contextmanager
def explaining_faults(work: str) -> Iterator[None]:
    """The exception stays the error's `__cause__`."""
    try:
        yield
    except (Error, Warning):
        raise
    except Exception as fault:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(fault.__traceback__)]
        if progress.__file__ in files:  # The caller's own, from its callback.
            raise
        raise _as_error(work, fault) from fault


def _as_error(work: str, fault: Exception) -> Exception:
    if isinstance(fault, MemoryError):
        return Error(f"{work} ran out of memory; free some, or use smaller shapes")
    if isinstance(fault, OSError):
        return Error(f"{work} failed: {fault}; check the path, and that its disk has room")
    return Error(
        f"{work} failed on a fault in FlashMem or TVM ({type(fault).__name__}: "
        f"{last_line(fault)}); please report it with the model. PYTHONDEVMODE=1 shows where"
    )
