"""Writing a file so that readers see either the old content or all of the new."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from flashmem_tvm.errors import Error


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path` that replaces it when the block ends without error."""
    path = Path(path)
    temporary = path.parent / f".flashmem-{secrets.token_hex(6)}.tmp"
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror or error}; "
            "choose a file in a folder that exists, is writable and has room"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
