"""Runs attention with ragged sizes and sampled settings, against onnxruntime.

passes/test_attention.py runs this under Oclgrind: python -m tests.schedules.sweep_attention FOLDER
"""

import random
import sys
from pathlib import Path

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from tests.compiler.sized import model_of
from tests.frontends.harness import assert_close, floats, run_onnxruntime

# The depth takes two slices, and the values are too wide for one group of some settings.
SHAPES = {"q": (2, 35, 70), "k": (2, 70, 39), "v": (2, 39, 70), "bias": (35, 39)}


def main(folder):
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in SHAPES.items())
    body = "s = MatMul(q, k) u = Add(s, bias) p = Softmax(u) y = MatMul(p, v)"
    model = model_of(f"g ({declared}) => (y) {{ {body} }}")
    inputs = {name: floats(*shape) for name, shape in SHAPES.items()}
    lowered = lower(load_model(model), Options.parse("source", "texture"))
    cases, chance = [(1, 0), (4, 0), (2, 1), (4, 1), (4, 2)], random.Random(0)

    def sampled(rows, staged):
        def choose(rule):
            small = (s for s in rule.settings() if s["items_m"] * s["items_n"] == 32)
            return chance.choice([s for s in small if (s["rows"], s["staged"]) == (rows, staged)])

        return choose

    path = Path(folder, "sweep.fmem")
    with path.open("wb") as file:
        builder = PackageBuilder(file)
        for case in cases:
            builder.add_entry(str(case), lowered, sampled(*case))
        builder.finish()
    with flashmem.load(path) as loaded:
        for case in cases:
            assert_close(loaded.run(inputs, entry=str(case)), run_onnxruntime(model, inputs), 1e-5)
        print(loaded.device_name)


if __name__ == "__main__":
    main(*sys.argv[1:])
