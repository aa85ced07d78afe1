"""The commands that need the compiler: compile and tune."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import print_json, print_table, progress_bars
from flashmem_tvm.cli.parsing import parse_run_shapes, parse_shapes, parse_values
from flashmem_tvm.package.file import read_program
from flashmem_tvm.planner.costs import CARRIER_MARK
from flashmem_tvm.planner.planning import SPLIT_WEIGHTS
from flashmem_tvm.support.extras import require
from flashmem_tvm.support.units import format_size, parse_size


def compile(
    model: flags.AnyModel,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.fmem", help="The package.")],
    shape: flags.Shapes = None,
    value: flags.Values = None,
    max_extent: flags.MaxExtent = None,
    max_length: flags.MaxLength = None,
    cache: flags.Cache = None,
    chunk: flags.Chunk = None,
    signature: flags.Signatures = None,
    weights: flags.Weights = "source",
    activations: flags.Activations = "fp32",
    arithmetic: flags.Arithmetic = "fp32",
    storage: flags.Storage = "texture",
    target: flags.Target = "gpu",
    api: flags.KernelApi = "opencl",
    page_size: flags.PageSize = None,
    tuning: Annotated[Path | None, Option(metavar="DIR", help="Records from `tune`.")] = None,
    profile: flags.ProfileName = None,
    budget: flags.PlannedBudget = None,
    goal: flags.GoalName = "cold",
    as_json: flags.Json = False,
) -> None:
    """Compile a model into a package."""
    shapes, values = parse_shapes(shape), parse_values(value)
    with progress_bars() as progress:
        from flashmem_tvm.compiler.api import compile as compile_model
        from flashmem_tvm.frontends.language import is_language_model

        compile_model(
            model,
            output,
            shapes=shapes,
            values=values,
            max_extent=max_extent,
            max_length=max_length,
            cache=cache,
            chunk=chunk,
            signature=signature,
            weights=weights,
            activations=activations,
            arithmetic=arithmetic,
            storage=storage,
            target=target,
            api=api,
            page_size=page_size,
            tuning=tuning,
            profile=profile,
            budget=budget,
            goal=goal,
            progress=progress,
        )
    if not output.is_file():  # A pipe or a device cannot be read back, and may be standard output.
        return
    info = runtime.inspect(output)
    if as_json:
        print_json(info)
    else:
        print(
            f"Wrote {output}: {format_size(info.weight_bytes)} of weights, "
            f"which run in {format_size(info.min_budget_bytes)} or more"
        )
        if len(info.entries) > 1 and not is_language_model(model):
            print(f"Entries: {', '.join(entry.name for entry in info.entries)}")
        if profile is not None:
            print(_describe_plan(output))


def _describe_plan(package: Path) -> str:
    """What `compile --profile` made of a package."""
    program = read_program(package)
    split = len(json.loads(program.options).get(SPLIT_WEIGHTS, ()))
    kernels = (program.kernels[each.kernel] for entry in program.entries for each in entry.launches)
    carried = sum(CARRIER_MARK in kernel.name for kernel in kernels)
    return (
        f"Planned for {format_size(program.plan.budget_bytes)}; fusions split: {split}; "
        f"pages copied by kernels: {carried}"
    )


def tune(
    model: flags.ModelPath,
    tuning: Annotated[
        Path, Option("--tuning", "--output", "-o", metavar="DIR", help="The folder of records.")
    ],
    time_limit: Annotated[float, Option(metavar="SECONDS", help="How long to tune.")] = 180,
    shape: flags.Shapes = None,
    value: flags.Values = None,
    max_extent: flags.MaxExtent = None,
    max_length: flags.MaxLength = None,
    cache: flags.Cache = None,
    signature: flags.Signatures = None,
    weights: flags.Weights = "source",
    activations: flags.Activations = "fp32",
    arithmetic: flags.Arithmetic = "fp32",
    storage: flags.Storage = "texture",
    target: flags.Target = "gpu",
    api: flags.KernelApi = "opencl",
    page_size: flags.PageSize = None,
    at: Annotated[
        list[str] | None,
        Option(metavar="NAME=1x128", help="The sizes to tune at; by default a range's bound."),
    ] = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="When a batch of kernels counts as hung.")
    ] = 120,
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Find the fastest schedules for a model on a device. Run it again to carry on."""
    shapes, values = parse_shapes(shape), parse_values(value)
    sizes = parse_run_shapes(at, "--at") or None
    pool = flags.choose_pool(device, tracker, key, toolchain)
    budget_bytes = None if budget is None else parse_size(budget)
    for module in ("xgboost", "cloudpickle", "psutil"):
        require(module, "tune", "tuning")
    from flashmem_tvm.compiler.api import load_entries
    from flashmem_tvm.compiler.options import Options
    from flashmem_tvm.tuning import tuner

    options = Options.parse(
        weights, storage, target, page_size, activations, arithmetic, cache, api=api
    )
    with progress_bars() as progress:
        entries = load_entries(
            model,
            shapes,
            None,
            max_length,
            values=values,
            max_extent=max_extent,
            signature=signature,
            cache=options.cache,
        )
        graphs = list(entries.values())
        report = tuner.tune(
            graphs, tuning, options, pool, time_limit, budget_bytes, timeout, progress, at=sizes
        )
    if as_json:
        print_json(report)
        return
    trials = (
        f"{report.trials} over {report.workloads} kernels, of which {report.failed_trials} failed"
    )
    print_table(
        [
            ("Device", report.device),
            ("Trials", trials),
            ("Page size", format_size(report.page_bytes)),
            ("Kernel time", f"{report.untuned_ms:.2f} ms untuned, {report.tuned_ms:.2f} ms tuned"),
            ("Records", report.records),
        ]
    )
