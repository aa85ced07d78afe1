"""Each engine behind one interface, for models with one input and one output."""

import importlib.metadata
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np


class Engine(ABC):
    """Making one only imports it, so that the steps below can be timed apart."""

    distribution: ClassVar[str]
    # Options by name. The benchmark tries each, and starts with the first.
    settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    # More of them, which change only convolutions.
    convolution_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Each of these is tried with each of the others, on a model whose weights are float16.
    half_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {"half": {}}

    @classmethod
    def tried(cls, is_half: bool, is_convolutional: bool) -> dict[str, Mapping[str, Any]]:
        settings = {**cls.settings, **(cls.convolution_settings if is_convolutional else {})}
        if not is_half:
            return settings
        pairs = itertools.product(cls.half_settings.items(), settings.items())
        return {f"{name}, {half}": {**own, **more} for (half, more), (name, own) in pairs}

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self.path, self.options = path, options

    @abstractmethod
    def start(self) -> None:
        """Makes the driver's context."""

    @abstractmethod
    def load(self, x: np.ndarray) -> None: ...

    @abstractmethod
    def run(self, x: np.ndarray) -> np.ndarray: ...

    def keep_everything(self) -> None:  # noqa: B027
        """Before the resident runs. Other engines always do."""

    def describe(self) -> str:
        return f"{self.distribution} {importlib.metadata.version(self.distribution)}"


class FlashMem(Engine):
    distribution = "flashmem-tvm"

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        from flashmem_tvm import runtime

        self._runtime = runtime

    def start(self) -> None:
        self._engine = self._runtime.Engine(**self.options, start_early=True)

    def load(self, x: np.ndarray) -> None:
        self._model = self._engine.load(self.path)
        self._name = self._model.info.inputs[0].name

    def run(self, x: np.ndarray) -> np.ndarray:
        (y,) = self._model.run({self._name: x}).values()
        return y

    def keep_everything(self) -> None:
        self._engine.set_budget(None)

    def describe(self) -> str:
        return f"{super().describe()} on {self._engine.device_name}, with {self._engine.stats.api}"


class OnnxRuntime(Engine):
    """Its WebGPU provider, which has no context until it has run a model."""

    distribution = "onnxruntime"
    _UNCHECKED: ClassVar = {"validationMode": "disabled", "enableRobustness": "0"}
    settings: ClassVar = {"unchecked": _UNCHECKED, "default": {}}
    convolution_settings: ClassVar = {"unchecked, NCHW": _UNCHECKED | {"preferredLayout": "NCHW"}}

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        import onnxruntime
        import onnxruntime_ep_webgpu

        self._ort, self._provider = onnxruntime, onnxruntime_ep_webgpu

    def _open(self, path: Path) -> Any:
        options = self._ort.SessionOptions()
        options.add_provider_for_devices(self._devices[:1], dict(self.options))
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return self._ort.InferenceSession(path, options, enable_fallback=False)

    def start(self) -> None:
        self._ort.register_execution_provider_library("webgpu", self._provider.get_library_path())
        name = self._provider.get_ep_name()
        self._devices = [each for each in self._ort.get_ep_devices() if each.ep_name == name]
        if not self._devices:
            raise RuntimeError("WebGPU finds no GPU; install a Vulkan loader and driver")
        self._starter = self._open(starter_of(self.path))
        self._starter.run(None, {"x": np.zeros((1, 4), np.float32)})

    def load(self, x: np.ndarray) -> None:
        self._session = self._open(self.path)
        self._name = self._session.get_inputs()[0].name

    def run(self, x: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._name: x})[0]


class Ncnn(Engine):
    """On Vulkan. Winograd convolution is faster when resident, and slower to load."""

    distribution = "ncnn"
    convolution_settings: ClassVar = {"no Winograd": {"use_winograd_convolution": False}}
    _STORAGE: ClassVar = {"use_fp16_packed": True, "use_fp16_storage": True}
    _ARITHMETIC: ClassVar = _STORAGE | {"use_fp16_arithmetic": True}
    half_settings: ClassVar = {"half arithmetic": _ARITHMETIC, "half storage": _STORAGE}

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        import ncnn

        self._ncnn = ncnn

    def start(self) -> None:
        # Left to itself, it opens what VK_DRIVER_FILES names, and so passes by the loader's layers.
        self._ncnn.create_gpu_instance("libvulkan.so.1")
        if not self._ncnn.get_gpu_count():
            raise RuntimeError("ncnn finds no GPU; install a Vulkan loader and driver")
        self._index = self._ncnn.get_default_gpu_index()
        self._ncnn.get_gpu_device(self._index)

    def load(self, x: np.ndarray) -> None:
        self._net = self._ncnn.Net()
        options = dict.fromkeys(self._ARITHMETIC, False) | {
            "use_vulkan_compute": True,
            **self.options,
        }
        for name, value in options.items():
            setattr(self._net.opt, name, value)
        if self._net.load_param(str(self.path)) or self._net.load_model(f"{self.path}.data"):
            raise RuntimeError(f"ncnn cannot load {self.path}")

    def run(self, x: np.ndarray) -> np.ndarray:
        with self._net.create_extractor() as extractor:
            extractor.input("in0", self._ncnn.Mat(x[0]))
            status, self._result = extractor.extract("out0")  # The array is a view of it.
        if status:
            raise RuntimeError(f"ncnn failed with status {status}")
        return np.asarray(self._result)

    def describe(self) -> str:
        text = f"{super().describe()} on {self._ncnn.get_gpu_info(self._index).device_name()}"
        on_cpu = sorted({each.type for each in self._net.layers() if not each.support_vulkan})
        return f"{text}; on the CPU: {', '.join(on_cpu)}" if on_cpu else text


class LiteRt(Engine):
    """Its WebGPU accelerator, which has no context until it has run a model.

    Its option `constant_tensor_sharing` is not tried, since it crashes the process.
    """

    distribution = "ai-edge-litert"
    half_settings: ClassVar = {"half arithmetic": {"enforce_f32": False}, "half weights": {}}

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        from ai_edge_litert import compiled_model, environment
        from ai_edge_litert.options import HardwareAccelerator, Options

        self._models, self._environments = compiled_model.CompiledModel, environment.Environment
        self._options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        for name, value in {"enforce_f32": True, **options}.items():
            setattr(self._options.gpu_options, name, value)

    def _open(self, path: Path, x: np.ndarray) -> None:
        model = self._models.from_file(
            str(path), environment=self._environment, options=self._options
        )
        self._model = model
        self._inputs, self._outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        self._count = int(np.prod(self._outputs[0].get_tensor_details()["shape"]))
        # Its converter makes images channels-last. An app would have them so, and not pay each run.
        is_same = list(x.shape) == list(self._inputs[0].get_tensor_details()["shape"])
        self._x = x if is_same else np.ascontiguousarray(np.moveaxis(x, 1, -1))

    def start(self) -> None:
        self._environment = self._environments.create()
        self._open(starter_of(self.path), np.zeros((1, 4), np.float32))
        self.run(self._x)
        self._starter = self._model, self._inputs, self._outputs

    def load(self, x: np.ndarray) -> None:
        self._open(self.path, x)

    def run(self, x: np.ndarray) -> np.ndarray:
        self._inputs[0].write(self._x)
        self._model.run_by_index(0, self._inputs, self._outputs)
        return self._outputs[0].read(self._count, np.float32)

    def describe(self) -> str:
        return super().describe() + "; partly on the CPU" * (not self._model.is_fully_accelerated())


def starter_of(path: Path) -> Path:
    """A model of one operator, which is run to make a context."""
    return path.with_name(f"{path.stem}.starter{path.suffix}")


OURS = "FlashMem"
PEERS: dict[str, type[Engine]] = {"onnxruntime": OnnxRuntime, "ncnn": Ncnn, "LiteRT": LiteRt}
ENGINES = {OURS: FlashMem, **PEERS}
