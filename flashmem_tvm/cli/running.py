"""The commands that need only the runtime: devices, run and inspect."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import describe, note_fallback, print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.language import LanguageInfo, is_language, read_language
from flashmem_tvm.package.provenance import PeakTensor, Provenance
from flashmem_tvm.support import npz
from flashmem_tvm.support.atomic import refuse_overwriting
from flashmem_tvm.support.progress import track
from flashmem_tvm.support.units import format_size
from flashmem_tvm.tools.kernel_sources import write_kernels
from flashmem_tvm.tools.report.perfetto import write_trace

_NAMED_AT_PEAK = 5


def devices(
    api: Annotated[str, Option(metavar="opencl|vulkan", help="Each numbers its own.")] = "opencl",
    tracker: flags.Tracker = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """List this machine's devices, or those behind a tracker."""
    if tracker is None:
        found = runtime.devices(api=api)
        if as_json:
            print_json({"devices": found})
        else:
            _print_devices(found)
        return
    from flashmem_tvm.rpc_tools import list_pool

    keys = list_pool(tracker, toolchain, api)
    if as_json:
        print_json({"keys": keys})
        return
    if not keys:
        print(f"No server has registered with {tracker}.")
    for each in keys:
        print(f"Key {each.key}: {each.free} free, {each.busy} busy")
        if each.problem:
            print(each.problem)
        else:
            _print_devices(each.devices)


def _print_devices(found: Sequence[runtime.Device]) -> None:
    rows = [(each.index, each.type, each.name, each.platform, each.driver) for each in found]
    print_table([("N", "Type", "Name", "Platform", "Driver"), *rows])


def run(
    package: flags.Package,
    inputs: Annotated[Path, Option(metavar="IN.npz", help="The inputs, by the model's names.")],
    outputs: Annotated[Path | None, Option(metavar="OUT.npz", help="Where the outputs go.")] = None,
    entry: flags.EntryName = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    repeat: Annotated[int, Option(min=1, metavar="N", help="How many times to run.")] = 1,
    read_rate: flags.ReadRate = None,
    trace: Annotated[
        Path | None, Option(metavar="OUT.json", help="Write a Perfetto trace of the last run.")
    ] = None,
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Run a package."""
    refuse_overwriting([outputs, trace], [package, inputs])
    if entry is None and is_language(read_program(package)):
        raise Error(
            f"{package} is a language model; talk with it by `flashmem chat {package}`, "
            "or give --entry to run one of its steps on tensors"
        )
    pool = flags.choose_pool(device, tracker, key, toolchain, api)
    arrays, runs = npz.read(inputs), []
    with pool.load(package, budget, read_rate) as model:
        note_fallback(device, model.device)
        with progress_bars() as progress:
            for number in track(range(repeat), "Running", progress if repeat > 1 else None):
                results = None  # The last run's arrays must not add to this run's memory.
                if number and model.info.state_bytes:
                    model.reset_state()
                start = time.perf_counter()
                if trace is not None and number == repeat - 1:
                    results, spans = model.run_traced(arrays, entry=entry)
                else:
                    results = model.run(arrays, entry=entry)
                ms = model.stats.last_run_ms if tracker else (time.perf_counter() - start) * 1e3
                runs.append({"ms": ms, "bytes_read": model.stats.bytes_read})
        name, stats = model.device_name, model.stats
    if outputs is not None:
        npz.write(outputs, results or {})
    if trace is not None:
        write_trace(trace, package, model, arrays, spans, entry)
    if as_json:
        figures = {"peak_bytes": stats.peak_bytes, "load_ms": stats.load_ms, "runs": runs}
        print_json({"device": name, "api": model.device.api, **figures})
        return
    rows = [
        ("Device", name),
        ("API", model.device.api),
        ("Peak memory", format_size(stats.peak_bytes)),
        ("Load", f"{stats.load_ms:.1f} ms"),
    ]
    for number, each in enumerate(runs, 1):
        rows.append(
            (f"Run {number}", f"{each['ms']:.1f} ms, {format_size(each['bytes_read'])} read")
        )
    print_table(rows)


def inspect(
    package: flags.Package,
    kernels: Annotated[
        Path | None, Option(metavar="DIR", help="Write each kernel there, as NAME.cl or NAME.spv.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Say what a package holds and how much memory it needs."""
    info, language = runtime.inspect(package), read_language(package)
    files = [] if kernels is None else write_kernels(package, kernels)
    peak = Provenance.of(read_program(package)).peak
    if as_json:
        more = {
            "language": language,
            "peak_tensors": peak or None,
            "kernel_files": kernels and list(map(str, files)),
        }
        print_json(vars(info) | {name: each for name, each in more.items() if each is not None})
        return
    rows = [
        ("Target", info.target),
        *[("APIs", ", ".join(info.apis))] * (info.apis != ("opencl",)),
        ("Weights", f"{format_size(info.weight_bytes)} in {info.pages} pages"),
        *[("Read only if chosen", f"{info.expert_pages} pages")] * (info.expert_pages > 0),
        ("Activations", format_size(info.arena_bytes)),
        *_peak_rows(peak),
        *[("State", format_size(info.state_bytes))] * (info.state_bytes > 0),
        (
            "Smallest budget",
            f"{format_size(info.min_budget_bytes)} ({info.min_budget_bytes} bytes)",
        ),
        ("All pages stay from", format_size(info.resident_budget_bytes)),
        ("Kernels", f"{info.kernels}, in {info.launches} launches"),
        *[("Their sources", f"{len(files)} files in {kernels}")] * (kernels is not None),
    ]
    if language is not None:
        encoded = info.inputs if language.has_encoder else ()
        print_table([*rows, *_language_rows(language), *(("Input", describe(x)) for x in encoded)])
        return
    for entry in info.entries:
        rows += [("Entry", entry.name)] * (len(info.entries) > 1)
        rows += [("Input", describe(tensor)) for tensor in entry.inputs]
        rows += [("Output", describe(tensor)) for tensor in entry.outputs]
    print_table(rows)


def _peak_rows(peak: Sequence[PeakTensor]) -> list[tuple[str, str]]:
    named, rest = peak[:_NAMED_AT_PEAK], peak[_NAMED_AT_PEAK:]
    lines = [f"{format_size(each.size_bytes)}: {each.name}" for each in named]
    if rest:
        lines.append(f"{format_size(sum(each.size_bytes for each in rest))}: {len(rest)} more")
    return [("  at their peak" * (at == 0), line) for at, line in enumerate(lines)]


def _language_rows(language: LanguageInfo) -> list[tuple[str, str]]:
    takes = "text to continue, as it has no chat template"
    if language.has_encoder:
        takes = "its encoder's inputs"
    elif language.has_template:
        takes = "messages, by its chat template"
    elif not language.has_tokenizer:
        takes = "only token ids, as it has no tokenizer"
    return [
        ("Vocabulary", f"{language.vocabulary} tokens"),
        ("Cache", f"{language.max_length} tokens, fed {language.chunk} at a time"),
        ("Takes", takes),
    ]
