"""TFLite's open sizes, compiled for ranges, against LiteRT at several sizes."""

import numpy as np
import pytest

import flashmem_tvm as flashmem
from tests.frontends.harness import assert_close, floats
from tests.frontends.tflite_writer import Writer, litert

SAME, VALID = 0, 1
STRIDES = {"strideH": 2, "strideW": 3}
SIZES = ((8, 8), (64, 64), (26, 9), (13, 46), (43, 28))


def size_of(w, x, axis):
    shape = w.apply("SHAPE", [x], [w.tensor("int32")], "Shape", outType=2)
    bounds = [w.constant([n]) for n in (axis, axis + 1, 1)]
    options = {"options": "StridedSlice", "shrinkAxisMask": 1}
    return w.apply("STRIDED_SLICE", [shape, *bounds], [w.tensor("int32")], **options)


def computed(w, name, a, b):
    return w.apply(name, [a, w.constant(b)], [w.tensor("int32")])


def packed(w, *parts):
    return w.apply("PACK", parts, [w.tensor("int32", [len(parts)])], "Pack", valuesCount=len(parts))


def windows(w, x):
    pool = {"options": "Pool2D", "padding": SAME, "filterHeight": 3, "filterWidth": 4, **STRIDES}
    weights = [w.constant(floats(4, 3, 2, 3)), w.constant(floats(4))]
    spread = [w.constant(floats(1, 3, 3, 3)), w.constant(floats(3))]
    dilated = {"depthMultiplier": 1, "dilationHFactor": 2, **STRIDES}
    return [
        w.apply("CONV_2D", [x, *weights], options="Conv2D", padding=SAME, **STRIDES),
        w.apply("DEPTHWISE_CONV_2D", [x, *spread], options="DepthwiseConv2D", **dilated),
        *(w.apply(f"{kind}_POOL_2D", [x], **pool) for kind in ("MAX", "AVERAGE")),
    ]


def transposed(w, x):
    outputs = []
    for padding, more in ((SAME, 0), (SAME, -1), (VALID, 2)):
        sizes = [computed(w, "MUL", size_of(w, x, axis), axis + 1) for axis in (1, 2)]
        sizes = [computed(w, "ADD", size, more) for size in sizes]
        operands = [packed(w, w.constant(1), *sizes, w.constant(2)), w.constant(floats(2, 3, 4, 3))]
        options = {"options": "TransposeConv", "padding": padding, **STRIDES}
        outputs.append(w.apply("TRANSPOSE_CONV", [*operands, x], **options))
    return outputs


def resizes(w, x):
    height, width = size_of(w, x, 1), size_of(w, x, 2)
    swapped = packed(w, width, computed(w, "FLOOR_DIV", computed(w, "MUL", height, 3), 2))
    fixed, nearest = w.constant([22, 82]), "ResizeNearestNeighbor"
    return [
        w.apply("RESIZE_NEAREST_NEIGHBOR", [x, fixed], options=nearest),
        w.apply("RESIZE_NEAREST_NEIGHBOR", [x, swapped], options=nearest, halfPixelCenters=True),
        w.apply("RESIZE_NEAREST_NEIGHBOR", [x, swapped], options=nearest, alignCorners=True),
        w.apply("RESIZE_BILINEAR", [x, swapped], options="ResizeBilinear", halfPixelCenters=True),
    ]


def reshuffles(w, x):
    height, width = size_of(w, x, 1), size_of(w, x, 2)
    rows = w.apply("RESHAPE", [x, packed(w, width, w.constant(-1))])
    bounds = [w.constant([0, 1]), packed(w, w.constant(1), height), w.constant([1, 2])]
    afters = (computed(w, "FLOOR_MOD", computed(w, "MUL", n, -1), 2) for n in (height, width))
    pairs = [packed(w, w.constant(0), after) for after in afters]
    ends = w.apply("PACK", pairs, [w.tensor("int32", [2, 2])], "Pack", valuesCount=2)
    batches = w.apply("SPACE_TO_BATCH_ND", [x, w.constant([2, 2]), ends])
    sums = w.apply("CUMSUM", [batches, w.constant(2)], options="Cumsum")
    return [
        w.apply("STRIDED_SLICE", [rows, *bounds], options="StridedSlice", endMask=1),
        w.apply("BATCH_TO_SPACE_ND", [sums, w.constant([2, 2]), ends]),
        w.apply("MEAN", [x, w.constant([1, 2])], options="Reducer"),
    ]


def quantised(w, x):
    def codes():
        return [w.tensor("int8", scale=1 / 32, zero=3)]

    x = w.apply("QUANTIZE", [x], codes())
    pool = {"padding": SAME, "filterHeight": 2, "filterWidth": 4, **STRIDES}
    sizes = w.constant([22, 82])
    return [
        w.apply("AVERAGE_POOL_2D", [x], codes(), "Pool2D", **pool),
        w.apply("RESIZE_NEAREST_NEIGHBOR", [x, sizes], codes(), "ResizeNearestNeighbor"),
    ]


@pytest.mark.parametrize("layers", [windows, transposed, resizes, reshuffles, quantised])
def test_one_package_matches_litert_at_every_size(layers, tmp_path):
    w, package = Writer(), tmp_path / "model.fmem"
    x = w.input(floats(1, 1, 1, 3), open_axes=[1, 2])
    path = w.save(tmp_path / "model.tflite", layers(w, x))
    flashmem.compile(path, package, shapes={"t0": (1, range(8, 65), range(8, 65), 3)})
    with flashmem.load(package) as model:
        for sizes in SIZES:
            inputs = {"t0": np.round(floats(1, *sizes, 3) * 32) / 32}
            assert_close(model.run(inputs), litert(path)(inputs), 1e-4)
