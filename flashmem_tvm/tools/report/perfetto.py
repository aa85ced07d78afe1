"""A traced run in the JSON trace event format, which ui.perfetto.dev opens."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flashmem_tvm.package.course import Course
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import Program
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.runtime import Model, Span
from flashmem_tvm.support.atomic import atomic_write

_TRACKS = {"launch": "Device: kernels", "upload": "Device: uploads", "stall": "Host: waiting"}
_CHOICES = {"hit": "Experts: hits", "miss": "Experts: misses"}


def write_trace(
    path: Path,
    package: Path,
    model: Model,
    inputs: Mapping[str, Any],
    spans: Sequence[Span],
    entry: str | None = None,
) -> None:
    """`spans` are what `model.trace(inputs, entry=entry)` gave."""
    program, device = read_program(package), model.device_name
    course, spans = follow(program, inputs, spans, entry)
    zero_ns = min((span.start_ns for span in spans), default=0)
    named = _TRACKS | (_CHOICES if program.sets else {})
    readers = sorted({span.lane for span in spans if span.kind not in named})
    tracks = [*named.values(), *(f"Host: reader {lane}" for lane in readers)]
    events: list[dict[str, Any]] = [_metadata("process_name", 0, name=f"FlashMem on {device}")]
    for number, name in enumerate(tracks, 1):
        events.append(_metadata("thread_name", number, name=name))
        events.append(_metadata("thread_sort_index", number, sort_index=number))
    reached_ns = dict.fromkeys(tracks, zero_ns)
    for span in spans:
        track = named.get(span.kind, f"Host: reader {span.lane}")
        # Device times are placed by the host's clock, so neighbours can overlap by a little, and
        # Perfetto drops slices that overlap.
        start_ns = max(span.start_ns, reached_ns[track])
        reached_ns[track] = max(span.end_ns, start_ns)
        name, details = _describe(span, program, course)
        events.append(
            {
                "ph": "X",
                "pid": 1,
                "tid": tracks.index(track) + 1,
                "cat": span.kind,
                "name": name,
                "ts": (start_ns - zero_ns) / 1e3,
                "dur": (reached_ns[track] - start_ns) / 1e3,
                "args": details,
            }
        )
    with atomic_write(path) as file:
        file.write(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}).encode())


def _metadata(kind: str, track: int, **values: object) -> dict[str, Any]:
    return {"ph": "M", "pid": 1, "tid": track, "name": kind, "args": values}


def _describe(span: Span, program: Program, course: Course) -> tuple[str, dict[str, Any]]:
    if span.kind == "launch":
        launch, number = course.entry.launches[span.index], course.launches[span.index]
        details = {"launch": number, "groups": launch.groups, "flops": launch.flops}
        return program.kernels[launch.kernel].name, details
    if span.kind == "stall":
        return "waiting for a page", {"launch": span.index}
    if span.kind == "rows":
        return f"rows of table {span.index}", {"bytes": span.size_bytes}
    weights = ", ".join(program.pages[span.index].weights)
    return f"page {span.index}", {"bytes": span.size_bytes, "weights": weights}
