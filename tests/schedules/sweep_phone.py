"""Runs the phones' matmul on each kind of addressing, with sampled settings, against onnxruntime.

Under Oclgrind in test_phone.py: python -m tests.schedules.sweep_phone FOLDER TARGET PRECISION
"""

import random
import sys
from pathlib import Path

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from tests.frontends.harness import assert_close, floats, make_model, run_onnxruntime
from tests.schedules.sweep import items
from tests.small_models import node, rounded

INPUTS = {"image": floats(1, 5, 3, 32), "planes": floats(1, 3, 6, 5), "rows": floats(7, 96)}
INPUTS |= {"more": floats(7, 43), "one": floats(1, 128), "keys": floats(96, 9)}


def model(precision):
    """Taps of whole quads, which pages cut, and of single columns; a join; a vector; no weight."""

    def kernel(outs, ins, side, is_last):
        matrix = rounded(floats(ins * side * side, outs), precision).T
        if is_last:  # The reduction follows the order in which the input is stored.
            return matrix.reshape(outs, side, side, ins).transpose(0, 3, 1, 2).copy()
        return matrix.reshape(outs, ins, side, side).copy()

    nodes = [
        node("Transpose", ["image"], ["turned"], perm=[0, 3, 1, 2]),
        node("Conv", ["turned", "deep"], ["taps"], pads=[1, 1, 1, 1]),
        node("Conv", ["planes", "stem"], ["columns"], pads=[2, 2, 2, 2], strides=[2, 2]),
        node("Concat", ["rows", "more"], ["joined"], axis=1),
        node("MatMul", ["joined", "wide"], ["product"]),
        node("Tanh", ["product"], ["squashed"]),
        node("MatMul", ["one", "narrow"], ["vector"]),
        node("MatMul", ["rows", "keys"], ["scores"]),
    ]
    constants = {
        "deep": kernel(18, 32, 3, is_last=True),
        "stem": kernel(6, 3, 5, is_last=False),
        "wide": rounded(floats(139, 10) / 16, precision),
        "narrow": rounded(floats(128, 22), precision),
    }
    return make_model(nodes, INPUTS, constants, ["taps", "columns", "squashed", "vector", "scores"])


def main(folder, target, precision):
    options = Options.parse(precision, target=target, page_size="16KiB")
    lowered, chance = lower(load_model(model("source")), options), random.Random(target + precision)

    def sampled(is_wanted):
        def choose(rule):
            small = [s for s in rule.settings() if items(s) <= 64]
            return chance.choice([s for s in small if "depth" in s and is_wanted(s)] or small)

        return choose

    choices = [
        None,
        sampled(lambda s: s["items_k"] == 1 and s["rows"] >= 4 and "textured" not in s),
        sampled(lambda s: s["items_k"] > 1 and s["rows"] == 2 and "textured" in s),
    ]
    with (path := Path(folder, "sweep.fmem")).open("wb") as file:
        builder = PackageBuilder(file)
        for number, settings in enumerate(choices):
            builder.add_entry(str(number), lowered, settings)
        builder.finish()
    expected = run_onnxruntime(model(precision), INPUTS)
    with flashmem.load(path) as loaded:
        for number in range(len(choices)):
            assert_close(loaded.run(INPUTS, entry=str(number)), expected, 1e-4)
        print(loaded.device_name)


if __name__ == "__main__":
    main(*sys.argv[1:])
