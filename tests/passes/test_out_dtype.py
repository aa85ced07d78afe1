"""Relax operators whose result is of a wider type than their operands, against numpy."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from flashmem_tvm import transform
from flashmem_tvm.passes.winograd import Convolutions, Winograd
from tests.relax_build.modules import assert_close, floats, module_of, run, variable


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def computed(body, *inputs):
    parameters = (variable(f"x{at}", x.shape, x.dtype.name) for at, x in enumerate(inputs))
    return run(transform()(module_of(body, *parameters)), *inputs)


def test_matmuls_of_one_tensor_each_keep_their_type():
    x, types = codes(4, 8), ("int32", "int32", "int8", "int32")
    weights = [codes(8, 8, seed=seed) for seed in (1, 2, 3)] + [codes(8, 8).astype("int16")]
    pairs = list(zip(weights, types, strict=True))
    results = computed(
        lambda x: relax.Tuple([op.matmul(x, relax.const(w), kind) for w, kind in pairs]), x
    )
    for result, (w, kind) in zip(results, pairs, strict=True):
        np.testing.assert_array_equal(result, x.astype(kind) @ w.astype(kind), strict=True)


@pytest.mark.parametrize("kind", ["int32", "float32"])
@pytest.mark.parametrize(("name", "layout"), [("conv2d", "oc"), ("conv2d_transpose", "co")])
def test_a_convolution_sums_in_the_type_of_its_result(name, layout, kind):
    x, w = codes(1, 4, 3, 3), codes(4, 4, 1, 1, seed=1)
    result = computed(lambda x: getattr(op.nn, name)(x, relax.const(w), out_dtype=kind), x)
    expected = np.einsum(f"nchw,{layout}->nohw", x.astype(kind), w[..., 0, 0].astype(kind))
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_winograd_is_offered_only_an_input_of_floats(kind):
    w, convolutions = relax.const(floats(16, 16, 3, 3)), Convolutions()
    module = module_of(
        lambda x: op.nn.conv2d(x, w, out_dtype="float32"), variable("x", (1, 16, 4, 4), kind)
    )
    Winograd({}, convolutions)(module)
    assert bool(convolutions.offered) == (kind == "float32")


def test_chosen_members_multiply_integers():
    stack, x, chosen = floats(4, 64, 64), codes(64, 2), np.int32([2])

    def product(x, at):  # At an input's own indices, the stack would be a table.
        return op.matmul(op.take(relax.const(stack), op.abs(at), 0), x, "float32")

    assert_close(computed(product, x, chosen), stack[chosen] @ x)
