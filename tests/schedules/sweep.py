"""Runs every rule with ragged sizes, each weight format and sampled settings, against onnxruntime.

test_rules.py runs this under Oclgrind: python -m tests.schedules.sweep FOLDER PRECISION STORAGE
"""

import random
import sys
from pathlib import Path

import numpy as np

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.schedules.matmul import UNROLLED, Matmul
from tests.frontends.harness import assert_close, floats, ints, make_model, run_onnxruntime
from tests.small_models import node, rounded

INPUTS = {"image": floats(1, 3, 7, 5), "rows": floats(2, 5, 139), "ids": ints(3, -1, 70)}
INPUTS |= {"queries": floats(2, 3, 7), "keys": floats(2, 7, 5)}


def model(precision, weightless_too):
    """Separate branches, so that no operator hides another's error."""

    def convolution(*shape):
        # The reduction runs over the kernel's axes in the order in which the input is stored.
        return rounded(floats(*shape).reshape(shape[0], -1).T, precision).T.reshape(shape)

    nodes = [
        node("MatMul", ["rows", "wide"], ["cut"]),
        node("Conv", ["image", "kernel"], ["convolved"], pads=[1, 1, 1, 1], strides=[2, 1]),
        node("Conv", ["image", "depthwise"], ["filtered"], pads=[1, 1, 1, 1], group=3),
        node("Gather", ["table", "ids"], ["embedded"]),
    ]
    if weightless_too:
        nodes += [
            node("Transpose", ["rows"], ["turned"], perm=[0, 2, 1]),
            node("MatMul", ["rows", "turned"], ["batched"]),
            node("Softmax", ["rows"], ["soft"]),
            node("LayerNormalization", ["rows", "scale"], ["normal"]),
            node("MaxPool", ["image"], ["pooled"], kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
        ]
    constants = {
        "wide": rounded(floats(139, 70), precision),
        "kernel": convolution(6, 3, 3, 3),
        "depthwise": convolution(3, 1, 3, 3),
        "table": rounded(floats(73, 71), precision).T.copy(),
        "scale": floats(139),
    }
    outputs = [each.output[0] for each in nodes]
    if weightless_too:  # Scores that were outputs would have to be stored.
        nodes += [
            node("MatMul", ["queries", "keys"], ["scores"]),
            node("Softmax", ["scores"], ["shares"]),
            node("MatMul", ["shares", "rows"], ["attended"]),
        ]
        outputs.append("attended")
    return make_model(nodes, INPUTS, constants, outputs)


def main(folder, precision, storage):
    exact, source = (model(each, precision == "source") for each in ("source", precision))
    used = set()
    lowered = lower(load_model(exact), Options.parse(precision, storage, page_size="16KiB"))
    chance = random.Random(f"{precision} {storage}")

    def sampled(staged):
        def choose(rule):
            small = list(filter(is_small, rule.settings()))
            used.add(rule.name)
            return chance.choice([s for s in small if s.get("staged", staged) == staged] or small)

        return choose

    path = Path(folder, "sweep.fmem")
    with path.open("wb") as file:
        builder = PackageBuilder(file)
        for staged in Matmul.knobs["staged"]:
            builder.add_entry(str(staged), lowered, sampled(staged))
        builder.finish()
    with flashmem.load(path) as loaded:
        for entry in map(str, Matmul.knobs["staged"]):
            assert_close(loaded.run(INPUTS, entry=entry), run_onnxruntime(source, INPUTS), 1e-4)
        print(loaded.device_name, *sorted(used))


def items(setting):
    return np.prod([value for knob, value in setting.items() if knob.startswith("items")])


def is_small(setting):
    """Oclgrind simulates each work item, so larger groups are left to the GPU's tuner."""
    return items(setting) <= (128 if setting.get("staged") == UNROLLED else 64)


if __name__ == "__main__":
    main(*sys.argv[1:])
