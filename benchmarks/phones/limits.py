"""Which packages are compiled, and what their kernels must keep to."""

from collections.abc import Iterator
from typing import Any

from benchmarks.workspace import Build

LEAST_WAVES, LEAST_MULTIPLY_ADDS, MOST_INSTRUCTIONS_A_WEIGHT = 8, 0.6, 4
GRAPHS = ("resnet50", "vit_base", "mobilenet_v3", "yolo", "whisper_tiny_encoder")
LANGUAGE_MODELS = ("Llama 3.2 1B", "Qwen3-30B-A3B")
_HALF = "--weights fp16 --activations fp16 --arithmetic fp16"
# These decode as they multiply, or multiply four at once, so their share says something else.
_OTHER_LOOPS = ("--weights int4", "--arithmetic int8")
BUILDS = [
    *(Build(model, flags) for model in GRAPHS for flags in ("--weights fp16", _HALF)),
    Build("resnet50", "--weights int4"),
    *(
        Build(m, f"--arithmetic {kind}")
        for m in LANGUAGE_MODELS
        for kind in ("fp32", "fp16", "int8")
    ),
]


def faults(row: dict[str, Any]) -> Iterator[str]:
    where = f"{row['model']} {row['flags']} --target {row['target']} --api {row['api']}"
    for name in row["spilling"]:
        yield f"{where}: {name} spills"
    if row["target"] != "adreno":
        return
    if row["least_waves"] < LEAST_WAVES:
        yield f"{where}: {row['slowest']} runs at {row['least_waves']} waves"
    name, multiply_adds, instructions = row["heaviest"]
    if multiply_adds < LEAST_MULTIPLY_ADDS * instructions and row["flags"] not in _OTHER_LOOPS:
        yield f"{where}: {multiply_adds} of {instructions} in {name}'s loop are multiply-adds"
    if (cost := row.get("instructions_a_weight", 0)) > MOST_INSTRUCTIONS_A_WEIGHT:
        yield f"{where}: a 4-bit matrix-vector takes {cost} instructions a weight"
