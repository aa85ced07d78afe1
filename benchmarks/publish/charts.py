"""Results as bar charts in SVG. Equal results give equal files."""

import io
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.engines import OURS
from benchmarks.publish.cells import Result
from benchmarks.publish.peers import best, contenders

_OUR_COLOURS, _OTHER_COLOURS = ("#0b63c5", "#7db4f0", "#0a9396"), ("#55595f", "#8d939b", "#c3c8cf")
_STYLE = {"svg.hashsalt": "flashmem", "svg.fonttype": "none", "font.size": 9}


def _bars(axes: Axes, groups: list[str], series: dict[str, list[float]], title: str) -> None:
    ours, others = iter(_OUR_COLOURS), iter(_OTHER_COLOURS)
    height = 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        places = np.arange(len(groups)) + (number + 0.5) * height - 0.4
        colour = next(ours if label.startswith(OURS) else others)
        bars = axes.barh(places, values, height, label=label, color=colour)
        texts = ["" if np.isnan(v) else f"{v:,.{0 if v >= 20 else 1}f}" for v in values]
        axes.bar_label(bars, texts, padding=2, fontsize=7.5)
    axes.set_yticks(range(len(groups)), groups)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def paper(result: Result, figure: Figure) -> None:
    rows = list(result["models"].values())
    series = {
        "The FlashMem paper: average, on a phone": [2e-6 * r["half_of_paper_bytes"] for r in rows],
        f"{OURS} on TVM: peak with the driver's share, on {result['device']}": [
            1e-6 * (row["host_memory_bytes"] + row["device_memory_bytes"]) for row in rows
        ],
    }
    names = [f"{n} ({r['weight_bytes'] / 1e6:,.0f} MB)" for n, r in result["models"].items()]
    axes = figure.subplots()
    _bars(axes, names, series, "Memory in MB, by model and the size of its float16 weights")
    axes.legend(loc="lower right", frameon=False, fontsize=8)


def peers(result: Result, figure: Figure) -> None:
    models = {name: contenders(model) for name, model in result["models"].items()}
    figure.set_figheight(1 + 0.7 * len(models))
    panels = [("cold_cached_ms", "Cold cached, ms", 1), ("memory_bytes", "Memory, MB", 1e6)]
    panels += [("resident_ms", "Resident, ms", 1)]
    for axes, (cell, title, unit) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        series = {
            label: [(best(each[label], cell) or np.nan) / unit for each in models.values()]
            for label in next(iter(models.values()))
        }
        _bars(axes, [name.removeprefix("plain_") for name in models], series, title)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"Float32 on {result['device']}; lower is better", fontsize=10)


CHARTS: dict[str, Callable[[Result, Figure], None]] = {"paper": paper, "peers": peers}


def draw(name: str, result: Result) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(figsize=(8.5, 3.8), layout="constrained"), io.BytesIO()
        CHARTS[name](result, figure)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    return file.getvalue()
