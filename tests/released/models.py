"""The models behind the frozen files. Changing one would orphan its files.

All values are small integers that every weight format holds exactly, so each sum is exact and the
bits are the same on any driver.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node
WIDTH = 64


@dataclass(frozen=True)
class Case:
    """`reference` gives `y` for the last of a list of runs, as a decoder remembers the others."""

    model: onnx.ModelProto
    runs: list[dict[str, np.ndarray]]
    reference: Callable[[list[dict[str, np.ndarray]]], np.ndarray]
    options: dict = field(default_factory=dict)


def integers(seed, low, high, *shape):
    # numpy never changes this generator's stream.
    return np.random.RandomState(seed).randint(low, high + 1, shape).astype(np.float32)


def make_model(nodes, inputs, weights, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "released",
        [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if name.endswith(("ids", "mask")) else TensorProto.FLOAT, s
            )
            for name, s in inputs.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def layers(matrices, batches=(4,), **options):
    """Layers of relu(x @ w)."""
    names = ["x", *(f"layer{at}" for at in range(len(matrices) - 1)), "y"]
    nodes = []
    for at in range(len(matrices)):
        nodes.append(node("MatMul", [names[at], f"w{at}"], [f"product{at}"]))
        nodes.append(node("Relu", [f"product{at}"], [names[at + 1]]))
    width = len(matrices[0])
    weights = {f"w{at}": matrix for at, matrix in enumerate(matrices)}

    def reference(runs):
        y = runs[-1]["x"].astype(np.float64)
        for matrix in matrices:
            assert (np.abs(y) @ np.abs(matrix)).max() < 1 << 24
            y = np.maximum(y @ matrix, 0)
        return y

    return Case(
        make_model(nodes, {"x": ("batch", width)}, weights),
        [{"x": integers(batch, -2, 2, batch, width)} for batch in batches],
        reference,
        {"shapes": [{"x": (batch, width)} for batch in batches], "page_size": "16KiB", **options},
    )


def weight_format(weights, storage):
    matrices = [integers(seed, -7, 8, WIDTH, WIDTH) for seed in range(2)]
    for matrix in matrices:
        # These extremes make every scale 1.
        matrix[0::32], matrix[1::32] = 127 if weights == "int8" else 8, -7
    return layers(matrices, weights=weights, storage=storage)


def deep():
    return layers([integers(seed, -1, 1, WIDTH, WIDTH) for seed in range(5)], batches=(16,))


def table():
    rows, matrix = integers(0, -9, 9, 600, 32), integers(1, -3, 3, 32, 32)
    nodes = [node("Gather", ["rows", "ids"], ["found"]), node("MatMul", ["found", "w"], ["y"])]
    return Case(
        make_model(nodes, {"ids": (1, 4)}, {"rows": rows, "w": matrix}),
        [{"ids": np.array([[599, 0, 17, -2]])}],
        lambda runs: rows[runs[-1]["ids"]] @ matrix,
        {"page_size": "16KiB"},
    )


def decoder():
    """Gives the sum of every token's embedding so far, plus each new token's position."""
    rows = integers(0, -9, 9, 50, 16)
    nodes = [
        node("Gather", ["rows", "input_ids"], ["new"]),
        node("Concat", ["past_0", "new"], ["present_0"], axis=1),
        node("Cast", ["attention_mask"], ["seen"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["seen", "one"], ["attention"]),
        node("MatMul", ["attention", "present_0"], ["total"]),
        node("Cast", ["position_ids"], ["position"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["position", "two"], ["column"]),
        node("Add", ["total", "column"], ["y"]),
    ]
    inputs = {
        "input_ids": (1, "tokens"),
        "attention_mask": (1, "total"),
        "position_ids": (1, "tokens"),
        "past_0": (1, "past", 16),
    }
    weights = {"rows": rows, "one": np.array([1]), "two": np.array([2])}

    def reference(runs):
        ids = np.concatenate([run["input_ids"][0] for run in runs])
        positions = np.arange(len(ids))[-runs[-1]["input_ids"].size :]
        return rows[ids].sum(0) + positions[None, :, None]

    shapes = [{"input_ids": (1, 3)}, {"input_ids": (1, 1)}]
    return Case(
        make_model(nodes, inputs, weights, ("y", "present_0")),
        [{"input_ids": np.array([ids])} for ids in ([3, 49, 8], [0], [21])],
        reference,
        {"shapes": shapes, "max_length": 8, "page_size": "16KiB"},
    )


def every_rule():
    """One kernel each for the matmul, rows and pointwise rules."""
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Softmax", ["product"], ["y"]),
        node("Tanh", ["other"], ["z"]),
    ]
    inputs = {"x": (32, 128), "other": (16, 64)}
    return make_model(nodes, inputs, {"w": integers(0, -1, 1, 128, 128)}, ("y", "z"))


CASES = {
    f"{weights}-{storage}": weight_format(weights, storage)
    for weights in ("source", "fp16", "int8", "int4")
    for storage in ("texture", "buffer")
} | {
    "table": table(),
    "entries": layers([integers(0, -7, 8, WIDTH, WIDTH)], batches=(1, 4)),
    "decoder": decoder(),
    "planned": deep(),
    "rewritten": deep(),
}
TUNED = [
    {},
    {"weights": "fp16"},
    {"weights": "int8"},
    {"weights": "int4"},
    {"weights": "int4", "storage": "buffer"},
    {"target": "adreno", "arithmetic": "fp16"},
]
