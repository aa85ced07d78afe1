"""One full-size model of each family in float32, against onnxruntime."""

from collections.abc import Sequence
from typing import Any

import flashmem_tvm as flashmem
from benchmarks.workspace import Build, Workspace, run_benchmark

NAMES = (
    *("sd_unet", "sam2_encoder", "deepvit", "gpt_neo_small", "llama", "vit_base", "resnet50"),
    *("mobilenet_v3", "yolo", "whisper_tiny_encoder", "whisper_tiny_decoder"),
    "depth_anything_small",
)


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    rows = {}
    for build in builds:
        with flashmem.load(workspace.package(build)) as model:
            error = workspace.error(build, model.run(workspace.inputs(build)))
        rows[build.model] = {"error": error}
    return {"device": model.device_name, "models": rows}


if __name__ == "__main__":
    run_benchmark(__doc__, list(map(Build, NAMES)), measure)
