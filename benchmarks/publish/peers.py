"""The tables of FlashMem beside other engines."""

import statistics
from collections.abc import Iterable

from benchmarks.peers.engines import OURS
from benchmarks.publish.cells import Result, error, number, spread, table

_CELLS = {
    "cold_cached_ms": "Cold cached, ms",
    "cold_evicted_ms": "Cold evicted, ms",
    "memory_bytes": "Memory, MB",
    "resident_ms": "Resident, ms",
    "first_ever_ms": "First ever, ms",
    "resident_millijoules": "Energy of a resident run, mJ",
}
_SAMPLES = {"cold_cached_ms": "cached_samples_ms", "cold_evicted_ms": "evicted_samples_ms"}


def best(settings: Iterable[Result], cell: str) -> float | None:
    """The lowest figure of the settings that ran and gave the right answer."""
    return min((each[cell] for each in settings if each.get(cell) is not None), default=None)


def contenders(model: Result) -> dict[str, list[Result]]:
    """Each of our packages stands alone, where a peer has all its settings to choose from."""
    engines = model["engines"]
    ours = {f"{OURS}, {name}": [figures] for name, figures in engines[OURS].items()}
    return ours | {name: list(each.values()) for name, each in engines.items() if name != OURS}


def _with_spread(settings: Iterable[Result], cell: str, unit: float) -> str:
    """The best setting's figure, and the least and most of its runs."""
    own = min((e for e in settings if e.get(cell) is not None), key=lambda e: e[cell], default={})
    samples = own.get(_SAMPLES.get(cell, ""))
    return spread(samples) if samples else number(own.get(cell), unit)


def peers(result: Result) -> str:
    parts, notes = [], {}
    for name, model in result["models"].items():
        entries = contenders(model)
        theirs = [s for label, each in entries.items() if not label.startswith(OURS) for s in each]
        rated = model["engines"][OURS].values()
        rows = []
        for cell, title in _CELLS.items():
            unit = 1e6 if cell.endswith("bytes") else 1
            figures = [_with_spread(each, cell, unit) for each in entries.values()]
            rival = best(theirs, cell)
            ratios = [number(rival / e[cell]) if rival and e.get(cell) else "none" for e in rated]
            if any(figures):
                rows.append([title, *figures, ", ".join(ratios)])
            if cell == "cold_evicted_ms" and model["floor_ms"]:
                over = (number(best(each, cell), model["floor_ms"]) for each in entries.values())
                rows.append(["Over the floor", *over, ""])
        rows.append(["Least error", *(error(best(each, "error")) for each in entries.values()), ""])
        budget, floor = model["budget_bytes"] >> 20, number(model["floor_ms"]) or "unknown"
        parts.append(
            f"`{name}`, in {budget} MiB. The floor is {floor} ms, and reading for use takes "
            f"{number(statistics.median(model['used_read_samples_ms']))} ms."
        )
        parts.append(table(["", *entries, "Best peer / ours"], rows))
        for engine, settings in model["engines"].items():
            for setting, figures in settings.items():
                failed = f"{engine} with the setting `{setting}` failed, and is left out"
                notes.setdefault(figures.get("description", failed), {})[f"`{name}`"] = None
    listed = "\n".join(
        f"- {note}" + f" ({', '.join(models)})" * (len(models) < len(result["models"]))
        for note, models in notes.items()
    )
    device_memory = "" if result["counts_device_memory"] else " Memory is the host's alone."
    return "\n\n".join([f"On {result['device']}.{device_memory}", *parts, listed])
