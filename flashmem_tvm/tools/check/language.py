"""A language model's package against its original: on made-up tokens, or on a user's text."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language import hub, is_language_model, read_language_model
from flashmem_tvm.frontends.language.description import Decoder
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.provenance import Provenance
from flashmem_tvm.runtime import Device
from flashmem_tvm.runtime.conversation import Conversation
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.progress import Progress, track
from flashmem_tvm.support.units import Size
from flashmem_tvm.tools.check import evaluation
from flashmem_tvm.tools.check.accuracy import compare
from flashmem_tvm.tools.check.checking import TOLERANCES, Verdict

_SINGLE_STEPS = 3
# Far more than a token has on average, so that a huge file need not be read.
_CHARACTERS_PER_TOKEN = 16
# Converters cut off or add the unused rows that round a vocabulary up.
_MOST_PADDING = 0.01
_SAME_MODEL = "check that the package was compiled from this model"


@dataclass(frozen=True)
class Quality:
    """Over `tokens` predictions. The divergence is the mean of KL(original || package), in nats."""

    device: Device
    original: str
    tokens: int
    perplexity: float
    original_perplexity: float
    kl_divergence: float
    top_token_agreement: float


def find_original(package: Path, against: str | None) -> str | None:
    """The language model to compare with, or None if it or the package is a graph."""
    noted = Provenance.of(read_program(package)).source
    if against is not None:
        if noted is not None and not is_language_model(against):
            raise Error(
                f"{package} is a language model and {against} is not a GGUF file or a checkpoint; "
                f"give --against {noted}, from where it is now"
            )
        return against if is_language_model(against) else None
    if noted is None:
        raise Error(f"{package} does not say what it was compiled from; give --against MODEL")
    for place in (noted, os.path.join(package.parent, noted)):
        if place.startswith(hub.PREFIX) or os.path.exists(place):
            return place
    raise Error(f"{package} was compiled from {noted}, which is not there; give --against MODEL")


def check_logits(
    package: Path, original: str, pool: Pool, budget: Size = None, tolerance: float | None = None
) -> Verdict:
    """Feeds a prompt that is longer than a chunk, and then single tokens."""
    provenance, decoder = Provenance.of(read_program(package)), _describe(original)
    with pool.load(package, budget) as model, model.conversation() as chat:
        size, device = _shared_vocabulary(chat, decoder, original), model.device
        chunk = next(e for e in model.info.entries if e.name == "prefill").inputs[0].shape[-1]
        length = min(chunk + 2 * _SINGLE_STEPS, chat.max_length)
        ids = np.random.default_rng(0).integers(size, size=length).tolist()
        ends = range(max(length - _SINGLE_STEPS, 1), length + 1)
        names = [f"logits after {end} tokens" for end in ends]
        ours = [chat.feed(ids[start:end])[:size] for start, end in itertools.pairwise([0, *ends])]
    theirs = (each[:size] for each in evaluation.logits(decoder, ids, ends[0] - 1))
    results = compare(*(dict(zip(names, each, strict=True)) for each in (ours, theirs)))
    if tolerance is None:
        tolerance = TOLERANCES[provenance.narrowest_bits]
    passed = all(each.error <= tolerance for each in results)
    lowered = " ".join(provenance.rounding or ())
    remedy = f"{_SAME_MODEL}, and judge {lowered or 'a rounded copy of it'} with --text FILE"
    return Verdict(device, tolerance, passed, results, None, None if passed else remedy)


def check_text(
    package: Path,
    original: str,
    text_file: Path,
    max_tokens: int,
    pool: Pool,
    budget: Size = None,
    progress: Progress | None = None,
) -> Quality:
    """The text is cut into passages that fit the cache, and each starts from an empty one."""
    text, decoder = _read_text(text_file, _CHARACTERS_PER_TOKEN * max_tokens), _describe(original)
    with pool.load(package, budget) as model, model.conversation() as chat:
        size, device = _shared_vocabulary(chat, decoder, original), model.device
        start, ids = model.tokenizer.start_tokens, model.tokenizer.encode(text)
        if len(ids) > max_tokens:
            notify(f"only the first {max_tokens} tokens of {text_file} count; see --max-tokens")
        ids, step = ids[:max_tokens], max(chat.max_length - len(start), 1)
        if max(ids, default=0) >= size:
            raise Error(f"{original} lacks the text's token {max(ids)}; {_SAME_MODEL}")
        passages = [[*start, *ids[at : at + step]] for at in range(0, len(ids), step)]
        first = max(len(start) - 1, 0)  # No start token is predicted.
        count = sum(len(each) - first - 1 for each in passages)
        if not count:
            raise Error(f"{text_file} has too few tokens to predict one; give a longer text")
        scores = (row for each in passages for row in _scores(chat, decoder, each, first, size))
        rows = [next(scores) for _ in track(range(count), "Reading the text", progress)]
    ours, theirs, divergence, agreement = np.mean(rows, axis=0).tolist()
    if not np.isfinite(divergence):
        whose = original if np.isfinite(ours) else package
        raise Error(f"{whose} gives logits that are not finite; {_SAME_MODEL}, with --cache fp32")
    with np.errstate(over="ignore"):
        ours, theirs = np.exp([ours, theirs]).tolist()
    return Quality(device, original, count, ours, theirs, divergence, agreement)


def _describe(original: str) -> Decoder:
    return read_language_model(original).description


def _read_text(path: Path, most_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(most_characters)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as failure:
        raise Error(f"cannot read {path}: {failure.strerror}; give a text file") from failure


def _shared_vocabulary(chat: Conversation, decoder: Decoder, original: str) -> int:
    ours = len(chat.feed([0]))
    chat.rewind(0)
    if abs(ours - decoder.vocabulary) > _MOST_PADDING * ours:
        raise Error(
            f"the package has {ours} tokens and {original} has {decoder.vocabulary}; {_SAME_MODEL}"
        )
    return min(ours, decoder.vocabulary)


def _scores(
    chat: Conversation, decoder: Decoder, ids: Sequence[int], first: int, size: int
) -> Iterator[tuple[float, float, float, bool]]:
    """For each prediction: both surprises, the divergence, and whether the best tokens agree."""
    if len(ids) <= first + 1:
        return
    chat.rewind(0)
    for at, logits in enumerate(evaluation.logits(decoder, ids[:-1], first), first):
        ours = _log_chances(chat.feed(ids[chat.length : at + 1])[:size])
        theirs, token = _log_chances(logits[:size]), ids[at + 1]
        divergence = np.exp(theirs) @ (theirs - ours)
        yield -ours[token], -theirs[token], divergence, ours.argmax() == theirs.argmax()


@np.errstate(invalid="ignore")
def _log_chances(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
