"""Writes a tokenizer as the table of docs/text-format.md."""

import collections
import re
import struct
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from flashmem_tvm.errors import Error
from flashmem_tvm.text.tokenizer import unicode
from flashmem_tvm.text.tokenizer.automaton import build_automaton, classify
from flashmem_tvm.text.tokenizer.description import (
    MOST_TOKENS,
    AddedToken,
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
from flashmem_tvm.text.tokenizer.merges import Merges, useful_merges

MAGIC = b"FMTK"
VERSION = 2
NONE = 0xFFFFFFFF
MOST_TOKEN_BYTES = 4096
# Those that lengthen a text are limited, so that the memory for encoding is.
_MOST_STEPS = {Split: 16, Replace: 16, Prepend: 2, Compose: 1, SpellBytes: 1, MapCharacters: 1}
_SPECIAL, _BYTE, _ABSENT = 1 << 31, 1 << 30, 1 << 29
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
)
_SPELLED_BYTES = re.compile(f"[{re.escape(''.join(map(chr, _BYTE_OF_CHARACTER)))}]*")


def encode_table(tokenizer: Tokenizer) -> bytes:
    _check_limits(tokenizer)
    added = [token for token in tokenizer.added if token.content]
    size = max([len(tokenizer.tokens), *(token.id + 1 for token in added)])
    special = {token.id for token in added if token.special}
    ids = {token: number for number, token in enumerate(tokenizer.tokens) if token}
    vocabulary = _vocabulary(tokenizer, added, size)
    merges, merged = useful_merges(tokenizer, ids, list(special))
    # A word that merges into its own token needs no entry, even when merges are ignored.
    left_out = special | set(merged.tolist())
    takes_words = tokenizer.ignore_merges or bool(tokenizer.scores)
    words = {
        token: number
        for token, number in ids.items()
        if number not in left_out and (takes_words or len(token) == 1)
    }
    byte_tokens = range(256 if tokenizer.byte_fallback else 0)
    steps = (*tokenizer.normalizer, *tokenizer.pre_tokenizer)
    pieces = _pieces(tokenizer, size)
    return b"".join(
        [
            MAGIC,
            _words(VERSION if pieces else 1, tokenizer.ignore_merges | tokenizer.fuse_unknown << 1),
            _words(NONE if tokenizer.unknown is None else tokenizer.unknown),
            _words(tokenizer.decoding.opening),
            vocabulary,
            _merges(merges, size),
            _trie(words),
            _array([ids.get(f"<0x{byte:02X}>", NONE) for byte in byte_tokens]),
            _added_tokens(added),
            _normal_form(Compose() in steps),
            _words(len(tokenizer.normalizer), len(tokenizer.pre_tokenizer)),
            *map(_step, steps),
            pieces,
        ]
    )


def _pieces(tokenizer: Tokenizer, size: int) -> bytes:
    """What version 2 adds, or nothing if the tokenizer needs none of it."""
    maps = [step for step in tokenizer.normalizer if isinstance(step, MapCharacters)]
    if not maps and not tokenizer.scores:
        return b""
    scores = [*tokenizer.scores, *[0] * (size - len(tokenizer.scores))] if tokenizer.scores else []
    units, texts = (maps[0].units, maps[0].texts) if maps else (b"", b"")
    parts = _array(np.frombuffer(units, "<u4")), _array(np.frombuffer(texts, "u1"), "u1")
    return b"".join((_array(scores, "<f8"), *parts))


def _check_limits(tokenizer: Tokenizer) -> None:
    counts = collections.Counter(map(type, (*tokenizer.normalizer, *tokenizer.pre_tokenizer)))
    amounts = [(f"{kind.__name__} steps", counts[kind], most) for kind, most in _MOST_STEPS.items()]
    ids = max([len(tokenizer.tokens), *(token.id + 1 for token in tokenizer.added)])
    texts = [*filter(None, tokenizer.tokens), *(token.content for token in tokenizer.added)]
    amounts += [
        ("token ids", ids, MOST_TOKENS),
        ("merges", len(tokenizer.merges), 2 * MOST_TOKENS),
        ("characters in a token", max(map(len, texts), default=0), MOST_TOKEN_BYTES // 4 - 1),
        ("characters in all", sum(map(len, texts)), 1 << 26),
    ]
    for what, amount, most in amounts:
        if amount > most:
            raise Error(
                f"the tokenizer has {amount:,} {what}, and a package allows {most:,}; "
                "check that its files are the model's own"
            )


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _array(values: ArrayLike, dtype: str = "<u4") -> bytes:
    array = np.asarray(values, dtype)
    return _words(array.size) + array.tobytes()


def _vocabulary(tokenizer: Tokenizer, added: Sequence[AddedToken], size: int) -> bytes:
    tokens = [*tokenizer.tokens, *[None] * (size - len(tokenizer.tokens))]
    flags = np.zeros(size + 1, np.int64)
    for token in added:
        tokens[token.id] = token.content
        flags[token.id] = _SPECIAL * token.special
    texts = []
    for number, spelling in enumerate(tokens):
        if spelling is None:
            texts.append(b"")
            flags[number] |= _ABSENT
        elif tokenizer.decoding.byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            texts.append(bytes.fromhex(byte[1]))
            flags[number] |= _BYTE
        else:
            texts.append(_decoded(spelling, tokenizer.decoding))
    offsets = np.cumsum([0, *map(len, texts)])
    return _array(offsets | flags) + _array(np.frombuffer(b"".join(texts), "u1"), "u1")


def _decoded(token: str, decoding: Decoding) -> bytes:
    if decoding.byte_level and _SPELLED_BYTES.fullmatch(token):
        return token.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    text = token.encode()
    if decoding.space_mark:
        droppable = decoding.opening == Opening.FIRST_TOKENS_SPACES
        text = text.replace(decoding.space_mark.encode(), b"\xff" if droppable else b" ")
    return b" " + text if decoding.spaced else text


def _merges(merges: Merges, size: int) -> bytes:
    starts = np.searchsorted(merges.pairs, np.arange(size + 1) * MOST_TOKENS)
    _, order = np.unique(merges.ranks, return_inverse=True)
    right, ranks, results = (
        column.astype(np.uint64) for column in (merges.pairs % MOST_TOKENS, order, merges.results)
    )
    return _array(starts) + _array(right << 43 | ranks << 21 | results, "<u8")


def _trie(values: Mapping[str, int]) -> bytes:
    """Nodes a level at a time, so that each one's children end where the next one's start."""
    prefixes = {key[:length] for key in values for length in range(1, len(key) + 1)}
    nodes = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
    children = collections.Counter(node[:-1] for node in nodes)
    return (
        _array([0, *(ord(node[-1]) for node in nodes)])
        + _array([NONE, *(values.get(node, NONE) for node in nodes)])
        + _array(np.cumsum([1, *(children[node] for node in ("", *nodes))]))
    )


def _added_tokens(added: Sequence[AddedToken]) -> bytes:
    raw: dict[str, int] = {}
    normalized: dict[str, int] = {}
    for token in added:
        flags = token.lstrip | token.rstrip << 1 | token.single_word << 2
        (normalized if token.normalized else raw)[token.content] = token.id | flags << 21
    sets = [
        unicode.matching(unicode.WHITE_SPACE) if any(t.lstrip or t.rstrip for t in added) else (),
        unicode.matching(unicode.WORD_CHARACTER) if any(t.single_word for t in added) else (),
    ]
    ranges, membership = classify(sets)
    bits = membership @ np.array([1, 2])
    return _trie(raw) + _trie(normalized) + _array(ranges & ~0xFF | bits[ranges & 0xFF])


def _normal_form(needed: bool) -> bytes:
    form = unicode.normal_form() if needed else unicode.NormalForm({}, {}, {})
    classes = [point << 8 | rank for point, rank in form.combining_classes.items()]
    parts = [
        point << 23 | position << 21 | ord(part)
        for point, whole in form.decompositions.items()
        for position, part in enumerate(whole)
    ]
    pairs = [a << 42 | b << 21 | point for (a, b), point in form.compositions.items()]
    return _array(sorted(classes)) + _array(sorted(parts), "<u8") + _array(sorted(pairs), "<u8")


def _step(step: Step) -> bytes:
    match step:
        case Split(pattern, behavior, invert):
            return _words(0, behavior, invert) + _automaton(pattern, may_be_empty=True)
        case Replace(pattern, content):
            character = ord(content) if content else NONE
            return _words(1, character, 0) + _automaton(pattern, may_be_empty=False)
        case Prepend(mark, unless_present, only_first):
            return _words(2, ord(mark), unless_present | only_first << 1)
    return _words(3 + (Compose, SpellBytes, MapCharacters).index(type(step)), 0, 0)


def _automaton(pattern: str, may_be_empty: bool) -> bytes:
    automaton = build_automaton(pattern, may_be_empty)
    return (
        _words(*automaton.backward.shape)
        + _array(automaton.ranges)
        + _array(automaton.backward, "<u2")
        + _array(automaton.forward, "<u2")
    )
