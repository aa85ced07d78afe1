"""How well the pretrained SmolLM2-135M predicts a text, at each precision of its weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.talking import afresh, device_name
from benchmarks.workspace import Build, Workspace, python, run_benchmark

MODEL, TEXT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).with_suffix(".txt")
BUILDS = [Build(MODEL, f"--weights int{bits}") for bits in (4, 5, 6, 8)]
FLAGS = "--max-length", 512, "--cache", "fp32"


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    """GGUF files in the folder are taken to be of the same model."""
    workspace.folder.mkdir(parents=True, exist_ok=True)
    sources = {f"`{each.flags}`": [each.model, *each.flags.split()] for each in builds}
    sources |= {path.stem: [str(path)] for path in workspace.folder.glob("*.gguf")}
    package, rows = workspace.folder / "smol.fmem", {}
    for name, source in sources.items():
        python("flashmem_tvm", "compile", *source, *FLAGS, "-o", package)
        judged = "--against", MODEL, "--text", TEXT, "--max-tokens", 512, "--json"
        rows[name] = json.loads(python("flashmem_tvm", "check", package, *judged))
        rows[name]["package_bytes"] = package.stat().st_size
    return {"device": afresh(device_name), "weights": rows}


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure, prepare=lambda _workspace, _builds: None)
