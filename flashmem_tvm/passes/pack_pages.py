"""Give each weight a place in a page, in the order of first use."""

import math
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi

from flashmem_tvm.ir.calls import packed_name
from flashmem_tvm.ir.expr import round_up
from flashmem_tvm.ir.graph import FORK
from flashmem_tvm.ir.kernel import LANES, PAGE_WIDTH_TEXELS, TEXTURE_SCOPE
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.package.program import ALIGNMENT_BYTES, Format, SlotClass
from flashmem_tvm.passes.body import Body, Weights

PAGES = "flashmem.pages"
_FORMATS = {
    "float32": Format.FLOAT32,
    "float16": Format.FLOAT16,
    "uint8": Format.UNORM8,
    "uint32": Format.UINT32,
}


@dataclass
class PageLayout:
    """`offsets` has each weight's byte offset, by parameter name, before strips are stacked."""

    slot_class: SlotClass
    size_bytes: int = 0
    offsets: dict[str, int] = field(default_factory=dict)

    def assemble(self, weights: Weights) -> bytes:
        """The page as it is stored and uploaded."""
        texel_bytes = self.slot_class.format.texel_bytes
        is_image = self.slot_class.format is not Format.BUFFER
        band_bytes = LANES * PAGE_WIDTH_TEXELS * texel_bytes if is_image else 1
        data = np.zeros(round_up(self.size_bytes, band_bytes), np.uint8)
        for name, offset in self.offsets.items():
            content = np.ascontiguousarray(weights[name].read()).reshape(-1).view(np.uint8)
            data[offset : offset + len(content)] = content
        if not is_image:
            return data.tobytes()
        strips = data.view(f"V{texel_bytes}").reshape(-1, PAGE_WIDTH_TEXELS, LANES)
        return strips.transpose(0, 2, 1).tobytes()


def size_bytes(weight: Weight) -> int:
    """Its type may be one that only TVM has, such as uint5."""
    return math.prod(weight.shape) * tvm_ffi.dtype(weight.dtype).bits // 8


def PackPages(weights: Weights, page_bytes: int) -> tvm.transform.Pass:
    """Takes a module whose tiles are laid out, and records the pages in the attribute `PAGES`."""

    @tvm.transform.module_pass(opt_level=0, name="flashmem.PackPages")
    def pack_pages(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        pages: list[PageLayout] = []
        open_pages: dict[SlotClass, PageLayout] = {}
        placed: set[str] = set()
        for _, value in body:
            if packed_name(value) == FORK:  # Reading stops there, so no page serves both sides.
                open_pages.clear()
            if (call := body.kernel_call(value)) is None:
                continue
            for operand, buffer in zip(call.inputs, call.kernel.inputs, strict=True):
                if (weight := body.weight(operand)) is None or operand.name in placed:
                    continue
                placed.add(operand.name)
                slot_class = slot_class_for(weight, buffer.scope() == TEXTURE_SCOPE, page_bytes)
                page = open_pages.get(slot_class)
                size = round_up(size_bytes(weight), _alignment_bytes(slot_class.format))
                if page is None or page.size_bytes + size > slot_class.capacity_bytes:
                    page = open_pages[slot_class] = PageLayout(slot_class)
                    pages.append(page)
                page.offsets[operand.name] = page.size_bytes
                page.size_bytes += size
        records = [
            {
                "format": page.slot_class.format.name,
                "capacity_bytes": page.slot_class.capacity_bytes,
                "size_bytes": page.size_bytes,
                "offsets": page.offsets,
            }
            for page in pages
        ]
        module = module.clone()
        module["main"] = module["main"].with_attr(PAGES, records)
        return module

    return pack_pages


def read_pages(module: tvm.IRModule) -> list[PageLayout]:
    return [
        PageLayout(
            _slot_class(Format[str(record["format"])], int(record["capacity_bytes"])),
            int(record["size_bytes"]),
            {str(name): int(offset) for name, offset in record["offsets"].items()},
        )
        for record in module["main"].attrs[PAGES]
    ]


def _slot_class(kind: Format, capacity_bytes: int) -> SlotClass:
    return SlotClass(kind, 0 if kind is Format.BUFFER else PAGE_WIDTH_TEXELS, capacity_bytes)


def slot_class_for(weight: Weight, is_texture: bool, page_bytes: int) -> SlotClass:
    if is_texture:
        return _slot_class(_FORMATS[weight.dtype], page_bytes)
    # A page of biases stays for many launches, so it must not take a slot of full size.
    sizes = [round_up(page_bytes // part, ALIGNMENT_BYTES) for part in (16, 4, 1)]
    needed = size_bytes(weight)
    capacity = next((size for size in sizes if size >= needed), round_up(needed, page_bytes))
    return _slot_class(Format.BUFFER, capacity)


def _alignment_bytes(kind: Format) -> int:
    """Whole cache lines: 128 bytes of a buffer, or eight strips of a texture."""
    return 128 if kind is Format.BUFFER else 8 * LANES * kind.texel_bytes
