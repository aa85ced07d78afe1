"""Writing a file so that readers see either the old content or all of the new."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from flashmem_tvm.errors import Error

FilePath = str | os.PathLike[str]


def refuse_overwriting(
    outputs: Iterable[FilePath | None], inputs: Iterable[FilePath | None]
) -> None:
    """No output may be an input, or another output, under any of its names."""
    given = [each for each in outputs if each is not None]
    files = [each for each in given if os.path.isfile(each)]
    for source in filter(None, inputs if files else ()):
        for output in files:
            if os.path.exists(source) and os.path.samefile(source, output):
                alias = f", {source}" * (os.path.abspath(source) != os.path.abspath(output))
                raise Error(f"the output {output} is also an input{alias}; choose another name")
    places = [os.path.realpath(x) for x in given if x in files or not os.path.exists(x)]
    if twice := [place for place in places if places.count(place) > 1]:
        raise Error(f"two outputs would both be {twice[0]}; give each a name of its own")


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Like `atomic_path`, with the temporary file open."""
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        yield file


@contextlib.contextmanager
def atomic_path(path: FilePath) -> Iterator[Path]:
    """Yields an empty file whose content `path` gets when the block ends without error.

    A link is followed, and a file keeps its mode. A pipe or a device is written to.
    """
    target, temporary = Path(os.path.realpath(path)), None
    try:
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        if old is not None and stat.S_ISDIR(old.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        is_file = old is None or target.is_file()
        folder = target.parent if is_file else Path(tempfile.gettempdir())
        temporary = folder / f".flashmem-{secrets.token_hex(6)}.tmp"
        temporary.touch(0o666 if old is None else 0o600, exist_ok=False)
        yield temporary
        with open(temporary, "rb") as file:
            if not is_file:
                with open(path, "wb") as stream:
                    shutil.copyfileobj(file, stream)
                return
            if old is not None:
                _inherit(file.fileno(), old)
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror or error}; "
            "choose a file in a folder that exists, is writable and has room"
        ) from error
    finally:
        if temporary is not None:
            with contextlib.suppress(OSError):
                temporary.unlink()


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Only root may give a file away, and some file systems have no modes."""
    for owner in (-1, old.st_uid):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
