"""The runtime built from its shipped sources with a toolchain of the user's."""

import dataclasses
import shutil
import struct
import subprocess

import pytest

from flashmem_tvm import Error
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.runtime.toolchain import library
from flashmem_tvm.tuning.trial import Subject, measure
from tests.runtime.builds import ROOT, RUNTIME, SOURCE
from tests.schedules import sized

AARCH64 = "aarch64-linux-gnu-g++"
needs_cross_compiler = pytest.mark.skipif(not shutil.which(AARCH64), reason=f"no {AARCH64}")


def test_a_runtime_from_a_toolchain_file_is_built_once_and_runs_remotely(pool, sample, tmp_path):
    file = tmp_path / "this machine.cmake"
    file.write_text('set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_CXX_COMPILER "c++")\n')
    toolchain = f"'{file}' -DCMAKE_BUILD_TYPE=None"  # Unoptimised, which builds soonest.
    pool = dataclasses.replace(pool, toolchain=toolchain)
    with pool.load(sample.path) as model:
        sample.check(model.run(sample.inputs))
    built = library("flashmem_ffi", toolchain)
    assert built.read_bytes() != library("flashmem_ffi").read_bytes()
    before = built.stat().st_mtime_ns
    library.cache_clear()  # As in a tuner's worker, which then times batch after batch.
    subject = Subject.of(sized.product(4, 8, 8).kernel, {})
    for _ in range(2):
        assert measure(subject, TARGETS["gpu"], [], pool, 60) == []
    assert library("flashmem_ffi", toolchain) == built
    assert built.stat().st_mtime_ns == before


@needs_cross_compiler
def test_the_runtimes_records_keep_their_sizes_on_arm():
    unit = "".join(f'#include "{path}"\n' for path in RUNTIME)
    flags = ["-std=c++17", "-fsyntax-only", f"-I{ROOT}/runtime/include", f"-I{SOURCE}"]
    done = subprocess.run([AARCH64, *flags, "-xc++", "-"], input=unit, text=True)
    assert done.returncode == 0


@needs_cross_compiler
def test_a_cross_compiler_gives_a_library_for_its_machine():
    built = library("flashmem_rpc", f"{AARCH64} -mcpu=cortex-a53")
    assert struct.unpack_from("<H", built.read_bytes(), 18) == (183,)  # e_machine: EM_AARCH64
    assert b"[libtvm_ffi.so]" in subprocess.check_output(["readelf", "--dynamic", built])


@pytest.mark.parametrize(
    ("toolchain", "message"),
    [
        ("no-such-compiler", "was not found"),
        ("missing.cmake", "was not found"),
        ("", "is not a toolchain"),
        ("'c++", "is not a toolchain"),
        ("c++ --no-such-flag", "could not build the library flashmem_rpc"),
    ],
)
def test_a_bad_toolchain_is_explained(toolchain, message):
    with pytest.raises(Error, match=message):
        library("flashmem_rpc", toolchain)
