"""What each step of one run costs on one device: the input of the simulator and the planners."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.course import Course
from flashmem_tvm.package.program import CHECKSUM_BYTES, Format, Program, Tensor
from flashmem_tvm.profiling.capacity import capacities
from flashmem_tvm.profiling.profile import LaunchTimes, Profile, ReadRate, Traits, Transfer

# Kernel rewriting adds this, and more, to a kernel's name.
CARRIER_MARK = "_carrying_"
# A flash idles when its few readers are all late. Without this margin, a plan would give up its
# staging for the smallest gain wherever two readers keep up on average.
_LATE_SHARE = 0.1


class Goal(StrEnum):
    COLD = "cold"
    REPEATED = "repeated"

    @staticmethod
    def parse(name: str) -> "Goal":
        if name not in tuple(Goal):
            raise Error(f"unknown goal {name!r}; choose one of {', '.join(Goal)}")
        return Goal(name)


@dataclass(frozen=True)
class Flash:
    rates: tuple[ReadRate, ...]
    limit_bytes_per_second: float = math.inf

    def read_ms(self, size_bytes: int, threads: int) -> float:
        """The time from one read's end to the next one's. More threads are never slower."""
        by_threads: dict[int, list[ReadRate]] = defaultdict(list)
        for rate in sorted(self.rates, key=lambda rate: (rate.threads, rate.size_bytes)):
            by_threads[rate.threads].append(rate)
        speeds = []
        for rates in by_threads.values():
            sizes = [rate.size_bytes for rate in rates]
            seconds = [rate.size_bytes / rate.bytes_per_second for rate in rates]
            beyond = max(size_bytes / sizes[-1], 1)
            speeds.append(size_bytes / (np.interp(size_bytes, sizes, seconds) * beyond))
        speed = float(np.interp(threads, list(by_threads), np.maximum.accumulate(speeds)))
        late = _LATE_SHARE * max(1 / threads - 1 / max(by_threads), 0)
        return 1e3 * size_bytes / min(speed, self.limit_bytes_per_second) * (1 + late)


@dataclass(frozen=True)
class Costs:
    course: Course
    # By launch of the course.
    launch_ms: tuple[float, ...]
    capacity_bytes: tuple[float, ...]
    slowdown_ms_per_byte: tuple[float, ...]
    arrival_bytes_per_ms: float  # how fast a page lands on the device, once it starts to
    flash: Flash
    readers: int
    maps_pages: bool
    image_upload: Transfer
    buffer_upload: Transfer
    handoff_ms: float = 0
    load_ms: float = 0
    input_ms: float = 0
    rows_ms: float = 0
    rows_bytes: int = 0
    output_ms: float = 0
    serial_output_ms: float = 0

    def upload_ms(self, kind: Format, size_bytes: int) -> float:
        return (self.buffer_upload if kind is Format.BUFFER else self.image_upload).ms(size_bytes)


def find_costs(
    program: Program,
    profile: Profile,
    course: Course,
    read_bytes_per_second: float | None = None,
    use_measured: bool = True,
) -> Costs:
    """Without `use_measured` every launch is estimated, so that new kernels compare fairly."""
    own = course.entry
    flash = Flash(profile.reads, read_bytes_per_second or math.inf)
    chunk_bytes = program.chunk_bytes
    arrival_ms = profile.image_upload.ms(chunk_bytes)
    if profile.maps_pages:
        arrival_ms = flash.read_ms(chunk_bytes, profile.readers)

    measured = {(each.traits.kernel, each.traits.groups): each for each in profile.launches}
    package_launches = program.entries[course.number].launches
    sized = {program.kernels[each.kernel].name for each in package_launches if each.live}
    by_kernel: dict[str, list[LaunchTimes]] = defaultdict(list)
    for each in profile.launches:
        by_kernel[each.traits.kernel].append(each)

    def alone_ms(traits: Traits) -> float:
        if use_measured and traits.kernel in sized and (others := by_kernel[traits.kernel]):
            # The kernel's time at the nearest size, scaled as their estimates are.
            ratios = [profile.estimate_ms(traits) / profile.estimate_ms(e.traits) for e in others]
            nearest = min(range(len(others)), key=lambda at: abs(math.log(ratios[at])))
            return others[nearest].alone_ms * ratios[nearest]
        key = traits.kernel, traits.groups
        plain = measured.get((traits.kernel.partition(CARRIER_MARK)[0], traits.groups))
        if use_measured and key in measured:
            return measured[key].alone_ms
        if use_measured and plain is not None:
            copied_bytes = max(traits.traffic_bytes - plain.traits.traffic_bytes, 0) / 2
            return plain.alone_ms + profile.kernel_copy.ms(copied_bytes)
        return profile.estimate_ms(traits)

    launches = [Traits.of(program, launch) for launch in own.launches]
    times = {traits: alone_ms(traits) for traits in dict.fromkeys(launches)}
    found = capacities(profile, list(times.items()), chunk_bytes / arrival_ms)
    capacity = dict(zip(times, found, strict=True))
    rows = [
        (math.prod(own.inputs[each.input].shape), program.tables[each.table].row_bytes)
        for each in own.lookups
    ]
    return Costs(
        course=course,
        launch_ms=tuple(times[each] + profile.launch_gap_ms for each in launches),
        capacity_bytes=tuple(
            capacity[each].size_bytes * (1 + profile.launch_gap_ms / times[each])
            for each in launches
        ),
        slowdown_ms_per_byte=tuple(capacity[each].slowdown_ms_per_byte for each in launches),
        arrival_bytes_per_ms=chunk_bytes / arrival_ms,
        flash=flash,
        readers=profile.readers,
        maps_pages=profile.maps_pages,
        image_upload=profile.image_upload,
        buffer_upload=profile.buffer_upload,
        handoff_ms=profile.handoff_ms,
        load_ms=profile.load_ms_per_kernel * len(program.kernels),
        input_ms=profile.input_copy.ms(tensor_bytes(own.inputs)),
        rows_ms=sum(count * flash.read_ms(size, profile.readers) for count, size in rows),
        rows_bytes=sum(count * (size + CHECKSUM_BYTES) for count, size in rows),
        output_ms=profile.output_copy.ms(tensor_bytes(own.outputs)),
        serial_output_ms=profile.serial_output_copy.ms(tensor_bytes(own.outputs)),
    )


def tensor_bytes(tensors: tuple[Tensor, ...]) -> int:
    return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in tensors)
