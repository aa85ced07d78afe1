"""What a model's files say about text: its tokenizer, chat template, stop tokens and sampling."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flashmem_tvm.support.notices import notify
from flashmem_tvm.text.files import is_there, read_json, reading
from flashmem_tvm.text.tokenizer.description import AddedToken, Tokenizer
from flashmem_tvm.text.tokenizer.folder import check_text, read_folder
from flashmem_tvm.text.tokenizer.metadata import PREFIX, read_metadata

# Files often name only the end of a document. One of these that the template writes ends a reply.
_TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<|END_OF_TURN_TOKEN|>",
)
# A GGUF file keeps only one of a checkpoint's stop tokens, so these count in any case.
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<eos>")
# Converters leave some of these as user-defined, which would let a user's text spell them.
_MARKER = re.compile(r"<\|[^<>]+>|<[^<>]+\|>|<(start|end)_of_turn>")
_GGUF_NAMES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
_STARTED = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral", "lfm2")  # If a file is silent.
_GGUF_SAMPLING = ("temp", "top_k", "top_p", "min_p", "penalty_repeat")


@dataclass(frozen=True)
class SamplingDefaults:
    """The model's own advice. None where it gives none."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


@dataclass(frozen=True)
class TextSource:
    tokenizer: Tokenizer | None = None  # Without one, a package still takes token ids.
    template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # "bos_token": "<s>", ...
    stop_tokens: tuple[int, ...] = ()
    sampling: SamplingDefaults = SamplingDefaults()
    start_tokens: tuple[int, ...] = ()  # What the model expects before a text without a template.


def from_folder(folder: Path, with_tokenizer: bool = True) -> TextSource:
    """Reads a checkpoint's folder."""
    settings = read_json(folder / "tokenizer_config.json")
    config = read_json(folder / "config.json")
    kind = str(config.get("model_type"))
    tokenizer, start_tokens = read_folder(folder, settings, kind) if with_tokenizer else (None, ())
    template = _folder_template(folder, settings)
    generation = read_json(folder / "generation_config.json")
    # As in transformers, the older file counts only where the settings have no added tokens.
    if "added_tokens_decoder" not in settings:
        settings = {**settings, **read_json(folder / "special_tokens_map.json")}
    else:
        settings = {**read_json(folder / "special_tokens_map.json"), **settings}
    with reading(f"the tokenizer's or the generation's configuration in {folder}"):
        given = {name: value for name, value in config.items() if value is not None}
        config = {**(config.get("text_config") or {}), **given}
        named, others = _special_tokens({**_implied_tokens(tokenizer, config), **settings})
        if tokenizer:
            tokenizer = _with_special(tokenizer, [*named.values(), *others], promote=False)
        ids = {token.content: token.id for token in tokenizer.added} if tokenizer else {}
        if start_tokens is None:
            wanted = settings.get("add_bos_token", tokenizer and tokenizer.byte_fallback)
            start_tokens = _ids(ids.get(named.get("bos_token", "")) if wanted else None)
        declared = _ids(generation.get("eos_token_id")) or _ids(config.get("eos_token_id"))
        ends = [named.get("eos_token", ""), *_turn_ends(template)]
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        sampling = _sampling(generation.get(name) for name in names)
        if generation.get("do_sample") is False:
            sampling = replace(sampling, temperature=0.0)
        stop_tokens = _stop_tokens(declared, ends, ids)
        return TextSource(tokenizer, template, named, stop_tokens, sampling, _ids([*start_tokens]))


def from_gguf(fields: Mapping[str, Any]) -> TextSource:
    """Reads a GGUF file's keys, given as plain Python values."""
    with reading("the tokenizer in the GGUF file"):
        tokenizer = read_metadata(fields)
        tokens = check_text(tokenizer).tokens if tokenizer else []

        def token_id(name: str) -> tuple[int, ...]:
            number = fields.get(f"{PREFIX}{name}_token_id")
            if number in (-1, 0xFFFFFFFF):  # Older converters' way of saying none.
                return ()
            if tokenizer and number is not None and not 0 <= number < len(tokens):
                raise ValueError(f"{name}_token_id is {number}, with {len(tokens)} tokens")
            return _ids(number)

        template = _template(fields.get("tokenizer.chat_template"))
        declared = (*token_id("eos"), *token_id("eot"), *token_id("eom"))
        sampling = _sampling(fields.get(f"general.sampling.{name}") for name in _GGUF_SAMPLING)
        if tokenizer is None:
            return TextSource(None, template, {}, _stop_tokens(declared, (), {}), sampling)
        named = {
            name: token
            for name, key in _GGUF_NAMES.items()
            for number in token_id(key)
            if (token := tokens[number])
        }
        ends = [*_turn_ends(template), *_TEXT_ENDS]
        markers = [token.content for token in tokenizer.added if _MARKER.fullmatch(token.content)]
        tokenizer = _with_special(tokenizer, [*named.values(), *markers], promote=True)
        ids = {token.content: token.id for token in tokenizer.added}
        usual = tokenizer.byte_fallback or fields.get(PREFIX + "pre") in _STARTED
        start_tokens = token_id("bos") if fields.get(PREFIX + "add_bos_token", usual) else ()
        stop_tokens = _stop_tokens(declared, ends, ids)
        return TextSource(tokenizer, template, named, stop_tokens, sampling, start_tokens)


def _folder_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if is_there(path := folder / "chat_template.jinja"):
        with reading(path):
            return path.read_text("utf-8-sig") or None
    given = settings.get("chat_template")
    with reading(f"the chat template in {folder}"):
        return _template(given or read_json(folder / "chat_template.json").get("chat_template"))


def _template(given: Any) -> str | None:
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    if isinstance(given, dict):
        if given and "default" not in given:
            notify(f"no chat template is named default, so none is used of: {', '.join(given)}")
        given = given.get("default")
    if given is not None and not isinstance(given, str):
        raise ValueError("the chat template is not a string")
    return given or None


def _implied_tokens(tokenizer: Tokenizer | None, config: Mapping[str, Any]) -> dict[str, str]:
    """The first and last markers by the model's ids, for settings that leave them to a class."""
    tokens = dict(enumerate(tokenizer.tokens)) if tokenizer else {}
    tokens |= {token.id: token.content for token in tokenizer.added} if tokenizer else {}
    return {
        name: token
        for name in ("bos_token", "eos_token")
        for number in _ids(config.get(f"{name}_id"))[:1]
        if (token := tokens.get(number)) and re.fullmatch(r"<(?!0x).+>", token)
    }


def _special_tokens(settings: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Those that a template knows by name, and the others."""

    def content(value: Any) -> Any:
        return value.get("content") if isinstance(value, dict) else value

    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    others: list[Any] = []
    for key in (
        "additional_special_tokens",
        "extra_special_tokens",
        "model_specific_special_tokens",
    ):
        if isinstance(more := settings.get(key) or [], dict):
            named |= more
        else:
            others += map(content, more)
    return {
        n: text for n, value in named.items() if isinstance(text := content(value), str)
    }, others


def _with_special(tokenizer: Tokenizer, contents: Iterable[str], promote: bool) -> Tokenizer:
    """Makes special those in the vocabulary, and with `promote` those already added as well."""
    wanted = set(contents)
    added = {
        token.id: replace(token, special=True) if promote and token.content in wanted else token
        for token in tokenizer.added
    }
    for number, token in enumerate(tokenizer.tokens):
        # A single character, as a bos_token may be, is also ordinary text.
        if token and len(token) > 1 and token in wanted:
            added.setdefault(number, AddedToken(number, token, special=True))
    return replace(tokenizer, added=tuple(added.values()))


def _turn_ends(template: str | None) -> list[str]:
    written = [end for end in _TURN_ENDS if end in (template or "")]
    # Where a reply has several parts, <|end|> closes only one of them.
    return [end for end in written if end != "<|end|>" or "<|return|>" not in written]


def _stop_tokens(
    declared: Iterable[int], ends: Iterable[str], ids: Mapping[str, int]
) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*declared, *(ids[end] for end in ends if end in ids)]))


def _ids(given: Any) -> tuple[int, ...]:
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(number, int) for number in ids):
        raise ValueError(f"{given!r} is not a token id")
    return tuple(number for number in ids if number >= 0)


def _sampling(values: Iterable[Any]) -> SamplingDefaults:
    temperature, top_k, top_p, min_p, penalty = (None if v is None else float(v) for v in values)
    # Some files write -1 for no limit.
    count = None if top_k is None else int(min(max(top_k, 0), 1 << 30))
    return SamplingDefaults(temperature, count, top_p, min_p, penalty)
