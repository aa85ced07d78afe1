"""Where a package's bytes come from, how fast, and what that does to the page cache."""

import ctypes
import mmap
import os
import shutil
import subprocess
import time
import zipfile

import numpy as np
import pytest
import tvm_ffi

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, inspect, load, native_dir
from flashmem_tvm.runtime.host import Host
from tests.runtime.builds import NATIVE
from tests.runtime.packages import WIDTH, write_chain
from tests.runtime.spy import PHONES


def present_fraction(mapping):
    address = np.frombuffer(mapping, "uint8").ctypes.data
    flags = (ctypes.c_ubyte * -(-len(mapping) // mmap.PAGESIZE))()
    size = ctypes.c_size_t(len(mapping))
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), size, flags) == 0
    return np.mean(np.array(flags) & 1)


def cached_fraction(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        return present_fraction(mapping)


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_fraction(path) > 0:
        pytest.skip("this file system keeps its files in memory")


@pytest.fixture(params=["copy", "mapped"])
def route(request, spy):
    """Engine options for each upload route."""
    if request.param == "mapped":
        spy.phone, spy.pitch_texels = PHONES["mali"], WIDTH // 4
    return {"upload_route": request.param, "host": spy.host}


@pytest.fixture
def archive(tmp_path, chain):
    """A zip file with the package stored at an odd offset; that offset; and its length."""
    path = tmp_path / "app.apk"
    with zipfile.ZipFile(path, "w") as file:
        file.write(chain.path, "assets/m.fmem")
        file.writestr("after", "more bytes")
    offset = path.read_bytes().index(b"FLASHMEM")
    assert offset % 2 == 1
    return path, offset, chain.path.stat().st_size


@pytest.mark.parametrize(
    ("mode", "swells"), [("auto", False), ("direct", False), ("buffered", True)]
)
def test_streaming_adds_to_the_page_cache_only_when_asked(tmp_path, mode, swells, route):
    sample = write_chain(tmp_path / "m.fmem", rows=4096)
    evict(sample.path)
    with load(sample.path, "4MiB", read_mode=mode, **route) as model:
        sample.check(model.run(sample.inputs))
    assert cached_fraction(sample.path) > 0.9 if swells else cached_fraction(sample.path) < 0.02


@pytest.mark.opencl
def test_streaming_does_not_carry_on_the_read_ahead_of_another_reader(tmp_path):
    sample = write_chain(tmp_path / "m.fmem", layers=60, rows=4096)
    evict(sample.path)
    with sample.path.open("rb") as file:
        file.read(1 << 20)
    with load(sample.path, "4MiB") as model:
        before = cached_fraction(sample.path)
        sample.check(model.run(sample.inputs))
    assert cached_fraction(sample.path) < min(before + 0.3, 0.7)


@pytest.mark.opencl
def test_a_cached_package_is_read_from_the_page_cache(tmp_path):
    def storage_bytes_for(mode):
        def counter():
            with open("/proc/self/io") as file:
                return int(dict(line.split(": ") for line in file)["read_bytes"])

        with load(sample.path, "4MiB", read_mode=mode) as model:
            model.run(sample.inputs)
            before = counter()
            sample.check(model.run(sample.inputs))
            return counter() - before

    sample = write_chain(tmp_path / "m.fmem", rows=4096)
    evict(sample.path)
    sample.path.read_bytes()
    if not os.path.exists("/proc/self/io") or storage_bytes_for("direct") < sample.page_bytes / 2:
        pytest.skip("this kernel does not count reads from storage")
    assert storage_bytes_for("auto") < sample.page_bytes / 10


@pytest.mark.parametrize("mode", ["auto", "direct", "buffered"])
def test_a_package_inside_a_zip_file_gives_the_same_bits(chain, archive, mode, route):
    path, offset, length = archive
    with Engine(inspect(path, offset=offset).min_budget_bytes, **route) as engine:
        model = engine.load(path, read_mode=mode, offset=offset, length=length)
        chain.check(model.run(chain.inputs))
        with pytest.raises(Error, match="too few for offset"):
            engine.load(path, offset=offset, length=2 * length)


@pytest.mark.opencl
@pytest.mark.parametrize("source", ["descriptor", "memory"])
def test_a_c_program_runs_a_package_with_the_installed_library(tmp_path, chain, archive, source):
    app, native = tmp_path / "app", native_dir()
    flags = ["-std=c99", "-D_XOPEN_SOURCE=700", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    paths = [f"-I{native}/include", f"-L{native}/lib", f"-Wl,-rpath,{native}/lib"]
    subprocess.run(["cc", *flags, *paths, NATIVE / "app.c", "-lflashmem", "-o", app], check=True)
    command = [app, source, *map(str, archive)]
    given = b"".join(array.tobytes() for array in chain.inputs.values())
    assert subprocess.check_output(command, input=given) == chain.expected.tobytes()
    short = subprocess.run(command, input=given[:-1], capture_output=True)
    assert short.stderr.startswith(b"1: input 'ids' has 159 bytes and must have 160")


@pytest.mark.parametrize("readers", [1, 8])
def test_read_rate_limits_all_readers_together_and_saves_no_credit(chain, readers):
    budget = inspect(chain.path).min_budget_bytes + 300_000
    with load(chain.path, budget, read_rate="3MB/s", readers=readers) as model:
        model.run(chain.inputs)
        time.sleep(0.3)
        chain.check(model.run(chain.inputs))
        flash_ms = model.stats.bytes_read / 3e3
        assert flash_ms <= model.stats.last_run_ms < 4 * flash_ms


def test_paths_may_have_spaces_accents_and_bytes_that_are_not_text(tmp_path, tiny):
    # Latin-1, a surrogate, a long form of zero, and a number beyond Unicode.
    odd = b"latin\xe9", b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80"
    for name in ("mon modèle 模型.fmem", *(os.fsdecode(each + b".fmem") for each in odd)):
        with pytest.raises(Error, match=r"cannot open .*\.fmem: No such file"):
            load(tmp_path / name)
        with load(shutil.copy(tiny.path, tmp_path / name)) as model:
            tiny.check(model.run(tiny.inputs))


def test_a_large_output_gets_its_memory_while_the_run_waits_for_the_flash(tmp_path, monkeypatch):
    sample = write_chain(tmp_path / "m.fmem", copies=(5 << 20) // (4 * WIDTH))
    try:
        mmap.mmap(-1, 1).madvise(23)
    except OSError:
        pytest.skip("MADV_POPULATE_WRITE needs Linux 5.14")
    mapping = mmap.mmap(-1, sample.expected.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    y = np.frombuffer(mapping, "float32").reshape(sample.expected.shape)
    monkeypatch.setattr(Host, "empty_tensor", lambda *_: (tvm_ffi.from_dlpack(y), lambda: y))
    with Engine(read_rate=sample.page_bytes // 2) as engine:
        future = engine.load(sample.path).submit(sample.inputs)
        while present_fraction(mapping) < 1 and not future.done():
            time.sleep(0.002)
        assert engine.stats.bytes_read < sample.page_bytes
        assert not y.any()
        sample.check(future.result())
