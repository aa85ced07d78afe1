"""What onnxruntime's optimisers write. Where it has no kernel for the CPU, PyTorch is the judge."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, parser
from torch.nn import functional

import flashmem_tvm as flashmem
from flashmem_tvm.frontends import load_model
from flashmem_tvm.frontends.refusals import UnsupportedModel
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
from tests.frontends.test_quantised import assert_stays_compressed

from onnxruntime import quantization  # isort: skip (the harness first turns its telemetry off)
from onnxruntime.transformers import fusion_options, optimizer  # isort: skip


class Bert(torch.nn.Module):
    """One layer, spelled as the optimiser's patterns expect."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.segments = (torch.nn.Embedding(n, 32) for n in (200, 16, 2))
        self.linear = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(6))
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(32) for _ in range(3))
        self.register_buffer("positions", torch.arange(16)[None])
        for parameter in self.norms.parameters():
            torch.nn.init.normal_(parameter, 0.5, 0.3)

    def forward(self, ids, segments, mask):
        x = self.words(ids) + self.segments(segments)
        x = self.norms[0](x + self.places(self.positions[:, : ids.size(1)]))
        q, k, v = (f(x).view(x.size(0), x.size(1), 4, 8) for f in self.linear[:3])
        penalty = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / 8**0.5 + penalty
        mixed = (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
        x = self.norms[1](self.linear[3](mixed.reshape(x.size(0), x.size(1), 32)) + x)
        return self.norms[2](self.linear[5](functional.gelu(self.linear[4](x))) + x)


def text(tokens):
    numbers = np.arange(2 * tokens).reshape(2, tokens)
    mask = np.arange(tokens) < np.array([[tokens], [tokens // 2 + 1]])
    return {"ids": numbers * 7 % 200, "segments": numbers % 2, "mask": mask.astype(np.int64)}


def exported(module, inputs, folder, **options):
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    names = {"input_names": list(inputs), "output_names": ["y"]}
    path = folder / "plain.onnx"
    torch.onnx.export(
        module.eval(), arguments, path, dynamo=False, opset_version=17, **names, **options
    )
    return path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    axes = {name: {0: "batch", 1: "tokens"} for name in text(6)}
    return exported(Bert(), text(6), tmp_path_factory.mktemp("bert"), dynamic_axes=axes)


def optimised(path, kind="bert", **settings):
    options = fusion_options.FusionOptions(kind)
    vars(options).update(settings)
    return optimizer.optimize_model(str(path), kind, optimization_options=options, opt_level=0)


def as_declared(model, inputs):
    """The optimiser narrows the inputs to int32."""
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    return {k: x.astype(helper.tensor_dtype_to_np_dtype(types[k])) for k, x in inputs.items()}


def assert_matches_on_text(model, tolerance=1e-5):
    inputs = as_declared(model, text(6))
    graph = load_model(model, {"ids": (2, 6)})
    assert_close(run_on_host(graph, inputs), run_onnxruntime(model, inputs), tolerance)
    return graph


@pytest.mark.parametrize(
    ("settings", "attention"),
    [
        ({}, "Attention"),
        ({"attention_mask_format": fusion_options.AttentionMaskFormat.MaskIndexEnd}, "Attention"),
        ({"use_multi_head_attention": True}, "MultiHeadAttention"),
    ],
)
def test_optimised_encoder(bert, settings, attention):
    model = optimised(bert, **settings).model
    assert operators_of(model) >= {attention, "EmbedLayerNormalization", "SkipLayerNormalization"}
    assert_matches_on_text(model)


def test_optimised_encoder_takes_any_length_on_the_device(bert, tmp_path):
    model = optimised(bert).model
    flashmem.compile(model, tmp_path / "m.fmem", shapes={"ids": (2, range(1, 17))})
    with flashmem.load(tmp_path / "m.fmem") as loaded:
        for tokens in (1, 7, 16):
            inputs = as_declared(model, text(tokens))
            assert_close(loaded.run(inputs), run_onnxruntime(model, inputs), 1e-4)


def test_optimised_encoder_that_is_then_quantised(bert, tmp_path):
    optimised(bert).save_model_to_file(str(tmp_path / "fused.onnx"))
    quantization.quantize_dynamic(
        tmp_path / "fused.onnx",
        tmp_path / "q.onnx",
        per_channel=True,
        weight_type=quantization.QuantType.QUInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert operators_of(model) >= {"QAttention", "QEmbedLayerNormalization"}
    graph = assert_matches_on_text(model, 2e-3)
    assert_stays_compressed(graph, 8)
    assert all(each.codes for each in graph.weights.values())


def test_encoder_that_a_session_has_optimised(bert, tmp_path):
    assert_matches_on_text(saved_by_onnxruntime(onnx.load(bert), "EXTENDED", tmp_path))


class Diffusion(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
        self.norms = torch.nn.ModuleList(torch.nn.GroupNorm(8, 32) for _ in range(2))
        for parameter in self.norms.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        inner = self.first(functional.silu(self.norms[0](x)))
        return self.second(functional.silu(self.norms[1](inner + x)))


def test_optimised_diffusion_block_matches_the_plain_one(tmp_path):
    torch.manual_seed(0)
    inputs = {"x": floats(2, 32, 4, 5)}
    path = exported(Diffusion(), inputs, tmp_path, dynamic_axes={"x": {0: "batch"}})
    model = optimised(path, "unet").model
    assert operators_of(model) >= {"NhwcConv", "GroupNorm", "SkipGroupNorm"}
    actual = run_on_device(model, inputs, tmp_path, shapes={"x": (2, 32, 4, 5)})
    assert_close(actual, run_onnxruntime(onnx.load(path), inputs), 1e-4)


@pytest.mark.parametrize(
    "activation",
    ["Relu(%)", "Tanh(%)", "LeakyRelu<alpha = 0.3>(%)", "HardSigmoid<alpha = 0.3, beta = 0.2>(%)"],
)
def test_products_that_a_session_has_fused(activation, tmp_path):
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        fused (float[3, 2, 4, 4] x) => (float[5, 5] y)
        <float low = {{-0.5}}, float high = {{2}}, float factor = {{0.3}}> {{
            a = Conv(x, kernel)
            b = {activation.replace("%", "a")}
            c = Conv(b, square)
            d = Clip(c, low, high)
            flat = Flatten(d)
            e = Gemm<alpha = 0.5, beta = 2.0>(flat, matrix, bias)
            f = {activation.replace("%", "e")}
            turned = Transpose(f)
            product = MatMul(turned, f)
            y = Mul(product, factor)
        }}""")
    shapes = {"kernel": (2, 2, 3, 3), "square": (2, 2, 1, 1), "matrix": (8, 5), "bias": (5,)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(floats(*shape), name) for name, shape in shapes.items()
    )
    model = saved_by_onnxruntime(model, "EXTENDED", tmp_path)
    assert operators_of(model) >= {"FusedConv", "FusedGemm", "FusedMatMul"}
    assert_matches_onnxruntime(model, {"x": floats(3, 2, 4, 4)})


def check(op, operands, given=(0,), outputs=1, **attributes):
    assert_matches_onnxruntime(*microsoft_model(op, operands, given, outputs, **attributes))


def test_fused_convolution_adds_before_it_activates():
    operands = [floats(1, 2, 4, 4), floats(3, 2, 3, 3), floats(3), floats(1, 3, 2, 2)]
    check("FusedConv", operands, activation="Relu")


def test_fused_product_with_its_batch_in_the_middle():
    flags = {"transBatchA": 1, "transBatchB": 1, "transB": 1}
    check("FusedMatMul", [floats(3, 2, 6, 4), floats(5, 2, 6, 4)], (0, 1), **flags)


def flags(*shape):
    return (floats(*shape) > -0.3).astype(np.int32)


MASKS = {
    "none": lambda keys: None,
    "ends": lambda keys: np.int32([keys, 2]),
    "ends and starts": lambda keys: np.int32([keys, 3, 1, 0]),
    "keys": lambda keys: flags(2, keys),
    "pairs": lambda keys: flags(2, 3, keys),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_masks_with_a_past(mask, causal):
    weights, past = [floats(8, 24) / 3, floats(24)], floats(2, 2, 2, 2, 4)
    operands = [floats(2, 3, 8), *weights, MASKS[mask](5), past]
    # A small penalty shows where it is added, and rounds nothing away where all keys have it.
    attributes = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
    check("Attention", operands, (0, 3, 4), 2, **attributes)


def test_attention_with_wider_values_a_bias_and_a_scale():
    operands = [floats(2, 3, 8), floats(8, 28), floats(28), flags(2, 3), None, floats(1, 2, 3, 3)]
    check("Attention", operands, (0, 3, 5), num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.1)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_with_a_past(mask, causal):
    new = [floats(2, 3, 8, seed=seed) for seed in range(3)]
    pasts = [floats(2, 2, 2, 4, seed=seed) for seed in range(2)]
    operands = [*new, floats(24), MASKS[mask](5), floats(2, 1, 3, 5), *pasts]
    attributes = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
    check("MultiHeadAttention", operands, (0, 1, 2, 4, 5, 6, 7), 3, **attributes)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("shape", [(2, 5, 8), (2, 2, 5, 4)], ids=["by token", "by head"])
def test_cross_attention(shape, causal, tokens):
    operands = [floats(2, tokens, 8), floats(*shape), floats(*shape, seed=1), floats(24)]
    check("MultiHeadAttention", operands, (0, 1, 2), num_heads=2, unidirectional=causal)


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_operands_are_the_same_as_separate_ones(packed):
    parts = [floats(2, 3, 8, seed=seed) for seed in range(3)]
    whole = np.stack([x.reshape(2, 3, 2, 4) for x in parts[-packed:]], 3)
    model, inputs = microsoft_model("MultiHeadAttention", [*parts[:-packed], whole], num_heads=2)
    expected = run_onnxruntime(*microsoft_model("MultiHeadAttention", parts, num_heads=2))
    assert_close(run_on_host(load_model(model), inputs), expected)


def test_a_cache_that_is_updated_in_place_is_refused():
    operands = [floats(2, 3, 8), floats(8, 24), floats(24), None, floats(2, 2, 2, 9, 4)]
    model, _ = microsoft_model("Attention", operands, num_heads=2, past_present_share_buffer=1)
    with pytest.raises(UnsupportedModel, match="past_present_share_buffer=1"):
        load_model(model)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "angles", "attributes"),
    [
        ((2, 3, 16), ints(4), 4, {}),
        ((2, 2, 3, 8), ints(5, 0, 2, 8, 8, 1).reshape(2, 3), 4, {}),
        ((2, 3, 16), ints(1), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, positions, angles, attributes, interleaved):
    operands = [floats(*shape), positions, floats(9, angles), floats(9, angles, seed=1)]
    check("RotaryEmbedding", operands, (0, 1), interleaved=interleaved, **attributes)


def test_embedding_with_positions_gives_lengths_and_its_sum():
    ids, weights = np.int32([[3, 1, 4], [1, 5, 9]]), [floats(10, 8), floats(12, 8), None]
    mask, positions = np.int32([[1, 1, 1], [1, 0, 0]]), np.int32([[11, 2, 0]])
    operands = [ids, None, *weights, floats(8), floats(8, seed=1), mask, positions]
    check("EmbedLayerNormalization", operands, (0, 7, 8), 3)


def check_with_torch(op, operands, function, **attributes):
    model, inputs = microsoft_model(op, operands, **attributes)
    expected = function(*map(torch.from_numpy, operands)).detach().numpy()
    assert_close(run_on_host(load_model(model), inputs), {"y0": expected})


def test_operators_that_onnxruntime_runs_only_on_gpus():
    x = floats(2, 3, 8)

    def gated(x, bias):
        value, gate = (x + bias).chunk(2, -1)
        return value * functional.gelu(gate)

    def projected(x, weight, bias):
        return functional.gelu(x @ weight + bias, approximate="tanh")

    def normalised(x, scale, shift, skip, bias):
        total = (x + skip[:, None, None] + bias).permute(0, 3, 1, 2)
        return functional.group_norm(total, 2, scale, shift).permute(0, 2, 3, 1)

    check_with_torch("BiasSplitGelu", [x, floats(8)], gated)
    check_with_torch("BiasAdd", [x, floats(8), floats(2, 3, 8, seed=1)], lambda *parts: sum(parts))
    check_with_torch("GemmFastGelu", [x, floats(8, 5), floats(5)], projected)
    scale, shift, bias = (floats(8, seed=seed) for seed in range(3))
    operands = [floats(2, 3, 4, 8), scale, shift, floats(2, 8), bias]
    check_with_torch("SkipGroupNorm", operands, normalised, groups=2, activation=0)


@pytest.mark.parametrize("bidirectional", [0, 1])
def test_relative_position_bias_is_that_of_t5(bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    def bias(table, queries, keys):
        distances = torch.arange(keys)[None] - torch.arange(queries)[:, None]
        buckets = T5Attention._relative_position_bucket(distances, bidirectional, 32, 128)
        return table.reshape(2, 32)[None, :, buckets]

    operands, attributes = [floats(32, 2), np.array(150), np.array(140)], {"max_distance": 128}
    check_with_torch(
        "RelativePositionBias", operands, bias, is_bidirectional=bidirectional, **attributes
    )


def stepped_layer():
    """An encoder layer with the symmetric int8 steps that the optimiser fuses for NVIDIA's GPUs."""
    nodes, constants = [], {"zero": np.int8(0), "zeros": np.zeros(16, np.int8)}

    def add(op, *operands, **attributes):
        names = [x if isinstance(x, str) else f"c{len(nodes)}_{i}" for i, x in enumerate(operands)]
        constants.update({k: x for k, x in zip(names, operands, strict=True) if k is not x})
        nodes.append(helper.make_node(op, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def step(x, scale=0.03):
        codes = add("QuantizeLinear", x, np.float32(scale), "zero")
        return add("DequantizeLinear", codes, np.float32(scale), "zero")

    def linear(x):
        codes = (floats(16, 16, seed=len(nodes)) * 30).astype(np.int8)
        weight = add("DequantizeLinear", codes, 0.005 + floats(16) ** 2 / 500, "zeros", axis=1)
        return add("Add", add("MatMul", x, weight), floats(16, seed=len(nodes)) / 4)

    def heads(order):
        split = add("Reshape", step(linear(x)), ints(0, 0, 2, 8))
        return add("Transpose", split, perm=order)

    def norm(x):
        return step(
            add("LayerNormalization", step(x, 0.05), floats(16) / 2, floats(16, seed=1) / 2)
        )

    x = step("x")
    q, k, v = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    shown = add("Cast", add("Unsqueeze", add("Unsqueeze", "mask", ints(1)), ints(2)), to=1)
    penalty = add("Mul", add("Sub", np.float32(1), shown), np.float32(-10000))
    scores = add("Div", step(add("MatMul", q, k), 0.1), np.float32(8**0.5))
    shares = step(add("Softmax", add("Add", scores, penalty), axis=3), 1 / 127)
    mixed = add("Transpose", step(add("MatMul", shares, v)), perm=[0, 2, 1, 3])
    x = norm(add("Add", linear(add("Reshape", mixed, ints(0, 0, 16))), x))
    inner = step(add("Gelu", step(linear(x)), domain="com.microsoft"))
    nodes.append(helper.make_node("Identity", [norm(add("Add", linear(inner), x))], ["y"]))
    inputs = {"x": floats(2, 6, 16), "mask": text(6)["mask"].astype(np.int32)}
    return make_model(
        nodes, inputs, {k: np.asarray(x) for k, x in constants.items()}, opset=17
    ), inputs


def test_operators_for_ordered_int8_match_the_steps_that_they_replace(tmp_path):
    plain, inputs = stepped_layer()
    onnx.save(plain, tmp_path / "plain.onnx")
    model = optimised(tmp_path / "plain.onnx").model
    kinds = ("Attention", "MatMul", "Gelu", "LayerNormalization")
    assert operators_of(model) >= {f"QOrdered{kind}" for kind in kinds}
    assert_close(run_on_host(load_model(model), inputs), run_onnxruntime(plain, inputs), 1e-4)
