"""Kernels that carry pages, in a package whose sizes and path a run chooses."""

import numpy as np
import onnx
from onnx import numpy_helper

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.planner.costs import CARRIER_MARK
from flashmem_tvm.planner.rewrite import rewrite_kernels

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
main (float[rows, 256] x, bool taken) => (float[rows, 256] y) {
    a = MatMul(x, w0)
    b = If (taken) <
        then_branch = yes () => (float[rows, 256] c) { c = MatMul(a, w1) },
        else_branch = no () => (float[rows, 256] d) { d = Neg(a) }
    >
    y = MatMul(b, w2)
}
"""


def test_a_page_is_copied_whole_by_few_groups_and_never_across_a_branch(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "m.fmem"
    model, weights = onnx.parser.parse_model(MODEL), random.normal(0, 0.06, (3, 256, 256))
    for at, each in enumerate(weights := weights.astype(np.float32)):
        model.graph.initializer.append(numpy_helper.from_array(each, f"w{at}"))
    graph = load_model(model, {"x": (range(1, 41), 256)})
    with path.open("wb") as file:
        options = Options.parse(target="mali", page_size="128KiB")
        compiled = compile_graphs({"main": graph}, file, options)
    program = rewrite_kernels(read_program(path), compiled.entries)
    replace_program(path, program)
    # Each weight is two tiles, and only the first of them can carry the second.
    names = [program.kernels[each.kernel].name for each in program.entries[0].launches]
    assert [CARRIER_MARK in name for name in names if "matmul" in name] == [True, False] * 3
    with flashmem.load(path) as loaded:
        for rows, taken in ((1, False), (17, True), (40, False)):
            x = random.standard_normal((rows, 256), np.float32)
            expected = (x @ weights[0] @ weights[1] if taken else -x @ weights[0]) @ weights[2]
            np.testing.assert_allclose(
                loaded.run({"x": x, "taken": taken})["y"], expected, atol=1e-4
            )
