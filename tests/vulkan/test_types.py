"""The runtime's own declarations of Vulkan, against the Khronos header."""

import re
import subprocess
from pathlib import Path

from tests.runtime.builds import SOURCE

OURS = (SOURCE / "device/vulkan/types.h").read_text()
THEIRS = Path("/usr/include/vulkan/vulkan_core.h").read_text()


def test_every_layout_and_number_is_the_headers():
    names = {
        re.sub(r"_BIT(_EXT)?$", "", name)[3:].replace("_", ""): name
        for name in re.findall(r"\bVK_\w+", THEIRS)
    }
    claims = [
        f"(uint64_t)(decltype(vk::k{name})){names[name.upper()]} == (uint64_t)vk::k{name}"
        for name in re.findall(r"\bk([A-Z]\w+) = [-~0-9]", OURS)
        if name not in ("Dispatchable", "Object")
    ]
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", OURS, re.DOTALL | re.MULTILINE):
        claims.append(f"sizeof(Vk{name}) == sizeof(vk::{name})")
        if "FLASHMEM_VK_TYPE" in body:
            claims.append(f"vk::{name}().sType == {names['STRUCTURETYPE' + name.upper()]}")
        fields = re.findall(r"(\w+)(?:\[\d+\])?(?:\{\}| = [^,;]+)?[,;]", body)
        claims += (
            f"offsetof(Vk{name}, {field}) == offsetof(vk::{name}, {field})"
            for field in fields
            if not field.startswith("unused")
        )
    assert len(claims) > 350
    source = '#include <vulkan/vulkan_core.h>\n#include "device/vulkan/types.h"\n'
    source += "using namespace flashmem;\n" + "".join(f"static_assert({c});\n" for c in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{SOURCE}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
