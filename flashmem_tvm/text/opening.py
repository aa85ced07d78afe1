"""What an encoder-decoder's files say about generating: its opening, and what it never writes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flashmem_tvm.errors import Error
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.wording import listed
from flashmem_tvm.text import source
from flashmem_tvm.text.files import read_json, reading
from flashmem_tvm.text.source import TextSource
from flashmem_tvm.text.tokenizer import components

# Settings of transformers' that change its tokens, with the value at which they do not.
_NOT_APPLIED = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "bad_words_ids": None}


@dataclass(frozen=True)
class Guidance:
    """As `EncoderLayout` in runtime/text/layout.h."""

    opening: tuple[tuple[int, ...], ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    end_tokens: tuple[int, ...]


def read_pair_text(folder: Path) -> tuple[TextSource, Guidance]:
    """A tokenizer that cannot be compiled is left out, since token ids serve such a model well."""
    config = read_json(folder / "config.json")
    settings = {**config, **read_json(folder / "generation_config.json")}
    settings = {name: value for name, value in settings.items() if value is not None}
    if "decoder_start_token_id" not in settings:
        raise Error(
            f"{folder} does not say which token the decoder starts from; put the model's "
            "config.json and generation_config.json there"
        )
    try:
        text = source.from_folder(folder)
    except components.UnsupportedTokenizerError as refusal:
        notify(f"the package takes and gives only token ids, as {refusal}")
        text = source.from_folder(folder, with_tokenizer=False)
    if ignored := [n for n, off in _NOT_APPLIED.items() if settings.get(n, off) not in (off, [])]:
        notify(f"generating does not apply the model's {' or '.join(ignored)}")
    if not settings.get("do_sample"):
        text = replace(text, sampling=replace(text.sampling, temperature=0.0))
    with reading(f"the generation's configuration in {folder}"):
        suppressed, first = (
            tuple(map(int, settings.get(name, ())))
            for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        ends = components.end_tokens(read_json(folder / "tokenizer.json"))
        return replace(text, template=None), Guidance(_opening(settings), suppressed, first, ends)


def _opening(settings: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    """Where Whisper's language is not set, it is the likeliest of them all."""
    languages, tasks = settings.get("lang_to_id", {}), settings.get("task_to_id", {})
    language, task = settings.get("language"), settings.get("task")
    forced = [token for _, token in sorted(settings.get("forced_decoder_ids", ()))]
    # As in transformers, a language or a task replaces the forced tokens.
    if languages and (language or task or not forced):
        forced = [_language_token(language, languages) if language else None]
        if task or (language and tasks):
            forced.append(tasks[task or "transcribe"])
    forced = forced or [settings[name] for name in ["forced_bos_token_id"] if name in settings]
    plain = settings.get("no_timestamps_token_id")
    forced += [plain] * (plain is not None and plain not in forced)
    tokens = (settings["decoder_start_token_id"], *forced)
    return tuple(tuple(languages.values()) if each is None else (int(each),) for each in tokens)


def _language_token(language: str, languages: dict[str, int]) -> int:
    by_code = {name.strip("<|>").lower(): token for name, token in languages.items()}
    if (code := language.strip("<|>").lower()) not in by_code:
        raise Error(
            f"the model's language is {language!r}; in its generation_config.json, set it to one "
            f"of these codes: {listed(by_code)}"
        )
    return by_code[code]
