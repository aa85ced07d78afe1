"""Reads the small files beside a model's weights, and blames them for what is wrong in them."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flashmem_tvm.errors import Error

Json = Mapping[str, Any]


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Blames the file for a value that is missing or of the wrong kind."""
    try:
        yield
    except OSError as failure:
        raise Error(f"cannot read {what}: {failure.strerror}; download it again") from None
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as failure:
        cause = f"it lacks {failure}" if isinstance(failure, KeyError) else str(failure)
        raise Error(f"{what} is damaged ({cause[:300]}); download it again") from None


def read_file(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")
    return data


def read_json(path: Path) -> Json:
    """The object in a file, or an empty one if there is no such file."""
    if not is_there(path):
        return {}
    with reading(path):
        document = json.loads(read_file(path))
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
    return document


def is_there(path: Path) -> bool:
    """A broken link counts, so that reading it fails rather than the file being passed over."""
    return path.exists() or path.is_symlink()
