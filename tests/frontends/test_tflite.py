"""TFLite files against LiteRT."""

import contextlib
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from flashmem_tvm import Error
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.tflite_format.call import TRANSLATORS
from flashmem_tvm.tools.check.reference import run_reference
from tests.frontends.harness import assert_close, floats, run_on_device, run_on_host
from tests.frontends.tflite_writer import Writer

X = floats(1, 6, 8, 4)
SAME, VALID, RELU6 = 0, 1, 3
STRIDES = {"strideH": 2, "strideW": 3}
WINDOW = {"filterHeight": 3, "filterWidth": 2, **STRIDES}


def run_litert(path, x):
    """With the plain kernels, which need no shapes on intermediate tensors."""
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=plain)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return {y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()}


def case(name, *operands, x=X, results=("float32",), options="", **fields):
    """An operand is "x" for the input, and otherwise a constant."""
    return pytest.param(name, operands or ("x",), x, results, options, fields, id=name)


CASES = [
    *map(case, ["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOG_SOFTMAX", "NEG"]),
    *map(case, ["LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "SIGN"]),
    *map(case, ["SIN", "SQUARE", "TANH", "ZEROS_LIKE"]),
    *(case(name, x=np.abs(X)) for name in ("LOG", "SQRT", "RSQRT")),
    *(case(name, "x", floats(4)) for name in ("DIV", "MUL", "SUB", "MAXIMUM", "MINIMUM", "PRELU")),
    *(
        case(name, "x", floats(4).round(), x=X.round(), results=["bool"])
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *(
        case(name, "x", [3, -3], x=np.array([[-7], [7]], np.int32), results=["int32"])
        for name in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    ),
    *(
        case(name, "x", floats(4) > 0, x=X > 0, results=["bool"])
        for name in ("LOGICAL_AND", "LOGICAL_OR")
    ),
    *(
        case(name, "x", [1, -2], options="Reducer", keepDims=name == "SUM")
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    ),
    *(
        case(name, "x", [3], x=X > 0, results=["bool"], options="Reducer")
        for name in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    case("LOGICAL_NOT", x=X > 0, results=["bool"]),
    case("ADD", "x", floats(8, 1), options="Add", fusedActivationFunction=RELU6),
    case("ADD_N", "x", "x", floats(*X.shape)),
    case("POW", "x", floats(4), x=np.abs(X)),
    case("SQUARED_DIFFERENCE", "x", floats(4)),
    case("LEAKY_RELU", options="LeakyRelu", alpha=0.3),
    case("GELU", options="Gelu", approximate=True),
    case("CAST", x=X * 9, results=["int32"]),
    case("SOFTMAX", options="Softmax", beta=0.5),
    case("L2_NORMALIZATION", options="L2Norm"),
    case("SELECT", np.array([True, False, True]), "x", floats(3, 3, seed=1), x=floats(3, 3)),
    case("SELECT_V2", floats(4) > 0, "x", floats(8, 1)),
    case("ARG_MAX", "x", [2], results=["int32"], options="ArgMax", outputType=2),
    case("ARG_MIN", "x", [-1], results=["int64"], options="ArgMin", outputType=4),
    case("CUMSUM", "x", 2, options="Cumsum", exclusive=True, reverse=True),
    case("TOPK_V2", "x", 2, results=["float32", "int32"]),
    case("FULLY_CONNECTED", "x", floats(5, 32), floats(5), options="FullyConnected"),
    case("BATCH_MATMUL", "x", floats(6, 3, 8), options="BatchMatMul", adjX=True, adjY=True),
    case("CONV_2D", "x", floats(6, 3, 2, 2), floats(6), options="Conv2D", padding=SAME, **STRIDES),
    case(
        "DEPTHWISE_CONV_2D",
        *("x", floats(1, 2, 3, 8), floats(8)),
        options="DepthwiseConv2D",
        padding=VALID,
        depthMultiplier=2,
        dilationHFactor=2,
        **STRIDES,
    ),
    case(
        "TRANSPOSE_CONV",
        [1, 12, 24, 3],
        floats(3, 3, 2, 4),
        "x",
        options="TransposeConv",
        **STRIDES,
    ),
    case("AVERAGE_POOL_2D", options="Pool2D", padding=SAME, **WINDOW),
    case("MAX_POOL_2D", options="Pool2D", padding=SAME, **WINDOW),
    *(
        case(name, "x", [9, 5], options=options, **flags)
        for name, options in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    case("DEPTH_TO_SPACE", x=floats(1, 2, 3, 8), options="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", options="SpaceToDepth", blockSize=2),
    case("SHAPE", results=["int32"], options="Shape", outType=2),
    case("RANK", results=["int32"]),
    case("RANGE", 2, 11, 4, results=["int32"]),
    case("RESHAPE", "x", [3, -1]),
    case("SQUEEZE", options="Squeeze", squeezeDims=[0]),
    case("EXPAND_DIMS", "x", -2),
    case("TRANSPOSE", "x", [3, 1, 0, 2]),
    case("TILE", "x", [2, 1, 1, 3]),
    case("BROADCAST_TO", "x", [2, 6, 8, 4]),
    case("FILL", [2, 3], "x", x=np.array(1.5, np.float32)),
    case("CONCATENATION", "x", floats(1, 6, 3, 4), options="Concatenation", axis=-2),
    case("PACK", "x", floats(*X.shape, seed=1), options="Pack", axis=-2, valuesCount=2),
    case("UNPACK", results=["float32"] * 4, options="Unpack", axis=3, num=4),
    case("SPLIT", 2, "x", results=["float32"] * 2, options="Split", numSplits=2),
    case("SPLIT_V", "x", [-1, 2], 1, results=["float32"] * 2, options="SplitV", numSplits=2),
    case("SLICE", "x", [0, 1, 2, 0], [1, -1, 3, 2]),
    case(
        "STRIDED_SLICE",
        *("x", [0, 0, -2, 0], [0, 0, 0, 0], [1, 1, 1, -2]),
        options="StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
        shrinkAxisMask=4,
        beginMask=8,
        endMask=8,
    ),
    case("REVERSE_V2", "x", [1]),
    case("PAD", "x", [[0, 0], [1, 2], [0, 1], [3, 0]]),
    case("PADV2", "x", [[0, 0], [1, 2], [0, 1], [3, 0]], floats(1)),
    case("MIRROR_PAD", "x", [[0, 0], [1, 2], [2, 1], [0, 0]], options="MirrorPad", mode=1),
    case("GATHER", "x", [[4, 1, 1]], options="Gather", axis=2),
    case("GATHER_ND", "x", [[0, 5], [0, 2]]),
    case("EMBEDDING_LOOKUP", "x", floats(9, 4), x=np.array([7, 0, 2], np.int32)),
]


@pytest.mark.parametrize(("name", "operands", "x", "results", "options", "fields"), CASES)
def test_operator_matches_litert(name, operands, x, results, options, fields, tmp_path):
    w = Writer()
    source, outputs = w.input(x), [w.tensor(dtype) for dtype in results]
    inputs = [source if isinstance(each, str) else w.constant(each) for each in operands]
    w.apply(name, inputs, outputs, options, **fields)
    path = w.save(tmp_path / "model.tflite", outputs)
    assert_close(run_on_host(load_model(path), {"t0": x}), run_litert(path, x))


def test_every_builtin_operator_that_we_translate_has_a_test():
    tested_below = {"QUANTIZE", "DEQUANTIZE", "DENSIFY"}
    builtin = {name for name in TRANSLATORS if hasattr(schema.BuiltinOperator, name)}
    assert builtin - {each.id for each in CASES} == tested_below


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
    y = w.apply("UNIQUE", [w.apply("RELU", [w.apply("VendorMagic", [w.input(X)])])])
    with pytest.raises(
        Error, match=r"VendorMagic: operator is not supported.*\n  UNIQUE: operator"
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
