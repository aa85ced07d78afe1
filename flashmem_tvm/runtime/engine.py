"""An engine: one device and one budget, shared by any number of models."""

import numbers
from collections.abc import Iterable
from typing import Any, Self

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.futures import Submissions
from flashmem_tvm.runtime.host import Host, call, call_for_json, encode_path, local_host
from flashmem_tvm.runtime.model import Model
from flashmem_tvm.runtime.records import APIS, Device, EngineStats, PackageInfo
from flashmem_tvm.support.atomic import FilePath
from flashmem_tvm.support.units import Size, parse_rate, parse_size

_PACKAGE = "a .fmem package"

# The values of flashmem_device_type, flashmem_read_mode and flashmem_upload_route.
_DEVICE_TYPES = {"gpu": 1, "cpu": 2}
_DEVICE_BY_INDEX = 3
_READ_MODES = ("auto", "buffered", "direct")
_UPLOAD_ROUTES = ("auto", "copy", "mapped")


class Engine:
    """Safe from any thread.

    `budget` is a hard peak for host and device memory together. `device` is "gpu", "cpu" or an
    index from `devices()`; by default the first GPU, else the first device. `read_rate` slows
    reads, to try a slower flash. `max_queued_launches` and `max_queued_flops` bound the work that
    is queued on the device; lower them to leave it to the UI more often. `upload_route`
    "mapped" reads pages straight into their slots and "copy" through staging; "auto" maps where
    the device shares the host's memory and can view a buffer as an image. `api` is "opencl",
    "vulkan" or "auto", which is OpenCL unless that has no device or cannot run the first package.
    With `start_early`, a load that compiles kernels returns with the first, and a run waits for
    each later one as it gets there; a kernel that the driver rejects then fails the runs.
    `low_priority` asks the driver to put other work first.
    """

    def __init__(
        self,
        budget: Size = None,
        device: str | int | None = None,
        read_rate: Size = None,
        *,
        readers: int | None = None,
        max_queued_launches: int | None = None,
        max_queued_flops: int | None = None,
        upload_route: str = "auto",
        api: str = "auto",
        start_early: bool = False,
        low_priority: bool = False,
        host: Host | None = None,
    ) -> None:
        options = (
            budget_in_bytes(budget),
            *device_choice(device),
            0 if read_rate is None else parse_rate(read_rate),
            _count("readers", readers, 8),
            _count("max_queued_launches", max_queued_launches, 1 << 31),
            _count("max_queued_flops", max_queued_flops, 1 << 62),
            _choice("an upload route", upload_route, _UPLOAD_ROUTES),
            _choice("an API", api, APIS),
            int(start_early),
            int(low_priority),
        )
        self._host = host or local_host()
        self._module = call(self._host.module["create_engine"], *options)
        self._submissions = Submissions(self._module)
        self.device = self._device()

    def _device(self) -> Device:
        return Device.from_json(call_for_json(self._module["device"]))

    @property
    def device_name(self) -> str:
        return self.device.name

    @property
    def stats(self) -> EngineStats:
        return EngineStats.from_json(call_for_json(self._module["stats"]))

    def load(
        self, path: FilePath, *, read_mode: str = "auto", offset: int = 0, length: int = 0
    ) -> Model:
        """Loads the package that starts `offset` bytes into a file.

        `read_mode` "auto" uses what the page cache already holds and adds nothing to it; "buffered"
        and "direct" always go through it, or around it.
        """
        mode = _choice("a read mode", read_mode, _READ_MODES)
        module = call(self._module["load"], encode_path(path, _PACKAGE), offset, length, mode)
        self.device = self._device()  # The load may have changed the API.
        return Model(self._host, module, self.device, self._submissions)

    def set_budget(self, budget: Size) -> None:
        """Returns once the engine is within the new budget. Runs continue."""
        call(self._module["set_budget"], budget_in_bytes(budget))

    def set_pipeline(self, models: Iterable[Model]) -> None:
        """Declares that these models run in this order, over and over.

        Each one's first pages are then read while the one before it finishes, and none evicts
        another's pages only to keep its own.
        """
        call(self._module["set_pipeline"], *(model.module for model in models))

    def close(self) -> None:
        """Closes every model, and frees the threads and the device."""
        call(self._module["close"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    path: FilePath,
    budget: Size = None,
    device: str | int | None = None,
    read_rate: Size = None,
    *,
    read_mode: str = "auto",
    api: str = "auto",
    **engine_options: Any,
) -> Model:
    """Loads a package in an engine of its own, which closes with the model."""
    if engine_options.get("host") is None:
        api = api_for(path, api)
    engine = Engine(budget, device, read_rate, api=api, **engine_options)
    try:
        model = engine.load(path, read_mode=read_mode)
    except BaseException:
        engine.close()
        raise
    model._close_with(engine.close)
    return model


def api_for(path: FilePath, asked: str) -> str:
    """Spares an engine opening an API that the package lacks, which can take a second."""
    return apis[0] if asked == "auto" and len(apis := inspect(path).apis) == 1 else asked


def devices(host: Host | None = None, api: str = "opencl") -> list[Device]:
    """Every device of an API, which numbers its own."""
    number = 1 + _choice("an API", api, APIS[1:])
    listing = call_for_json((host or local_host()).module["list_devices"], number)
    return [Device.from_json(fields) for fields in listing]


def inspect(path: FilePath, *, offset: int = 0, length: int = 0) -> PackageInfo:
    """Verifies a package's program and says what it holds and needs. Needs no device."""
    fields = call_for_json(
        local_host().module["inspect"], encode_path(path, _PACKAGE), offset, length
    )
    return PackageInfo.from_json(fields)


def budget_in_bytes(budget: Size) -> int:
    return 0 if budget is None else parse_size(budget)


def _choice(what: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise Error(f"{value!r} is not {what}; choose from {', '.join(choices)}")
    return choices.index(value)


def _count(name: str, value: int | None, most: int) -> int:
    if value is None:
        return 0
    if not isinstance(value, numbers.Real) or not 1 <= value <= most:
        raise Error(f"{name} cannot be {value!r}; give a number from 1 to {most}")
    return int(value)


def device_choice(device: str | int | None) -> tuple[int, int]:
    if device is None:
        return 0, 0
    text = str(device).strip().lower()
    if text in _DEVICE_TYPES:
        return _DEVICE_TYPES[text], 0
    if text.isdecimal() and len(text) < 10:
        return _DEVICE_BY_INDEX, int(text)
    raise Error(f"{device!r} is not a device; give gpu, cpu or an index from `flashmem devices`")
