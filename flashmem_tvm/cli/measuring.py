"""The commands that judge a package: check and bench."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import note_fallback, print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.package.language import read_language
from flashmem_tvm.support.units import format_size
from flashmem_tvm.tools import bench as benchmarking
from flashmem_tvm.tools.bench.language import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    LanguageBenchmark,
    bench_language,
)

if TYPE_CHECKING:
    from flashmem_tvm.tools.check.language import Quality


def check(
    package: flags.Package,
    against: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="The model that it was compiled from. A language model's package knows its own.",
        ),
    ] = None,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Judge a language model by how it predicts this text."),
    ] = None,
    max_tokens: Annotated[
        int, Option(min=2, max=1 << 24, metavar="N", help="How much of the text counts.")
    ] = 2048,
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    entry: flags.EntryName = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The largest error that passes; by default set by its precision."),
    ] = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Compare a package's answers with those of the model's own runtime on the CPU."""
    from flashmem_tvm.frontends.pair import is_pair
    from flashmem_tvm.tools.check import checking, language, pair

    pool = flags.choose_pool(device, tracker, key, toolchain, api)
    original = language.find_original(package, against)
    if original is None:
        if text is not None:
            raise Error("--text compares language models; give --against a GGUF file or checkpoint")
        arrays = flags.given_or_sample_inputs(inputs, shape, package, entry)
        verdict = checking.check(
            package, Path(str(against)), arrays, pool, budget, tolerance, entry
        )
    elif is_pair(original):
        if text is not None or entry:
            raise Error("a model with an encoder takes no --text or --entry; give its --inputs")
        arrays = flags.given_or_sample_inputs(inputs, shape, package)
        verdict = pair.check_pair(package, original, arrays, pool, budget, tolerance)
    elif inputs or shape or entry:
        raise Error("a language model takes no --inputs, --shape or --entry; give --text FILE")
    elif text is None:
        verdict = language.check_logits(package, original, pool, budget, tolerance)
    elif tolerance is not None:
        raise Error("--text gives figures and no verdict; give either it or --tolerance")
    else:
        with progress_bars() as bars:
            quality = language.check_text(package, original, text, max_tokens, pool, budget, bars)
        note_fallback(device, quality.device)
        _print_quality(quality, as_json)
        return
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


def _print_quality(quality: "Quality", as_json: bool) -> None:
    if as_json:
        print_json(vars(quality) | {"device": quality.device.name})
        return
    print(f"On {quality.device.name}, against {quality.original}, over {quality.tokens} tokens:")
    both = f"{quality.perplexity:.2f} (the original's is {quality.original_perplexity:.2f})"
    print_table(
        [
            ("Perplexity", both),
            ("KL divergence", f"{quality.kl_divergence:.3g}"),
            ("Same top token", f"{quality.top_token_agreement:.1%}"),
        ]
    )


def bench(
    package: flags.Package,
    inputs: flags.SampleInputs = None,
    shape: flags.RunShapes = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    repeat: Annotated[int, Option(min=1, metavar="N", help="Measurements of each kind.")] = 3,
    prompt_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"For a language model; by default {PROMPT_TOKENS}."),
    ] = None,
    new_tokens: Annotated[
        int | None,
        Option(min=2, metavar="N", help=f"For a language model; by default {NEW_TOKENS}."),
    ] = None,
    read_rate: flags.ReadRate = None,
    tracker: flags.Tracker = None,
    key: flags.Key = None,
    toolchain: flags.Toolchain = None,
    as_json: flags.Json = False,
) -> None:
    """Measure cold and resident time and memory, or a language model's tokens a second."""
    pool = flags.choose_pool(device, tracker, key, toolchain, api)
    if (language := read_language(package)) is not None:
        if inputs or shape:
            raise Error(f"{package} is a language model; give --prompt-tokens in place of tensors")
        with progress_bars() as progress:
            counts = prompt_tokens, new_tokens, repeat
            speeds = bench_language(package, language, pool, budget, read_rate, *counts, progress)
        (print_json if as_json else _print_speeds)(speeds)
        return
    if prompt_tokens or new_tokens:
        raise Error(f"{package} is not a language model; give --shape in place of counts of tokens")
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


def _print_speeds(result: LanguageBenchmark) -> None:
    prefill, decode = result.prefill_tokens_per_second, result.decode_tokens_per_second
    hits = result.expert_hit_rate
    print_table(
        [
            ("Device", result.device),
            ("From opening to the first token", f"{result.first_token_ms:.1f} ms"),
            (f"Prefill of {result.prompt_tokens} tokens", f"{prefill:.1f} tokens/s"),
            (f"Decode of {result.new_tokens} more", f"{decode:.1f} tokens/s"),
            ("Read for each token", format_size(result.bytes_read_per_token)),
            *([] if hits is None else [("Experts that were on the device", f"{hits:.0%}")]),
            ("Peak, by the runtime", format_size(result.peak_bytes)),
            ("Same tokens in every run", "yes" if result.same_tokens else "NO"),
        ]
    )
