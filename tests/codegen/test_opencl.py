"""Printed kernels mean what their TIR means, and are valid OpenCL C whatever their names."""

import dataclasses
import subprocess

import numpy as np
import pytest
from tvm import ir, tirx

import flashmem_tvm as flashmem
from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.ir.expr import Axis, cast, dtype_of, load, new_buffer
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.tuning.trial_package import write_trial

TARGET = TARGETS["gpu"]


def scheduled(kernel):
    rule = rule_for(kernel, TARGET)
    return schedule(rule, rule.default())


def mapping(arrays, compute):
    """Row m of its output is the m-th expression of `compute`."""
    inputs = tuple(new_buffer("x", each.shape, each.dtype.name) for each in arrays)
    n = Axis.new("n", len(arrays[0]))
    *values, value = compute(*(load(each, [n.var]) for each in inputs))
    m = Axis.new("m", len(values) + 1)
    for at, each in enumerate(values):
        value = tirx.Select(tirx.EQ(m.var, at), each, value)
    output = new_buffer("y", [m.extent * n.extent], dtype_of(value))
    return Kernel(inputs, output, Axis.new("b", 1), m, n, (), m.var * n.extent + n.var, value)


def run(arrays, compute, folder):
    kernel = mapping(arrays, compute)
    buffers = [*arrays, np.zeros(kernel.m.extent * kernel.n.extent, str(kernel.output.dtype))]
    with open(folder / "m.fmem", "wb") as file:
        inputs = write_trial(file, TARGET, [(scheduled(kernel), {})], buffers, repeats=1)
    with flashmem.load(folder / "m.fmem") as model:
        return model.run(inputs)["y"].reshape(kernel.m.extent, -1)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_divide_as_in_numpy(dtype, tmp_path):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [each for each in (low + 1, -8, -7, -1, 1, 3, 8, high) if each >= low]
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2))

    def cases(a, b, number, divide, rest, least):
        found = [divide(a, b), rest(a, b), least(a, number(low)), least(number(high), ~a)]
        found += [each(a, number(by)) for each in (divide, rest) for by in (4, 7)]
        # A wide signed overflow is undefined in a model too.
        wraps = dtype not in ("int32", "int64")
        return found + [least(a + b, b), divide(a * b, b), (a - b) >> number(1)] * wraps

    def compute(a, b):
        return cases(a, b, lambda x: tirx.const(x, dtype), tirx.FloorDiv, tirx.FloorMod, tirx.Min)

    expected = cases(a, b, np.dtype(dtype).type, np.floor_divide, np.mod, np.minimum)
    np.testing.assert_array_equal(run([a, b], compute, tmp_path), expected, strict=True)


def test_floats_keep_their_bits_their_nans_and_their_ties(tmp_path):
    a = np.array([np.nan, 1, 0.5, 1.5, 2.5, -2.5, np.inf], np.float32)
    b = np.array([1, np.nan, 2, -1, 2.5, -np.inf, 0], np.float32)
    constants = [1 / 3, 16777217, 1e-45, 3.4028235e38, -0.0, -np.inf, 1e16]

    def compute(a, b):
        found = [tirx.Min(a, b), tirx.Max(a, b), tirx.round(a), tirx.nearbyint(a)]
        found += [cast(cast(b, "bool"), "float32"), cast(tirx.isnan(a), "float32")]
        return found + [tirx.const(float(np.float32(each)), "float32") for each in constants]

    result = run([a, b], compute, tmp_path)
    expected = [np.minimum(a, b), np.maximum(a, b), np.rint(a), np.rint(a), b != 0, np.isnan(a)]
    np.testing.assert_array_equal(result[:6], expected)
    assert result[6:, 0].tobytes() == np.array(constants, np.float32).tobytes()


def test_every_function_is_the_one_that_numpy_has(tmp_path):
    a = np.array([0.1, 0.4, 0.9], np.float32)
    same = "exp exp2 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc"
    unary = {name: getattr(np, name) for name in same.split()}
    unary |= {
        name: getattr(np, f"arc{name[1:]}") for name in ["asin", "acos", "atan", "asinh", "atanh"]
    }
    unary |= {"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    unary |= {"exp10": lambda x: 10**x, "abs": np.abs}
    binary = {
        name: getattr(np, name) for name in ["hypot", "copysign", "nextafter", "fmod", "power"]
    }
    binary |= {"atan2": np.arctan2, "ldexp": lambda x, y: x * 2**y}

    def compute(a, b):
        return [getattr(tirx, n)(a) for n in unary] + [getattr(tirx, n)(a, b) for n in binary]

    b = np.array([-3, 2, 1], np.float32)
    expected = [each(a) for each in unary.values()] + [each(a, b) for each in binary.values()]
    np.testing.assert_allclose(run([a, b], compute, tmp_path), expected, rtol=1e-5)


def test_a_function_with_no_kernel_is_refused_by_name():
    def compute(a):
        return [tirx.call_intrin("int32", "tirx.dp4a", a, a, a)]

    with pytest.raises(flashmem.Error, match=r"tirx\.dp4a"):
        scheduled(mapping([np.zeros(4, np.int32)], compute))


def test_no_name_can_be_a_word_of_opencl():
    words = "quad half step min float4 kernel local complex image2d_t M_PI_2 get_group_id a/b é"
    axes = tuple(Axis(ir.Var(word, "int32"), 2) for word in words.split())
    kernel = mapping([np.zeros(8, np.int32)], lambda a: [tirx.min(a, sum(e.var for e in axes))])
    source = prelude(TARGET) + scheduled(dataclasses.replace(kernel, tile_axes=axes)).code.source
    # The specification reserves these too, although clang lets them pass.
    reserved = [f"-D{word}=@" for word in ("quad", "complex", "imaginary")]
    clang = ["clang", "-xcl", "-cl-std=CL1.2", "-target", "spir64", "-fsyntax-only", "-Werror"]
    subprocess.run([*clang, *reserved, "-"], input=source, text=True, check=True)
