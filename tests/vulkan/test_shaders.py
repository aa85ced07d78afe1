"""Shaders are valid, mean what their TIR means, and keep to what every device has."""

import dataclasses
import math
import subprocess

import numpy as np
import pytest
from tvm import tirx

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf
from flashmem_tvm.codegen.targets import Capabilities
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.ir.expr import cast
from flashmem_tvm.package.file import read_program
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.tools.kernel_sources import write_kernels
from flashmem_tvm.tuning.trial_package import write_trial
from tests.codegen.test_opencl import mapping
from tests.frontends.harness import floats
from tests.vulkan.spy import ROLES

TARGET = Options.parse(api="vulkan").target
SPECIAL = [0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan, 1e-30, 3e38, -3e38]


def write(arrays, compute, path, target=TARGET):
    kernel = mapping(arrays, compute)
    rule = rule_for(kernel, target)
    buffers = [*arrays, np.zeros(kernel.m.extent * kernel.n.extent, str(kernel.output.dtype))]
    with open(path, "wb") as file:
        return write_trial(file, target, [(schedule(rule, rule.default()), {})], buffers, repeats=1)


def run(arrays, compute, folder):
    inputs = write(arrays, compute, folder / "m.fmem")
    with flashmem.load(folder / "m.fmem") as model:
        return model.run(inputs)["y"].reshape(-1, len(arrays[0]))


def reals(count, low, high, seed=0):
    """Of either sign, with sizes from 2 ** low to 2 ** high."""
    random = np.random.default_rng(seed)
    return np.float32(random.choice([-1, 1], count) * 2 ** random.uniform(low, high, count))


def test_functions_are_accurate_everywhere_and_keep_cs_special_values(tmp_path):
    unary = {
        n: getattr(np, n)
        for n in ["log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    }
    unary |= {
        n: getattr(np, f"arc{n[1:]}") for n in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
    }
    unary["erf"] = np.vectorize(math.erf)
    x = np.concatenate([reals(3000, -8, 5), reals(1000, -100, 120), 1 + reals(500, -20, -1)])
    x = np.float32([*x, *SPECIAL, *(np.pi / 2 * np.arange(1, 300))])
    found = run([x], lambda a: [getattr(tirx, name)(a) for name in unary], tmp_path)
    for (name, function), y in zip(unary.items(), found, strict=True):
        with np.errstate(all="ignore"):
            expected = np.float32(function(np.float64(x)))
        tolerance = {"sinh": 2e-5, "cosh": 2e-5, "tan": 1e-3}.get(name, 3e-6)
        floor = 1e-10 if name in ("sin", "cos") else 0
        np.testing.assert_allclose(y, expected, tolerance, floor, err_msg=name)


def test_functions_of_two_numbers_do_the_same(tmp_path):
    binary = {"atan2": np.arctan2, "hypot": np.hypot, "fmod": np.fmod, "power": np.power}
    a, b = (each.ravel() for each in np.meshgrid(*[np.float32([*SPECIAL[:9], 3, -3, 7.5])] * 2))
    a, b = np.concatenate([a, reals(999, -4, 9)]), np.concatenate([b, reals(999, -9, 3, seed=1)])
    found = run([a, b], lambda a, b: [getattr(tirx, name)(a, b) for name in binary], tmp_path)
    for (name, function), y in zip(binary.items(), found, strict=True):
        with np.errstate(all="ignore"):
            expected = np.float32(function(np.float64(a), b))
        np.testing.assert_allclose(y, expected, 0 if name == "fmod" else 1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_longs_are_exact_with_no_such_type_on_the_device(dtype, tmp_path):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 1 << 64, (2, 2000), "uint64").view(dtype)
    a, b = (x >> random.integers(0, 64, x.size).astype(dtype) for x in (a, b))
    b[b == 0] = 1

    def cases(a, b, divide, rest, convert, number):
        by, half = b & number(63), convert(a >> number(1), "float32")
        found = [a + b, a - b, a * b, divide(a, b), rest(a, b), a << by, a >> by, a ^ ~b]
        found += [convert(each, dtype) for each in (a < b, half, convert(a, "int16"))]
        return found

    def compute(a, b):
        return cases(a, b, tirx.FloorDiv, tirx.FloorMod, cast, lambda x: tirx.const(x, dtype))

    expected = cases(a, b, np.floor_divide, np.mod, np.ndarray.astype, np.dtype(dtype).type)
    np.testing.assert_array_equal(run([a, b], compute, tmp_path), expected, strict=True)
    (kernel,) = read_program(tmp_path / "m.fmem").kernels
    assert "Int64" not in subprocess.check_output(["spirv-dis", "-"], input=kernel.shader).decode()


def test_halves_are_stored_to_nearest_even(tmp_path):
    every = np.arange(1 << 15, dtype="uint16").view("float16")[:0x7C01].astype("float32")
    x = np.float32([*every, *(every[1:] + every[:-1]) / 2, *reals(999, -30, 18), 65520, np.nan])
    with np.errstate(over="ignore"):
        expected = x.astype("float16")
    np.testing.assert_array_equal(
        run([x], lambda a: [cast(a, "float16")], tmp_path)[0], expected, strict=True
    )


def test_many_operands_need_one_buffer_and_no_more_than_128_bytes_pushed(tmp_path, vulkan_spy):
    arrays = [floats(50_000, seed=n) for n in range(40)]
    inputs = write(arrays, lambda *terms: [sum(terms[1:], terms[0])], tmp_path / "m.fmem")
    vulkan_spy.role = ROLES["baseline"]
    with flashmem.load(tmp_path / "m.fmem", host=vulkan_spy.host, api="vulkan") as loaded:
        np.testing.assert_allclose(loaded.run(inputs)["y"], sum(arrays), atol=1e-5)
    assert vulkan_spy.launches > 1
    assert vulkan_spy.refusals == 0


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        ("half_arithmetic", "shaderFloat16"),
        ("subgroups", "subgroup arithmetic"),
        ("integer_dot_products", "shaderIntegerDotProduct"),
    ],
)
def test_a_capability_that_the_device_lacks_is_refused_by_name(asked, name, tmp_path, vulkan_spy):
    target = dataclasses.replace(TARGET, capabilities=Capabilities(**{asked: True}))
    inputs = write([floats(8)], lambda a: [a + a], tmp_path / "m.fmem", target)
    with flashmem.load(tmp_path / "m.fmem") as model:
        np.testing.assert_array_equal(model.run(inputs)["y"], 2 * floats(8))
    vulkan_spy.role = ROLES["baseline"]
    with pytest.raises(flashmem.Error, match=name):
        flashmem.load(tmp_path / "m.fmem", host=vulkan_spy.host, api="vulkan")


@pytest.mark.parametrize("experts", [0, 4])
def test_a_language_model_is_valid_and_agrees_with_opencl_on_the_least_device(
    experts, tmp_path, vulkan_spy
):
    sizes = dataclasses.replace(seeded_gguf.TINY, experts=experts, used=experts // 2)
    seeded_gguf.write(source := tmp_path / "m.gguf", sizes)
    options = {"target": "adreno", "max_length": 64}
    flashmem.compile(source, exact := tmp_path / "m.fmem", api="both", **options)
    flashmem.compile(
        source, half := tmp_path / "h.fmem", api="vulkan", arithmetic="fp16", **options
    )
    for path in (*write_kernels(exact, tmp_path / "a"), *write_kernels(half, tmp_path / "b")):
        if path.suffix == ".spv":
            subprocess.run(["spirv-val", "--target-env", "vulkan1.1", path], check=True)

    def logits(path, **options):
        with flashmem.load(path, **options) as model, model.conversation() as chat:
            return np.stack([chat.feed(list(range(40))), chat.feed([7])])

    vulkan_spy.role, expected = ROLES["baseline"], logits(exact, api="opencl")
    size = np.abs(expected).max()
    assert np.abs(logits(exact, api="vulkan", host=vulkan_spy.host) - expected).max() < 1e-3 * size
    assert 0 < np.abs(logits(half) - logits(exact, api="vulkan")).max() < 1e-2 * size
