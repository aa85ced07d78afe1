"""The results of the language models' benchmarks as Markdown."""

import statistics

from benchmarks.publish.cells import Result, megabytes, number, spread, table
from benchmarks.talking import READ_RATE

_ENGINES = {
    "opencl": "OpenCL",
    "vulkan": "Vulkan",
    "half": "Vulkan, `--arithmetic fp16`",
    "opencl buffer": "OpenCL, `--storage buffer`",
    "vulkan buffer": "Vulkan, `--storage buffer`",
    "llama.cpp": "llama.cpp",
}


def _resident(result: Result) -> str:
    engines = [name for name in _ENGINES if name in next(iter(result["resident"].values()))]
    rows = []
    for model, rounds in result["resident"].items():
        for case in rounds["opencl"][0]:
            speeds = [[each[case] for each in rounds[name]] for name in engines]
            medians = list(map(statistics.median, speeds))
            ratios = ", ".join(f"{each / medians[-1]:.2f}" for each in medians[:-1])
            rows.append([model, case.replace(" ", " at "), *map(spread, speeds), ratios])
    header = ["Model", "", *map(_ENGINES.__getitem__, engines), "Ours / theirs"]
    errors = (
        f"- {model}, against OpenCL's logits: "
        + "; ".join(f"{error:.1e} on {_ENGINES[name]}" for name, error in own.items())
        for model, own in result["errors"].items()
    )
    return "\n".join(
        [f"Tokens a second on {result['device']}:\n\n{table(header, rows)}\n", *errors]
    )


def _compiled(name: str, figures: Result) -> str:
    return (
        f"On two cores, {name} ({megabytes(figures['source_bytes'])} MB) compiles in "
        f"{figures['seconds']:.0f} s and {megabytes(figures['peak_bytes'])} MB."
    )


def chat(result: Result) -> str:
    own = result["streamed"]
    read_ms = 1e3 * own["token_bytes_read"] / READ_RATE
    streamed = (
        f"In {own['budget_bytes'] >> 20} MiB, with reads held to {READ_RATE / 1e9:g} GB/s, "
        f"Llama 3.2 1B takes {number(own['token_ms'])} ms for a token, "
        f"{own['token_ms'] / read_ms:.2f} times its reads.\n"
        f"A prompt of 512 tokens reads {megabytes(own['prompt_bytes_read'])} MB, for "
        f"{megabytes(own['weight_bytes'])} MB of weights."
    )
    return f"{_resident(result)}\n\n{streamed}\n{_compiled(*[*result['compile'].items()][-1])}"


def perplexity(result: Result) -> str:
    cases = sorted(result["weights"].items(), key=lambda each: each[1]["package_bytes"])
    rows = (
        [
            name,
            f"{row['package_bytes'] / 1e6:.1f}",
            f"{row['perplexity']:.2f}",
            f"{row['kl_divergence']:#.2g}",
            f"{row['top_token_agreement']:.0%}",
        ]
        for name, row in cases
    )
    header = ["Weights", "Package, MB", "Perplexity", "KL divergence", "Same top token"]
    first = cases[0][1]
    return (
        f"On PoCL, {result['device']}, over {first['tokens']} tokens. The original's perplexity is "
        f"{first['original_perplexity']:.2f}.\n\n{table(header, rows)}"
    )


def experts(result: Result) -> str:
    def row(routes: str, case: Result) -> list[str]:
        read_ms = 1e3 * case["token_bytes_read"] / READ_RATE
        return [
            routes,
            f"{case['budget_bytes'] >> 20:,} MiB",
            str(case["tokens"]),
            f"{case['hit_rate']:.0%}",
            megabytes(case["token_bytes_read"]),
            f"{1e3 / case['token_ms']:.2f}",
            f"{case['token_ms'] / read_ms:.3f}",
            megabytes(case["host_bytes"] + case["device_bytes"] - case["budget_bytes"]),
        ]

    replayed, prompt = result["routed"], result["prompt"]
    rows = [row(f"Replayed, {result['routed_experts']} of 128", case) for case in replayed]
    header = ["Experts of a layer", "Budget", "Tokens", "Hits", "Read for a token, MB"]
    header += ["Tokens a second", "Time / reads", "Memory above the budget, MB"]
    is_same = len({case["first_tokens_digest"] for case in replayed}) == 1
    notes = [
        f"The replayed rows give {'the same' if is_same else 'different'} bits. A load with cached "
        f"kernels takes {number(max(case['load_ms'] for case in replayed))} ms.",
        f"In 3 GiB, a prompt of 512 tokens with uniform routes takes {prompt['seconds']:.1f} s. It "
        f"chooses {megabytes(prompt['expert_bytes_chosen'])} MB of experts, and reads "
        f"{megabytes(prompt['expert_bytes_read'])} MB.",
        _compiled("the model", result["compile"]),
    ]
    if speed := result.get("llama.cpp mapped", {}).get("tokens_per_second"):
        notes.append(
            f"llama.cpp with `mmap`, in a control group of 3 GiB, decodes {speed:.2f} tokens a "
            "second: on the CPU, with uniform routes of 8, at the disk's own rate."
        )
    whole = table(header, [*rows, row("Uniform, 8 of 128", result["random"])])
    return "\n".join([f"On {result['device']}:\n\n{whole}\n", *(f"- {each}" for each in notes)])


def experts_resident(result: Result) -> str:
    streamed = " and ".join(
        f"{1e3 / case['token_ms']:.2f} on {_ENGINES[api]}, where the process takes "
        f"{megabytes(case['host_bytes'] + case['device_bytes'])} MB"
        for api, case in result["streamed"].items()
    )
    note = f"- In 3 GiB (3,221 MB) at 1.5 GB/s, the tokens a second are {streamed}."
    return f"{_resident(result)}\n{note}"
