"""The .tflite models that MediaPipe's wheel carries, against LiteRT."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import flashmem_tvm as flashmem
from flashmem_tvm.tools.check.accuracy import compare
from flashmem_tvm.tools.check.reference import run_reference

pytestmark = pytest.mark.full_size
CUSTOM = ("face_landmark_with_attention", "selfie_segmentation", "selfie_segmentation_landscape")
PLAIN = (
    *("face_detection_full_range_sparse", "face_detection_short_range", "face_landmark"),
    *("hand_landmark_full", "hand_landmark_lite", "hand_recrop", "iris_landmark"),
    *("palm_detection_full", "palm_detection_lite", "pose_detection", "pose_landmark_full"),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mediapipe")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, "mediapipe==0.10.14"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".tflite")])
    found = {path.stem: path for path in folder.rglob("*.tflite")}
    assert sorted(found) == sorted(PLAIN + CUSTOM)
    return found


def largest_error(outputs, expected):
    return max(each.error for each in compare(outputs, expected))


def with_reference_kernels(path, inputs):
    """LiteRT's answer from its other set of kernels, which shows what rounding alone does."""
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    for each in litert.get_input_details():
        litert.set_tensor(each["index"], inputs[each["name"]])
    litert.invoke()
    return {each["name"]: litert.get_tensor(each["index"]) for each in litert.get_output_details()}


@pytest.mark.parametrize("name", PLAIN)
def test_matches_litert(name, files, tmp_path):
    flashmem.compile(files[name], tmp_path / "m.fmem")
    with flashmem.load(tmp_path / "m.fmem") as model:
        random = np.random.default_rng(0)
        inputs = {each.name: random.random(each.shape, np.float32) for each in model.inputs}
        outputs = model.run(inputs)
    expected = run_reference(files[name], inputs)
    error = largest_error(outputs, expected)
    print(f"error {error:.1e}")
    if error > 1e-4:
        assert largest_error(with_reference_kernels(files[name], inputs), expected) > 1e-4
        assert error <= 1e-3
