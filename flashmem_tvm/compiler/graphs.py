"""The stages for graphs, which become the entries of one package."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.packaging import Compiled, Extras, PackageBuilder
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.tuning.records import Records


def compile_graphs(
    graphs: Mapping[str, Graph],
    file: BinaryIO,
    options: Options,
    tuning: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    extras: Callable[[Sequence[int]], Extras] | None = None,
) -> Compiled:
    """`extras` is given the offset of each of the graphs' states."""
    options = dataclasses.replace(options, for_any_shape=len(graphs) > 1)
    records = None if tuning is None else Records.find(Path(tuning))
    if records is not None and options.page_bytes is None:
        page_bytes = records.page_bytes(next(iter(graphs.values())), options)
        options = dataclasses.replace(options, page_bytes=page_bytes)
    if records is not None:
        options = dataclasses.replace(options, winograd=records.winograd(options))
    settings = None if records is None else records.setting
    builder, entries = PackageBuilder(file, progress), []
    for name, graph in graphs.items():
        try:
            entries.append(lower(graph, options, progress))
        except Error as error:
            if not graph.is_optional:
                raise
            notify(f"the entry {name!r} is left out, as {error}")
            continue
        builder.add_entry(name, entries[-1], settings)
    builder.finish(None if extras is None else extras(builder.state_offsets))
    return Compiled(entries, settings)
