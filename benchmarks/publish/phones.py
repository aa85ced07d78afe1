"""What Mesa's compilers for phones made of the kernels, as Markdown."""

from collections import defaultdict
from collections.abc import Callable

from benchmarks.publish.cells import Result, table

_COLUMNS: list[tuple[str, str, Callable[[Result], object]]] = [
    ("Adreno: kernels", "adreno", lambda row: row["kernels"]),
    ("Spilling", "adreno", lambda row: len(row["spilling"])),
    ("Fewest waves", "adreno", lambda row: row["least_waves"]),
    ("Multiply-adds", "adreno", lambda row: f"{100 * row['heaviest'][1] // row['heaviest'][2]}%"),
    ("Instructions a 4-bit weight", "adreno", lambda row: row.get("instructions_a_weight", "")),
    ("Mali: kernels", "mali", lambda row: row["kernels"]),
    ("Spilling", "mali", lambda row: len(row["spilling"])),
]


def phones(result: Result) -> str:
    builds: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for row in result["rows"]:
        builds[row["model"], row["flags"]].append(row)
    lines = []
    for (model, flags), rows in builds.items():
        cells = (
            dict.fromkeys(str(cell(row)) for row in rows if row["target"] == target)
            for _, target, cell in _COLUMNS
        )
        options = "all three `fp16`" if flags.count("fp16") == 3 else f"`{flags}`"
        lines.append([model, options, *map(", ".join, cells)])
    header = ["Model", "Options", *(name for name, _, _ in _COLUMNS)]
    return f"{table(header, lines)}\n\nBy {result['compiler']}."
