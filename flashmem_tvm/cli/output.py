"""What commands print: results on standard output, progress and notices on standard error."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import rich.console
import rich.progress

from flashmem_tvm.package.variables import range_text
from flashmem_tvm.runtime import Device, TensorInfo
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.support.signals import stop_if_signalled


def print_json(result: Any) -> None:
    print(json.dumps(_plain(result), allow_nan=False))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def describe(tensor: TensorInfo) -> str:
    return f"{tensor.name}: {tensor.dtype} {range_text(tensor.min_shape, tensor.shape)}"


def note_fallback(asked: str | None, device: Device) -> None:
    if asked is None and device.type != "gpu":
        print(f"note: no GPU was found, so this runs on {device.name}", file=sys.stderr)


@contextlib.contextmanager
def progress_bars() -> Iterator[Progress]:
    """One bar for each step, shown only on a terminal."""
    console = rich.console.Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns()[:3], rich.progress.TimeElapsedColumn())
    bars = rich.progress.Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def update(step: str, done: int, total: int) -> None:
        stop_if_signalled()
        if step not in tasks:
            tasks[step] = bars.add_task(step)
        bars.update(tasks[step], completed=done, total=total)

    with bars if console.is_terminal else contextlib.nullcontext():
        yield update
