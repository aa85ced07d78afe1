"""A check for each form that the rules give a graph's kernels, with onnxruntime's answer."""

import dataclasses
import io
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import Extras, PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import program_in
from flashmem_tvm.schedules.rule import TEXTURED, Rule, Setting
from flashmem_tvm.tools.check.reference import run_reference
from flashmem_tvm.tools.doctor.check import Check, attachments

_PRODUCT = "y = MatMul(x, w)"
_PADDED = "y = Conv<pads = [1, 1, 1, 1]{}>(t, w)"
_TURNED = "t = Transpose<perm = [0, 3, 1, 2]>(x) "


def checks(target: str) -> Iterator[Check]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    def codes(least: int, most: int, columns: int) -> dict[str, np.ndarray]:
        """Weights that codes hold exactly: every group of rows has both ends of the range."""
        values = random.integers(least, most, (128, columns), endpoint=True)
        values[::32], values[1::32] = least, most
        return {"w": np.array(values / 64, np.float32)}

    def check(
        name: str, text: str, x: np.ndarray, constants: Mapping[str, np.ndarray], **flags: str
    ) -> Check:
        options = Options.parse(target=target, api="both", page_size=None, chunk=None, **flags)
        return _check(name, _model(text, x, constants), x, options)

    image = normal(1, 9, 7, 16)
    yield check("matmul", _PRODUCT, normal(37, 70), {"w": normal(70, 44)})
    yield check("matmul-buffer", _PRODUCT, normal(37, 70), {"w": normal(70, 44)}, storage="buffer")
    yield check("matmul-int8", _PRODUCT, normal(24, 128), codes(-128, 127, 40), weights="int8")
    yield check("matmul-int4", _PRODUCT, normal(1, 128), codes(-8, 7, 72), weights="int4")
    half = check(
        "matmul-fp16",
        _PRODUCT,
        normal(24, 128),
        codes(-8, 7, 40),
        weights="fp16",
        arithmetic="fp16",
    )
    yield dataclasses.replace(half, needs="fp16", tolerance=1e-2)
    if Options.parse(target=target).target.is_phone:
        yield check("matmul-textured", _PRODUCT, normal(36, 64), {"w": normal(64, 40)})
    taps = {"w": np.array(np.array(normal(24, 16, 3, 3), np.float16), np.float32)}
    yield check("graph-convolution", _TURNED + _PADDED.format(""), image, taps, weights="fp16")
    yield check(
        "depthwise", _TURNED + _PADDED.format(", group = 16"), image, {"w": normal(16, 1, 3, 3)}
    )
    yield check(
        "functions", "a = Erf(x) b = Tanh(a) c = Exp(b) d = Sqrt(c) y = Log(d)", normal(5, 37), {}
    )
    yield check("softmax", "y = Softmax(x)", normal(9, 333), {})
    scores = "k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"
    yield check("graph-attention", scores, normal(2, 45, 24) / 2, {})
    # 64 MiB of pages, in which every block is the same.
    wide = {"w": np.tile(normal(4, 1024), (256, 16))}
    yield check("routes", _PRODUCT, normal(1, 1024), wide)


def _model(text: str, x: np.ndarray, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    head = f'<ir_version: 10, opset_import: ["" : 21]> g (float{list(x.shape)} x) => (y)'
    model = onnx.parser.parse_model(f"{head} {{ {text} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(e, n) for n, e in weights.items())
    return model


def _check(name: str, model: onnx.ModelProto, x: np.ndarray, options: Options) -> Check:
    def textured(rule: Rule) -> Setting:
        return {**rule.default(), TEXTURED: 1}

    builder = PackageBuilder(file := io.BytesIO())
    builder.add_entry(
        "main", lower(load_model(model), options), textured if TEXTURED in name else None
    )
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        onnx.save(model, path := Path(folder, "check.onnx"))
        builder.finish(Extras(attachments({"x": x}, run_reference(path, {"x": x}))))
    file.seek(0)
    return Check(name, tuple(each.name for each in program_in(file, name).kernels), file.getvalue())
