"""The forwarding Vulkan loader. Pass `host=vulkan_spy.host` to `load` or `Engine`."""

import ctypes
import shutil

import pytest

from tests.runtime.builds import build
from tests.runtime.spy import Spy, load_spy

ROLES = {"itself": 0, "baseline": 1, "card": 2}
_OWN = (
    *("role", "padding_bytes", "takes_allowance", "rejects_readers", "holds_readers"),
    *("recordings", "reordered", "skip_barriers", "imported"),
    *("submission_us", "shared_submissions", "fails_shared"),
)


class VulkanSpy(Spy):
    """native/vulkan_spy.cc describes each field."""

    _fields_ = (
        ("on_allocation", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _OWN),
        ("only", ctypes.c_char * 64),
    )


@pytest.fixture(scope="session")
def loaded_vulkan_spy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spy")
    return load_spy(VulkanSpy, "vulkan", shutil.copy(build("vulkan_spy"), folder), folder)


@pytest.fixture
def vulkan_spy(loaded_vulkan_spy):
    """Starts with every count at 0 and no disturbance, and fails a test that leaks an object."""
    ctypes.memset(ctypes.addressof(loaded_vulkan_spy), 0, ctypes.sizeof(VulkanSpy))
    yield loaded_vulkan_spy
    assert (loaded_vulkan_spy.objects, loaded_vulkan_spy.device_bytes) == (0, 0)
