"""Measuring a device profile, from the traces of probes and of one run of the package itself."""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.course import Course, specialise
from flashmem_tvm.package.file import CHUNK_BYTES, read_program
from flashmem_tvm.package.program import Program
from flashmem_tvm.profiling import probes
from flashmem_tvm.profiling.budgets import streaming_budget
from flashmem_tvm.profiling.profile import (
    MAX_READERS,
    NO_KERNEL_COPY,
    LaunchTimes,
    Profile,
    ReadRate,
    Traits,
    Transfer,
    UnderLoad,
)
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.runtime import Model, Span, inspect
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.support.progress import Progress, track

_READ_SIZES = (16 << 10, 2 << 20, CHUNK_BYTES)
# Each chunk of staging lets one more thread read. With the most, every reader has two.
_STAGINGS = (1, 2, 4, 2 * MAX_READERS)
_PROBE_PAGES = 16
_WAIT_MS = 4.0
_TRIAL_STEPS = 100_000
# A package's own reads replace the probe's rate if there are this many bytes of them.
_ENOUGH_BYTES = 64 << 20
_ENOUGH_ROWS = 64
# A launch counts as alone if less than this arrived during it.
_NO_LOAD_BYTES = 16 << 10
_FASTEST = 1e15
_LEAST_MS = 1e-4


def measure(
    packages: Sequence[Path],
    pool: Pool,
    inputs: Mapping[str, np.ndarray] | None = None,
    budget_bytes: int | None = None,
    progress: Progress | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Profile:
    """Each package runs once within `budget_bytes`, on `inputs` or on made-up ones of `shapes`."""
    for package in packages:
        _budget(package, budget_bytes)
        specialise(read_program(package), inputs or shapes)
    profile = measure_device(packages[0], pool, progress)
    for package in track(packages, "Timing launches", progress):
        own = sample_inputs(package, shapes=shapes) if inputs is None else inputs
        profile = add_package(profile, package, pool, own, budget_bytes)
    return profile


def _budget(package: Path, asked_bytes: int | None) -> int:
    least_bytes = inspect(package).min_budget_bytes
    return streaming_budget(read_program(package), least_bytes, asked_bytes)


@contextlib.contextmanager
def _probe_path(package: Path, pool: Pool) -> Iterator[Path]:
    """Beside the package, since a local read rate is that of its disk."""
    beside = package.parent if isinstance(pool, LocalPool) else None
    try:
        with tempfile.TemporaryDirectory(prefix=".flashmem-", dir=beside) as folder:
            yield Path(folder, "probe.fmem")
    except OSError as error:
        raise Error(
            f"cannot write a probe in {beside or tempfile.gettempdir()}: "
            f"{error.strerror or error}; "
            "profile a copy of the package in a writable folder with 100 MiB of room"
        ) from error


def measure_device(package: Path, pool: Pool, progress: Progress | None = None) -> Profile:
    """A profile with no launches yet, of the disk that holds `package`."""
    program = read_program(package)
    reads: dict[tuple[int, int], float] = {}
    uploads: dict[str, list[Span]] = defaultdict(list)
    handoffs, readers = [], 1
    with _probe_path(package, pool) as path:
        probe = probes.DeviceProbe(path, _PROBE_PAGES, program)
        trials = list(itertools.product(_READ_SIZES, _STAGINGS))
        for size_bytes, staging in track(trials, "Timing reads and uploads", progress):
            budget_bytes = probe.arrange(size_bytes, staging)
            with pool.load(path, budget_bytes, evict=True) as model:
                model.run({}, entry="images")
                spans = model.trace({}, entry="images")
                reads[size_bytes, staging] = _read_rate(_of(spans, "read"))
                readers = max(readers, *(span.lane for span in _of(spans, "read")))
                if staging == 1:
                    uploads["images"] += _of(spans, "upload")
                    uploads["buffers"] += _of(model.trace({}, entry="buffers"), "upload")
                    handoffs += _handoffs(spans)
                if (size_bytes, staging) == (CHUNK_BYTES, 1):
                    serial_ms = _run_ms(model, "out", 4)
                if (size_bytes, staging) == trials[-1]:
                    profile = _measure_commands(model, probes.has_images(program))
    rates = {(size, min(staging, readers)): rate for (size, staging), rate in reads.items()}
    return dataclasses.replace(
        profile,
        readers=readers,
        serial_output_copy=Transfer(0, _rate(serial_ms / probes.COPIED_BYTES)),
        reads=tuple(ReadRate(*key, rate) for key, rate in sorted(rates.items())),
        image_upload=_fit_transfer(uploads["images"]),
        buffer_upload=_fit_transfer(uploads["buffers"]),
        handoff_ms=max(statistics.median(handoffs), 0),
    )


def _run_ms(model: Model, entry: str, input_bytes: int | None = None) -> float:
    inputs = {} if input_bytes is None else {"data": np.ones(input_bytes, "uint8")}
    times = []
    for _ in range(3):
        model.run(inputs, entry=entry)
        times.append(model.stats.last_run_ms)
    return statistics.median(times)


def _measure_commands(model: Model, has_images: bool) -> Profile:
    """The part of a profile that needs no reading. The caller fills in the rest."""

    run_ms = functools.partial(_run_ms, model)

    def transfer(fixed_ms: float, size_bytes: int, time_ms: float) -> Transfer:
        return Transfer(fixed_ms, 1e3 * size_bytes / max(time_ms, _LEAST_MS))

    empty_ms, size_bytes = run_ms("words", 4), probes.COPIED_BYTES
    period_ms = (run_ms("chain") - empty_ms) / probes.CHAINED_LAUNCHES
    shortest_ms = statistics.median(model.profile({}, entry="chain"))
    kernel_copy, notes = NO_KERNEL_COPY, f"{model.device.platform}, driver {model.device.driver}"
    if has_images:
        copy_ms = statistics.median(model.profile({}, entry="copy")) - shortest_ms
        kernel_copy = transfer(0, probes.PAGE_BYTES, copy_ms)
    else:
        notes += ". The package had no images, so a buffer's upload stands in for an image's."
    limits, unknown = model.device.limits, Transfer(0, _FASTEST)
    return Profile(
        device=model.device_name,
        estimated=False,
        notes=notes,
        readers=1,
        reads=(ReadRate(1, 1, _FASTEST),),
        maps_pages=limits.shares_host_memory and limits.image_pitch_texels != 0,
        image_upload=unknown,
        buffer_upload=unknown,
        kernel_copy=kernel_copy,
        input_copy=transfer(empty_ms / 2, size_bytes, run_ms("in", size_bytes) - empty_ms),
        output_copy=transfer(empty_ms / 2, size_bytes, run_ms("out", 4) - empty_ms),
        serial_output_copy=unknown,
        load_ms_per_kernel=0,
        launch_gap_ms=max(period_ms - shortest_ms, 0),
        handoff_ms=0,
        traffic=unknown,
        flops_per_second=_FASTEST,
        launches=(),
    )


def add_package(
    profile: Profile,
    package: Path,
    pool: Pool,
    inputs: Mapping[str, np.ndarray] | None = None,
    budget_bytes: int | None = None,
) -> Profile:
    """Adds a package's launches, and takes the load time and the best read rate from its run."""
    program, arrival = read_program(package), "read" if profile.maps_pages else "upload"
    inputs = sample_inputs(package) if inputs is None else inputs
    with pool.load(package, _budget(package, budget_bytes), evict=True) as model:
        spans, load_ms = model.trace(inputs), model.stats.load_ms
    course, spans = follow(program, inputs, spans)
    entry = course.entry
    probed = _probe_launches(package, program, course, pool, profile.readers, arrival)

    # The probe repeats a launch, with its operands in the cache, so it gives only the ratios.
    in_place: dict[tuple[str, int], list[float]] = defaultdict(list)
    arrivals = _Arrivals(_of(spans, arrival))
    for span in _of(spans, "launch"):
        launch = entry.launches[span.index]
        if arrivals.between(span.start_ns, span.end_ns) < _NO_LOAD_BYTES:
            in_place[program.kernels[launch.kernel].name, launch.groups].append(span.duration_ms)
    launches = {(each.traits.kernel, each.traits.groups): each for each in profile.launches}
    for traits, samples in probed.items():
        quiet = [each for each in samples if each[0] < _NO_LOAD_BYTES] or samples
        own = in_place[traits.kernel, traits.groups] or [
            statistics.median(each[1] for each in quiet)
        ]
        alone_ms = max(float(np.minimum(own, 3 * np.median(own)).mean()), _LEAST_MS)
        scale = alone_ms / statistics.median(period_ms for _, _, period_ms in quiet)
        loaded = (UnderLoad(size, ms * scale) for size, _, ms in samples if size >= _NO_LOAD_BYTES)
        launches[traits.kernel, traits.groups] = LaunchTimes(traits, alone_ms, tuple(loaded))
    traffic, flops_per_second = _fit_launches(list(launches.values()))
    reads = _with_own_reads(profile, _of(spans, "read"), program.chunk_bytes)
    rows = sum(math.prod(entry.inputs[each.input].shape) for each in entry.lookups)
    return dataclasses.replace(
        profile,
        reads=_with_own_rows(reads, profile.readers, _of(spans, "rows"), rows),
        load_ms_per_kernel=load_ms / max(len(program.kernels), 1),
        traffic=traffic,
        flops_per_second=flops_per_second,
        launches=tuple(launches.values()),
    )


def _probe_launches(
    package: Path, program: Program, course: Course, pool: Pool, readers: int, arrival: str
) -> dict[Traits, list[tuple[int, float, float]]]:
    """For each time that a launch ran: the bytes that arrived, its duration, and its period.

    The period starts when the launch before ends, as an upload may delay a launch too.
    """
    samples: dict[Traits, list[tuple[int, float, float]]] = defaultdict(list)
    if not (subjects := probes.distinct_launches(program, course)):
        return samples
    with _probe_path(package, pool) as path:
        probe = probes.write_launch_probe(path, package, program, subjects, readers)
        with pool.load(path, probe.budget_bytes) as model:
            trial = {"steps": np.int32(_TRIAL_STEPS)}
            trial_ms = min(model.profile(trial, entry="wait")[0] for _ in range(2))
            steps = min(_TRIAL_STEPS * _WAIT_MS / max(trial_ms, _LEAST_MS), 1 << 26)
            model.run({"steps": np.int32(0)}, entry="launches")
            spans = model.trace({"steps": np.int32(steps)}, entry="launches")
    arrivals = _Arrivals(_of(spans, arrival))
    launches = {span.index: span for span in _of(spans, "launch")}
    for number, traits in probe.subjects.items():
        span = launches[number]
        start_ns = min(launches[number - 1].end_ns, span.start_ns)
        period_ms = max((span.end_ns - start_ns) / 1e6, _LEAST_MS)
        samples[traits].append(
            (arrivals.between(start_ns, span.end_ns), span.duration_ms, period_ms)
        )
    return samples


class _Arrivals:
    def __init__(self, spans: list[Span]) -> None:
        rows = [(span.start_ns, span.end_ns, span.size_bytes) for span in spans]
        self._starts, self._ends, self._sizes = np.array(rows, np.int64).reshape(-1, 3).T

    def between(self, start_ns: int, end_ns: int) -> int:
        shared = np.minimum(self._ends, end_ns) - np.maximum(self._starts, start_ns)
        shares = shared.clip(0) / (self._ends - self._starts).clip(1)
        return int(shares @ self._sizes)


def _of(spans: list[Span], kind: str) -> list[Span]:
    return [span for span in spans if span.kind == kind]


def _busy_ns(spans: list[Span]) -> int:
    """How long at least one of them lasted. They are in order of start."""
    total_ns, reached_ns = 0, spans[0].start_ns
    for span in spans:
        total_ns += max(span.end_ns - max(span.start_ns, reached_ns), 0)
        reached_ns = max(reached_ns, span.end_ns)
    return max(total_ns, 1)


def _read_rate(reads: list[Span]) -> float:
    return 1e9 * sum(span.size_bytes for span in reads) / _busy_ns(reads)


def _with_own_reads(profile: Profile, reads: list[Span], chunk_bytes: int) -> tuple[ReadRate, ...]:
    """A disk may be faster for a small probe than it can stay for a whole package."""
    if sum(span.size_bytes for span in reads) < _ENOUGH_BYTES:
        return profile.reads
    if sum(span.end_ns - span.start_ns for span in reads) < _busy_ns(reads) * profile.readers / 2:
        return profile.reads
    best = _read_rate(reads)
    rates = {(r.size_bytes, r.threads): min(r.bytes_per_second, best) for r in profile.reads}
    rates[chunk_bytes, profile.readers] = best
    return tuple(ReadRate(*key, rate) for key, rate in sorted(rates.items()))


def _with_own_rows(
    rates: tuple[ReadRate, ...], readers: int, pieces: list[Span], rows: int
) -> tuple[ReadRate, ...]:
    """A reader asks for many rows at once, so each takes less than the probe's smallest read."""
    if rows < _ENOUGH_ROWS:
        return rates
    size_bytes = sum(span.size_bytes for span in pieces) // rows
    if size_bytes >= min(_READ_SIZES):
        return rates
    others = (each for each in rates if each.size_bytes >= min(_READ_SIZES))
    return (ReadRate(size_bytes, readers, _read_rate(pieces)), *others)


def _handoffs(spans: list[Span]) -> list[float]:
    """In the probe, launch number n waits for page number n."""
    ends = {span.index: span.end_ns for span in _of(spans, "upload")}
    launches = (span for span in _of(spans, "launch") if span.index in ends)
    return [(span.start_ns - ends[span.index]) / 1e6 for span in launches]


def _fit_transfer(spans: list[Span]) -> Transfer:
    sizes = sorted({span.size_bytes for span in spans})
    times = [
        statistics.median(s.duration_ms for s in spans if s.size_bytes == size) for size in sizes
    ]
    fixed_ms, ms_per_byte = _fit([[1, size] for size in sizes], times)
    return Transfer(fixed_ms, _rate(ms_per_byte))


def _fit_launches(launches: list[LaunchTimes]) -> tuple[Transfer, float]:
    rows = [[1, each.traits.traffic_bytes, each.traits.flops] for each in launches] or [[1, 0, 0]]
    fixed_ms, ms_per_byte, ms_per_flop = _fit(rows, [each.alone_ms for each in launches] or [0])
    return Transfer(fixed_ms, _rate(ms_per_byte)), _rate(ms_per_flop)


def _rate(ms_each: float) -> float:
    return max(1e3 / max(ms_each, 1e3 / _FASTEST), 1)


def _fit(rows: list[list[int]], times: list[float]) -> list[float]:
    """The factors, none negative, with the least relative error. Every subset is tried."""
    terms = np.array(rows, float) / np.maximum(times, _LEAST_MS)[:, None]
    scales = np.maximum(terms.max(axis=0), 1e-300)
    fits = []
    for used in itertools.product((0, 1), repeat=len(scales)):
        factors = np.linalg.lstsq(terms / scales * used, np.ones(len(times)))[0].clip(0) / scales
        fits.append((float(np.square(terms @ factors - 1).sum()), factors.tolist()))
    return list(min(fits)[1])
