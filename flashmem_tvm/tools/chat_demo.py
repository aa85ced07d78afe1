"""The job behind `flashmem demo --chat`: a pretrained language model answers in little memory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flashmem_tvm import runtime
from flashmem_tvm.compiler import api
from flashmem_tvm.frontends.language import read_language_model
from flashmem_tvm.frontends.language.description import Decoder
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.tools.check import evaluation

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
_MOST_TOKENS = 16


@dataclass(frozen=True)
class ChatDemo:
    """`agreeing` of the reply's `tokens` are numpy's likeliest too, from the checkpoint itself."""

    device: str
    weight_bytes: int
    peak_bytes: int
    reply: str
    tokens: int
    agreeing: int
    tokens_per_second: float


def compile_model(folder: Path, progress: Progress) -> tuple[Path, Decoder]:
    """A short text and small pages, so that it streams through a sixteenth of its size."""
    package = folder / "demo.fmem"
    api.compile(MODEL, package, max_length=64, page_size="2MiB", cache="fp32", progress=progress)
    return package, read_language_model(MODEL).description


def ask(
    engine: runtime.Engine, package: Path, original: Decoder, say: Callable[[str], None]
) -> ChatDemo:
    """`say` gets the reply piece by piece."""
    with engine.load(package) as model, model.conversation() as chat:
        reply = ""
        for piece in chat.reply(QUESTION, temperature=0, max_tokens=_MOST_TOKENS):
            say(piece)
            reply += piece
        ids, stats, peak_bytes = chat.tokens, chat.stats, model.stats.peak_bytes
    first = stats.prompt_tokens
    own = ids[first : first + stats.new_tokens]
    logits = evaluation.logits(original, ids[: first + len(own) - 1], first - 1)
    return ChatDemo(
        model.device_name,
        model.info.weight_bytes,
        peak_bytes,
        reply,
        len(own),
        sum(int(each.argmax()) == token for each, token in zip(logits, own, strict=True)),
        stats.decode_tokens_per_second or 0.0,
    )
