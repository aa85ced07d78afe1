"""The chat command."""

import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import note_fallback, print_json
from flashmem_tvm.cli.parsing import parse_template_values
from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Conversation, ConversationStats, Model
from flashmem_tvm.runtime.conversation import Settings
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.units import format_size
from flashmem_tvm.tools.bench.language import hit_rate

_ENDS = {
    "max_tokens": "stopped at --max-tokens",
    "full": "stopped by a full cache; compile with a larger --max-length",
    "cancelled": "cancelled",
}


def chat(
    package: flags.Package,
    prompt: Annotated[
        str | None,
        Option(metavar="TEXT", help="One message. Without it, each line of input is one."),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    value: Annotated[
        list[str] | None,
        Option(metavar="NAME=false", help="A value of the template's, such as enable_thinking."),
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 takes the likeliest token.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Draw from the likeliest that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Leave out those below P times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, discourages tokens that have occurred.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="For each reply.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the replies repeatable.")] = None,
    budget: flags.Budget = None,
    device: flags.Device = None,
    api: flags.Api = "auto",
    read_rate: flags.ReadRate = None,
    as_json: flags.Json = False,
) -> None:
    """Talk with a language model. A sampling setting that is not given is the model's own."""
    values = parse_template_values(value)
    settings = Settings(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        max_tokens=max_tokens,
        seed=seed,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    is_interactive = prompt is None and sys.stdin.isatty()
    with runtime.load(package, budget, device, read_rate, api=api, start_early=True) as model:
        if not model.tokenizer.has_template:
            if system is not None or values:
                raise Error(f"{package} has no chat template; leave out --system and --value")
            how = "answered by itself" if model.tokenizer.has_encoder else "continued as plain text"
            notify(f"{package} has no chat template, so each message is {how}")
        note_fallback(device, model.device)
        conversation = model.conversation(**{"system": system} | values)
        session = _Session(model, conversation, settings, is_interactive, not as_json)
        replies = list(session.replies(_messages(prompt, is_interactive)))
        if not replies and not is_interactive:
            raise Error("standard input holds no message; write one on each line, or give --prompt")
        if as_json:
            facts = {"peak_bytes": model.stats.peak_bytes, "load_ms": model.stats.load_ms}
            print_json({"device": model.device_name, **facts, "replies": replies})


@dataclass(frozen=True)
class _Session:
    model: Model
    conversation: Conversation
    settings: Settings
    is_interactive: bool
    prints: bool

    def replies(self, messages: Iterator[str]) -> Iterator[dict[str, object]]:
        """At a terminal, a message that is refused or cancelled does not end the conversation."""
        for message in messages:
            dropped_before = self.conversation.stats.dropped_turns
            try:
                text, hits = self._answer(message)
            except Error as error:
                if not self.is_interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)
                continue
            stats = self.conversation.stats
            if self.prints:
                figures = _figures(stats, self.model.stats.peak_bytes, dropped_before, hits)
                print(flush=True)
                print(f"[{figures}]", file=sys.stderr)
            speeds = {
                "prefill_tokens_per_second": stats.prefill_tokens_per_second,
                "decode_tokens_per_second": stats.decode_tokens_per_second,
                "expert_hit_rate": hits,
            }
            yield {"message": message, "text": text} | vars(stats) | speeds

    def _answer(self, message: str) -> tuple[str, float | None]:
        """With the hit rate of the tokens that ended a piece."""
        pieces, runs = [], []
        with self._ctrl_c_cancels() if self.is_interactive else contextlib.nullcontext():
            for piece in self._begin(message):
                pieces.append(piece)
                runs.append(self.model.stats)
                if self.prints:
                    print(piece, end="", flush=True)
        return "".join(pieces), hit_rate(runs)

    def _begin(self, message: str) -> Iterator[str]:
        if (tokenizer := self.model.tokenizer).has_template or tokenizer.has_encoder:
            return self.conversation.reply(message, **self.settings)
        self.conversation.rewind(0)
        self.conversation.feed([*tokenizer.start_tokens, *tokenizer.encode(message)])
        return self.conversation.generate_text(**self.settings)

    @contextlib.contextmanager
    def _ctrl_c_cancels(self) -> Iterator[None]:
        before = signal.signal(signal.SIGINT, lambda *_: self.conversation.cancel())
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _messages(prompt: str | None, is_interactive: bool) -> Iterator[str]:
    if prompt is not None:
        return iter([prompt])
    return (line for line in (_typed() if is_interactive else _piped()) if line.strip())


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing and a history.
    print("Type a message. Ctrl-C cancels a reply, and Ctrl-D leaves.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _piped() -> Iterator[str]:
    remedy = "save it as UTF-8"
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for line in sys.stdin:
            if "\0" in line:
                raise Error(f"standard input holds a zero byte, as UTF-16 does; {remedy}")
            yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise Error(f"standard input is not UTF-8; {remedy}") from None


def _figures(
    stats: ConversationStats, peak_bytes: int, dropped_before: int, hits: float | None
) -> str:
    def count(tokens: int, kind: str, speed: float | None) -> str:
        return f"{tokens} {kind} tokens" + (f" at {speed:.1f} tokens/s" if speed else "")

    parts = [
        count(stats.prompt_tokens, "prompt", stats.prefill_tokens_per_second),
        count(stats.new_tokens, "new", stats.decode_tokens_per_second),
        f"peak memory {format_size(peak_bytes)}",
    ]
    if hits is not None:
        parts.append(f"{hits:.0%} of experts were hits")
    if dropped := stats.dropped_turns - dropped_before:
        parts.append(f"oldest turns dropped: {dropped}")
    if stats.end in _ENDS:
        parts.append(_ENDS[stats.end])
    return "; ".join(parts)
