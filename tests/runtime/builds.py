"""Builds the tests' native programs from this checkout, once for each version of their sources."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NATIVE = Path(__file__).parent / "native"
SOURCE = ROOT / "runtime/src"
RUNTIME = sorted(SOURCE.rglob("*.cc"))
HEADERS = [*ROOT.glob("runtime/include/*.h"), *SOURCE.rglob("*.h")]
READER = [path for path in RUNTIME if path.parent.name in ("base", "package")]
READER.append(SOURCE / "memory/allotment.cc")
_TEXT_HEADERS = [ROOT / "runtime/text/error.h", ROOT / "runtime/text/utf8.h"]
TOKENIZER = [*_TEXT_HEADERS, *sorted(ROOT.glob("runtime/text/tokenizer*"))]
TEMPLATE = [*_TEXT_HEADERS, *sorted(ROOT.glob("runtime/text/template*"))]
TEXT = sorted(ROOT.glob("runtime/text/*"))
WRAPPED = [
    f"-Wl,--wrap={name}"
    for name in ("malloc", "free", "pread64", "pthread_create", "madvise", "munmap")
]
FUZZ = ["-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
# Sanitizers of older compilers cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "-R"]
# The compiler, the runtime's sources that go in, and flags, by the name of a file in `native`.
PROGRAMS = {
    "spy": ("c++", [], ["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]),
    "vulkan_spy": ("c++", [], ["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]),
    "tokenizer_driver": (
        "c++",
        TOKENIZER,
        ["-O1", "-shared", "-fPIC", "-static-libstdc++", "-Wl,--exclude-libs,ALL", *WRAPPED[:2]],
    ),
    "tokenizer_fuzz": ("clang++", TOKENIZER, FUZZ),
    "template_fuzz": ("clang++", TEMPLATE, FUZZ),
    "conversation_fuzz": (
        "clang++",
        [SOURCE / "base/checksum.cc", SOURCE / "base/file.cc", *TEXT],
        [*FUZZ, "-O0"],
    ),
    "pixel": ("c++", [], ["-shared", "-fPIC"]),
    "audit": ("c++", TEXT + RUNTIME, ["-static-libstdc++", "-Wl,--exclude-libs,ALL", *WRAPPED]),
    "stress": ("clang++", RUNTIME, ["-fsanitize=thread"]),
    "fuzz": ("clang++", READER, FUZZ),
}


def build(name: str) -> Path:
    compiler, sources, flags = PROGRAMS[name]
    if not shutil.which(compiler):
        pytest.fail(f"{compiler} is missing; `make test` installs what the tests need")
    own = NATIVE / f"{name}.cc"
    digest = hashlib.sha256(repr(flags).encode())
    for path in [own, *sources, *sorted([*NATIVE.glob("*.h"), *HEADERS])]:
        digest.update(path.read_bytes())
    folder = ROOT / "build/tests"
    folder.mkdir(parents=True, exist_ok=True)
    output = folder / f"{name}-{digest.hexdigest()[:12]}"
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            # As one translation unit, which parses the standard headers only once.
            unit = "".join(f'#include "{path}"\n' for path in [*sources, own])
            common = ["-std=c++17", "-g1", "-pthread", "-D_FILE_OFFSET_BITS=64"]
            common += [f"-I{ROOT}/runtime/include", f"-I{ROOT}/runtime/src"]
            partial = folder / f"{name}.partial"
            command = [compiler, *common, *flags, "-xc++", "-", "-ldl", "-o", partial]
            subprocess.run(command, input=unit, text=True, check=True)
            partial.rename(output)
    return output


def fuzz(name, seeds, folder, runs, **environment):
    """Makes this many runs, or goes on for $FLASHMEM_FUZZ_SECONDS."""
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    seeded = len(list(corpus.iterdir()))
    seconds = int(os.environ.get("FLASHMEM_FUZZ_SECONDS", "0"))
    extent = f"-max_total_time={seconds}" if seconds else f"-runs={runs}"
    options = ["-seed=1", extent, "-timeout=10", "-malloc_limit_mb=64"]
    command = [*FIXED_ADDRESSES, build(name), *options, f"-artifact_prefix={folder}/", corpus]
    # libFuzzer limits a peak of memory that a program inherits from its parent. `timeout` is small.
    done = subprocess.run(
        ["timeout", str(seconds + 240), *command],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stderr[-6000:]
    print(summary := done.stderr.splitlines()[-1])
    assert summary.startswith("Done")
    assert len(list(corpus.iterdir())) > seeded + 50  # It got past the first checks.
