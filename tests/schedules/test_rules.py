"""Generated kernels give the right answer, and Oclgrind finds no stray access or race in them."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks.models import export
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.schedules import RULES
from tests.frontends.harness import assert_close, floats, make_model, run_on_device, run_onnxruntime
from tests.small_models import dense, node
from tests.vulkan.mode import ON_VULKAN

ROOT = Path(__file__).parents[2]


def under_oclgrind(*arguments):
    """What Python prints, and what Oclgrind complains of."""
    if ON_VULKAN:
        pytest.skip("Oclgrind is for OpenCL")
    command = ["oclgrind", "--data-races", "--check-api", sys.executable, *map(str, arguments)]
    environment = os.environ | {"FLASHMEM_CACHE_DIR": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def run_under_oclgrind(package, inputs):
    flags = ("--inputs", inputs, "--outputs", package.with_suffix(".npz"), "--device", "0")
    printed, complaints = under_oclgrind("-m", "flashmem_tvm", "run", package, *flags)
    assert "Oclgrind" in printed
    return dict(np.load(package.with_suffix(".npz"))), complaints


def edit_sources(package, edit, prelude=lambda text: text):
    program = read_program(package)
    kernels = tuple(dataclasses.replace(k, source=edit(k.source)) for k in program.kernels)
    changed = dataclasses.replace(
        program, kernels=kernels, prelude=prelude(program.prelude), half_arithmetic=False
    )
    replace_program(package, changed)


@pytest.mark.parametrize(
    ("precision", "storage"),
    [
        *((each, "texture") for each in ("source", "fp16", "int8", "int5", "int4")),
        *((each, "buffer") for each in ("int6", "int4")),
    ],
)
def test_every_rule_is_right_and_clean_with_ragged_sizes(precision, storage, tmp_path):
    printed, complaints = under_oclgrind(
        "-m", "tests.schedules.sweep", tmp_path, precision, storage
    )
    assert complaints == ""
    assert printed.startswith("Oclgrind")
    if precision == "source":
        assert all(rule.name in printed for rule in RULES)


@pytest.mark.parametrize("name", ["bert_base", "resnet50"])
def test_a_small_model_is_right_and_clean(name, tmp_path):
    flashmem.compile(export(name, tmp_path, tiny=True), tmp_path / "m.fmem", page_size="16KiB")
    outputs, complaints = run_under_oclgrind(tmp_path / "m.fmem", tmp_path / f"{name}.inputs.npz")
    assert complaints == ""
    assert_close(outputs, dict(np.load(tmp_path / f"{name}.expected.npz")), 1e-4)


def test_oclgrind_does_notice_a_missing_barrier(tmp_path):
    model, inputs = dense(1, rows=1, width=128)
    flashmem.compile(model, tmp_path / "m.fmem")
    np.savez(tmp_path / "in.npz", **inputs)
    edit_sources(tmp_path / "m.fmem", lambda text: text.replace("barrier(", "(void)("))
    assert "data race" in run_under_oclgrind(tmp_path / "m.fmem", tmp_path / "in.npz")[1]


@pytest.mark.opencl
@pytest.mark.parametrize("target", ["gpu", "adreno"])
def test_half_arithmetic_is_near_the_answer_and_needs_its_extension(target, tmp_path):
    (model, inputs), package = dense(2, rows=9, width=70), tmp_path / "m.fmem"
    flashmem.compile(model, package, arithmetic="fp16", target=target)
    program = read_program(package)
    source = program.prelude + "".join(kernel.source for kernel in program.kernels)
    syntax = ["clang", "-xcl", "-cl-std=CL1.2", "-target", "spir64", "-fsyntax-only", "-"]
    subprocess.run(syntax, input=source, text=True, check=True)
    with flashmem.Engine() as engine:
        if not engine.device.limits.has_fp16:
            with pytest.raises(flashmem.Error, match="lacks cl_khr_fp16"):
                engine.load(package)
            # PoCL lacks the extension, but its compiler has the same type under another name.
            stand_in = "typedef _Float16 h4 __attribute__((ext_vector_type(4)));\n"
            stand_in += "#define to_h4(x) __builtin_convertvector(x, h4)\n"
            stand_in += "#define to_f4(x) __builtin_convertvector(x, float4)\n"
            stand_in += "#define read_imageh(image, at) to_h4(read_imagef(image, at))\n"
            names = {"convert_half4": "to_h4", "convert_float4": "to_f4", "half4": "h4"}
            names |= {"(half)": "(_Float16)", " half ": " _Float16 "}
            for old, new in names.items():
                edit_sources(package, lambda text, old=old, new=new: text.replace(old, new))
            edit_sources(package, str, lambda text: stand_in + text.partition("\n")[2])
        output = engine.load(package).run(inputs)["y"]
    assert 1e-5 < np.abs(output - run_onnxruntime(model, inputs)["y"]).max() < 1e-2


@pytest.mark.opencl
@pytest.mark.parametrize("activation", ["Relu", "Erf"])
def test_a_large_matmul_indexes_no_private_array_at_run_time(activation, tmp_path):
    """Such an array goes on a stack, which a driver may reserve for every thread of the GPU."""
    x, w = floats(1500, 64), floats(64, 1536)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node(activation, ["h"], ["y"])]
    model = make_model(nodes, {"x": x}, {"w": w})
    assert_close(run_on_device(model, {"x": x}, tmp_path), run_onnxruntime(model, {"x": x}), 1e-4)
    assert_constant_private_indices(next(tmp_path.glob("*.fmem")))


@pytest.mark.opencl
def test_long_attention_indexes_none_either(tmp_path):
    inputs = {"q": floats(6, 1500, 64), "k": floats(6, 64, 1500), "v": floats(6, 1500, 64)}
    nodes = [node("MatMul", ["q", "k"], ["scores"]), node("Softmax", ["scores"], ["shares"])]
    nodes.append(node("MatMul", ["shares", "v"], ["y"]))
    flashmem.compile(make_model(nodes, inputs, {}), tmp_path / "m.fmem")
    assert_constant_private_indices(tmp_path / "m.fmem")


def assert_constant_private_indices(package):
    (kernel,) = read_program(package).kernels
    indices = re.findall(r"own_\d+\[(.*?)\]", kernel.source)
    assert indices and all(map(str.isdigit, indices))
