"""Hiding a GPU's matrix units, which phones lack, from every engine that runs on Vulkan."""

import json
import subprocess
from pathlib import Path

from flashmem_tvm.errors import Error

_NAME = "VK_LAYER_FLASHMEM_no_matrix_units"
_SOURCE = Path(__file__).with_name("no_matrix_units.c")


def hiding_environment(folder: Path) -> dict[str, str]:
    """The variables that load the layer. It is built in `folder`, unless it is there."""
    library, manifest = folder / "libno_matrix_units.so", folder / "no_matrix_units.json"
    command = ["cc", "-O1", "-shared", "-fPIC", str(_SOURCE), "-o", str(library)]
    if not library.exists() and subprocess.run(command).returncode:
        raise Error(f"cannot build {_SOURCE.name}; install Vulkan's headers (libvulkan-dev)")
    layer = {
        "name": _NAME,
        "type": "GLOBAL",
        "library_path": str(library),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "Hides cooperative matrices",
    }
    manifest.write_text(json.dumps({"file_format_version": "1.1.2", "layer": layer}))
    return {"VK_LAYER_PATH": str(manifest), "VK_INSTANCE_LAYERS": _NAME}
