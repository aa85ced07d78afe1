"""A check that launches declared kernels on arrays, with no model around them."""

import dataclasses
import io
from collections.abc import Mapping, Sequence

import numpy as np

from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.declared import Declared
from flashmem_tvm.ir.encodings import TEXEL_BYTES
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.kernel import INTEGER_PAGE_WIDTH_TEXELS
from flashmem_tvm.ir.sizes import bound
from flashmem_tvm.lowering.arena import ALIGNMENT_BYTES
from flashmem_tvm.lowering.convention import Place, declared_launch_of
from flashmem_tvm.package import program
from flashmem_tvm.package.file import Writer
from flashmem_tvm.package.program import ArgumentKind
from flashmem_tvm.schedules.declared import write_declared
from flashmem_tvm.tools.doctor.check import Check, attachments

Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Case:
    """An operand that is only `expected` starts as zeros. One of two axes gives its stride.

    The answer "y/start" is the first elements of "y", as int32.
    """

    kernels: Sequence[Declared]
    operands: Arrays
    expected: Arrays
    sizes: Mapping[str, int]


def check_of(case: Case, target: Target) -> Check:
    written = [write_declared(each, target) for each in case.kernels]
    arrays = {
        n: np.zeros(x.shape, "i4" if x.dtype.kind == "i" else "f4")
        for n, x in case.expected.items()
    }
    arrays |= case.operands
    sizes = {f"{name}_stride": len(x[0]) for name, x in arrays.items() if x.ndim == 2}
    writer = Writer(file := io.BytesIO())
    places: dict[str, Place] = {}
    tensors: dict[str, program.Tensor] = {}
    classes: list[program.SlotClass] = []
    pages: list[program.Page] = []
    arena_bytes = 0
    for name, memory in {each.name: each for one in written for each in one.memories}.items():
        x = arrays[name]
        if memory.is_texture:
            size_bytes = round_up(
                x.nbytes, max(program.ALIGNMENT_BYTES, INTEGER_PAGE_WIDTH_TEXELS * TEXEL_BYTES)
            )
            places[name] = Place(ArgumentKind.PAGE, 0, len(pages))
            pages.append(writer.add_page(len(classes), x.tobytes().ljust(size_bytes, b"\0")))
            classes.append(
                program.SlotClass(program.Format.UINT32, INTEGER_PAGE_WIDTH_TEXELS, size_bytes)
            )
        else:
            places[name] = Place(ArgumentKind.ARENA, arena_bytes)
            tensors[name] = program.Tensor(name, x.dtype.name, x.shape, arena_bytes)
            arena_bytes += round_up(x.nbytes, ALIGNMENT_BYTES)
    launches = tuple(
        declared_launch_of(each, number, places, {**sizes, **case.sizes}, bound)
        for number, each in enumerate(written)
    )
    visits = tuple(program.Visit(page, 0, len(launches) - 1) for page in range(len(pages)))
    outputs = tuple(
        program.Tensor(
            name, arrays[name].dtype.name, x.shape, places[name.split("/")[0]].offset_bytes
        )
        for name, x in case.expected.items()
    )
    inputs = tuple(tensors.values())
    given = attachments({name: arrays[name] for name in tensors}, case.expected)
    writer.finish(
        program.Program(
            target.name,
            0,
            writer.chunk_bytes,
            0,
            prelude(target),
            tuple(each.code for each in written),
            tuple(classes),
            tuple(pages),
            (),
            (program.Entry("main", arena_bytes, inputs, outputs, (), (), visits, launches),),
            program.Plan(0, tuple(range(len(pages)))),
            attachments=tuple(writer.add_attachment(*each) for each in given.items()),
        )
    )
    needs = "int8" if target.capabilities.integer_dot_products else "-"
    name = written[-1].recipe.name + f"-{needs}" * (needs != "-")
    return Check(name, tuple(each.code.name for each in written), file.getvalue(), needs)
