"""A mixture of experts' speed against its budget, from the routes of a real conversation."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Program
from flashmem_tvm.planner.expert_cache import Route, missed_pages
from flashmem_tvm.planner.planning import Subject
from flashmem_tvm.profiling.profile import MAX_READERS
from flashmem_tvm.runtime import Model
from flashmem_tvm.runtime.allotment import Needs
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.support.progress import Progress, track

DEFAULT_PROMPT = "Tell me a long story about a lighthouse keeper, and explain how her lamp works."
DEFAULT_TOKENS = 128
_BUDGETS, _SEEDED_TOKENS = 12, 8


@dataclass(frozen=True)
class Token:
    """As it was measured."""

    hits: int
    misses: int
    bytes_read: int
    stall_ms: float
    total_ms: float


@dataclass(frozen=True)
class Speed:
    """Simulated means for a token."""

    budget_bytes: int
    hit_rate: float
    bytes_read: float
    tokens_per_second: float


@dataclass(frozen=True)
class MixtureReport:
    """`compute_ms` is the median time for which a token did not wait for a page."""

    name: str
    device: str
    budget_bytes: int
    read_bytes_per_second: float
    compute_ms: float
    tokens: list[Token]
    curve: list[Speed]


def build_mixture_report(
    package: Path,
    pool: Pool,
    read_bytes_per_second: float,
    budget_bytes: int | None = None,
    prompt: str | None = None,
    new_tokens: int | None = None,
    progress: Progress | None = None,
) -> MixtureReport:
    """Without a prompt, the text starts with the first tokens of the vocabulary."""
    subject = Subject.read(package)
    budget_bytes = subject.budget_bytes(budget_bytes)
    with pool.load(package, budget_bytes, round(read_bytes_per_second)) as model:
        ids, tokens = _converse(model, prompt, new_tokens or DEFAULT_TOKENS)
        steps = track(range(len(ids)), "Recording routes", progress)
        routes = [record_route(model, ids[at], at) for at in steps]
        device, most_bytes = model.device_name, model.info.resident_budget_bytes
    compute_ms = statistics.median(each.total_ms - each.stall_ms for each in tokens)
    spaced = np.geomspace(subject.min_budget_bytes, most_bytes, _BUDGETS).round().astype(int)
    needs, curve = Needs(subject.program), []
    for budget in track(sorted({budget_bytes, *spaced.tolist()}), "Trying budgets", progress):
        room_bytes = budget - subject.fixed_bytes
        hit_rate, size_bytes = _simulate(subject.program, needs, room_bytes, routes, len(tokens))
        seconds = compute_ms / 1e3 + size_bytes / read_bytes_per_second
        curve.append(Speed(budget, hit_rate, size_bytes, 1 / seconds))
    facts = budget_bytes, read_bytes_per_second, compute_ms
    return MixtureReport(package.name, device, *facts, tokens, curve)


def record_route(model: Model, token: int, position: int) -> Route:
    """Runs the token on the model's own state, which must have the tokens before it."""
    given = {"ids": [token], "start": [position], "total": [position + 1], "sampling": [1, 1]}
    inputs = {x.name: np.array(given.get(x.name, []), x.dtype) for x in model.inputs}
    spans = model.trace(inputs, entry="decode")
    return sorted(span.index for span in spans if span.kind in ("hit", "miss"))


def _converse(model: Model, prompt: str | None, count: int) -> tuple[list[int], list[Token]]:
    """All the tokens that went through the model, and the figures of the new ones among them."""
    with model.conversation() as chat:
        if prompt is None:
            chat.feed(range(_SEEDED_TOKENS))
        elif model.tokenizer.has_template:
            list(chat.reply(prompt, max_tokens=1, seed=0))
        else:
            chat.feed([*model.tokenizer.start_tokens, *model.tokenizer.encode(prompt)])
        if len(ids := chat.tokens) + 3 > chat.max_length:
            raise Error(
                f"the prompt fills the cache of {chat.max_length} tokens; give a shorter one"
            )
        count, tokens = min(count, chat.max_length - len(ids) - 2), []
        for token in chat.generate(seed=0, max_tokens=count + 1, stop_tokens=[]):
            ids.append(token)
            s = model.stats
            tokens.append(
                Token(s.expert_hits, s.expert_misses, s.bytes_read, s.stall_ms, s.last_run_ms)
            )
    # A token is chosen in the run of the one before it, and the first in none.
    return ids[:-1], tokens[1:]


def _simulate(
    program: Program, needs: Needs, room_bytes: int, routes: Sequence[Route], count: int
) -> tuple[float, float]:
    """The hit rate and the bytes read of the last `count` tokens."""
    allotment, counted = needs.spend(program.plan, room_bytes, MAX_READERS), routes[-count:]
    missed = [page for own in missed_pages(program, allotment, routes)[-count:] for page in own]
    streamed = (v.page for v in program.entries[0].visits if v.page not in allotment.kept)
    missed_bytes, streamed_bytes = (
        sum(program.pages[page].size_bytes for page in pages) for pages in (missed, streamed)
    )
    return 1 - len(missed) / sum(map(len, counted)), missed_bytes / count + streamed_bytes
