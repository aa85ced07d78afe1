"""The installed libraries: what they export and need, and other ways to reach them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, Host, devices, inspect, load, native_dir
from flashmem_tvm.runtime.host import BINDING
from tests.runtime.builds import build

SYSTEM_LIBRARIES = r"(libstdc\+\+|libm|libgcc_s|libc|libdl|libpthread|ld-linux[\w-]*)\.so[.\d]*"


def output_of(*command):
    return subprocess.check_output(command, text=True)


def python(code, *arguments, launcher=(), **environment):
    # tvm_ffi spends seconds on importing torch, where that is installed.
    code = f"import sys; sys.modules['torch'] = None\n{code}"
    command = [*launcher, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def foreign_needs(library):
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", library))
    return [name for name in needed if not re.fullmatch(SYSTEM_LIBRARIES, name)]


def test_the_c_library_is_small_self_contained_and_exports_only_its_header(tmp_path):
    library = native_dir() / "lib/libflashmem.so"
    header = (native_dir() / "include/flashmem.h").read_text()
    declared = set(re.findall(r"FLASHMEM_API [\w *]+ (flashmem_\w+)\(", header))
    assert set(output_of("nm", "-D", "--defined-only", "-j", library).split()) == declared
    assert foreign_needs(library) == []
    assert foreign_needs(native_dir() / "lib" / BINDING) == ["libtvm_ffi.so"]
    alignments = re.findall(r"LOAD .* (0x\w+)\n", output_of("readelf", "-lW", library))
    assert min(int(alignment, 16) for alignment in alignments) >= 16 << 10
    output_of("strip", "-o", tmp_path / "stripped.so", library)
    assert (tmp_path / "stripped.so").stat().st_size < 500 << 10


def test_devices_are_chosen_by_type_or_index():
    listed = devices()
    for device in listed:
        assert device.limits.max_group_size >= 1
        with Engine(device=device.index) as engine:
            assert engine.device == device
    for kind in ("gpu", "cpu"):
        if matching := [device for device in listed if device.type == kind]:
            with Engine(device=kind) as engine:
                assert engine.device == matching[0]
        else:
            with pytest.raises(Error, match=f"there is no OpenCL {kind.upper()}"):
                Engine(device=kind)


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"FLASHMEM_OPENCL_LIBRARY": "libmissing.so"}, "cannot open the OpenCL library"),
        ({"FLASHMEM_OPENCL_LIBRARY": "libm.so.6"}, "the OpenCL library lacks clGetPlatformIDs"),
        ({"OCL_ICD_VENDORS": "{empty}", "OCL_ICD_FILENAMES": ""}, "OpenCL has no device; install"),
    ],
)
def test_without_a_driver_inspect_works_and_load_says_what_to_do(
    tmp_path, tiny, environment, message
):
    code = "from flashmem_tvm.runtime import *; print(inspect({0!r}).pages); load({0!r})"
    environment = {name: value.format(empty=tmp_path) for name, value in environment.items()}
    done = python(code.format(str(tiny.path)), **environment)
    assert done.stdout == "4\n"
    assert f"flashmem_tvm.errors.Error: {message}" in done.stderr


RUN = """
import sys, numpy as np, flashmem_tvm.runtime as runtime
path = sys.argv[1]
model = runtime.load(path, runtime.inspect(path).min_budget_bytes + 40_000)
inputs = {t.name: np.fromfile(f"{path}.{t.name}", t.dtype).reshape(t.shape) for t in model.inputs}
assert model.run(inputs)["y"].tobytes() == open(f"{path}.y", "rb").read()
model.submit(inputs)
print(model.device_name, {"tvm", "onnx"} & set(sys.modules))
"""


def test_running_imports_neither_tvm_nor_onnx_and_exits_cleanly_without_a_close(chain):
    done = python(RUN, chain.save_arrays())
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith(" set()\n")


@pytest.mark.opencl
def test_oclgrind_finds_no_misuse_of_the_api(chain):
    done = python(RUN, chain.save_arrays(), launcher=("oclgrind", "--check-api", "--data-races"))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Oclgrind")


@pytest.mark.opencl
def test_pixels_loader_is_found_behind_libraries_that_do_not_work(tmp_path, chain):
    devices()
    with open("/proc/self/maps") as maps:
        loader = next(line.split()[-1] for line in maps if "/libOpenCL" in line)
    for name in ("libOpenCL.so.1", "libOpenCL.so"):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / name], check=True)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "FLASHMEM_PIXEL_TARGET": loader}
    assert "no OpenCL 1.2 library was found" in python(RUN, chain.path, **environment).stderr
    (tmp_path / "libOpenCL-pixel.so").symlink_to(build("pixel"))
    done = python(RUN, chain.save_arrays(), **environment)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_binding_works_on_a_stock_rpc_server(chain, paths):
    import tvm
    from tvm import rpc

    class RemoteHost(Host):
        def tensor_from(self, array):
            return tvm.runtime.tensor(array, session.cpu())

        def empty_tensor(self, shape, dtype):
            tensor = tvm.runtime.empty(shape, dtype, session.cpu())
            return tensor, tensor.numpy

    server = rpc.Server("127.0.0.1", silent=True)
    try:
        session = rpc.connect("127.0.0.1", server.port)
        session.upload(str(native_dir() / "lib" / BINDING))
        host = RemoteHost(session.load_module(BINDING))
        assert devices(host)[0].name == devices()[0].name
        minimum = inspect(chain.path).min_budget_bytes
        with Engine(minimum, host=host) as engine:
            model = engine.load(chain.path)
            engine.set_pipeline([model])
            chain.check(model.run(chain.inputs))
            chain.check(model.submit(chain.inputs).result(30))
            assert len(model.profile(chain.inputs)) == model.info.launches
            assert model.stats.peak_bytes == minimum
            with pytest.raises(Error, match=r"^input 'ids' holds 1000 at position 0"):
                model.run({**chain.inputs, "ids": np.full((1, 20), 1000)})
        with load(paths.path, host=host) as model:
            for inputs in paths.other_inputs:
                for outputs in (model.run(inputs), model.submit(inputs).result(30)):
                    np.testing.assert_array_equal(outputs["y"], paths.reference(inputs))
        with pytest.raises(Error, match=r"^budget 1 KiB is too small"):
            load(chain.path, "1KiB", host=host)
    finally:
        server.terminate()
