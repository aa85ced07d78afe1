"""What the runtime reports about devices, packages and runs."""

from dataclasses import dataclass
from typing import Any, Self

APIS = ("auto", "opencl", "vulkan")  # by their values in flashmem_api


@dataclass(frozen=True)
class DeviceLimits:
    compute_units: int  # 0 on Vulkan, which does not say
    memory_bytes: int
    max_allocation_bytes: int
    local_bytes: int
    max_group_size: int
    max_image_width: int  # 0 without image support
    max_image_height: int
    has_fp16: bool
    shares_host_memory: bool
    image_pitch_texels: int  # of an image over a buffer; 0 if the device makes none
    max_view_texels: int = 0  # of a texture that is a buffer's content in one row


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    platform: str
    type: str  # "gpu", "cpu" or "other"
    driver: str
    limits: DeviceLimits
    api: str = "opencl"
    version: str = ""  # On a phone it may be all that tells two drivers apart.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        limits = {name: fields.pop(name) for name in DeviceLimits.__dataclass_fields__}
        for name in ("has_fp16", "shares_host_memory"):
            limits[name] = bool(limits[name])
        fields["type"] = ("other", "gpu", "cpu")[fields["type"]]
        fields["api"] = APIS[fields["api"]]
        return cls(**fields, limits=DeviceLimits(**limits))


@dataclass(frozen=True)
class TensorInfo:
    """In a run each axis has a size from `min_shape` to `shape`. It is fixed where they agree."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    min_shape: tuple[int, ...] = ()  # by default `shape`

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_shape", self.min_shape or self.shape)


@dataclass(frozen=True)
class EntryInfo:
    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    launches: int
    alias: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        for side in ("inputs", "outputs"):
            fields[side] = tuple(
                TensorInfo(t["name"], tuple(t["shape"]), t["dtype"], tuple(t["min_shape"]))
                for t in fields[side]
            )
        return cls(**fields)


@dataclass(frozen=True)
class PackageInfo:
    """`inputs`, `outputs` and `launches` are those of the first entry."""

    target: str
    weight_bytes: int
    min_budget_bytes: int
    resident_budget_bytes: int  # the smallest budget that keeps every page on the device
    arena_bytes: int
    state_bytes: int
    page_bytes: int
    kernels: int
    pages: int
    launches: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    entries: tuple[EntryInfo, ...]
    expert_pages: int = 0  # of `pages`, those that a run reads only if it chooses them
    apis: tuple[str, ...] = ("opencl",)  # those that it has kernels for

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["entries"] = tuple(EntryInfo.from_json(entry) for entry in fields["entries"])
        fields["apis"] = tuple(name for bit, name in enumerate(APIS) if fields["apis"] & bit)
        first = fields["entries"][0]
        return cls(**fields, launches=first.launches, inputs=first.inputs, outputs=first.outputs)


@dataclass(frozen=True)
class EngineStats:
    budget_bytes: int | None
    used_bytes: int
    peak_bytes: int
    bytes_read: int
    models: int
    queued: int
    runs: int
    preemptions: int
    memory_waits: int  # urgent requests that waited because their activations did not fit
    state_waits: int  # urgent requests that waited for a run that was using their state
    context_ms: float  # opening the driver, its context and its queues
    bytes_mapped: int  # the part of `bytes_read` that went straight into slots
    expert_hits: int = 0  # expert pages that were on the device when a run chose them
    expert_misses: int = 0
    api: str = "opencl"
    api_reason: str = ""  # why "auto" did not take the other API, if it tried that

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["api"] = APIS[fields["api"]]
        fields["budget_bytes"] = fields["budget_bytes"] or None
        return cls(**fields)


@dataclass(frozen=True)
class ModelStats:
    """From `bytes_read` on, the fields describe the latest successful run."""

    peak_bytes: int  # the engine's
    kept_bytes: int
    runs: int
    kernels_compiled: int  # at load; the others came from the cache
    load_ms: float
    bytes_read: int
    last_run_ms: float
    stall_ms: float
    wait_ms: float
    wait_reason: str | None  # "queue", "memory" or "state"
    preemptions: int
    expert_hits: int = 0
    expert_misses: int = 0
    cached_bytes: int = 0  # expert pages that are on the device now, beside `kept_bytes`
    read_route: str | None = None  # of the latest chunk: "cached", "direct" or "dropped"
    slot_route: str | None = None  # "device copy", "host copy" or "in place"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["read_route"] = (None, "cached", "direct", "dropped")[fields["read_route"]]
        fields["slot_route"] = (None, "device copy", "host copy", "in place")[fields["slot_route"]]
        fields["wait_reason"] = (None, "queue", "memory", "state")[fields["wait_reason"]]
        return cls(**fields)


@dataclass(frozen=True)
class Span:
    """One piece of a traced run. `index` is a page, a launch (for stalls too) or a table."""

    kind: str  # "read", "upload", "launch", "stall", "rows", "hit" or "miss"
    lane: int  # for reads, the reader; 0 is the thread that runs the model
    index: int
    size_bytes: int
    start_ns: int
    end_ns: int

    @property
    def duration_ms(self) -> float:
        return (self.end_ns - self.start_ns) / 1e6

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["kind"] = ("read", "upload", "launch", "stall", "rows", "hit", "miss")[
            fields["kind"]
        ]
        return cls(**fields)


@dataclass(frozen=True)
class ConversationStats:
    """From `prompt_tokens` on, the fields describe the latest feed or generation."""

    length: int
    turns: int
    dropped_turns: int  # to make room, since the conversation was made
    prompt_tokens: int  # those that went through the model before the first new one
    prompt_ms: float
    new_tokens: int
    decode_tokens: int  # the choices after the first, which may end with a stop token
    decode_ms: float
    end: str | None  # "stop", "max_tokens", "full" or "cancelled"

    @property
    def prefill_tokens_per_second(self) -> float | None:
        return 1e3 * self.prompt_tokens / self.prompt_ms if self.prompt_tokens else None

    @property
    def decode_tokens_per_second(self) -> float | None:
        return 1e3 * self.decode_tokens / self.decode_ms if self.decode_tokens else None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["end"] = (None, "stop", "max_tokens", "full", "cancelled")[fields["end"]]
        return cls(**fields)
