"""The model behind the frozen tuning records. Changing it would orphan them."""

from tests.released.models import integers, make_model, node

SHAPES = {"x": (range(1, 33), 128), "other": (range(1, 17), 64)}
TUNED = [
    {},
    {"api": "vulkan"},
    {"weights": "int4"},
    {"target": "adreno", "arithmetic": "fp16"},
    {"target": "mali", "weights": "fp16"},
]


def tuned_model():
    """A matmul, a softmax and a tanh over ranges, and a convolution that suits Winograd's way."""
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Softmax", ["product"], ["y"]),
        node("Tanh", ["other"], ["z"]),
        node("Conv", ["image", "filter"], ["features"], pads=[1, 1, 1, 1]),
    ]
    inputs = {"x": ("rows", 128), "other": ("others", 64), "image": (1, 32, 8, 8)}
    weights = {"w": integers(0, -1, 1, 128, 128), "filter": integers(1, -1, 1, 32, 32, 3, 3)}
    return make_model(nodes, inputs, weights, ("y", "z", "features"))


def steering(program):
    """What tuning decides in a package."""
    launches = program.entries[0].launches
    return {
        "page_bytes": [page.size_bytes for page in program.pages],
        "group_sizes": [program.kernels[each.kernel].group_size for each in launches],
    }
