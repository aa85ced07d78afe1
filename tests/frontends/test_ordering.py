"""Long sorts, scans and scatters, and results whose sizes depend on values, on a device."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from onnx.helper import make_node

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from tests.frontends.harness import (
    assert_close,
    floats,
    ints,
    make_model,
    run_on_device,
    run_onnxruntime,
)
from tests.frontends.tflite_writer import Writer, litert

RANDOM = np.random.default_rng(0)


def assert_agrees(folder, node, runs, constants=None, opset=21, **options):
    """One package serves all the runs, whose last has the largest shapes."""
    nodes = node if isinstance(node, list) else [node]
    model, shapes = make_model(nodes, runs[-1], constants, nodes[-1].output, opset), {}
    for value in model.graph.input:
        axes = list(zip(*(run[value.name].shape for run in runs), strict=True))
        shapes[value.name] = [range(min(n), max(n) + 1) if len({*n}) > 1 else n[0] for n in axes]
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, shapes[value.name], strict=True
        ):
            if isinstance(size, range):
                dimension.dim_param = "n"
    flashmem.compile(model, folder / "m.fmem", shapes=shapes, **options)
    with flashmem.load(folder / "m.fmem") as loaded:
        for run in runs:
            assert_close(loaded.run(run), run_onnxruntime(model, run))


@pytest.mark.parametrize(
    ("dtype", "count", "largest"), [("float32", 100, 1), ("int64", 300, 0), ("int32", 1, 1)]
)
def test_top_k_of_a_long_axis_keeps_ties_in_order(dtype, count, largest, tmp_path):
    scale = {"float32": 1, "int32": 1 << 24, "int64": 3 << 30}[dtype]
    runs = [{"x": (np.round(9 * floats(2, n, 3)) * scale).astype(dtype)} for n in (300, 513, 2001)]
    node = make_node("TopK", ["x", "k"], ["values", "places"], axis=1, largest=largest)
    assert_agrees(tmp_path, node, runs, {"k": ints(count)})


def test_a_sort_puts_nan_above_every_number(tmp_path):
    x = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1, 1] * 40)
    node = make_node("TopK", ["x", "k"], ["y", "places"], largest=0)
    model = make_model([node], {"x": x}, {"k": ints(len(x))}, ["places"])
    assert_close(run_on_device(model, {"x": x}, tmp_path), {"places": np.argsort(x, kind="stable")})


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_a_long_cumulative_sum(exclusive, reverse, tmp_path):
    node = make_node("CumSum", ["x", "axis"], ["y"], exclusive=exclusive, reverse=reverse)
    runs = [{"x": floats(n, 2)} for n in (1, 17, 5003)]
    assert_agrees(tmp_path, node, runs, {"axis": np.array(0)})


@pytest.mark.parametrize("op", ["TopK", "CumSum", "ScatterElements"])
def test_ten_times_the_elements_are_at_most_15_times_the_work(op, tmp_path):
    work = []
    for length in (67_200, 672_000):
        inputs = {"x": np.empty(length, np.float32), "at": np.empty(length, np.int64)}
        operands = {"TopK": ["k"], "CumSum": ["axis"]}.get(op, ["at", "x"])
        node = make_node(op, ["x", *operands], ["y", "places"][: 1 + (op == "TopK")])
        model = make_model([node], inputs, {"k": ints(300), "axis": np.array(0)})
        flashmem.compile(model, tmp_path / "m.fmem")
        work.append(sum(x.flops for x in read_program(tmp_path / "m.fmem").entries[0].launches))
    assert work[1] <= 15 * work[0]


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
def test_a_scatter_of_many_updates(op, reduction, tmp_path):
    places = RANDOM.integers(-500, 500, (700, 1 if op == "ScatterND" else 2))
    if reduction == "none":
        places = RANDOM.permutation(1000)[:700, None].repeat(places.shape[1], 1)
    updates = floats(700, 3 if op == "ScatterND" else 2)
    node = make_node(op, ["x", "at", "new"], ["y"], reduction=reduction)
    assert_agrees(tmp_path, node, [{"x": floats(1000, 3), "at": places, "new": updates}])


def test_a_mask_selects_as_many_elements_as_it_has(tmp_path):
    nodes = [
        make_node("Greater", ["x", "limit"], ["mask"]),
        make_node("NonZero", ["mask"], ["across"]),
        make_node("Transpose", ["across"], ["places"]),
        make_node("GatherND", ["x", "places"], ["y"]),
    ]
    limits = (np.array(each, np.float32) for each in (9, -9, 1))
    runs = [{"x": floats(3, n), "limit": x} for n, x in zip((5, 20, 400), limits, strict=True)]
    assert_agrees(tmp_path, nodes, runs)


def test_compress_takes_a_condition_from_the_run(tmp_path):
    runs = [{"x": floats(2, 300), "mask": floats(300) > each} for each in (9, 0)]
    assert_agrees(tmp_path, make_node("Compress", ["x", "mask"], ["y"], axis=1), runs)


@pytest.mark.parametrize("attributes", [{"sorted": 0}, {"axis": 0}], ids=str)
def test_unique(attributes, tmp_path):
    node = make_node("Unique", ["x"], ["y", "firsts", "groups", "counts"], **attributes)
    assert_agrees(tmp_path, node, [{"x": np.round(3 * floats(n, 2))} for n in (1, 300)])


def test_a_range_that_a_run_decides_has_a_bound(tmp_path):
    node = make_node("Range", ["start", "end", "step"], ["y"])
    runs = [{"end": np.array(end)} for end in (-5, 2, 31)]
    assert_agrees(tmp_path, node, runs, {"start": np.array(1), "step": np.array(3)}, max_extent=10)
    with (
        flashmem.load(tmp_path / "m.fmem") as model,
        pytest.raises(flashmem.Error, match="max-extent"),
    ):
        model.run({"end": np.array(32)})


@pytest.mark.parametrize(("most", "is_centred"), [(20, 1), (np.iinfo("int64").max, 0)])
def test_suppression_picks_the_boxes_that_onnxruntime_picks(most, is_centred, tmp_path):
    operands = ["boxes", "scores", "most", "overlap", "least"]
    node = make_node("NonMaxSuppression", operands, ["y"], center_point_box=is_centred)
    runs = [
        {"boxes": np.abs(floats(2, n, 4)), "scores": np.round(floats(2, 3, n), 1) + shift}
        for n, shift in ((3, -9), (70, 0), (500, 0))
    ]
    constants = {"most": ints(most), "overlap": np.float32([0.3]), "least": np.float32([0.25])}
    assert_agrees(tmp_path, node, runs, constants)


@pytest.mark.parametrize("is_regular", [False, True])
def test_detection_post_processing_matches_litert(is_regular, tmp_path):
    w, anchors = Writer(), np.float32(RANDOM.uniform(0.1, 0.9, (200, 4)))
    inputs = {"t0": floats(1, 200, 4), "t1": floats(1, 200, 4) / 4}
    operands = [*map(w.input, inputs.values()), w.constant(anchors)]
    outputs = [w.tensor() for _ in range(4)]
    w.apply("TFLite_Detection_PostProcess", operands, outputs)
    options = {"max_detections": 10, "max_classes_per_detection": 1, "detections_per_class": 4}
    options |= {"num_classes": 3, "nms_score_threshold": 0.2, "nms_iou_threshold": 0.4}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    w.operators[-1].customOptions = list(
        flexbuffers.Dumps(options | {"use_regular_nms": is_regular})
    )
    path = w.save(tmp_path / "m.tflite", outputs)
    assert_close(run_on_device(path, inputs, tmp_path), litert(path)(inputs))


def test_a_spectrogram_of_a_signal_of_any_length(tmp_path):
    node = make_node("STFT", ["x", "step", "window"], ["y"])
    constants = {"step": np.array(160), "window": np.float32(np.hanning(256))}
    assert_agrees(tmp_path, node, [{"x": floats(1, n, 1)} for n in (256, 999, 4000)], constants)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(mode, ratio, tmp_path):
    cells = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    node = make_node(
        "RoiAlign", ["x", "rois", "at"], ["y"], mode=mode, sampling_ratio=ratio, **cells
    )
    rois = np.float32([[0, 0, 23, 19], [3.3, 1.1, 9.7, 17.2], [-6, -6, 30, 4], [5, 5, 5, 5]])
    assert_agrees(
        tmp_path, node, [{"x": floats(2, 3, 10, 12), "rois": rois, "at": ints(1, 0, 0, 1)}]
    )


def test_a_long_recurrence_is_a_loop(tmp_path):
    node = make_node("LSTM", ["x", "w", "r"], ["y", "h"], hidden_size=8, direction="bidirectional")
    constants = {"w": floats(2, 32, 4), "r": floats(2, 32, 8) / 3}
    assert_agrees(tmp_path, node, [{"x": floats(100, 1, 4)}], constants)
    assert flashmem.inspect(tmp_path / "m.fmem").launches < 50


def test_where_unique_and_suppression_match_litert(tmp_path):
    w = Writer()
    inputs = {"t0": floats(5, 7) > 0.3, "t1": np.round(floats(40) * 2), "t2": floats(60, 4)}
    inputs["t3"] = floats(60)
    mask, values, boxes, scores = map(w.input, inputs.values())
    limits = [w.constant(np.array(x)) for x in (np.int32(50), np.float32(0.2), np.float32(-0.5))]
    types = ("int64", "float32", "int32", "int32", "int32", "int32", "float32", "int32")
    outputs = [w.tensor(dtype) for dtype in types]
    w.apply("WHERE", [mask], outputs[:1])
    w.apply("UNIQUE", [values], outputs[1:3], "Unique", idxOutType=2)
    w.apply("NON_MAX_SUPPRESSION_V4", [boxes, scores, *limits], outputs[3:5])
    sigma = w.constant(np.array(0, np.float32))
    w.apply("NON_MAX_SUPPRESSION_V5", [boxes, scores, *limits, sigma], outputs[5:])
    path = w.save(tmp_path / "m.tflite", outputs)
    assert_close(run_on_device(path, inputs, tmp_path), litert(path)(inputs))
