"""`flashmem demo`."""

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import note_fallback, print_json, print_table, progress_bars
from flashmem_tvm.errors import Error
from flashmem_tvm.support.units import format_size

_TOLERANCE = 1e-4


def demo(
    budget: flags.Budget = "16MiB", device: flags.Device = None, as_json: flags.Json = False
) -> None:
    """Download a sentence encoder, stream it through a small budget, and check the answer."""
    from flashmem_tvm.tools.demo import MODEL, QUESTION, run_demo

    with runtime.Engine(budget, device) as engine:
        note_fallback(device, engine.device)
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
    if not result.same_bits or result.error > _TOLERANCE:
        raise Error("the answer is wrong on this device; please report its name and driver")
