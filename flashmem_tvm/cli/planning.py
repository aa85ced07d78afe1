"""The commands that plan the overlap: profile, plan and report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import CHUNK_BYTES
from flashmem_tvm.package.language import read_language
from flashmem_tvm.package.variables import Given
from flashmem_tvm.planner.costs import Goal
from flashmem_tvm.planner.plan_file import PlanFile
from flashmem_tvm.planner.planning import DEFAULT_TIME_LIMIT_S, Brief, Subject, Summary, make_plan
from flashmem_tvm.profiling.capacity import held_out_error
from flashmem_tvm.profiling.estimates import ESTIMATES, find_profile
from flashmem_tvm.profiling.profile import NO_KERNEL_COPY, Profile
from flashmem_tvm.support.atomic import refuse_overwriting
from flashmem_tvm.support.units import format_size, parse_rate, parse_size
from flashmem_tvm.tools.report.facts import build_report
from flashmem_tvm.tools.report.mixture import DEFAULT_PROMPT, DEFAULT_TOKENS, build_mixture_report
from flashmem_tvm.tools.report.page import write_mixture_report, write_report


def profile(
    packages: Annotated[list[Path], Argument(metavar="PKG...", help="Packages to time.")],
    output: Annotated[Path, Option("--output", "-o", metavar="PROFILE.json", help="The profile.")],
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a device's reads, uploads and launches, for `plan`, `report` and `compile`."""
    from flashmem_tvm.profiling.measure import measure

    refuse_overwriting([output], [*packages, inputs])
    pool = flags.choose_pool(device, tracker, key, toolchain, api)
    arrays, shapes = flags.inputs_and_shapes(inputs, shape)
    with progress_bars() as progress:
        result = measure(packages, pool, arrays, _size(budget), progress, shapes)
    result.save(output)
    error = held_out_error(result)
    if as_json:
        print_json(vars(result) | {"launches": len(result.launches), "model_error": error})
        return
    rows = [("Device", result.device)]
    for size_bytes in sorted({each.size_bytes for each in result.reads}):
        own = (each for each in result.reads if each.size_bytes == size_bytes)
        rates = (f"{each.bytes_per_second / 1e9:.2f} with {each.threads}" for each in own)
        rows.append((f"Reads of {format_size(size_bytes)}", f"GB/s by threads: {', '.join(rates)}"))
    rows += _upload_rows(result)
    rows.append(("Distinct launches", str(len(result.launches))))
    if error is not None:
        errors = (
            f"{error.error:.0%} on unseen kernels, {error.error_without_model:.0%} with no model"
        )
        rows.append(("Error of time under load", errors))
    print_table([*rows, ("Profile", str(output))])


def _upload_rows(profile: Profile) -> list[tuple[str, str]]:
    rows, has_images = [], profile.kernel_copy != NO_KERNEL_COPY
    transfers = {"Upload to a buffer": profile.buffer_upload}
    transfers |= {"Upload to an image": profile.image_upload} if has_images else {}
    if profile.maps_pages:
        ms, transfers = profile.image_upload.ms(CHUNK_BYTES), {}
        text = f"none, as pages are read straight into their slots; a hand-over takes {ms:.2g} ms"
        rows.append(("Uploads", text))
    transfers |= {"Copy by a kernel": profile.kernel_copy} if has_images else {}
    return rows + [(name, f"{x.bytes_per_second / 1e9:.1f} GB/s") for name, x in transfers.items()]


def plan(
    package: flags.Package,
    profile: flags.ProfileName = None,
    budget: flags.PlannedBudget = None,
    goal: flags.GoalName = "cold",
    pin: Annotated[
        list[str] | None, Option(metavar="NAME", help="A weight that must stay; * is a wildcard.")
    ] = None,
    entry: flags.EntryName = None,
    inputs: Annotated[
        Path | None, Option(metavar="IN.npz", help="Plan for the shapes and values of these.")
    ] = None,
    shape: flags.RunShapes = None,
    read_rate: flags.ReadRate = None,
    time_limit: Annotated[
        float, Option(min=0, metavar="SECONDS", help="For the solver; 0 gives the greedy plan.")
    ] = DEFAULT_TIME_LIMIT_S,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PLAN.json", help="Save the plan, and leave PKG alone."),
    ] = None,
    apply: Annotated[
        Path | None, Option(metavar="PLAN.json", help="Put a saved plan in PKG, with no solver.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Choose which pages stay and when the others are loaded, and put that plan in the package."""
    if apply is not None:
        if any((profile, budget, pin, entry, inputs, shape, read_rate, output, goal != "cold")):
            raise Error("--apply takes a finished plan; leave out the options for making one")
        saved = PlanFile.read(apply)
        saved.apply(package)
        budget_bytes = saved.plan.budget_bytes
        if as_json:
            print_json({"device": saved.device, "goal": saved.goal, "budget_bytes": budget_bytes})
        else:
            print(f"{package} has the plan for {format_size(budget_bytes)} on {saved.device}")
        return
    refuse_overwriting([output], [package, profile, inputs])
    arrays, shapes = flags.inputs_and_shapes(inputs, shape)
    brief = _brief(profile, budget, goal, entry, arrays or shapes, read_rate, pin or [], time_limit)
    with progress_bars() as progress:
        saved, summary = make_plan(Subject.read(package), brief, progress)
    if output is None:
        saved.apply(package)
    else:
        saved.save(output)
    if as_json:
        print_json(summary)
    else:
        print_table(
            [("Device", saved.device), *_summary_rows(summary), ("Plan", output or package)]
        )


def _summary_rows(summary: Summary) -> list[tuple[str, str]]:
    others = (
        f"greedy {summary.greedy_ms:.1f}, the package's last plan {summary.previous_ms:.1f}, "
        f"floor {summary.floor_ms:.1f}"
    )
    memory = (
        f"{summary.kept_pages} kept pages ({summary.pinned_pages} pinned), {summary.slots} slots, "
        f"{summary.staging_chunks} staging chunks"
    )
    uploads = (
        f"{summary.gated_uploads} within capacity, {summary.ungated_uploads} as soon as possible"
    )
    windows = ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in summary.windows.items())
    return [
        ("Inputs", summary.shapes),
        *(("Assumed", each) for each in summary.assumptions),
        (f"Budget {format_size(summary.budget_bytes)}", memory),
        (f"Simulated {summary.goal} run", f"{summary.simulated_ms:.1f} ms ({others})"),
        ("Reads", format_size(summary.bytes_read)),
        ("Uploads", uploads),
        (f"Planned in {summary.planning_s:.1f} s", f"windows: {windows or 'none solved'}"),
    ]


def report(
    package: flags.Package,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.html", help="The page.")],
    profile: flags.ProfileName = None,
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="By default the one that PKG was planned for.")
    ] = None,
    goal: flags.GoalName = "cold",
    entry: flags.EntryName = None,
    read_rate: flags.ReadRate = None,
    run: Annotated[
        bool, Option("--run", help="Draw a real run on a device, and not a simulated one.")
    ] = False,
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="For a mixture of experts: what it is to answer.")
    ] = None,
    new_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"For a mixture of experts; by default {DEFAULT_TOKENS}."),
    ] = None,
) -> None:
    """Write one HTML page that shows where a run's time and memory go, and what a budget costs."""
    refuse_overwriting([output], [package, profile, inputs])
    if (language := read_language(package)) and runtime.inspect(package).expert_pages:
        if inputs or shape or entry:
            raise Error(f"{package} is a mixture of experts; give --prompt in place of tensors")
        rate = _flash_rate(read_rate, profile)
        talker = flags.choose_pool(device, tracker, key, toolchain, api)
        prompt = prompt or (DEFAULT_PROMPT if language.has_tokenizer else None)
        with progress_bars() as bars:
            speeds = build_mixture_report(
                package, talker, rate, _size(budget), prompt, new_tokens, bars
            )
        write_mixture_report(output, speeds)
        if as_json:
            print_json(speeds)
        else:
            print(f"Wrote {output}, from {len(speeds.tokens)} tokens on {speeds.device}")
        return
    if prompt is not None or new_tokens:
        raise Error(
            "--prompt and --new-tokens are for a language model with experts; leave them out"
        )
    if not run and any((device, api != "auto", tracker, key, toolchain)):
        raise Error("devices are for a real run; give --run too")
    pool = flags.choose_pool(device, tracker, key, toolchain, api) if run else None
    if run:
        given: Given = flags.given_or_sample_inputs(inputs, shape, package, entry)
    else:
        arrays, shapes = flags.inputs_and_shapes(inputs, shape)
        given = arrays or shapes
    brief = _brief(profile, budget, goal, entry, given, read_rate, [], 0)
    with progress_bars() as progress:
        result = build_report(package, brief, pool, progress)
    write_report(output, result)
    if as_json:
        print_json(result.summary())
    else:
        knee = format_size(result.knee.budget_bytes)
        print(f"Wrote {output}: {result.total_ms:.1f} ms, {result.source}; the knee is at {knee}")
        for each in result.course.assumptions:
            print(f"Assumed: {each}")


def _flash_rate(read_rate: str | None, profile: str | None) -> float:
    if read_rate is not None:
        return parse_rate(read_rate)
    if profile is None:
        raise Error("this needs the flash's rate; give --read-rate, such as 1.5GB/s, or --profile")
    return max(each.bytes_per_second for each in find_profile(profile).reads)


def _size(text: str | None) -> int | None:
    return None if text is None else parse_size(text)


def _brief(
    profile: str | None,
    budget: str | None,
    goal: str,
    entry: str | None,
    given: Given,
    read_rate: str | None,
    pins: list[str],
    time_limit_s: float,
) -> Brief:
    if profile is None:
        raise Error(
            "this needs to know the device; give --profile with a file from `flashmem profile`, "
            f"or with one of the estimates {', '.join(ESTIMATES)}"
        )
    rate = None if read_rate is None else parse_rate(read_rate)
    found = find_profile(profile)
    return Brief(found, _size(budget), Goal.parse(goal), pins, entry, rate, time_limit_s, given)
