"""The report's charts, as SVG. Those over time are placed in percent, so that CSS can zoom them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from flashmem_tvm.package.program import OperatorClass, Program
from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.runtime.records import Span
from flashmem_tvm.support.units import format_size
from flashmem_tvm.support.wording import listed
from flashmem_tvm.tools.report.facts import Holding, Report
from flashmem_tvm.tools.report.markup import Markup, tag

ZOOMS = (1, 4, 16, 64)
LANES = ("Reads", "Uploads", "Kernels", "Idle")
LANE_PX, MEMORY_PX = 34, 170
_AXIS_PX = 22
_NAMES_SHOWN = 3
CLASS_NAMES = {
    OperatorClass.CONTRACTION: "matmul, convolution",
    OperatorClass.ELEMENTWISE: "elementwise",
    OperatorClass.ROWS: "softmax, norm",
}


def page_name(program: Program, page: int) -> str:
    names = listed(program.pages[page].weights, _NAMES_SHOWN)
    return f"page {page}: {names}" if names else f"page {page}"


def over_time(report: Report) -> Markup:
    """The lanes, the time axis, and memory below them."""
    total_ms = report.total_ms or 1
    axis_y = len(LANES) * LANE_PX

    def percent(ms: float) -> str:
        return f"{100 * ms / total_ms:.4f}%"

    def bar(lane: int, kind: str, start_ms: float, end_ms: float, title: str) -> Markup:
        return tag(
            "rect",
            tag("title", f"{title}\n{end_ms - start_ms:.3f} ms, from {start_ms:.2f} ms"),
            class_=kind,
            x=percent(start_ms),
            width=percent(end_ms - start_ms),
            y=lane * LANE_PX + 4,
            height=LANE_PX - 8,
        )

    bars = []
    for span in _joined(report.spans, report.total_ms * 1e6 / (1000 * ZOOMS[-1])):
        if span.kind == "launch":
            launch = report.course.entry.launches[span.index]
            number = report.course.launches[span.index]
            lane, kind = 2, launch.operator_class.name.lower()
            title = f"launch {number}: {report.program.kernels[launch.kernel].name}"
        else:
            lane, kind = int(span.kind == "upload"), span.kind.replace("rows", "table")
            what = "table rows" if span.kind == "rows" else page_name(report.program, span.index)
            title = f"{what}, {format_size(span.size_bytes)}"
        bars.append(bar(lane, kind, span.start_ns / 1e6, span.end_ns / 1e6, title))
    for stall in report.stalls:
        page = "" if stall.page is None else f"; {page_name(report.program, stall.page)}"
        bars.append(
            bar(3, stall.cause.name.lower(), stall.start_ms, stall.end_ms, stall.cause + page)
        )

    ticks = (
        tag(
            "g",
            *(
                [
                    tag("line", x1=percent(ms), x2=percent(ms), y1=0, y2=axis_y + 6),
                    tag("text", f"{ms:g} ms", x=percent(ms), dx=3, y=axis_y + 14),
                ]
                for ms in _ticks(total_ms, 8 * zoom)
            ),
            class_=f"ticks at{zoom}",
        )
        for zoom in ZOOMS
    )
    height = axis_y + _AXIS_PX + MEMORY_PX
    memory = _memory(report, axis_y + _AXIS_PX)
    label = "Reads, uploads, kernels, idle time and memory over time"
    return tag("svg", ticks, bars, memory, id="time", height=height, role="img", aria_label=label)


def _joined(spans: list[Span], gap_ns: float) -> Iterator[Span]:
    """The chunks of a page as one span, where no zoom could tell them apart."""
    latest: dict[tuple[str, int], Span] = {}
    for span in spans:
        last = latest.get((span.kind, span.index))
        if last is not None and span.start_ns <= last.end_ns + gap_ns:
            size_bytes, end_ns = last.size_bytes + span.size_bytes, max(last.end_ns, span.end_ns)
            span = dataclasses.replace(last, size_bytes=size_bytes, end_ns=end_ns)
        elif last is not None:
            yield last
        latest[span.kind, span.index] = span
    yield from latest.values()


def _ticks(end: float, about: int) -> list[float]:
    power = 10.0 ** math.floor(math.log10(end / about))
    step = next(power * each for each in (1, 2, 5, 10) if end / (power * each) <= about * 1.25)
    return [round(number * step, 9) for number in range(math.ceil(end / step - 0.4))]


def memory_top_bytes(report: Report) -> int:
    """The budget, unless it is far more than the model can use."""
    return min(report.budget_bytes, 2 * (report.fixed_bytes + report.allotment.size_bytes))


def _memory(report: Report, y: int) -> Markup:
    """Stacked areas, the highest first, in a box of 10,000 by 1,000 that is stretched to fit."""
    top_bytes, below_bytes = memory_top_bytes(report), report.fixed_bytes + report.staging_bytes

    def area(kind: str, size_bytes: Callable[[Holding], int]) -> Markup:
        path, level = ["M0 1000"], None
        for holding in report.holdings:
            if (height := 1000 * (1 - size_bytes(holding) / top_bytes)) != level:
                level = height
                path.append(f"H{1e4 * holding.time_ms / (report.total_ms or 1):.2f}V{height:.1f}")
        return tag("path", class_=kind, d="".join(path) + "H10000V1000Z")

    return tag(
        "svg",
        tag("rect", class_="spare", width=10000, height=1000),
        area("streamed", lambda each: below_bytes + each.kept_bytes + each.streamed_bytes),
        area("kept", lambda each: below_bytes + each.kept_bytes),
        area("staging", lambda _: below_bytes),
        area("fixed", lambda _: report.fixed_bytes),
        y=y,
        height=MEMORY_PX,
        width="100%",
        viewBox="0 0 10000 1000",
        preserveAspectRatio="none",
    )


def curve_names(report: Report) -> dict[str, str]:
    """By CSS class."""
    other = next(goal for goal in Goal if goal is not report.goal)
    return {
        "replanned": f"{report.goal} run, planned for each budget",
        "as-planned": f"{report.goal} run, with this package's plan",
        "other-goal": f"{other} run, with this package's plan",
    }


def over_budget(report: Report) -> Markup:
    """Latency against budget."""
    lines = {
        "other-goal": [point.other_goal_ms for point in report.curve],
        "as-planned": [point.as_planned_ms for point in report.curve],
        "replanned": [point.replanned_ms for point in report.curve],
    }
    knee, budgets = report.knee, [point.budget_bytes for point in report.curve]
    marks = [
        Mark("here", report.budget_bytes, f"this report: {format_size(report.budget_bytes)}"),
        Mark(
            "knee",
            knee.budget_bytes,
            f"knee: {format_size(knee.budget_bytes)}, {knee.replanned_ms:.1f} ms",
        ),
    ]
    return against_budget(budgets, lines, marks, "ms", "Simulated latency against budget")


@dataclasses.dataclass(frozen=True)
class Mark:
    kind: str
    budget_bytes: int
    text: str


def against_budget(
    budgets: Sequence[int],
    lines: Mapping[str, Sequence[float]],
    marks: Sequence[Mark],
    unit: str,
    label: str,
) -> Markup:
    """Budgets are on a logarithmic axis. Lines are by CSS class. There are two marks at most."""
    left, right, top, bottom = 70, 980, 34, 290
    low, high = budgets[0], max(budgets[-1], budgets[0] + 1)
    most = 1.05 * max(map(max, lines.values())) or 1

    def x(budget_bytes: float) -> float:
        return left + (right - left) * math.log(budget_bytes / low) / math.log(high / low)

    def y(value: float) -> float:
        return bottom - (bottom - top) * value / most

    def line(kind: str, values: Sequence[float]) -> Markup:
        pairs = list(zip(budgets, values, strict=True))
        points = " ".join(f"{x(budget):.1f},{y(value):.1f}" for budget, value in pairs)
        dots = (
            tag(
                "circle",
                tag("title", f"{format_size(budget)}: {value:.1f} {unit}"),
                cx=x(budget),
                cy=y(value),
                r=3,
            )
            for budget, value in pairs
        )
        return tag("g", tag("polyline", points=points), dots, class_=f"curve {kind}")

    def mark(own: Mark, text_y: int) -> Markup:
        at = x(own.budget_bytes)
        # Each label points away from the other mark, unless it would leave the chart.
        is_left = own.budget_bytes < max(each.budget_bytes for each in marks)
        anchor = "end" if (is_left and at > 200) or at > right - 200 else "start"
        text = tag(
            "text", own.text, x=at, y=text_y, dx=-5 if anchor == "end" else 5, text_anchor=anchor
        )
        return tag("g", tag("line", x1=at, x2=at, y1=text_y - 10, y2=bottom), text, class_=own.kind)

    grid = [
        (
            tag("line", x1=left, x2=right, y1=y(value), y2=y(value)),
            tag("text", f"{value:g} {unit}", x=left - 6, y=y(value) + 4, text_anchor="end"),
        )
        for value in _ticks(most, 5)
    ]
    sizes = [1 << shift for shift in range(low.bit_length(), high.bit_length())]
    grid += (
        (
            tag("line", x1=x(size), x2=x(size), y1=top, y2=bottom + 5),
            tag("text", format_size(size), x=x(size), y=bottom + 18, text_anchor="middle"),
        )
        for size in (sizes[:: len(sizes) // 12 + 1] if len(sizes) > 1 else [low, high])
    )
    return tag(
        "svg",
        tag("g", *grid, class_="grid"),
        map(mark, marks, (28, 12)),
        map(line, lines, lines.values()),
        id="budget",
        viewBox="0 0 1010 315",
        role="img",
        aria_label=label,
    )
