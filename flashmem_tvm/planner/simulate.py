"""A simulator of the runtime: one flash, a ring of staging, an upload queue and a compute queue.

Pages are read in the order of their visits, and never ahead of a jump. Every time is a maximum of
earlier times plus a cost, so more staging, slots or kept pages can only make it earlier.
"""

from collections import deque
from dataclasses import dataclass

from flashmem_tvm.planner.problem import Choice, Problem
from flashmem_tvm.runtime.records import Span


@dataclass(frozen=True)
class Timeline:
    """Milliseconds from the start of the load, for a cold run, or else of the run."""

    total_ms: float
    bytes_read: int
    launch_ends: list[float]
    # By visit: when the flash and the upload queue have finished with it and all before it.
    read_ends: list[float]
    upload_ends: list[float]
    spans: list[Span]


def simulate(problem: Problem, choice: Choice, with_spans: bool = False) -> Timeline:
    costs, visits, allotment = problem.costs, problem.visits, choice.allotment
    course = problem.course
    free_from = dict(problem.arrivals(allotment))
    durations = list(costs.launch_ms)
    for visit in free_from:
        for launch, added_ms in problem.slowdowns(visit, choice.gates[visit]):
            durations[launch] += added_ms

    spans: list[Span] = []

    def note(kind: str, index: int, size_bytes: int, start_ms: float, end_ms: float) -> None:
        spans.append(Span(kind, 0, index, size_bytes, round(start_ms * 1e6), round(end_ms * 1e6)))

    threads = min(allotment.staging_chunks, costs.readers)
    staging = deque([0.0] * allotment.staging_chunks)
    read, uploaded, computed = costs.rows_ms, 0.0, problem.begin_ms
    queued: list[float] = []  # when the host can queue each launch
    reached: list[float] = []  # by launch, when the latest read-back before it has ended
    launch_ends: list[float] = []
    read_ends: list[float] = []
    upload_ends: list[float] = []
    for launch, duration in enumerate(durations):
        reached.append(reached[-1] if reached else 0.0)
        if launch in course.read_backs:
            # The device is idle until the host has the answer and queues the next launch.
            reached[-1] = computed + costs.handoff_ms
            computed += 2 * costs.handoff_ms
        while (visit := len(read_ends)) < len(visits) and visits[visit].first_launch == launch:
            if visit in free_from:
                gate, page = max(choice.gates[visit], free_from[visit]), visits[visit].page
                may_upload = launch_ends[gate - 1] + costs.handoff_ms if gate else 0.0
                earlier = max(gate, course.stretch_start(launch))
                may_read = queued[earlier - 1] if earlier else 0.0
                may_read = max(may_read, reached[course.stretch_start(launch)])
                if costs.maps_pages:
                    may_read = max(may_read, may_upload)
                for chunk in problem.chunks(page, threads):
                    start, previous = max(may_read, staging.popleft()), read
                    read = max(start + chunk.latency_ms, read + chunk.period_ms)
                    uploaded = max(read, uploaded, may_upload) + chunk.upload_ms
                    staging.append(uploaded)
                    if with_spans:
                        note("read", page, chunk.size_bytes, max(start, previous), read)
                        note("upload", page, chunk.size_bytes, uploaded - chunk.upload_ms, uploaded)
                computed = max(computed, uploaded + costs.handoff_ms)
            read_ends.append(read)
            upload_ends.append(uploaded)
        queued.append(max(problem.begin_ms, read, reached[-1]))
        computed += duration
        launch_ends.append(computed)
        if with_spans:
            note("launch", launch, 0, computed - duration, computed)
    if with_spans and costs.rows_bytes:
        note("rows", 0, costs.rows_bytes, 0, costs.rows_ms)
    return Timeline(
        computed + problem.output_ms(allotment),
        costs.rows_bytes + sum(problem.sizes[visit] for visit in free_from),
        launch_ends,
        read_ends,
        upload_ends,
        sorted(spans, key=lambda span: span.start_ns),
    )
