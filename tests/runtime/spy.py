"""The forwarding OpenCL library, for any test that counts or disturbs what reaches the device.

Import both fixtures into a conftest, then pass `host=spy.host` to `load` or `Engine`.
"""

import ctypes
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
import tvm_ffi

from flashmem_tvm.runtime import Host, devices, native_dir
from flashmem_tvm.runtime.host import BINDING
from tests.runtime.builds import build

_COUNTERS = (
    *("device_bytes", "peak_bytes", "allocations", "objects", "calls"),
    *("launches", "launch_events", "most_queued", "source_builds", "copied_bytes", "refusals"),
    *("arguments", "flushes", "waits"),
)
_PER_TEST = (
    *("peak_bytes", "allocations", "calls", "most_queued"),
    *("source_builds", "copied_bytes", "refusals"),
)
_CONTROLS = (
    *("fail_at", "stay_failed", "upload_delay_us", "launch_delay_us", "poison"),
    *("max_image_height", "max_kernel_group_size", "phone", "pitch_texels", "refuse_views"),
    *("as_nvidia", "kill_at", "imports", "version", "stale_binaries", "low_priorities"),
)
PHONES = {"adreno": 1, "mali": 2}  # Values of `phone`.


class Spy(ctypes.Structure):
    """The library's live state; native/spy.h describes each field."""

    _fields_ = [(name, ctypes.c_int64) for name in (*_COUNTERS, *_CONTROLS)]
    host: Host
    library: Path


def load_spy(kind, api, library, folder):
    # A runtime opens one API's library for good, so the spy gets a copy of the runtime to itself.
    copy = shutil.copy(native_dir() / "lib" / BINDING, folder)
    host = Host(tvm_ffi.load_module(copy))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"FLASHMEM_{api.upper()}_LIBRARY", str(library))
        devices(host, api)
    state = ctypes.CDLL(str(library)).spy_state
    state.restype = ctypes.c_void_p
    spy = kind.from_address(state())
    spy.host, spy.library = host, library
    return spy


@pytest.fixture(scope="session")
def loaded_spy(tmp_path_factory: pytest.TempPathFactory) -> Spy:
    return load_spy(Spy, "opencl", build("spy"), tmp_path_factory.mktemp("spy"))


@pytest.fixture
def spy(loaded_spy: Spy) -> Iterator[Spy]:
    """Starts with no peaks and no disturbance, and fails a test that leaks an OpenCL object."""
    for name in (*_PER_TEST, *_CONTROLS):
        setattr(loaded_spy, name, 0)
    before = loaded_spy.objects, loaded_spy.device_bytes
    yield loaded_spy
    assert (loaded_spy.objects, loaded_spy.device_bytes) == before
