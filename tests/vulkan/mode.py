"""With FLASHMEM_TEST_API=vulkan, whatever a test compiles or assembles is for Vulkan alone.

It then runs under the validation layer, and any message of that fails the test. The device takes
all of the allowance for padding, so that a smallest budget has no room to spare, as on OpenCL.
If FLASHMEM_VULKAN_LIBRARY names a loader, the tests run straight on that instead.
"""

import dataclasses
import os

ON_VULKAN = os.environ.get("FLASHMEM_TEST_API") == "vulkan"
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}


def is_complaint(text):
    return any(f"Validation {kind}" in text for kind in ("Error", "Warning", "Performance"))


def enter():
    from flashmem_tvm.codegen.targets import TARGETS, Api
    from flashmem_tvm.compiler import api, options
    from flashmem_tvm.relax_build import offload
    from tests.runtime.builds import build

    if "FLASHMEM_VULKAN_LIBRARY" not in os.environ:
        spy = {"FLASHMEM_VULKAN_LIBRARY": str(build("vulkan_spy")), "FLASHMEM_SPY_PADS": "1"}
        os.environ.update(VALIDATION | spy)
    api.compile.__kwdefaults__["api"] = offload.transform.__kwdefaults__["api"] = "vulkan"
    parse = options.Options.parse
    parse.__defaults__ = (*parse.__defaults__[:-1], "vulkan")
    TARGETS.update({name: dataclasses.replace(t, api=Api.VULKAN) for name, t in TARGETS.items()})


def on_vulkan(kernel, keeps_source=False):
    """One of the hand-made packages' kernels."""
    from tests.vulkan.shaders import shader_of

    shader = shader_of(kernel.name, kernel.group_size)
    return dataclasses.replace(kernel, source=kernel.source * keeps_source, shader=shader)


def for_api(kernel):
    return on_vulkan(kernel) if ON_VULKAN else kernel
