"""Reads tokenizer.json, the format of the `tokenizers` library."""

import base64
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tokenizers import Regex, normalizers

from flashmem_tvm.errors import Error
from flashmem_tvm.text.files import Json
from flashmem_tvm.text.tokenizer import unicode
from flashmem_tvm.text.tokenizer.description import (
    MOST_TOKENS,
    AddedToken,
    Behavior,
    Compose,
    Decoding,
    MapCharacters,
    Opening,
    Prepend,
    Replace,
    SpellBytes,
    Split,
    Step,
    Tokenizer,
)
from flashmem_tvm.text.tokenizer.patterns import UnsupportedPatternError, parse

BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BEHAVIORS = {behavior.name.title().replace("_", ""): behavior for behavior in Behavior}
_BPE_SETTINGS = {"type", "vocab", "merges", "unk_token", "fuse_unk", "byte_fallback"}
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


class UnsupportedTokenizerError(Error):
    """The files are whole, and have a part that the text library lacks."""


def read_components(document: Json) -> Tokenizer:
    model = document["model"]
    implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    if (kind := model.get("type") or implied) not in ("BPE", "Unigram"):
        refuse(f"the model {kind}", "only BPE and Unigram are")
    tokenizer = _byte_pairs(model) if kind == "BPE" else _unigram(model)
    ids = {token: number for number, token in enumerate(tokenizer.tokens) if token is not None}
    normalizer = _flatten(document.get("normalizer"), "normalizers")
    if any(part["type"] == "Precompiled" for part in normalizer[1:]):
        refuse("a Precompiled normalizer after another", "it must come first")
    pre_tokenizer = _flatten(document.get("pre_tokenizer"), "pretokenizers")
    tokenizer = replace(
        tokenizer,
        normalizer=tuple(step for part in normalizer for step in _normalizing(part)),
        pre_tokenizer=tuple(step for part in pre_tokenizer for step in _splitting(part)),
        decoding=_decoding(document.get("decoder")),
    )
    # The library numbers added tokens itself, whatever ids the file gives them.
    new: dict[str, int] = {}
    added = {}
    for entry in document.get("added_tokens") or ():
        if content := entry["content"]:
            number = (
                ids[content] if content in ids else new.setdefault(content, len(ids) + len(new))
            )
            added[number] = added_token(number, entry, tokenizer.normalizer)
    return replace(tokenizer, added=tuple(added.values()))


def _byte_pairs(model: Json) -> Tokenizer:
    for name in sorted(model.keys() - {*_BPE_SETTINGS, "ignore_merges"}):
        if model[name]:
            refuse(f"the BPE setting {name} = {model[name]!r}", "it must be null")
    return Tokenizer(
        tokens=tokens_by_id(model["vocab"]),
        merges=[merge_pair(merge) for merge in model["merges"]],
        byte_fallback=bool(model.get("byte_fallback")),
        ignore_merges=bool(model.get("ignore_merges")),
        unknown=model["vocab"].get(model.get("unk_token")),
        fuse_unknown=bool(model.get("fuse_unk")),
    )


def _unigram(model: Json) -> Tokenizer:
    if model.get("byte_fallback") or model.get("unk_id") is None:
        refuse("a Unigram model that spells bytes or has no unknown token", "give token ids")
    tokens, scores = zip(*model["vocab"], strict=True)
    unknown = range(len(tokens))[model["unk_id"]]
    return Tokenizer(tokens, (), unknown=unknown, scores=tuple(map(float, scores)))


def refuse(what: str, remedy: str) -> NoReturn:
    raise UnsupportedTokenizerError(f"the tokenizer has {what}, which is not supported; {remedy}")


def tokens_by_id(ids: Mapping[str, int]) -> list[str | None]:
    if not ids or min(ids.values()) < 0 or max(ids.values()) >= MOST_TOKENS:
        raise ValueError(f"it needs a vocabulary with ids from 0 to {MOST_TOKENS - 1}")
    tokens: list[str | None] = [None] * (max(ids.values()) + 1)
    for token, number in ids.items():
        if tokens[number] is not None:
            raise ValueError(f"{tokens[number]!r} and {token!r} both have the id {number}")
        tokens[number] = token
    return tokens


def merge_pair(merge: str | Sequence[str]) -> tuple[str, str]:
    pair = merge.split(" ") if isinstance(merge, str) else merge
    if len(pair) != 2 or not isinstance(pair[0] + pair[1], str):
        raise ValueError(f"the merge {merge!r} is not two tokens")
    return pair[0], pair[1]


def added_token(number: int, entry: Json, normalizer: Sequence[Step]) -> AddedToken:
    if not 0 <= number < MOST_TOKENS:
        raise ValueError(f"an added token has the id {number}")
    flags = {name: bool(entry.get(name)) for name in _FLAGS}
    flags["normalized"] = bool(entry.get("normalized", not flags["special"]))
    content = entry["content"]
    for step in normalizer if flags["normalized"] else ():
        match step:
            case Replace(pattern, replacement):
                content = normalizers.Replace(Regex(pattern), replacement).normalize_str(content)
            case Prepend(character):
                content = content and character + content
            case Compose():
                content = normalizers.NFC().normalize_str(content)
    return AddedToken(number, content, **flags)


def start_tokens(document: Json) -> tuple[int, ...]:
    """The ids that the post-processor puts before a text."""
    ids: list[int] = []
    for part in _flatten(document.get("post_processor"), "processors"):
        ids += part["cls"][1:] if "cls" in part else ()
        for item in part.get("single", ()):
            if "SpecialToken" not in item:
                break
            ids += part["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return tuple(ids)


def end_tokens(document: Json) -> tuple[int, ...]:
    """The ids that the post-processor puts after a text."""
    ids: list[int] = []
    for part in _flatten(document.get("post_processor"), "processors"):
        ids += part["sep"][1:] if "sep" in part else ()
        items = itertools.dropwhile(lambda item: "SpecialToken" in item, part.get("single", ()))
        for item in list(items)[1:]:
            ids += part["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return tuple(ids)


def _flatten(component: Json | None, members: str) -> list[Json]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [part for member in component[members] for part in _flatten(member, members)]


def _pattern(component: Json) -> str:
    given = component["pattern"]
    pattern = given["Regex"] if "Regex" in given else unicode.escaped(given["String"])
    try:
        parse(pattern)
    except UnsupportedPatternError as cause:
        refuse(f"{cause} in the pattern {pattern}", "write the pattern without that")
    return pattern


def _character(component: Json, name: str) -> str:
    if not isinstance(component[name], str) or len(component[name]) > 1:
        what = f"a {component['type']} step with the {name} {component[name]!r}"
        refuse(what, "only one character is")
    return component[name]


def _prepend_scheme(metaspace: Json) -> str:
    scheme = metaspace.get("prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        refuse(f"the prepend_scheme {scheme!r}", "always, first and never are")
    return scheme if metaspace.get("add_prefix_space") is not False else "never"


def _normalizing(component: Json) -> Iterator[Step]:
    match component["type"]:
        case "NFC":
            yield Compose()
        case "Replace":
            yield Replace(_pattern(component), _character(component, "content"))
        case "Prepend":
            yield from map(Prepend, _character(component, "prepend"))
        case "Precompiled":
            if data := base64.b64decode(component["precompiled_charsmap"] or ""):
                end = 4 + int.from_bytes(data[:4], "little") // 4 * 4
                yield MapCharacters(data[4:end], data[end:].decode().encode())
        case other:
            refuse(f"the normalizer {other}", "NFC, Precompiled, Prepend and Replace are")


def _splitting(component: Json) -> Iterator[Step]:
    match component["type"]:
        case "Split":
            behavior = _BEHAVIORS[component["behavior"]]
            yield Split(_pattern(component), behavior, bool(component.get("invert")))
        case "ByteLevel":
            if component["add_prefix_space"]:
                yield Prepend(" ", unless_present=True)
            if component.get("use_regex", True):
                yield Split(BYTE_LEVEL_PATTERN)
            yield SpellBytes()
        case "Metaspace":
            (mark,) = list(_character(component, "replacement"))
            yield Replace(" ", mark)
            if (scheme := _prepend_scheme(component)) != "never":
                yield Prepend(mark, unless_present=True, only_first=scheme == "first")
            if component.get("split") is not False:
                yield Split(unicode.escaped(mark), Behavior.MERGED_WITH_NEXT)
        case "Digits":
            behavior = Behavior.ISOLATED if component["individual_digits"] else Behavior.CONTIGUOUS
            yield Split(unicode.digit_pattern(), behavior)
        case "Punctuation":
            behavior = _BEHAVIORS[component.get("behavior", "Isolated")]
            yield Split(unicode.punctuation_pattern(), behavior)
        case "WhitespaceSplit":
            yield Split(unicode.WHITE_SPACE, Behavior.REMOVED)
        case "Whitespace":
            word = unicode.WORD_CHARACTER
            yield Split(rf"{word}+|[^\s{word}]+", Behavior.REMOVED, invert=True)
        case other:
            known = "ByteLevel, Digits, Metaspace, Punctuation, Split, Whitespace, WhitespaceSplit"
            refuse(f"the pre-tokenizer {other}", f"these are: {known}")


def _decoding(decoder: Json | None) -> Decoding:
    """Takes the decoders that come in the usual order, and refuses the first that does not."""
    if decoder is None:
        return Decoding(spaced=True, opening=Opening.ONE_SPACE)
    parts = _flatten(decoder, "decoders")

    def take(kind: str, **settings: Any) -> Json | None:
        wanted = {"type": kind, **settings}
        fits = parts and all(parts[0].get(name) == value for name, value in wanted.items())
        return parts.pop(0) if fits else None

    decoding = Decoding(byte_level=bool(take("ByteLevel")))
    if not decoding.byte_level:
        literal = parts and "String" in parts[0].get("pattern", ())
        if part := take("Metaspace"):
            drops = _prepend_scheme(part) != "never"
            opening = Opening.FIRST_TOKENS_SPACES if drops else Opening.NOTHING
            decoding = Decoding(space_mark=_character(part, "replacement"), opening=opening)
        elif literal and (part := take("Replace", content=" ")):
            decoding = Decoding(space_mark=_character({**part, **part["pattern"]}, "String"))
        decoding = replace(decoding, byte_tokens=bool(take("ByteFallback")))
    fused = take("Fuse") or decoding.byte_level
    if fused and not decoding.opening and take("Strip", content=" ", start=1, stop=0):
        decoding = replace(decoding, opening=Opening.ONE_SPACE)
    if parts:
        refuse(
            f"the decoder {dict(parts[0])}",
            "ByteLevel is, and so are Metaspace or Replace for spaces, ByteFallback, Fuse, and "
            "Strip of one leading space, in that order",
        )
    return decoding
