import dataclasses

import pytest

from tests.runtime.packages import write_chain
from tests.runtime.spy import loaded_spy, spy  # noqa: F401
from tests.vulkan.mode import on_vulkan
from tests.vulkan.spy import loaded_vulkan_spy, vulkan_spy  # noqa: F401


@pytest.fixture(autouse=True)
def empty_kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHMEM_CACHE_DIR", str(tmp_path / "kernels"))


@pytest.fixture
def chain_for(tmp_path):
    """Writes the hand-made chain, with kernels for "vulkan" or "both"."""

    def write(api="vulkan", change=lambda kernel: kernel, **options):
        def edit(program):
            kernels = (change(on_vulkan(each, api == "both")) for each in program.kernels)
            return dataclasses.replace(program, kernels=tuple(kernels))

        return write_chain(tmp_path / f"{api}.fmem", edit=edit, **options)

    return write
