"""A tokenizer in one form, whichever file it came from."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

SPACE_MARK = "\u2581"  # How SentencePiece spells a space.
MOST_TOKENS = 1 << 21


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in the text before the text is split."""

    id: int
    content: str  # As it is found: already normalised, if `normalized`.
    special: bool = False
    normalized: bool = False  # Found in the normalised text, not the raw one.
    lstrip: bool = False  # Takes the white space before it.
    rstrip: bool = False
    single_word: bool = False  # Found only where no word character touches it.


class Behavior(enum.IntEnum):
    """What a split does with the matches of its pattern."""

    ISOLATED = 0
    REMOVED = 1
    MERGED_WITH_PREVIOUS = 2
    MERGED_WITH_NEXT = 3
    CONTIGUOUS = 4


@dataclass(frozen=True)
class Split:
    pattern: str  # In Oniguruma's syntax, as every pattern here.
    behavior: Behavior = Behavior.ISOLATED
    invert: bool = False


@dataclass(frozen=True)
class Replace:
    pattern: str
    content: str  # One character, or none.


@dataclass(frozen=True)
class Prepend:
    character: str
    unless_present: bool = False
    only_first: bool = False  # Only to the piece that starts the whole text.


@dataclass(frozen=True)
class Compose:
    """Unicode's normal form C."""


@dataclass(frozen=True)
class SpellBytes:
    """Puts one printable character for each byte of the text, as byte-level tokens are spelled."""


@dataclass(frozen=True)
class MapCharacters:
    """SentencePiece's normaliser: a double-array trie over UTF-8, and the texts that it gives."""

    units: bytes
    texts: bytes


Step = Split | Replace | Prepend | Compose | SpellBytes | MapCharacters


class Opening(enum.IntEnum):
    """What decoding drops at the start of a text."""

    NOTHING = 0
    ONE_SPACE = 1
    FIRST_TOKENS_SPACES = 2


@dataclass(frozen=True)
class Decoding:
    """How tokens turn back into text."""

    byte_level: bool = False  # Each character of a token stands for a byte.
    byte_tokens: bool = False  # A token such as <0x0A> stands for its byte.
    space_mark: str | None = None
    spaced: bool = False  # A space goes before each token.
    opening: Opening = Opening.NOTHING


@dataclass(frozen=True)
class Tokenizer:
    """Byte-pair encoding or a unigram model, with what comes before it and what undoes it."""

    tokens: Sequence[str | None]  # By id. None where only an added token, or nothing, has the id.
    merges: Sequence[tuple[str, str]]  # Best first.
    ranks: Sequence[int] | None = None  # Of the merges, if some tie. Then the leftmost goes first.
    added: tuple[AddedToken, ...] = ()
    normalizer: tuple[Step, ...] = ()
    pre_tokenizer: tuple[Step, ...] = ()
    decoding: Decoding = Decoding()
    byte_fallback: bool = False  # A character without a token is spelled in byte tokens.
    ignore_merges: bool = False  # A word that is a token is taken whole.
    unknown: int | None = None
    fuse_unknown: bool = False
    scores: Sequence[float] = ()  # By id, for a unigram model, which has no merges.
