"""The stages for a language model: its entries, their pages, and the text library's tables."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from flashmem_tvm import text
from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.compiler.options import Options, token_count
from flashmem_tvm.compiler.sets import SetWriter, chunk_bytes_for
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language import LanguageModel
from flashmem_tvm.frontends.language.description import Decoder
from flashmem_tvm.frontends.language.entries import Entries, list_entries
from flashmem_tvm.frontends.language.net import Choices
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.ir.encodings import Matrix
from flashmem_tvm.ir.listing import Room
from flashmem_tvm.lowering.convention import Place
from flashmem_tvm.lowering.default_plan import default_plan
from flashmem_tvm.lowering.listing import Shared, place_listing, place_state
from flashmem_tvm.lowering.row_pages import RowPage, RowPages, pages_for
from flashmem_tvm.package import program
from flashmem_tvm.package.file import Writer, row_checksums
from flashmem_tvm.package.provenance import Provenance
from flashmem_tvm.schedules.declared import write_declared
from flashmem_tvm.schedules.vector_product import can_prepare
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.parallel import in_parallel
from flashmem_tvm.support.progress import Progress, track
from flashmem_tvm.text.layout import DecoderLayout, Span

DEFAULT_MAX_LENGTH, DEFAULT_CHUNK = 4096, 512
_TABLE_BLOCK_BYTES = 4 << 20


def compile_language_model(
    model: LanguageModel,
    file: BinaryIO,
    options: Options,
    max_length: int | None,
    progress: Progress | None = None,
) -> None:
    choices = _choices(model.description, options, max_length)
    entries = list_entries(model.description, options.precision, choices)
    state, state_parts = place_state([part.room for part in entries.state])
    # First, since a tokenizer that cannot be compiled should not wait for the weights.
    attachments, reserved_bytes = text.attachments(
        model.text, _layout(model.description, choices, entries, state)
    )
    pages = pages_for(entries.listings, options.storage, options.page_bytes)
    tables = [lookup.matrix for lookup in entries.listings[0].lookups]
    kernels: dict[program.Kernel, int] = {}
    shared = Shared(
        pages,
        state,
        tables,
        lambda kernel, together: write_declared(kernel, options.target, together),
        lambda code: kernels.setdefault(code, len(kernels)),
    )
    listings = track(entries.listings, "Generating kernels", progress)
    placed = tuple(place_listing(listing, shared) for listing in listings)

    writer = Writer(file, chunk_bytes_for(pages.sets))
    classes, stored_pages, stored_tables = _store(writer, pages, tables, progress)
    sets = SetWriter(writer)
    sets.add_all(pages.sets, progress)
    weight_bytes = sum(page.weight_bytes for page in pages.pages)
    weight_bytes += sum(each.rows * each.row_bytes for each in tables if each not in pages.tiles)
    # Weights that keep their values lose nothing, however narrow they are.
    settled = dataclasses.replace(options, cache=choices.cache)
    provenance = Provenance(settled.narrowest_bits, rounding=settled.rounding(), source=model.name)
    rest = program.Program(
        options.target.name,
        weight_bytes,
        writer.chunk_bytes,
        sum(state_parts),
        prelude(options.target),
        tuple(kernels),
        classes,
        stored_pages,
        stored_tables,
        placed,
        default_plan(stored_pages, classes),
        provenance.to_json(),
        half_arithmetic=options.target.capabilities.half_arithmetic,
        state_parts=state_parts if len(state_parts) > 1 else (),
        reserved_bytes=reserved_bytes,
        launch_flops=options.target.launch_flops,
        attachments=tuple(writer.add_attachment(*each) for each in attachments.items()),
    )
    writer.finish(sets.added_to(rest, options.storage))


def _choices(decoder: Decoder, options: Options, max_length: int | None) -> Choices:
    context = decoder.context_length
    length = min(DEFAULT_MAX_LENGTH, context)
    if max_length is not None:
        length = token_count(max_length, "max_length", least=2)
    if length > context:
        problem = f"the model was made for texts of {context} tokens and max_length is {length}"
        if decoder.ends_at_context:
            raise Error(f"{problem}, where its positions would be scaled anew; choose {context}")
        notify(f"{problem}; its answers get worse beyond that")
    return Choices(
        length,
        min(options.chunk or DEFAULT_CHUNK, length),
        options.cache or (CacheType.FP32 if decoder.is_float32 else CacheType.FP16),
        options.storage,
        functools.partial(can_prepare, target=options.target),
        options.target.capabilities.integer_dot_products,
    )


def _layout(
    decoder: Decoder, choices: Choices, entries: Entries, state: Mapping[Room, Place]
) -> DecoderLayout:
    logits, *spans = (
        Span(state[part.room].visit, state[part.room].offset_bytes, part.token_bytes, part.tokens)
        for part in entries.state
    )
    return DecoderLayout(
        decoder.vocabulary,
        choices.max_length,
        choices.chunk,
        entries.candidates,
        logits,
        tuple(spans),
        entries.rewindable_tokens,
        entries.switch_length,
    )


def _store(
    writer: Writer, pages: RowPages, tables: Sequence[Matrix], progress: Progress | None
) -> tuple[tuple[program.SlotClass, ...], tuple[program.Page, ...], tuple[program.Table, ...]]:
    classes: dict[program.SlotClass, int] = {}
    stored, checksums = [], dict.fromkeys(tables, b"")
    contents = in_parallel(RowPage.assemble, pages.pages)
    for page in track(pages.pages, "Packing weights", progress):
        data, tile = next(contents), page.tiles[0]
        slot_class = classes.setdefault(pages.slot_class(page), len(classes))
        stored.append(writer.add_page(slot_class, data.tobytes(), page.names()))
        if isinstance(tile.weight, Matrix) and tile.weight in checksums:
            rows = data[: tile.size_bytes].reshape(tile.rows, -1)
            checksums[tile.weight] += row_checksums(rows, tile.first)

    def table(matrix: Matrix) -> program.Table:
        if (tiles := pages.tiles.get(matrix)) is None:
            return writer.add_table(_blocks(matrix))
        numbers = (tile.page for tile in tiles)
        return writer.add_paged_table(checksums[matrix], matrix.row_bytes, numbers, tiles[0].rows)

    stored_tables = tuple(map(table, track(tables, "Packing tables", progress)))
    return tuple(classes), tuple(stored), stored_tables


def _blocks(matrix: Matrix) -> Iterator[np.ndarray]:
    count = matrix.rows * matrix.row_bytes // _TABLE_BLOCK_BYTES + 1
    return in_parallel(matrix.read, np.array_split(np.arange(matrix.rows), count))
