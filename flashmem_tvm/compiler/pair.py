"""The stages for an encoder and its decoder: their graphs, and the text library's tables."""

import os
from collections.abc import Sequence
from typing import BinaryIO

from flashmem_tvm import text
from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import Extras
from flashmem_tvm.frontends.pair import Entries, find_pair
from flashmem_tvm.frontends.pair.entries import FIRST_KEPT, LENGTHS, LOGITS
from flashmem_tvm.ir.selection import CANDIDATES
from flashmem_tvm.support.atomic import FilePath
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.text.layout import DecoderLayout, Span
from flashmem_tvm.text.opening import read_pair_text

_WORD_BYTES = 4


def compile_pair(
    model: FilePath,
    entries: Entries,
    file: BinaryIO,
    options: Options,
    tuning: FilePath | None,
    progress: Progress | None,
) -> None:
    source, guidance = read_pair_text(find_pair(model).folder)

    def extras(state_offsets: Sequence[int]) -> Extras:
        tables = text.attachments(source, _layout(entries, state_offsets), guidance)
        return Extras(*tables, os.fspath(model))

    compile_graphs(entries.graphs, file, options, tuning, progress, extras)


def _layout(entries: Entries, offsets: Sequence[int]) -> DecoderLayout:
    length, own = entries.max_length, []
    encoded = [Span(0, offsets[LENGTHS], _WORD_BYTES * max(len(entries.lengths), 1), 1)]
    for offset, each in zip(offsets[FIRST_KEPT:], entries.kept.values(), strict=True):
        if each.is_own:
            own.append(Span(0, offset, each.size_bytes // length, length))
        else:
            encoded.append(Span(0, offset, each.size_bytes, 1))
    logits = Span(0, offsets[LOGITS], _WORD_BYTES * entries.vocabulary, 1)
    candidates = min(CANDIDATES, entries.vocabulary)
    return DecoderLayout(
        entries.vocabulary,
        length,
        1,
        candidates,
        logits,
        tuple(own),
        length,
        encoded=tuple(encoded),
    )
