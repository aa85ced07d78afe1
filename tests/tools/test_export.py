"""Exported folders and model libraries, used from C with no Python and no TVM."""

import ctypes
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm import Error
from flashmem_tvm.tools.export import export
from tests.choosing_model import write_doubler
from tests.frontends.harness import assert_close, floats, run_onnxruntime
from tests.runtime.packages import write_chain
from tests.runtime.test_library import foreign_needs, output_of
from tests.runtime.test_reading import cached_fraction, evict
from tests.small_models import dense
from tests.tools.apps import build_example, run_example

LIBRARY = "lib/libflashmem_mon_mod_le_v2.so"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / 'mon modèle "v2";.fmem'
    return write_chain(path, layers=40, rows=4096)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, chain, large):
    """One folder with both kinds of export, moved after it was written."""
    root = tmp_path_factory.mktemp("export")
    export(chain.path, root / "first")
    export(large.path, root / "first", embed=True)
    return (root / "first").rename(root / "my app [1]")


@pytest.fixture(scope="module")
def programs(exported):
    return build_example(exported)


def test_the_example_runs_the_folders_package_within_its_budget(
    exported, programs, chain, tmp_path
):
    command = [programs / "run", exported / "chain.fmem", "0.5"]
    output, printed = run_example(command, chain.inputs, tmp_path)
    assert output == chain.expected.tobytes()
    assert int(re.search(r"(\d+) bytes at the peak", printed)[1]) <= 512 << 10 < chain.page_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0"], "input ids: int64, 160 bytes"),
        (["64MB"], "a number of MiB"),
        (["0.1"], "is too small for"),
        (["0", "/dev/null", "/dev/null", "/dev/null"], "has 0 bytes, and input x takes"),
        (["0", "--entry", "other"], "name or number after --entry"),
        (["0", "--entry", "7"], "no entry 7"),
    ],
)
def test_the_example_explains_a_mistake(exported, programs, arguments, message):
    command = [programs / "run", exported / "chain.fmem", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (1, True)


def test_the_example_takes_an_inputs_sizes_and_prints_the_outputs(programs, tmp_path):
    command = [programs / "run", write_doubler(tmp_path / "m.fmem"), "0"]

    def run(*files):
        return subprocess.run([*command, *files], capture_output=True, text=True, cwd=tmp_path)

    for rows, suffix in ((9, ""), (4, "@4x3")):
        (x := np.arange(rows * 3, dtype="float32").reshape(rows, 3)).tofile(tmp_path / "x")
        assert f"output y: {2 * rows}x3\n" in run(f"x{suffix}", f"x{suffix}", "y").stdout
        assert (tmp_path / "y").read_bytes() == np.tile(2 * x, (2, 1)).tobytes()
    assert "input x: float32, 1..9x3\n" in run().stderr
    mistakes = {"@5x3": "takes 60; write", "@4": "a size for each axis", "@10x3": "takes 1 to 9"}
    for suffix, message in mistakes.items():
        done = run(f"x{suffix}", f"x{suffix}", "y")
        assert done.returncode == 1 and message in done.stderr


def test_the_example_runs_the_chosen_entry_and_spares_its_inputs(programs, tmp_path):
    model, _ = dense(1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    flashmem.compile(model, tmp_path / "m.fmem", shapes=[{"x": (1, 64)}, {"x": (3, 64)}])
    (x := floats(3, 64)).tofile(tmp_path / "x")

    def run(*arguments):
        command = [programs / "run", "m.fmem", "0", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert "--entry 1, or --entry 3x64\n" in run().stderr
    for entry in ("1", "3x64"):
        assert run("--entry", entry, "x", entry).returncode == 0
        y = np.fromfile(tmp_path / entry, "float32").reshape(3, 64)
        assert_close({"y": y}, run_onnxruntime(model, {"x": x}))
    for output in ("./x", "m.fmem"):
        assert "is also an input" in run("--entry", "1", "x", output).stderr


def test_a_package_can_be_exported_to_its_own_folder(tmp_path):
    before = write_doubler(tmp_path / "m.fmem").stat()
    assert tmp_path / "m.fmem" in export(tmp_path / "m.fmem", tmp_path)
    assert os.path.samestat(before, (tmp_path / "m.fmem").stat())


def test_an_embedded_model_streams_from_its_librarys_file(exported, programs, large, tmp_path):
    evict(exported / LIBRARY)
    output, _ = run_example([programs / "run_mon_mod_le_v2", 4], large.inputs, tmp_path)
    assert output == large.expected.tobytes()
    # Loading the library's code reads ahead, but the package as a whole never enters memory.
    assert cached_fraction(exported / LIBRARY) < 0.7


def test_a_model_library_is_self_contained_and_adds_one_symbol(exported, large):
    def symbols(name):
        return set(output_of("nm", "-D", "--defined-only", "-j", exported / name).split())

    assert symbols(LIBRARY) == symbols("lib/libflashmem.so") | {"flashmem_embedded_mon_mod_le_v2"}
    assert foreign_needs(exported / LIBRARY) == []
    alignments = re.findall(r"LOAD .* (0x\w+)\n", output_of("readelf", "-lW", exported / LIBRARY))
    assert min(int(alignment, 16) for alignment in alignments) >= 16 << 10
    assert (exported / LIBRARY).stat().st_size - large.path.stat().st_size < 500 << 10


def test_a_library_that_moves_after_loading_still_finds_its_package(exported, large, tmp_path):
    class Source(ctypes.Structure):
        _fields_ = (
            *(("struct_size", ctypes.c_size_t), ("path", ctypes.c_char_p)),
            *(("memory", ctypes.c_void_p), ("offset", ctypes.c_uint64)),
            *(("length", ctypes.c_uint64), ("rest", ctypes.c_uint64)),
        )

    library = ctypes.CDLL(shutil.copy(exported / LIBRARY, tmp_path))
    moved = next(tmp_path.iterdir()).rename(tmp_path / "now here.so")
    source = Source(ctypes.sizeof(Source))
    library.flashmem_embedded_mon_mod_le_v2(ctypes.byref(source))
    assert os.path.samefile(source.path, moved)
    assert moved.read_bytes()[source.offset :][: source.length] == large.path.read_bytes()


def test_a_failed_export_says_why_and_writes_nothing(tmp_path, tiny, monkeypatch):
    folder = tmp_path / "out"
    (tmp_path / "page.fmem").write_text("<html>" * 20)
    with pytest.raises(Error, match="is not a FlashMem package"):
        export(tmp_path / "page.fmem", folder)
    for embed in (False, True):
        with pytest.raises(Error, match="the toolchain no-such-compiler was not found"):
            export(tiny.path, folder, embed=embed, toolchain="no-such-compiler")
    monkeypatch.setattr("flashmem_tvm.tools.export.MAX_LINKED_BYTES", 1000)
    with pytest.raises(Error, match="export it without --embed"):
        export(tiny.path, folder, embed=True)
    assert not folder.exists()
    with pytest.raises(Error, match=r"cannot export to .*Not a directory"):
        export(tiny.path, tmp_path / "page.fmem")
