"""A package and the runtime as a folder that an app can build against, without Python or TVM."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from flashmem_tvm import runtime
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.language import is_language
from flashmem_tvm.runtime.toolchain import MAX_LINKED_BYTES, build, library
from flashmem_tvm.support.atomic import atomic_write, refuse_overwriting
from flashmem_tvm.support.units import format_size
from flashmem_tvm.tools.doctor import PROGRAM, target_of, write_doctor

# The shipped files that every export has, by their place in it.
_COMMON = {
    "include/flashmem.h": "include/flashmem.h",
    "lib/cmake/flashmem/flashmem-config.cmake": "export/flashmem-config.cmake",
    "example/CMakeLists.txt": "export/example/CMakeLists.txt",
    "example/run.c": "export/example/run.c",
}
_DOCTOR = f"bin/{PROGRAM}"
_TEXT_HEADER = "include/flashmem_text.h"
_FOR_LANGUAGE = {_TEXT_HEADER: _TEXT_HEADER, "example/chat.c": "export/example/chat.c"}


def export(
    package: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    embed: bool = False,
    toolchain: str | None = None,
    doctor: bool = True,
) -> list[Path]:
    """Writes the package, the runtime, its header, a CMake config and a C example to `folder`.

    A language model also gets the text library. With `embed`, the package and the libraries are
    one library. `toolchain` builds for another machine (see `runtime.toolchain`). `doctor` adds
    the program that checks a device. Other files in the folder stay. Returns those written.
    """
    runtime.inspect(package)
    package, folder = Path(package), Path(folder)
    program = read_program(package)
    has_text = is_language(program)
    shipped = _COMMON | (_FOR_LANGUAGE if has_text else {})
    sources = {place: runtime.native_dir() / file for place, file in shipped.items()}
    try:
        with tempfile.TemporaryDirectory(prefix="flashmem-") as scratch:
            _refuse_two_texts(folder, has_text, embed and _model_name(package) == "text")
            if embed:
                sources |= _embed(package, has_text, toolchain, Path(scratch))
            else:
                sources[f"{package.stem}.fmem"] = package
                sources["lib/libflashmem.so"] = library("flashmem", toolchain)
                if has_text:
                    sources["lib/libflashmem_text.so"] = library("flashmem_text", toolchain)
            if doctor:
                sources[_DOCTOR] = Path(scratch, PROGRAM)
                write_doctor(sources[_DOCTOR], target_of(program.target), toolchain)
            # A package may lie in the folder already, under the name that it gets there.
            missing = {p: x for p, x in sources.items() if (folder / p).resolve() != x.resolve()}
            refuse_overwriting([folder / place for place in missing], [package, toolchain])
            for place, source in missing.items():
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                with open(source, "rb") as original, atomic_write(folder / place) as copy:
                    shutil.copyfileobj(original, copy)
            if doctor:
                shutil.copymode(sources[_DOCTOR], folder / _DOCTOR)
    except OSError as error:
        raise Error(
            f"cannot export to {folder}: {error.strerror}: {error.filename}; "
            "choose a folder that is writable and has room"
        ) from error
    return sorted(folder / place for place in sources)


def _model_name(package: Path) -> str:
    """Only this form of the file's name reaches the build."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", package.stem))[:64] or "model"


def _refuse_two_texts(folder: Path, has_library: bool, has_model: bool) -> None:
    """The text library and an embedded model named "text" would have the same files."""
    if (header := folder / _TEXT_HEADER).is_file():
        is_model = b"flashmem_embedded_" in header.read_bytes()
        has_library, has_model = has_library or not is_model, has_model or is_model
    if has_library and has_model:
        raise Error(
            f"an embedded model named 'text' and the text library would both be {header}; "
            "rename that model's package, and export it to a fresh folder"
        )


def _embed(package: Path, has_text: bool, toolchain: str | None, scratch: Path) -> dict[str, Path]:
    """The model's library and its header, by their place in the export."""
    if (size_bytes := package.stat().st_size) > MAX_LINKED_BYTES:
        raise Error(
            f"{package} has {format_size(size_bytes)} and a library holds at most "
            f"{format_size(MAX_LINKED_BYTES)}; export it without --embed"
        )
    name, project = _model_name(package), runtime.native_dir() / "export"
    (scratch / "package.fmem").symlink_to(package.absolute())
    archive = library("flashmem_static", toolchain)
    definitions = {"FLASHMEM_MODEL": name, "FLASHMEM_ARCHIVE": str(archive)}
    if has_text:
        definitions["FLASHMEM_TEXT_ARCHIVE"] = str(library("flashmem_text_static", toolchain))
    build(project, "model", toolchain or os.environ.get("CXX") or "c++", scratch, definitions)
    header = scratch / "header"
    text = (project / "embedded.h.in").read_text().replace("@MODEL@", name)
    header.write_text(text.replace("@API@", "flashmem_text.h" if has_text else "flashmem.h"))
    file_name = f"lib/libflashmem_{name}.so"
    return {file_name: scratch / file_name, f"include/flashmem_{name}.h": header}
