"""What onnxruntime's quantisers write, and each of their operators alone, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper, parser

from flashmem_tvm.frontends import load_model
from tests.frontends.harness import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    ints,
    make_model,
    microsoft_model,
    operators_of,
    run_on_device,
    run_on_host,
    run_onnxruntime,
    saved_by_onnxruntime,
)
from tests.frontends.test_quantised import assert_stays_compressed, codes

from onnxruntime import quantization  # isort: skip (the harness first turns its telemetry off)

NETWORK = """
<ir_version: 9, opset_import: ["": 17]>
network (float[2, 4, 8, 8] x) => (float[2, 10] y, float[2, 10] shares) {
    a = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
    leaky = LeakyRelu<alpha = 0.2>(a)
    gate = Sigmoid(a)
    gated = Mul(leaky, gate)
    sum = Add(gated, a)
    chosen = Where(board, sum, leaky)
    mean = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(chosen)
    peak = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(sum)
    both = Concat<axis = 1>(mean, peak)
    pooled = GlobalAveragePool(both)
    flat = Flatten(pooled)
    wide = MatMul(flat, widen)
    y = Gemm<transB = 1>(wide, head, offset)
    shares = Softmax(y)
}"""
IMAGE = {"x": floats(2, 4, 8, 8)}


def network():
    model = parser.parse_model(NETWORK)
    weights = {
        "kernel": floats(8, 4, 3, 3) / 6,
        "bias": floats(8),
        "board": floats(8, 8) > 0,
        "widen": floats(16, 160) / 4,
        "head": floats(10, 160) / 12,
        "offset": floats(10),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._inputs = iter([IMAGE])

    def get_next(self):
        return next(self._inputs, None)


def quantised_statically(folder, kind, **options):
    kind = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}[kind]
    options |= {"activation_type": kind, "weight_type": kind, "reduce_range": True}
    extra = {"ForceQuantizeNoInputCheck": True}
    quantization.quantize_static(
        network(), folder / "q.onnx", Samples(), extra_options=extra, **options
    )
    return onnx.load(folder / "q.onnx")


@pytest.mark.parametrize(("kind", "per_channel"), [("uint8", False), ("int8", True)])
def test_static_quantiser_in_its_operator_format(kind, per_channel, tmp_path):
    operators = quantization.QuantFormat.QOperator
    model = quantised_statically(tmp_path, kind, quant_format=operators, per_channel=per_channel)
    kinds = "Add Mul Sigmoid LeakyRelu Softmax Concat Where AveragePool GlobalAveragePool"
    assert operators_of(model) >= {"QGemm", *(f"QLinear{each}" for each in kinds.split())}
    assert_stays_compressed(assert_matches_onnxruntime(model, IMAGE, 0.01), 8)


def test_static_quantiser_on_the_device(tmp_path):
    model = quantised_statically(tmp_path, "uint8", quant_format=quantization.QuantFormat.QOperator)
    assert_close(run_on_device(model, IMAGE, tmp_path), run_onnxruntime(model, IMAGE), 0.01)


@pytest.mark.parametrize("level", ["EXTENDED", "ALL"])
def test_quantised_model_that_a_session_has_optimised(level, tmp_path):
    model = saved_by_onnxruntime(quantised_statically(tmp_path, "uint8"), level, tmp_path)
    assert operators_of(model) >= {"QGemm", "QLinearAdd"}
    assert_matches_onnxruntime(model, IMAGE, 0.01)


def test_dynamically_quantised_model_that_a_session_has_optimised(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", w], [f"{w}x"]) for w in "ab"] + [
        helper.make_node("Mul", ["ax", "bx"], ["both"]),
        helper.make_node("MatMul", ["both", "c"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    inputs = {"x": floats(2, 3, 40)}
    weights = {"a": floats(40, 48), "b": floats(40, 48, seed=1), "c": floats(48, 30)}
    plain = make_model(nodes, inputs, weights | {"bias": floats(30)})
    options = {"per_channel": True, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(
        onnx.shape_inference.infer_shapes(plain), tmp_path / "q.onnx", **options
    )
    model = saved_by_onnxruntime(onnx.load(tmp_path / "q.onnx"), "EXTENDED", tmp_path)
    assert operators_of(model) >= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    assert_stays_compressed(assert_matches_onnxruntime(model, inputs, 1e-4), 8)


@pytest.mark.parametrize("x", [floats(3, 40) ** 2, -(floats(3, 40) ** 2), floats(3, 40) * 0])
def test_dynamic_range_includes_zero(x):
    operands = [x, codes("uint8", 40, 8), floats(), codes("uint8"), floats(8)]
    assert_matches_onnxruntime(*microsoft_model("DynamicQuantizeMatMul", operands))


@pytest.mark.parametrize(
    ("direction", "per_channel"), [("forward", False), ("bidirectional", True)]
)
def test_dynamically_quantised_lstm(direction, per_channel, tmp_path):
    count, outputs = 1 + (direction == "bidirectional"), ("y", "hidden", "memory")
    inputs = {"x": floats(3, 2, 40), "h": floats(count, 2, 36) / 4}
    weights = {"w": floats(count, 144, 40) / 6, "r": floats(count, 144, 36) / 6}
    node = helper.make_node(
        "LSTM", ["x", "w", "r", "b", "", "h"], outputs, hidden_size=36, direction=direction
    )
    plain = make_model([node], inputs, weights | {"b": floats(count, 288)}, outputs)
    quantization.quantize_dynamic(
        onnx.shape_inference.infer_shapes(plain),
        tmp_path / "q.onnx",
        per_channel=per_channel,
        reduce_range=True,  # With 8 bits, onnxruntime's own sums saturate on some processors.
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert operators_of(model) == {"DynamicQuantizeLSTM"}
    # onnxruntime also rounds each step's activations to bytes.
    graph = assert_matches_onnxruntime(model, inputs, 0.03)
    assert all(each.codes for each in graph.weights.values() if np.prod(each.shape) > 4096)


def product_of_rows():
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weight"], ["y"]),
    ]
    inputs = {"ids": ints(3, 99, 0, 3).reshape(2, 2)}
    model = make_model(nodes, inputs, {"table": floats(2000, 96), "weight": floats(96, 24)})
    return onnx.shape_inference.infer_shapes(model), inputs


@pytest.mark.parametrize("symmetric", [False, True])
def test_table_and_product_in_blocks_of_four_bits(symmetric, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    plain, inputs = product_of_rows()
    quantiser = MatMulNBitsQuantizer(
        plain, block_size=32, is_symmetric=symmetric, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    model = quantiser.model.model
    assert operators_of(model) == {"GatherBlockQuantized", "MatMulNBits"}
    assert_stays_compressed(load_model(model), 4)
    assert_close(run_on_device(model, inputs, tmp_path), run_onnxruntime(model, inputs), 1e-4)
    assert (tmp_path / "model.fmem").stat().st_size < 2000 * 96 * 4 / 3


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_table_packed_in_bytes(bits, zeros):
    table, origins = codes("uint8", 50, 6 * bits), codes("uint8", 50, -(-3 * bits // 8))
    operands = [table, ints(4, -1, 7), floats(50, 3), origins if zeros else None]
    model = microsoft_model("GatherBlockQuantized", operands, [1], bits=bits, block_size=16)
    assert_stays_compressed(assert_matches_onnxruntime(*model), max(bits, 4))


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_four_bit_floats(kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    plain, inputs = product_of_rows()
    quantiser = MatMulBnb4Quantizer(plain, kind, 64)
    quantiser.process()
    assert "MatMulBnb4" in operators_of(quantiser.model.model)
    assert_matches_onnxruntime(quantiser.model.model, inputs)


def steps(dtype, scale, zero):
    """Powers of two, so that many results are exact ties, which an odd zero point then decides."""
    return [np.float32(scale), np.array(zero, dtype)]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearLeakyRelu", {"alpha": 0.25}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "pads": [1] * 4, "count_include_pad": 1}),
    ],
)
def test_ties_of_one_operand_round_as_in_onnxruntime(op, attributes, dtype):
    operands = [codes(dtype, 40, 2, 2, 2), *steps(dtype, 0.5, 9), *steps(dtype, 1, 21)]
    assert_matches_onnxruntime(*microsoft_model(op, operands, **attributes))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("op", "scale"), [("QLinearAdd", 1), ("QLinearMul", 16)])
@pytest.mark.parametrize("shape", [(16, 32), (32,), ()])
def test_ties_of_two_operands_round_as_in_onnxruntime(op, scale, shape, dtype):
    left = [codes(dtype, 16, 32), *steps(dtype, 0.5, 9)]
    right = [np.flip(codes(dtype, *shape) // 8 * 8).astype(dtype), *steps(dtype, 0.25, 8)]
    model = microsoft_model(op, [*left, *right, *steps(dtype, scale, 21)], [0, 3])
    assert_matches_onnxruntime(*model)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_the_opset_that_it_came_from(opset):
    operands = [codes("uint8", 2, 3, 4), *steps("uint8", 1 / 32, 9), *steps("uint8", 1 / 256, 0)]
    assert_matches_onnxruntime(*microsoft_model("QLinearSoftmax", operands, axis=1, opset=opset))


def test_gemm_with_a_float_result_and_a_factor():
    left, right = [codes("uint8", 9, 3), *steps("uint8", 0.1, 99)], codes("uint8", 9, 5)
    operands = [*left, right, floats(5), codes("uint8", 5), codes("int16", 5).astype("int32")]
    model, inputs = microsoft_model("QGemm", operands, transA=1, alpha=0.3)
    assert_close(run_on_host(load_model(model), inputs), run_onnxruntime(model, inputs))
