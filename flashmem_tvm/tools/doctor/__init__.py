"""The doctor: a native program that checks a device, and the checks that it carries."""

import contextlib
import functools
import hashlib
import shutil
from pathlib import Path

from flashmem_tvm.codegen.targets import TARGETS, find_target
from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.toolchain import cache_dir, library
from flashmem_tvm.support.atomic import atomic_path, atomic_write

PROGRAM = "flashmem-doctor"


def target_of(named: str) -> str:
    """For a package's target, which may be one that this release does not have."""
    return named if named in TARGETS else "gpu"


def write_doctor(path: Path, target: str, toolchain: str | None = None) -> None:
    """The program, with the checks for `target` behind it in the same file."""
    program, checks = library("flashmem_doctor", toolchain), checks_for(target)
    with atomic_path(path) as temporary:
        shutil.copyfile(program, temporary)
        with open(temporary, "ab") as file:
            file.write(checks)
    path.chmod(0o755)


@functools.cache
def checks_for(target: str) -> bytes:
    """They take seconds to compile, so they are kept in the cache if that can be written."""
    digest = hashlib.sha256(find_target(target).name.encode())
    for source in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(source.read_bytes())
    kept = cache_dir() / "doctor" / digest.hexdigest()[:24]
    with contextlib.suppress(OSError):
        return kept.read_bytes()

    from flashmem_tvm.tools.doctor.suite import suite_for

    checks = suite_for(target)
    with contextlib.suppress(OSError, Error):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(kept) as file:
            file.write(checks)
    return checks
