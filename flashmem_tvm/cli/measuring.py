"""The commands that judge a package: check and bench."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import note_fallback, print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.support.units import format_size
from flashmem_tvm.tools import bench as benchmarking


def check(
    package: flags.Package,
    against: Annotated[Path, Option(metavar="MODEL", help="The model that it was compiled from.")],
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    entry: flags.EntryName = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The largest error that passes; by default set by its precision."),
    ] = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Compare a package's answers with those of the model's own runtime on the CPU."""
    from flashmem_tvm.tools.check import checking

    pool = flags.choose_pool(device, tracker, key, toolchain)
    arrays = flags.given_or_sample_inputs(inputs, shape, package, entry)
    verdict = checking.check(package, against, arrays, pool, budget, tolerance, entry)
    note_fallback(device, verdict.device)
    if as_json:
        print_json(vars(verdict) | {"device": verdict.device.name})
    else:
        print(f"On {verdict.device.name}:")
        rows = [(each.name, f"{each.error:.1e}", f"{each.cosine:.6f}") for each in verdict.outputs]
        print_table([("Output", "Error", "Cosine"), *rows])
    if not verdict.passed:
        layer = verdict.first_wrong_layer
        place = "" if layer is None else f", first at layer {layer.name!r} ({layer.error:.1e})"
        raise Error(f"the error is above {verdict.tolerance:g}{place}; {verdict.remedy}")


def bench(
    package: flags.Package,
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Cold starts of each kind.")] = 3,
    read_rate: flags.ReadRate = None,
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Measure cold and resident time and memory, each in a fresh process."""
    pool = flags.choose_pool(device, tracker, key, toolchain)
    arrays = flags.given_or_sample_inputs(inputs, shape, package)
    with progress_bars() as progress:
        result = benchmarking.bench(package, arrays, pool, budget, read_rate, repeat, progress)
    if as_json:
        print_json(result)
        return
    times = {
        "Driver context, apart": result.context_ms,
        "First ever": result.first_ever_ms,
        "Cold, cached": result.cold_cached_ms,
        "Cold, evicted": result.cold_evicted_ms,
        "Only reading": result.read_ms,
        "Floor": result.floor_ms,
        "Later runs in the budget": result.streamed_ms,
        "Resident": result.resident_ms,
    }
    sizes = {
        "Peak, by the runtime": result.peak_bytes,
        "Host memory, from outside": result.host_memory_bytes,
        "Device memory, from outside": result.device_memory_bytes,
    }
    print_table(
        [
            ("Device", result.device),
            ("Inputs", result.shapes),
            *((name, f"{ms:.1f} ms") for name, ms in times.items() if ms is not None),
            *((name, format_size(size)) for name, size in sizes.items() if size is not None),
            ("Same bits in every run", "yes" if result.same_bits else "NO"),
        ]
    )
