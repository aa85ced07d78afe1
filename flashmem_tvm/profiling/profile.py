"""A device profile: what reading, uploading and launching cost on one device."""

import os
from dataclasses import dataclass

from flashmem_tvm.package.program import Launch, OperatorClass, Program
from flashmem_tvm.support.documents import read_document, write_document

VERSION = 1
MAX_READERS = 8


@dataclass(frozen=True)
class Transfer:
    fixed_ms: float
    bytes_per_second: float

    def __post_init__(self) -> None:
        if self.bytes_per_second < 1:
            raise ValueError("a transfer's bytes_per_second must be at least 1")

    def ms(self, size_bytes: float) -> float:
        return self.fixed_ms + 1e3 * size_bytes / self.bytes_per_second


# Where it was not measured, so that kernel rewriting never wins.
NO_KERNEL_COPY = Transfer(0, 1)


@dataclass(frozen=True)
class ReadRate:
    """Of all threads together, around the page cache, checksums included."""

    size_bytes: int
    threads: int
    bytes_per_second: float

    def __post_init__(self) -> None:
        if min(self.size_bytes, self.threads, self.bytes_per_second) < 1:
            raise ValueError("a read's size, threads and rate must be at least 1")


@dataclass(frozen=True)
class Traits:
    """What is known about a launch without running it."""

    kernel: str
    operator_class: OperatorClass
    groups: int
    group_size: int
    local_bytes: int
    flops: int
    traffic_bytes: int

    @staticmethod
    def of(program: Program, launch: Launch) -> "Traits":
        kernel = program.kernels[launch.kernel]
        return Traits(
            kernel.name,
            launch.operator_class,
            launch.groups,
            kernel.group_size,
            kernel.local_bytes,
            launch.flops,
            launch.traffic_bytes,
        )


@dataclass(frozen=True)
class UnderLoad:
    """A launch's time while `added_bytes` arrived on the device."""

    added_bytes: int
    ms: float


@dataclass(frozen=True)
class LaunchTimes:
    traits: Traits
    alone_ms: float
    under_load: tuple[UnderLoad, ...]

    def __post_init__(self) -> None:
        if min([self.alone_ms, *(each.ms for each in self.under_load)]) <= 0:
            raise ValueError("a launch's time must be above 0")


@dataclass(frozen=True)
class Profile:
    device: str
    estimated: bool
    notes: str
    readers: int
    reads: tuple[ReadRate, ...]
    maps_pages: bool  # Pages are read straight into their slots, so a read waits for its slot.
    image_upload: Transfer
    buffer_upload: Transfer
    kernel_copy: Transfer  # from a buffer to an image, by a kernel
    input_copy: Transfer
    output_copy: Transfer
    serial_output_copy: Transfer  # through one chunk of staging
    load_ms_per_kernel: float
    launch_gap_ms: float  # between two launches that are both queued
    handoff_ms: float  # from an event on one queue to the start of a command on the other
    # A launch that was not measured takes the time of its traffic plus the time of its arithmetic.
    traffic: Transfer
    flops_per_second: float
    launches: tuple[LaunchTimes, ...]

    def __post_init__(self) -> None:
        if not 1 <= self.readers <= MAX_READERS or self.flops_per_second < 1:
            raise ValueError(f"readers must be from 1 to {MAX_READERS}, and flops at least 1")
        if not self.reads:
            raise ValueError("it has no read rates")

    def estimate_ms(self, traits: Traits) -> float:
        time_ms = self.traffic.ms(traits.traffic_bytes) + 1e3 * traits.flops / self.flops_per_second
        return max(time_ms, 1e-6)

    def describe(self) -> str:
        return self.device + (" (an estimate, not measured)" if self.estimated else "")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_document(path, "profile", VERSION, self)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Profile":
        return read_document(path, "profile", VERSION, Profile)
