"""Exported libraries: moved, and run by a new process that imports only TVM."""

import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.support import cc

from flashmem_tvm import Error
from flashmem_tvm.relax_build import transform
from tests.relax_build.modules import ROWS, W, X, assert_close, floats, layer, module_of, variable

AARCH64 = "aarch64-linux-gnu-g++"
BUDGET_BYTES = 16 << 20

# The kernel's own account of memory, from outside the runtime. PoCL's device memory is in it too.
CLIENT = r"""
import json, re, sys
import numpy as np, tvm

def memory(field):
    return int(re.search(field + r":\s*(\d+) kB", open("/proc/self/status").read())[1]) << 10

def run(path):
    library = tvm.runtime.load_module(path)
    main = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
    for _ in range(2):
        y = main(tvm.runtime.tensor(np.load(path + ".x.npy")))
    np.save(path + ".y.npy", y.numpy())
    return library

ours = sorted(name for name in sys.modules if name.startswith("flashmem_tvm"))
mapped = "libflashmem" in open("/proc/self/maps").read()
earlier = [run(path) for path in sys.argv[1:-1]]
open("/proc/self/clear_refs", "w").write("5")
before = memory("VmRSS")
library = run(sys.argv[-1])
stats = json.loads(library.get_function("flashmem_stats", query_imports=True)())
print(json.dumps(stats | {"growth": memory("VmHWM") - before, "ours": ours, "mapped": mapped}))
"""


def run_in_new_process(*libraries):
    """Each library has its input beside it, and gets its output there. Reports on the last."""
    command = [sys.executable, "-c", CLIENT, *map(str, libraries)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd="/").stdout)


def small(weight=W):
    return module_of(lambda x: layer(x, weight), variable())


def run_here(library):
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(X)).numpy()


def test_weights_ten_times_the_budget_stream_from_a_moved_library(tmp_path):
    width, layers = 512, 160
    weights = np.lib.format.open_memmap(tmp_path / "w.npy", "w+", "float32", (layers, width, width))
    assert weights.nbytes >= 10 * BUDGET_BYTES
    x = floats(ROWS, width)
    expected = [x.astype("float64")]
    for at, weight in enumerate(weights):
        weight[:] = floats(width, width, seed=at) / np.sqrt(width)
        expected.append(np.tanh(expected[-1] @ weight))

    def body(x, *parameters):
        for parameter in parameters:
            x = layer(x, parameter)
        return x

    # The short one has the same kernel, and brings in the driver, which no budget covers.
    (tmp_path / "built").mkdir()
    for name, count in (("short.so", 2), ("long.so", layers)):
        parameters = [variable(f"w{at}", (width, width)) for at in range(count)]
        module = module_of(body, variable(shape=x.shape), *parameters, num_input=1)
        module = transform(BUDGET_BYTES, list(weights[:count]), page_size="1MiB")(module)
        relax.build(module, "llvm").export_library(tmp_path / "built" / name)
        np.save(tmp_path / "built" / f"{name}.x.npy", x)
    del module
    moved = (tmp_path / "built").rename(tmp_path / "moved")

    report = run_in_new_process(moved / "short.so", moved / "long.so")
    assert_close(np.load(moved / "long.so.y.npy"), expected[-1])
    assert report["peak_bytes"] <= BUDGET_BYTES
    assert BUDGET_BYTES // 2 < report["growth"] <= BUDGET_BYTES
    assert report["bytes_read"] >= weights.nbytes - BUDGET_BYTES
    # `import tvm` found the loader, and paid for nothing else.
    assert not report["mapped"]
    assert {name.removeprefix("flashmem_tvm") for name in report["ours"]} == {
        *("", ".errors", ".relax_build", ".relax_build.loader")
    }


def test_a_side_file_is_found_beside_the_moved_library(tmp_path):
    (built := tmp_path / "built").mkdir()
    module = transform(side_file=built / "weights.fmem")(small())
    relax.build(module, "llvm").export_library(built / "model.so")
    assert (built / "weights.fmem").read_bytes()[:56] not in (built / "model.so").read_bytes()
    moved = built.rename(tmp_path / "moved")
    assert_close(run_here(moved / "model.so"), np.tanh(X @ W))

    transform(side_file=moved / "weights.fmem")(small(2 * W))
    with pytest.raises(Error, match=r"weights\.fmem, which is missing or belongs to another build"):
        run_here(moved / "model.so")


def test_a_package_too_large_to_link_asks_for_a_side_file(monkeypatch):
    monkeypatch.setattr("flashmem_tvm.relax_build.offload.MAX_LINKED_BYTES", W.nbytes)
    with pytest.raises(Error, match="give side_file="):
        transform()(small())


def test_libraries_with_different_weights_coexist_and_outlive_their_files(tmp_path):
    libraries = []
    for factor in (1, 2):
        path = tmp_path / f"times {factor}.so"
        relax.build(transform()(small(factor * W)), "llvm").export_library(path)
        subprocess.run(["strip", path], check=True)
        libraries.append(tvm.runtime.load_module(str(path)))
        path.unlink()
    for factor, library in enumerate(libraries, 1):
        y = relax.VirtualMachine(library, tvm.cpu())["main"](tvm.runtime.tensor(X))
        assert_close(y.numpy(), np.tanh(X @ (factor * W)))


def test_damaged_weights_in_a_library_are_an_error(tmp_path):
    path = tmp_path / "model.so"
    relax.build(transform()(small(3 * W)), "llvm").export_library(path)
    data = bytearray(path.read_bytes())
    data[data.index(b"FLASHMEM") + (16 << 10)] ^= 1
    path.write_bytes(data)
    with pytest.raises(Error, match="is damaged"):
        run_here(path)


def test_another_compiler_through_fcompile(tmp_path):
    executable = relax.build(transform()(small(4 * W)), "llvm")
    executable.export_library(tmp_path / "model.so", fcompile=cc.cross_compiler("clang"))
    assert_close(run_here(tmp_path / "model.so"), np.tanh(X @ (4 * W)))


@pytest.mark.skipif(not shutil.which(AARCH64), reason=f"{AARCH64} is not installed")
def test_a_cross_compiled_library_holds_the_same_package_aligned(tmp_path):
    transform(side_file=tmp_path / "model.fmem")(small())
    target = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    executable = relax.build(transform()(small()), target)
    executable.export_library(tmp_path / "model.so", fcompile=cc.cross_compiler(AARCH64))
    data = (tmp_path / "model.so").read_bytes()
    assert struct.unpack_from("<H", data, 18) == (183,)  # e_machine: EM_AARCH64
    assert data.index((tmp_path / "model.fmem").read_bytes()) % (16 << 10) == 0
