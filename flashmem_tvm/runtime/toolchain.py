"""The runtime's libraries for another machine, built from the shipped sources and cached."""

import fcntl
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from tvm_ffi import libinfo

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import native_dir
from flashmem_tvm.support.atomic import atomic_write

# x86-64 code reaches only 2 GiB across a library, and the rest of the library needs some of that.
MAX_LINKED_BYTES = 1792 << 20
_LOG_LINES = 15


@functools.cache
def library(name: str, toolchain: str | None = None) -> Path:
    """The file lib`name`.so: the installed one, or one built with `toolchain`.

    `name` is "flashmem" (the C API), "flashmem_text" (the text library), "flashmem_ffi" (their
    tvm-ffi binding), "flashmem_rpc" (the agent on an RPC server) or "flashmem_tvm" (the executor
    behind exported libraries). The first two with "_static" are archives, which end in .a.
    "flashmem_doctor" is a program, without its checks.
    `toolchain` is a C++ compiler and its flags, or a `.cmake` toolchain file and its -D options.
    """
    file_name = f"lib{name}.{'a' if name.endswith('_static') else 'so'}"
    file_name = name if name == "flashmem_doctor" else file_name
    if toolchain is None:
        installed = native_dir() / "lib" / file_name
        if not installed.exists():
            raise Error(f"{installed} is missing; install FlashMem again")
        return installed
    tool, options = _cmake_options(toolchain)
    folder = cache_dir() / "builds" / _fingerprint(tool, options)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / file_name).exists():
                tree, headers = folder / "cmake", {"TVM_FFI_INCLUDE_DIRS": _ffi_headers()}
                build(native_dir() / "tvm", name, toolchain, tree, headers)
                with atomic_write(folder / file_name) as file:
                    file.write((tree / "lib" / file_name).read_bytes())
    except OSError as error:
        raise Error(
            f"cannot build in {folder}: {error.strerror}; "
            "set FLASHMEM_CACHE_DIR to a writable folder"
        ) from error
    return folder / file_name


def build(
    project: Path, target: str, toolchain: str, tree: Path, definitions: Mapping[str, str]
) -> None:
    """Builds a library of a CMake project, stripped, into `tree`/lib. A failure removes `tree`."""
    _, options = _cmake_options(toolchain)
    cmake = shutil.which("cmake")
    if cmake is None:
        raise Error("building a library needs CMake; install it with `pip install cmake`")
    is_new = not (tree / "CMakeCache.txt").exists()
    configure = [
        *("-S", str(project), "-B", str(tree)),
        *(("-G", "Ninja") if is_new and shutil.which("ninja") else ()),
        "-DCMAKE_BUILD_TYPE=Release",
        *(f"-DCMAKE_{kind}_LINKER_FLAGS=-s" for kind in ("SHARED", "MODULE")),
        *(
            f"-DCMAKE_{kind}_OUTPUT_DIRECTORY={tree / 'lib'}"
            for kind in ("LIBRARY", "ARCHIVE", "RUNTIME")
        ),
        *(f"-D{name}={value}" for name, value in definitions.items()),
        *options,
    ]
    make = ["--build", str(tree), "--target", target, "--parallel", str(os.cpu_count() or 1)]
    for arguments in (configure, make):
        done = subprocess.run(
            [cmake, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
        if done.returncode != 0:
            shutil.rmtree(tree, ignore_errors=True)
            log = "\n".join(done.stdout.decode(errors="replace").splitlines()[-_LOG_LINES:])
            raise Error(
                f"{toolchain} could not build the library {target}; give a toolchain that builds "
                f"C++17 for Linux or Android. The build ended with:\n{log}"
            )


def _cmake_options(toolchain: str) -> tuple[Path, list[str]]:
    """The file that `toolchain` names, and the options that make CMake use it."""
    remedy = "give a C++ compiler such as aarch64-linux-gnu-g++, or a .cmake toolchain file"
    try:
        first, *rest = [toolchain] if os.path.isfile(toolchain) else shlex.split(toolchain)
    except ValueError:
        raise Error(f"{toolchain!r} is not a toolchain; {remedy}") from None
    first = os.path.expanduser(first)
    if first.endswith(".cmake") and os.path.isfile(first):
        file = Path(first).absolute()
        return file, [f"-DCMAKE_TOOLCHAIN_FILE={file}", *rest]
    if (found := shutil.which(first)) is None:
        raise Error(f"the toolchain {first} was not found; {remedy}")
    file = Path(found).absolute()
    return file, [
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_CXX_COMPILER={file}",
        f"-DCMAKE_CXX_FLAGS={shlex.join(rest)}",
    ]


def cache_dir() -> Path:
    if chosen := os.environ.get("FLASHMEM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flashmem"


def _fingerprint(tool: Path, options: list[str]) -> str:
    status = tool.stat()
    facts = (options, status.st_size, status.st_mtime_ns, native_dir(), _ffi_headers())
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted(native_dir().rglob("*")):
        if file.is_file() and file.parent.name != "lib":
            digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _ffi_headers() -> str:
    return f"{libinfo.find_include_path()};{libinfo.find_dlpack_include_path()}"
