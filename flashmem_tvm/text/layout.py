"""What the text library must know of a compiled decoder; see docs/text-format.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A part of the state, of which the first `min(length, tokens) * token_bytes` are live.

    A recurrent state and the logits have `tokens = 1`.
    """

    buffer: int
    offset_bytes: int
    token_bytes: int
    tokens: int


@dataclass(frozen=True)
class DecoderLayout:
    vocabulary: int
    max_length: int
    chunk: int  # the most tokens that one run takes
    candidates: int  # how many of the best tokens `decode` and `select` give
    logits: Span
    spans: tuple[Span, ...]  # all else that a saved conversation needs
    # Lowering `start` cuts the state back only while no more than this many tokens have been fed.
    rewindable_tokens: int
    # If not 0, every position is rotated differently once the text is longer than this.
    switch_length: int = 0
    encoded: tuple[Span, ...] = ()  # what an encoder leaves
