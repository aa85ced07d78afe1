"""Measuring a language model's package: how fast it takes a prompt, and how fast it goes on."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.language import LanguageInfo
from flashmem_tvm.runtime import ConversationStats, ModelStats
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.support.progress import Progress, track
from flashmem_tvm.support.units import Size, parse_size

PROMPT_TOKENS, NEW_TOKENS = 512, 64


@dataclass(frozen=True)
class LanguageBenchmark:
    """Speeds are medians, by the runtime's own clock."""

    device: str
    budget_bytes: int | None
    peak_bytes: int
    prompt_tokens: int
    new_tokens: int
    first_token_ms: float  # from opening the package
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    bytes_read_per_token: int  # the mean in the last pass
    same_tokens: bool
    expert_hit_rate: float | None  # in the last pass


def bench_language(
    package: Path,
    language: LanguageInfo,
    pool: Pool,
    budget: Size = None,
    read_rate: Size = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    repeat: int = 3,
    progress: Progress | None = None,
) -> LanguageBenchmark:
    """Feeds random tokens, and takes the likeliest after them. A first pass warms the device up."""
    prompt_tokens, new_tokens = _counts(language.max_length, prompt_tokens, new_tokens)
    ids = np.random.default_rng(0).integers(language.vocabulary, size=prompt_tokens)
    prompts: list[ConversationStats] = []
    replies: list[ConversationStats] = []
    answers = set()
    with pool.load(package, budget, read_rate) as model, model.conversation() as chat:
        if language.has_encoder:
            chat.encode(sample_inputs(package))
        encode_ms = chat.stats.prompt_ms
        for _ in track(range(1 + repeat), "Measuring", progress):
            chat.rewind(0)
            chat.feed(ids)
            prompts.append(chat.stats)
            # The first choice comes of the prompt's logits, and is not timed as decoding.
            tokens = chat.generate(temperature=0, max_tokens=new_tokens, stop_tokens=[])
            answer, steps = zip(*((token, model.stats) for token in tokens), strict=True)
            answers.add(answer)
            replies.append(chat.stats)
        stats, device = model.stats, model.device_name
    return LanguageBenchmark(
        device=device,
        budget_bytes=None if budget is None else parse_size(budget),
        peak_bytes=stats.peak_bytes,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        first_token_ms=stats.load_ms + encode_ms + prompts[0].prompt_ms + replies[0].prompt_ms,
        prefill_tokens_per_second=statistics.median(
            each.prefill_tokens_per_second or 0 for each in prompts[1:]
        ),
        decode_tokens_per_second=statistics.median(
            each.decode_tokens_per_second or 0 for each in replies[1:]
        ),
        bytes_read_per_token=round(statistics.mean(each.bytes_read for each in steps[1:])),
        same_tokens=len(answers) == 1,
        expert_hit_rate=hit_rate(steps),
    )


def hit_rate(runs: Sequence[ModelStats]) -> float | None:
    """None if they chose no expert."""
    hits = sum(each.expert_hits for each in runs)
    chosen = hits + sum(each.expert_misses for each in runs)
    return hits / chosen if chosen else None


def _counts(max_length: int, prompt_tokens: int | None, new_tokens: int | None) -> tuple[int, int]:
    room = max_length // 2 if prompt_tokens is None else max_length - prompt_tokens
    new_tokens = new_tokens or max(2, min(NEW_TOKENS, room))
    prompt_tokens = prompt_tokens or max(1, min(PROMPT_TOKENS, max_length - new_tokens))
    if prompt_tokens + new_tokens > max_length:
        raise Error(
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones do not fit a cache of "
            f"{max_length}; lower --prompt-tokens or --new-tokens, or compile with a larger "
            "--max-length"
        )
    return prompt_tokens, new_tokens
