"""Launches one declared kernel on Vulkan, as a package whose arena holds all its buffers."""

import functools
import tempfile

import numpy as np

import flashmem_tvm as flashmem
from flashmem_tvm.ir.kernel import INTEGER_PAGE_WIDTH_TEXELS
from flashmem_tvm.package import program as p
from flashmem_tvm.package.file import Writer

_ROW_BYTES = 16 * INTEGER_PAGE_WIDTH_TEXELS
engine = functools.cache(lambda: flashmem.Engine(api="vulkan", readers=1))


def run(written, contents, lead_bytes, sizes, groups):
    """`contents` has each operand's bytes, after a lead. Those that are written are changed."""
    tensors, pages, classes, bindings, offsets, end = [], [], [], [], [], 0
    with tempfile.NamedTemporaryFile() as file:
        writer = Writer(file)
        for memory, data in zip(written.memories, contents, strict=True):
            if memory.is_texture:
                data = np.pad(data, (0, -data.size % _ROW_BYTES), constant_values=0xFF)
                bindings.append(p.Argument(p.ArgumentKind.PAGE, len(pages)))
                offsets.append(lead_bytes // memory.unit_bytes)
                classes.append(p.SlotClass(p.Format.UINT32, INTEGER_PAGE_WIDTH_TEXELS, data.size))
                pages.append(writer.add_page(len(pages), data.tobytes()))
                continue
            bindings.append(p.Argument(p.ArgumentKind.ARENA))
            offsets.append((end + lead_bytes) // memory.unit_bytes)
            tensors.append(p.Tensor(memory.name, "uint8", data.shape, end))
            end += data.size + -data.size % 16
        # A term can be negative.
        terms, numbers = [p.Term(p.Operation.CONSTANT, 0)], []
        for value in (*offsets, *sizes):
            terms.append(p.Term(p.Operation.CONSTANT, abs(value)))
            terms += [p.Term(p.Operation.SUBTRACT, 0, len(terms) - 1)] * (value < 0)
            numbers.append(p.Argument(p.ArgumentKind.TERM, len(terms) - 1))
        launch = p.Launch(0, max(groups, 1), 0, (*bindings, *numbers))
        visits = tuple(p.Visit(page, 0, 0) for page in range(len(pages)))
        entry = p.Entry(
            "main", end, *[tuple(tensors)] * 2, (), (), visits, (launch,), (), tuple(terms)
        )
        paging = tuple(classes), tuple(pages), (), (entry,), p.Plan(0, tuple(range(len(pages))))
        writer.finish(p.Program("test", 0, writer.chunk_bytes, 0, "", (written.code,), *paging))
        file.flush()
        named = {m.name: data for m, data in zip(written.memories, contents, strict=True)}
        with engine().load(file.name) as model:
            for name, data in model.run({each.name: named[each.name] for each in tensors}).items():
                named[name][...] = data
