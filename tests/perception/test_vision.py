"""Detectors, and the budgets of models whose activations outweigh their pages."""

import numpy as np
import onnx
import pytest
from onnx import compose

import flashmem_tvm as flashmem
from benchmarks.models import export
from tests.compiler.sized import check, model_of
from tests.frontends.harness import floats, ints
from tests.perception.exports import optimum

_SUPPRESSION = """g (float[1, rows, anchors] found) => (int64[n, 3] picks, float[n, 4] boxes) {
    places = Slice(found, zero, four, one)  scores = Slice(found, four, end, one)
    all = Transpose <perm = [0, 2, 1]> (places)
    picks = NonMaxSuppression <center_point_box = 1> (all, scores, four, overlap, least)
    which = Gather <axis = 1> (picks, ends)  boxes = GatherND(all, which)
}"""


@pytest.mark.parametrize("tiny", [True, pytest.param(False, marks=pytest.mark.full_size)])
def test_a_yolo_with_suppression_in_its_graph_gives_onnxruntimes_boxes(tiny, tmp_path):
    yolo = onnx.load(export("yolo", tmp_path, tiny=tiny))
    (scores,) = (x[0, 4:] for x in np.load(tmp_path / "yolo.expected.npz").values())
    numbers = {
        "zero": ints(0),
        "one": ints(1),
        "four": ints(4),
        "end": ints(999),
        "ends": ints(0, 2),
    }
    limits = {
        "overlap": np.float32([0.45]),
        "least": np.float32([np.quantile(scores, 0.99) + 1e-5]),
    }
    head = model_of(_SUPPRESSION, yolo.opset_import[0].version, **numbers, **limits)
    head.ir_version = yolo.ir_version
    whole = compose.merge_models(yolo, head, [(yolo.graph.output[0].name, "found")])
    inputs = dict(np.load(tmp_path / "yolo.inputs.npz"))
    with flashmem.load(check(whole, [inputs], tmp_path)) as model:
        assert len(model.run(inputs)["boxes"]) > 3


@pytest.mark.full_size
def test_detr_serves_a_range_of_image_sizes(tmp_path):
    model = onnx.load(
        optimum("facebook/detr-resnet-50", "object-detection", tmp_path) / "model.onnx"
    )
    sizes = range(200, 801)
    runs = [{"pixel_values": floats(1, 3, *size)} for size in ((200, 200), (333, 517), (800, 608))]
    path = check(model, runs, tmp_path, shapes={"pixel_values": (1, 3, sizes, sizes)})
    print(f"runs in {flashmem.inspect(path).min_budget_bytes / 2**20:.1f} MiB")


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "most_mib"), [("whisper_tiny_encoder", 24), ("sam2_encoder", 64), ("sd_unet_64", 128)]
)
def test_smallest_budget(name, most_mib, tmp_path):
    flashmem.compile(export(name, tmp_path, expected=False), tmp_path / "m.fmem")
    assert flashmem.inspect(tmp_path / "m.fmem").min_budget_bytes <= most_mib << 20
