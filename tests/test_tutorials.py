"""Every tutorial runs as a user would run it, and ends with its error against a reference."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOWNLOADING = ("assistant", "mixture_of_experts", "text_generation")
TUTORIALS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.full_size] * (path.stem in DOWNLOADING))
    for path in sorted((ROOT / "tutorials").glob("*.py"))
]
EXTRAS = {"from_pytorch": ["torch", "onnxscript"], "from_litert": ["ai_edge_litert", "tflite"]}
ARGUMENTS = {"remote_tuning": ["1"]}
PRINTED = {
    "first_model": r"budget 8MiB: .* read [1-9]\d+ KiB\nbudget None: .* read 0 KiB",
    "mixture_of_experts": r"512MiB: \d+% hits.*\n1GiB: [4-9]\d% hits",
    "assistant": r"(?is)of France.*Paris.*hears:.*Paris.*\d{3} MiB of weights in 9[0-6] MiB",
    "text_generation": r"\d{3} MiB of weights in 6\d MiB",
    "tvm_pass": r"(?s)Before:.*R\.matmul.*After:(?!.*matmul).*call_dps_packed",
    "remote_tuning": r"(?s)phone.*Trials\s+[1-9]",
}


@pytest.mark.parametrize("tutorial", TUTORIALS)
def test_tutorial(tutorial, tmp_path, monkeypatch):
    for name in EXTRAS.get(tutorial.stem, []):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    monkeypatch.setenv("FLASHMEM_CACHE_DIR", str(tmp_path))
    if tutorial.stem in (*DOWNLOADING, "from_pytorch"):
        monkeypatch.delenv("PYTHONPATH")
    command = [sys.executable, tutorial, *ARGUMENTS.get(tutorial.stem, [])]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=1800)
    assert re.search(PRINTED.get(tutorial.stem, "error"), printed), printed
    assert float(printed.rpartition("error ")[2]) < 1e-4
