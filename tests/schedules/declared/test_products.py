"""Products and lookups over encoded rows, against the gguf library's values and numpy."""

import dataclasses
import math

import gguf
import numpy as np
import pytest

from flashmem_tvm import encodings
from flashmem_tvm.codegen.targets import TARGETS, Capabilities
from flashmem_tvm.encodings import Precision, encode
from flashmem_tvm.ir.declared import (
    QUANTISED_WORDS,
    Activation,
    Product,
    Quantise,
    Unpack,
    VectorProduct,
)
from flashmem_tvm.ir.encodings import ENCODINGS, NEST
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.tools.check import evaluation
from tests.encodings.stored import FLOATS, decoded, random_source
from tests.schedules.declared.launching import (
    GPU,
    assert_close,
    blank,
    each_target,
    launch,
    normal,
    with_gaps,
)

ACTIVATIONS = evaluation.ACTIVATIONS | {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "relu": lambda x: x.clip(0),
    "relu_squared": lambda x: x.clip(0) ** 2,
    "sigmoid": evaluation.sigmoid,
}
FIRST = 8  # of the matrix's rows, the tile's first


def matrix_of(kind, rows, columns):
    """Encoded rows, and their values."""
    if kind == "Q6_N":  # which is not one of GGUF's
        matrix = encode(random_source("F32", rows, columns), Precision.INT6)
        values = decoded(matrix)
    else:
        source = random_source(kind, rows, columns)
        matrix, values = (
            encode(source, Precision.SOURCE),
            encodings.values(source, range(source.rows)),
        )
    assert matrix.encoding.name == kind
    return matrix.read(np.arange(rows)), values


def odd_columns(kind):
    if kind in FLOATS:
        return 76
    return 3 * (
        32 * NEST if kind == "Q6_N" else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    )


def quantised(x, target):
    """What the kernel makes of `x`, and what numpy does."""
    blocks = x.reshape(len(x), -1, 32)
    words = np.zeros((len(x), blocks.shape[1] * QUANTISED_WORDS), np.uint32)
    launch(Quantise(x.shape[1]), target, {"x": with_gaps(x), "y": words}, tokens=len(x))
    scales = np.abs(blocks).max(2, keepdims=True) * np.float32(1 / 127)
    return words, (np.rint(blocks * (1 / scales)) * scales).reshape(x.shape)


def check(kernel, target, tokens=1):
    is_vector = isinstance(kernel, VectorProduct)
    product = kernel.product if is_vector else kernel
    stored, values = matrix_of(product.encoding.name, product.rows, product.columns)
    x, gain = normal(tokens, product.columns) / 16, normal(product.columns) / 16
    first, width = (each // (1 + product.is_gated) for each in (FIRST, product.rows))
    bias, residual = normal(FIRST + product.rows), normal(tokens, first + width)
    y = with_gaps(blank(tokens, first + width))
    operands = {"x": with_gaps(x), "matrix": stored, "y": y, "gain": gain, "bias": bias}
    sizes = {"tokens": tokens, "first": FIRST, "rows": product.rows}
    if product.is_quantised:
        operands["x"], x = quantised(x, target)
    launch(kernel, target, operands | {"residual": with_gaps(residual)}, **sizes)

    if is_vector and kernel.epsilon is not None:
        x = x / np.sqrt((x * x).mean() + kernel.epsilon) * gain
    sums = x @ values.T + bias[FIRST:] * product.has_bias
    sums, factors = (sums[:, ::2], sums[:, 1::2]) if product.is_gated else (sums, 1)
    sums = ACTIVATIONS[product.activation.value](sums) if product.activation else sums
    sums = sums * factors * product.scale
    sums = product.soft_cap * np.tanh(sums / product.soft_cap) if product.soft_cap else sums
    expected = np.hstack([blank(tokens, first), sums]) + residual * product.has_residual
    assert_close(y, with_gaps(expected))


@pytest.mark.parametrize("kind", ENCODINGS)
def test_a_lookup_gives_the_values_of_every_type(kind):
    stored, values = matrix_of(kind, 5, odd_columns(kind))
    y = with_gaps(blank(*values.shape))
    launch(Unpack(ENCODINGS[kind], odd_columns(kind), 1.5), GPU, {"x": stored, "y": y}, tokens=5)
    assert_close(y, with_gaps(1.5 * values), 1e-6)


@pytest.mark.parametrize("storage", Storage)
@each_target
@pytest.mark.parametrize("kind", ENCODINGS)
def test_one_token_is_multiplied_by_every_type(kind, target, storage):
    check(VectorProduct(Product(ENCODINGS[kind], storage, odd_columns(kind), 44)), target)


@pytest.mark.parametrize("storage", Storage)
@each_target
@pytest.mark.parametrize("kind", ENCODINGS)
def test_many_tokens_are_multiplied_by_every_type(kind, target, storage):
    check(Product(ENCODINGS[kind], storage, odd_columns(kind), 12), target, 3)


def with_dot_products(name):
    return dataclasses.replace(TARGETS[name], capabilities=Capabilities(integer_dot_products=True))


@pytest.mark.parametrize("kind", [each for each in ENCODINGS if each not in FLOATS])
def test_8_bit_tokens_are_multiplied_by_every_type_of_codes(kind):
    product = Product(ENCODINGS[kind], Storage.TEXTURE, odd_columns(kind), 44, is_quantised=True)
    check(product, with_dot_products("mali" if "_K" in kind else "adreno"), 35)


def test_8_bits_keep_a_block_of_zeros_and_pass_on_one_that_is_not_finite():
    x = normal(4, 36)
    x[0], x[1, 3], x[2, 35] = 0, np.nan, np.inf
    words = np.zeros((4, 2 * QUANTISED_WORDS), np.uint32)
    launch(Quantise(36), with_dot_products("mali"), {"x": with_gaps(x), "y": words}, tokens=4)
    scales = words.view(np.float32)[:, 8::QUANTISED_WORDS]
    assert not words[0].any()
    assert np.isfinite(scales).tolist() == [[1, 1], [0, 1], [1, 0], [1, 1]]
    assert not words[3, QUANTISED_WORDS + 1 : QUANTISED_WORDS + 8].any()


@each_target
@pytest.mark.parametrize(
    ("kind", "columns", "rows"),
    [
        ("F16", 4, 4),
        ("F16", 1100, 140),
        ("Q8_0", 32, 2116),
        ("Q4_0", 2208, 36),
        ("Q4_K", 2048, 2116),
    ],
)
def test_tiles_of_other_shapes_are_multiplied(kind, columns, rows, target):
    product = Product(ENCODINGS[kind], Storage.TEXTURE, columns, rows)
    check(VectorProduct(product), target)
    check(VectorProduct(product, 1e-3), target)
    check(product, target, 67 if rows * columns < 1 << 18 else 2)


ENDINGS = [
    {"has_bias": True, "scale": 0.5, "soft_cap": 2.0, "has_residual": True},
    {"has_bias": True, "is_gated": True, "activation": Activation.SILU, "has_residual": True},
    *({"activation": each} for each in Activation if each is not Activation.SILU),
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_product_ends_as_it_is_told_to(ending):
    product = Product(ENCODINGS["F32"], Storage.BUFFER, 36, 20, **ending)
    check(VectorProduct(product, 1e-3), GPU)
    check(product, TARGETS["mali"], 5)
