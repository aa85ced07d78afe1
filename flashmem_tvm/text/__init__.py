"""Turns what a language model knows of text into the tables that the text library reads."""

import dataclasses
import struct
from collections.abc import Sequence

from flashmem_tvm.errors import Error
from flashmem_tvm.package.language import DECODER_VERSION
from flashmem_tvm.text.layout import DecoderLayout, Span
from flashmem_tvm.text.opening import Guidance
from flashmem_tvm.text.source import SamplingDefaults, TextSource
from flashmem_tvm.text.template import compile_template
from flashmem_tvm.text.tokenizer.table import encode_table

# For each setting: its value where the model gives none, and its range.
_SAMPLING = {
    "temperature": (0.7, 0, 1e6),
    "top_k": (0, 0, 1 << 62),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 1e-6, 1e6),
}


def attachments(
    source: TextSource, layout: DecoderLayout, guidance: Guidance | None = None
) -> tuple[dict[str, bytes], int]:
    """The tables by name, and the host memory that they and one conversation take."""
    tables = {"decoder": _decoder_table(source, layout, DECODER_VERSION if guidance else 1)}
    if guidance is not None:
        tables["decoder"] += _encoder_part(guidance, layout)
    if source.tokenizer is not None:
        tables["tokenizer"] = encode_table(source.tokenizer)
        if (template := compile_template(source)) is not None:
            tables["template"] = template
    return tables, _reserved_bytes(tables, layout)


def _decoder_table(source: TextSource, layout: DecoderLayout, version: int) -> bytes:
    spans = [layout.logits, *(span for span in layout.spans if span != layout.logits)]
    words = [version, layout.vocabulary, layout.max_length, layout.chunk, layout.candidates]
    words += [min(layout.rewindable_tokens, layout.max_length), layout.switch_length]
    words += _spans(spans) + _tokens(layout, source.stop_tokens, source.start_tokens)
    return struct.pack(f"<{len(words)}QdQddd", *words, *_sampling(source.sampling))


def _encoder_part(guidance: Guidance, layout: DecoderLayout) -> bytes:
    opening = guidance.opening
    if not all(each and 0 <= min(each) <= max(each) < layout.vocabulary for each in opening):
        raise Error("the decoder's first tokens are not in its vocabulary; check its config.json")
    if len(opening) >= layout.max_length:
        raise Error(f"the decoder opens with {len(opening)} tokens; give a larger --max-length")
    rest = guidance.suppressed, guidance.suppressed_first, guidance.end_tokens
    words = [*_spans(layout.encoded), len(opening), *_tokens(layout, *opening, *rest)]
    return struct.pack(f"<{len(words)}Q", *words)


def _spans(spans: Sequence[Span]) -> list[int]:
    return [len(spans), *(field for span in spans for field in dataclasses.astuple(span))]


def _tokens(layout: DecoderLayout, *lists: Sequence[int]) -> list[int]:
    known = ([token for token in each if 0 <= token < layout.vocabulary] for each in lists)
    return [word for each in known for word in (len(each), *each)]


def _sampling(advice: SamplingDefaults) -> list[float]:
    values = []
    for name, (default, least, most) in _SAMPLING.items():
        value = default if getattr(advice, name) is None else getattr(advice, name)
        if not least <= value <= most:
            raise Error(
                f"the model's own {name} is {value}; correct it to one from {least} to {most:g}"
            )
        values.append(type(default)(value))
    return values


def _reserved_bytes(tables: dict[str, bytes], layout: DecoderLayout) -> int:
    """What runtime/text/room.h charges."""
    length, vocabulary = layout.max_length, layout.vocabulary
    history_bytes = 96 * length + (32 << 10)
    text_bytes = 16 * length + (4 << 10)
    work_bytes = 68 * text_bytes + (256 << 10)
    shared_bytes = sum(map(len, tables.values())) + work_bytes + (64 << 10)
    scratch_bytes = max(8 * vocabulary, 256 << 10)
    own_bytes = history_bytes + 24 * length + scratch_bytes + vocabulary // 8 + (64 << 10)
    return shared_bytes + own_bytes
