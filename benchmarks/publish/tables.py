"""Each benchmark's result as Markdown."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.publish.cells import Result, error, megabytes, number, spread, table
from benchmarks.publish.language import chat, experts, experts_resident, perplexity
from benchmarks.publish.peers import peers
from benchmarks.publish.phones import phones


def _median(samples: Sequence[float]) -> str:
    return number(statistics.median(samples)) if samples else ""


def tuning(result: Result) -> str:
    header = ["Model", "Page, MiB", "Kernels", "Trials", "Failed", "Untuned, ms", "Tuned, ms"]
    rows = (
        [
            f"`{row['model']}`" + ", float16" * row["is_half"],
            str(row["page_bytes"] >> 20),
            *(str(row[key]) for key in ("workloads", "trials", "failed_trials")),
            *(f"{row[key]:.2f}" for key in ("untuned_ms", "tuned_ms")),
        ]
        for row in result["models"]
    )
    where = f"{result['device']}, with `--time-limit {result['time_limit_s']}`"
    return f"On {where}:\n\n{table(header, rows)}"


def paper(result: Result) -> str:
    header = ["Model", "Weights", "Peak", "Memory", "The paper's", "Cold evicted, ms", "Error"]
    rows = (
        [
            f"`{name}`" + ", with `--activations fp16`" * ("--activations" in row["flags"]),
            megabytes(row["weight_bytes"]),
            megabytes(row["peak_bytes"]),
            megabytes(row["host_memory_bytes"] + row["device_memory_bytes"]),
            megabytes(2 * row["half_of_paper_bytes"]),
            spread(row["evicted_samples_ms"]),
            error(row["error"]),
        ]
        for name, row in result["models"].items()
    )
    return f"On {result['device']}, with sizes in MB:\n\n{table(header, rows)}"


def compression(result: Result) -> str:
    slowest = statistics.median(result["--weights fp16"]["evicted_samples_ms"])
    rows = (
        [
            f"`{flags}`",
            megabytes(row["bytes_read"]),
            spread(row["evicted_samples_ms"]),
            f"{slowest / statistics.median(row['evicted_samples_ms']):.2f}",
        ]
        for flags, row in result.items()
        if flags.startswith("--")
    )
    whole = table(["", "Read, MB", "Cold evicted, ms", "Speed-up"], rows)
    where = f"{result['device']}, in {result['budget_bytes'] >> 20} MiB"
    return f"On {where}, with reads held to {result['read_rate']}:\n\n{whole}"


def rounding(result: Result) -> str:
    cells: dict[str, list[str]] = {}
    for key, row in result["models"].items():
        name = f"`{key.split()[0]}`"
        cells.setdefault(name, []).append(f"{error(row['error'])}, {row['cosine']:.4f}")
        if "perplexity" in row:
            title = f"{name}: perplexity, from {row['original_perplexity']:.2f}"
            cells.setdefault(title, []).append(f"{row['perplexity']:.2f}")
    precisions = dict.fromkeys(f"`{key.split()[-1]}`" for key in result["models"])
    whole = table(["Error, cosine", *precisions], ([name, *row] for name, row in cells.items()))
    return f"On PoCL, {result['device']}:\n\n{whole}"


def families(result: Result) -> str:
    rows = ([f"`{name}`", error(row["error"])] for name, row in result["models"].items())
    return f"On {result['device']}:\n\n{table(['Model', 'Error'], rows)}"


def generation(result: Result) -> str:
    speeds = result["tokens_per_second"]
    rows = ([f"`{flags}`", *map(spread, row.values())] for flags, row in speeds.items())
    whole = table(["Budget", *next(iter(speeds.values()))], rows)
    return f"Tokens a second on {result['device']}:\n\n{whole}"


def overlap(result: Result) -> str:
    header = ["Case", "Budget, MB", "Resident", "Reading", "For use", "Cold evicted"]
    rows = (
        [
            f"`{case['case']}`",
            megabytes(case["budget_bytes"]),
            number(case["resident_ms"]),
            number(case["read_ms"]),
            _median(case["used_read_samples_ms"]),
            spread((solved := case["rows"]["CP-SAT"])["samples_ms"]),
            f"{solved['over_floor']:.2f}",
            f"{number(solved['simulated_ms'])} ({solved['simulator_error']:+.0%})",
        ]
        for case in result["cases"]
    )
    compared = [case for case in result["cases"] if len(case["rows"]) > 1]

    def cell(row: Result | None) -> str:
        if row is None:
            return "needs a larger budget"
        return f"{spread(row['samples_ms'])}; {number(row['simulated_ms'])}"

    names = dict.fromkeys(name for case in compared for name in case["rows"])
    plans = ([name, *(cell(case["rows"].get(name)) for case in compared)] for name in names)
    fits = [case["capacity_model"] for case in result["cases"] if case["capacity_model"]]
    errors = [statistics.mean(fit[key] for fit in fits) for key in ("error", "error_without_model")]
    return "\n\n".join(
        [
            f"On {result['profile']['device']}, with CP-SAT's plans and times in ms:",
            table([*header, "Over the floor", "Simulated"], rows),
            table(["Cold evicted; simulated", *(f"`{c['case']}`" for c in compared)], plans),
            f"On kernels left out of its training, the capacity model's mean error is "
            f"{errors[0]:.1%}; assuming no slowdown gives {errors[1]:.1%}.",
        ]
    )


def sharing(result: Result) -> str:
    mix, urgent = result["mix"], result["urgent"]
    rows = [
        ["Ten rounds of the five models, ms", number(mix["total_ms"])],
        ["One round, ms", spread(mix["rounds_ms"])],
        ["The sum of their floors, ms", number(mix["floors_ms"])],
        ["Ten times reading their weights for use, ms", number(mix["used_reads_ms"])],
        ["Peak, MB", megabytes(mix["peak_bytes"])],
        ["The urgent model alone, ms", number(urgent["alone_ms"])],
        ["Behind the large one: median, ms", number(urgent["median_ms"])],
        ["Behind the large one: 95th percentile, ms", number(urgent["p95_ms"])],
    ]
    where = f"{result['device']}, in {result['budget_bytes'] >> 20} MiB"
    return f"On {where}:\n\n{table(['', ''], rows)}"


def ranges(result: Result) -> str:
    rows = []
    for name, model in result["models"].items():
        low, high = model["range"]
        first = [name, f"{low} to {high}", f"{error(model['error'])} in {model['sizes_checked']}"]
        for size, times in model["times"].items():
            ranged, exact = times["range_ms"], times["exact_ms"]
            rows.append([*first, size, f"{ranged:.2f}", f"{exact:.2f}", f"{ranged / exact:.2f}"])
            first = [""] * len(first)
    header = [
        "Model",
        "Range",
        "Error, in so many sizes",
        "Size",
        "Range, ms",
        "Exact, ms",
        "Ratio",
    ]
    return f"On {result['device']}:\n\n{table(header, rows)}"


TABLES: dict[str, Callable[[Result], str]] = {
    each.__name__: each
    for each in (
        peers,
        tuning,
        ranges,
        overlap,
        paper,
        compression,
        rounding,
        families,
        generation,
        chat,
        perplexity,
        experts,
        experts_resident,
        sharing,
        phones,
    )
} | {"peers_half": peers}
