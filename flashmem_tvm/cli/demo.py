"""`flashmem demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import note_fallback, print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.support.units import format_size

_TOLERANCE = 1e-4


def demo(
    budget: flags.Budget = "16MiB",
    device: flags.Device = None,
    chat: Annotated[
        bool, Option("--chat", help="Ask a language model a question instead.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Download a sentence encoder, stream it through a small budget, and check the answer."""
    with runtime.Engine(budget, device) as engine:
        note_fallback(device, engine.device)
        is_right = _chat(engine, as_json) if chat else _encode(engine, budget, as_json)
    if not is_right:
        raise Error("the answer is wrong on this device; please report its name and driver")


def _chat(engine: runtime.Engine, as_json: bool) -> bool:
    from flashmem_tvm.tools.chat_demo import MODEL, QUESTION, ask, compile_model

    def say(text: str) -> None:
        if not as_json:
            print(text, end="", flush=True)

    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        with progress_bars() as progress:
            package, original = compile_model(Path(folder), progress)
        say(f"{MODEL.removeprefix('hf:')} on {engine.device_name}\n\n> {QUESTION}\n")
        result = ask(engine, package, original, say)
    if as_json:
        print_json(result)
    else:
        print("\n")
        print_table(
            [
                ("Weights", format_size(result.weight_bytes)),
                ("Peak memory", format_size(result.peak_bytes)),
                ("Speed", f"{result.tokens_per_second:.1f} tokens a second"),
                ("Same as numpy's", f"{result.agreeing} of {result.tokens} tokens"),
            ]
        )
    return result.agreeing == result.tokens > 0


def _encode(engine: runtime.Engine, budget: str | None, as_json: bool) -> bool:
    from flashmem_tvm.tools.demo import MODEL, QUESTION, run_demo

    with progress_bars() as progress:
        result = run_demo(engine, progress)
    if as_json:
        print_json(result)
    else:
        print(f"{MODEL}, {format_size(result.weight_bytes)} of weights, on {result.device}")
        print(f"\nHow near is each sentence to {QUESTION!r}\n")
        print_table((f"{nearness:5.2f}", text) for text, nearness in result.similarities.items())
        print()
        rows = [
            (name, format_size(s.peak_bytes), format_size(s.bytes_read), f"{s.last_run_ms:.0f} ms")
            for name, s in ((budget, result.streamed), ("none", result.resident))
        ]
        print_table([("Budget", "Peak memory", "Read each run", "Time"), *rows])
        print(f"\nError against onnxruntime: {result.error:.1e}")
        print(f"Same bits at both budgets: {'yes' if result.same_bits else 'NO'}")
    return result.same_bits and result.error <= _TOLERANCE
