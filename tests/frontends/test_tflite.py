"""TFLite files against LiteRT."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

from flashmem_tvm import Error
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.tflite_format.call import TRANSLATORS
from flashmem_tvm.tools.check.reference import run_reference
from tests.frontends import tflite_table
from tests.frontends.harness import assert_close, floats, run_on_device, run_on_host
from tests.frontends.tflite_samples import SAMPLERS
from tests.frontends.tflite_writer import Writer, litert

X = floats(1, 6, 8, 4)
STRIDES = {"strideH": 2, "strideW": 3}


def run_litert(path, x):
    return litert(path)({"t0": x})


def assert_matches_litert(w, output, x, folder, tolerance=1e-5):
    path = w.save(folder / "model.tflite", [output])
    graph = load_model(path)
    assert_close(run_on_host(graph, {"t0": x}), run_litert(path, x), tolerance)
    return graph


def test_every_operator_that_we_translate_has_a_test():
    builtin = {name for name in TRANSLATORS if hasattr(schema.BuiltinOperator, name)}
    others = [Path(__file__).with_name(f"test_{n}.py") for n in ("tflite", "random", "ordering")]
    written = set(re.findall(r'"([A-Z_0-9]+)"', "".join(each.read_text() for each in others)))
    assert builtin - set(SAMPLERS) <= written


def test_the_operator_page_is_current():
    page = Path(__file__).parents[2].joinpath("docs/operators.md").read_text()
    assert tflite_table.section() in page, "run python -m tests.frontends.tflite_table"


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("flags", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_nearest_resize_takes_litert_s_pixel_where_rounding_decides(dtype, flags, tmp_path):
    w, x = Writer(), np.arange(26 * 2, dtype=dtype).reshape(1, 26, 2, 1)
    outputs, source = [w.tensor(dtype) for _ in range(4)], w.input(x)
    for y, size in zip(outputs, ([22, 82], [64, 41], [23, 83], [11, 47]), strict=True):
        operands = [source, w.constant(size)]
        w.apply("RESIZE_NEAREST_NEIGHBOR", operands, [y], "ResizeNearestNeighbor", **flags)
    path, inputs = w.save(tmp_path / "model.tflite", outputs), {f"t{source}": x}
    assert_close(run_on_host(load_model(path), inputs), litert(path)(inputs), 0)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -5), ("uint8", 128)])
def test_ties_fall_as_in_litert_s_default_kernels(dtype, zero, tmp_path):
    w, x = Writer(), (np.arange(48) ** 2 % 97 - 48 + zero).astype(dtype).reshape(1, 4, 4, 3)
    source = w.input(x, scale=0.3, zero=zero)

    def result(scale, *sizes):
        return [w.tensor(dtype, (1, *sizes, 3), scale=scale, zero=zero)]

    window = {"filterHeight": 2, "filterWidth": 2, "strideH": 1, "strideW": 1}
    other = w.constant(x[:, ::-1].copy() + 1, scale=0.3, zero=zero)
    outputs = [
        w.apply("AVERAGE_POOL_2D", [source], result(0.3, 4, 4), "Pool2D", **window),
        w.apply("QUANTIZE", [source], result(0.6, 4, 4)),
        w.apply("ADD", [source, other], result(0.6, 4, 4), "Add"),
        w.apply("SUB", [source, other], result(0.6, 4, 4), "Sub"),
        w.apply(
            "RESIZE_BILINEAR", [source, w.constant([8, 8])], result(0.3, 8, 8), "ResizeBilinear"
        ),
    ]
    path = w.save(tmp_path / "model.tflite", outputs)
    expected = litert(path, OpResolverType.AUTO)({"t0": x})
    assert_close(run_on_host(load_model(path), {"t0": x}), expected)


@pytest.mark.parametrize("scale", [0, 0.25])
def test_sums_and_casts_of_plain_integers_ignore_a_scale(scale, tmp_path):
    w, x = Writer(), np.int32([-7, 0, 300])
    operands = [w.input(x, scale=scale), w.constant([1, 2, 3], scale=scale)]
    total = w.apply("ADD", operands, [w.tensor("int32", scale=scale * 8)], "Add")
    assert_matches_litert(w, w.apply("CAST", [total]), x, tmp_path)


@pytest.mark.parametrize("dtype", ["int4", "int2"])
def test_weights_quantised_in_blocks_stay_compressed(dtype, tmp_path):
    w, x, per_byte = Writer(), np.int32([5, 0, 9]), 8 // int(dtype[-1])
    rows = w.input(x)
    table = w.constant(np.random.default_rng(0).integers(0, 256, 10 * 64 // per_byte, np.uint8))
    blocks = schema.BlockwiseQuantizationT()
    blocks.scales = w.constant(floats(10, 2).astype(np.float16))
    blocks.zeroPoints, blocks.blockSize = -1, 32
    record = w.tensors[table]
    record.shape, record.type = [10, 64], getattr(schema.TensorType, dtype.upper())
    record.quantization = schema.QuantizationParametersT()
    record.quantization.detailsType, record.quantization.details = 2, blocks
    graph = assert_matches_litert(w, w.apply("EMBEDDING_LOOKUP", [rows, table]), x, tmp_path)
    assert [weight.codes.bits for weight in graph.weights.values()] == [4]


def classifier(path):
    """Half-precision weights, a signature, and a reshape to a shape computed in the graph."""
    w = Writer()
    x = w.input(X)
    w.tensors[x].shapeSignature = [-1, *X.shape[1:]]
    kernel = w.apply("DEQUANTIZE", [w.constant(floats(9, 3, 3, 4).astype(np.float16))])
    y = w.apply("CONV_2D", [x, kernel, w.constant(floats(9))], options="Conv2D", **STRIDES)
    shape = w.apply("SHAPE", [y], [w.tensor("int32")], "Shape", outType=2)
    bounds = [w.constant([n]) for n in (0, 1, 1)]
    batch = w.apply(
        "STRIDED_SLICE", [shape, *bounds], [w.tensor("int32")], "StridedSlice", shrinkAxisMask=1
    )
    flat = w.apply("PACK", [batch, w.constant(-1)], [w.tensor("int32", [2])], "Pack", valuesCount=2)
    return w.save(path, [w.apply("RESHAPE", [y, flat])], (["image"], ["scores"]))


def test_model_runs_on_the_device_under_its_signatures_names(tmp_path):
    path, inputs = classifier(tmp_path / "model.tflite"), {"image": floats(2, *X.shape[1:])}
    expected = run_reference(path, inputs)
    assert expected["scores"].shape == (2, 81)
    outputs = run_on_device(path, inputs, tmp_path, shapes={"image": inputs["image"].shape})
    assert_close(outputs, expected, 1e-4)


def test_int8_model_stays_compressed_and_within_one_step_of_litert(tmp_path):
    w, scales = Writer(), np.linspace(0.002, 0.004, 12)
    codes = np.random.default_rng(0).integers(-127, 128, (12, 3, 3, 4), np.int8)
    x = w.apply("QUANTIZE", [w.input(X)], [w.tensor("int8", scale=0.02, zero=-5)])
    bias = w.constant(np.arange(12, dtype=np.int32) * 900, scale=scales * 0.02)
    result = w.tensor("int8", scale=0.03, zero=-20)
    w.apply("CONV_2D", [x, w.constant(codes, scale=scales), bias], [result], "Conv2D", **STRIDES)
    path = w.save(tmp_path / "model.tflite", [result])
    assert [weight.codes.bits for weight in load_model(path).weights.values()] == [8]
    (actual,), (wanted,) = (
        run_on_device(path, {"t0": X}, tmp_path).values(),
        run_litert(path, X).values(),
    )
    assert actual.dtype == np.int8
    assert len(np.unique(wanted)) > 50
    assert np.abs(actual.astype(int) - wanted).max() <= 1


def test_block_sparse_weight_is_expanded(tmp_path):
    def level(size=0, segments=None, indices=None):
        entry = schema.DimensionMetadataT()
        entry.denseSize = size
        if segments is not None:
            entry.format = entry.arraySegmentsType = entry.arrayIndicesType = 1
            entry.arraySegments, entry.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
            entry.arraySegments.values, entry.arrayIndices.values = segments, indices
        return entry

    w, x = Writer(), floats(3, 4)
    source, sparse = w.input(x), w.constant(floats(6))
    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2], [1]
    sparsity.dimMetadata = [level(3), level(0, [0, 1, 1, 3], [1, 0, 1]), level(2)]
    w.tensors[sparse].shape, w.tensors[sparse].sparsity = [3, 4], sparsity
    path = w.save(
        tmp_path / "model.tflite", [w.apply("ADD", [source, w.apply("DENSIFY", [sparse])])]
    )
    assert_close(run_on_host(load_model(path), {"t0": x}), run_litert(path, x))


def test_everything_unsupported_is_listed_at_once(tmp_path):
    w = Writer()
    y = w.apply("HASHTABLE_SIZE", [w.apply("RELU", [w.apply("VendorMagic", [w.input(X)])])])
    with pytest.raises(
        Error, match=r"VendorMagic: operator is not supported.*\n  HASHTABLE_SIZE: operator"
    ):
        load_model(w.save(tmp_path / "model.tflite", [y]))


def test_a_damaged_file_loads_or_gives_our_error(tmp_path):
    path = classifier(tmp_path / "model.tflite")
    whole, generator, refused = path.read_bytes(), np.random.default_rng(0), 150
    for place in generator.integers(len(whole), size=refused):
        path.write_bytes(whole[:place] + generator.bytes(1) + whole[place + 1 :])
        with contextlib.suppress(Error):
            load_model(path)
            refused -= 1
    assert refused > 0
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(Error, match="cut short"):
        load_model(path)


def test_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(Error, match=r"pip install 'flashmem-tvm\[tflite\]'"):
        load_model(classifier(tmp_path / "model.tflite"))
