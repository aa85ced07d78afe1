"""Everything that a report shows, before it is drawn."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flashmem_tvm.package.course import Course, specialise
from flashmem_tvm.package.program import Entry, Program
from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.planner.greedy import greedy
from flashmem_tvm.planner.planning import Brief, Subject, choice_at
from flashmem_tvm.planner.problem import Problem
from flashmem_tvm.planner.simulate import simulate
from flashmem_tvm.profiling.traces import follow
from flashmem_tvm.runtime.allotment import Allotment
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.runtime.records import Span
from flashmem_tvm.support.progress import Progress, track
from flashmem_tvm.tools.report.stalls import Cause, Stall, find_stalls

# The knee is the smallest budget that saves this share of the time that any budget can save.
KNEE_SHARE = 0.9


@dataclass(frozen=True)
class Point:
    """Simulated times at one budget."""

    budget_bytes: int
    replanned_ms: float  # with the best of the package's plan and a greedy one for this budget
    as_planned_ms: float
    other_goal_ms: float  # with the package's plan


@dataclass(frozen=True)
class Holding:
    """From `time_ms` until the next holding, what the device's pages add up to."""

    time_ms: float
    kept_bytes: int
    streamed_bytes: int


@dataclass(frozen=True)
class Report:
    name: str
    program: Program
    course: Course
    profile: str
    measured_on: str | None
    goal: Goal
    budget_bytes: int
    fixed_bytes: int
    staging_bytes: int
    allotment: Allotment
    total_ms: float
    simulated_ms: float
    bytes_read: int
    spans: list[Span]
    stalls: list[Stall]
    holdings: list[Holding]
    curve: list[Point]

    @property
    def source(self) -> str:
        if self.measured_on is None:
            return f"simulated for {self.profile}"
        return f"measured on {self.measured_on}"

    @property
    def knee(self) -> Point:
        slowest_ms, best_ms = self.curve[0].replanned_ms, self.curve[-1].replanned_ms
        enough_ms = best_ms + (1 - KNEE_SHARE) * (slowest_ms - best_ms)
        return next(point for point in self.curve if point.replanned_ms <= enough_ms)

    @property
    def idle_ms(self) -> dict[Cause, float]:
        return {c: sum(stall.ms_by_cause.get(c, 0) for stall in self.stalls) for c in Cause}

    def summary(self) -> dict[str, Any]:
        return {
            "profile": self.profile,
            "measured_on": self.measured_on,
            "goal": self.goal,
            "budget_bytes": self.budget_bytes,
            "total_ms": self.total_ms,
            "simulated_ms": self.simulated_ms,
            "bytes_read": self.bytes_read,
            "idle_ms": {cause.name.lower(): ms for cause, ms in self.idle_ms.items()},
            "knee_bytes": self.knee.budget_bytes,
            "curve": self.curve,
            "shapes": self.course.describe(),
            "assumptions": self.course.assumptions,
        }


def build_report(
    package: Path,
    brief: Brief,
    pool: Pool | None = None,
    progress: Progress | None = None,
) -> Report:
    """With a pool, the timeline is that of a real run, on the arrays that the brief gives."""
    subject = Subject.read(package)
    program = subject.program
    planned_bytes = program.plan.budget_bytes and max(
        program.plan.budget_bytes, subject.min_budget_bytes
    )
    budget_bytes = subject.budget_bytes(brief.budget_bytes or planned_bytes or None)
    course, measured, device = specialise(program, brief.given, brief.entry), None, None
    if pool is not None:
        name = course.entry.name
        with pool.load(package, budget_bytes, brief.read_bytes_per_second, evict=True) as model:
            if brief.goal is Goal.REPEATED:
                model.run(brief.given or {}, entry=name)
                model.reset_state()
            traced = _from_zero(model.trace(brief.given or {}, entry=name))
            course, spans = follow(program, brief.given or {}, traced, brief.entry)
            total_ms = max([model.stats.last_run_ms, *(span.end_ns / 1e6 for span in spans)])
            measured, device = (spans, total_ms, model.stats.bytes_read), model.device_name
    entry, problem = course.entry, subject.problem(brief, course=course)
    choice = choice_at(problem, program.plan, budget_bytes - subject.fixed_bytes)
    timeline = simulate(problem, choice, with_spans=True)
    simulated = timeline.spans, timeline.total_ms, timeline.bytes_read
    spans, total_ms, bytes_read = measured or simulated
    return Report(
        name=package.name,
        program=program,
        course=course,
        profile=brief.profile.describe(),
        measured_on=device,
        goal=brief.goal,
        budget_bytes=budget_bytes,
        fixed_bytes=subject.fixed_bytes,
        staging_bytes=choice.allotment.staging_chunks * problem.needs.staging_bytes,
        allotment=choice.allotment,
        total_ms=total_ms,
        simulated_ms=timeline.total_ms,
        bytes_read=bytes_read,
        spans=spans,
        stalls=find_stalls(entry, spans, total_ms),
        holdings=_holdings(program, entry, choice.allotment, spans),
        curve=_curve(subject, problem, budget_bytes, progress),
    )


def _from_zero(spans: list[Span]) -> list[Span]:
    """Without the host's own waits and choices, which say nothing of whether the device idled."""
    spans = [span for span in spans if span.kind not in ("stall", "hit", "miss")]
    zero = min((span.start_ns for span in spans), default=0)
    return [
        dataclasses.replace(s, start_ns=s.start_ns - zero, end_ns=s.end_ns - zero) for s in spans
    ]


def _holdings(
    program: Program, entry: Entry, allotment: Allotment, spans: list[Span]
) -> list[Holding]:
    """A page counts from the start of its upload to its last launch's end, or on if it is kept."""
    launches = {span.index: span for span in spans if span.kind == "launch"}
    uploads: dict[int, list[int]] = defaultdict(list)
    for span in spans:
        if span.kind == "upload":
            uploads[span.index].append(span.start_ns)
    changes = []
    left_ns: dict[int, int] = {}
    for visit in entry.visits:
        size_bytes, page = program.pages[visit.page].size_bytes, visit.page
        needed_ns, since_ns = launches[visit.first_launch].start_ns, left_ns.get(page, 0)
        arrived_ns = next((ns for ns in uploads[page] if since_ns <= ns <= needed_ns), since_ns)
        if page not in allotment.kept:
            changes += [
                (arrived_ns, 0, size_bytes),
                (launches[visit.last_launch].end_ns, 0, -size_bytes),
            ]
        elif page not in left_ns:
            changes.append((arrived_ns, size_bytes, 0))
        left_ns[page] = launches[visit.last_launch].end_ns
    holdings = [Holding(0, 0, 0)]
    for time_ns, kept_bytes, streamed_bytes in sorted(changes, key=lambda c: (c[0], c[2])):
        last = holdings[-1]
        holdings.append(
            Holding(
                time_ns / 1e6, last.kept_bytes + kept_bytes, last.streamed_bytes + streamed_bytes
            )
        )
    return holdings


def _curve(
    subject: Subject, problem: Problem, budget_bytes: int, progress: Progress | None
) -> list[Point]:
    """From the smallest budget to one that keeps everything, in even and in growing steps."""
    needs, plan = problem.needs, subject.program.plan
    other = Problem(subject.program, problem.costs, next(g for g in Goal if g is not problem.goal))
    most_bytes = sum(needs.class_bytes) + 2 * problem.costs.readers * needs.staging_bytes
    spare_bytes = most_bytes - needs.min_room_bytes
    spares = [*np.geomspace(needs.staging_bytes, spare_bytes, 10), *np.linspace(0, spare_bytes, 9)]
    budgets = sorted({budget_bytes, *(subject.min_budget_bytes + round(each) for each in spares)})
    curve, best_ms = [], np.inf
    for budget in track(budgets, "Trying budgets", progress):
        room_bytes = budget - subject.fixed_bytes
        as_planned = choice_at(problem, plan, room_bytes)
        as_planned_ms = simulate(problem, as_planned).total_ms
        # A plan for a smaller budget is still to be had at this one.
        best_ms = min(
            best_ms, as_planned_ms, simulate(problem, greedy(problem, room_bytes)).total_ms
        )
        curve.append(Point(budget, best_ms, as_planned_ms, simulate(other, as_planned).total_ms))
    return curve
