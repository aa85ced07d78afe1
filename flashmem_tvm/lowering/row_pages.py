"""Pages for stacks and the weights of listings: matrices cut into tiles of rows, and vectors."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from flashmem_tvm.ir.encodings import TEXEL_BYTES, Matrix, Stack
from flashmem_tvm.ir.expr import ceil_div, round_up
from flashmem_tvm.ir.kernel import INTEGER_PAGE_WIDTH_TEXELS, LANES
from flashmem_tvm.ir.listing import Listing, Vector
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.package.program import Format, SlotClass

_IMAGE_ROW_BYTES = INTEGER_PAGE_WIDTH_TEXELS * TEXEL_BYTES
# A launch costs more than reading a few MiB, so a page holds a layer's largest matrix if it can.
_LEAST_PAGE_BYTES, _MOST_PAGE_BYTES = 8 << 20, 20 << 20
# A page of vectors stays for many launches, and must not hold a large slot.
_VECTOR_PAGE_BYTES = 256 << 10
# A tile of whole work groups leaves none half idle.
_GROUP_ROWS = 128
_VOCABULARY_TILES = 16

Weight = Matrix | Stack | Vector


@dataclass(frozen=True)
class Tile:
    """`rows` rows of a matrix from `first` on, or a whole vector. A stack's `page` is a set."""

    weight: Weight
    page: int
    offset_bytes: int
    size_bytes: int
    first: int = 0
    rows: int = 0

    def of(self, member: int) -> Matrix | Vector:
        return self.weight.members[member] if isinstance(self.weight, Stack) else self.weight

    def read(self, member: int) -> np.ndarray:
        if isinstance(weight := self.of(member), Vector):
            return weight.values.view(np.uint8)
        return weight.read(np.arange(self.first, self.first + self.rows)).ravel()


@dataclass
class RowPage:
    """One page, or if it holds stacks, a set with a page for each member."""

    holds_vectors: bool
    members: int = 1
    tiles: list[Tile] = field(default_factory=list)

    @property
    def used_bytes(self) -> int:
        return round_up(self.tiles[-1].offset_bytes + self.tiles[-1].size_bytes, TEXEL_BYTES)

    @property
    def size_bytes(self) -> int:
        return round_up(self.used_bytes, TEXEL_BYTES if self.holds_vectors else _IMAGE_ROW_BYTES)

    @property
    def weight_bytes(self) -> int:
        return self.members * sum(tile.size_bytes for tile in self.tiles)

    def names(self, member: int = 0) -> list[str]:
        return [each.name for tile in self.tiles if isinstance(each := tile.of(member), Matrix)]

    def assemble(self, member: int = 0) -> np.ndarray:
        data = np.zeros(self.size_bytes, np.uint8)
        for tile in self.tiles:
            data[tile.offset_bytes :][: tile.size_bytes] = tile.read(member)
        return data


class RowPages:
    """Pages and sets fill in order of first use."""

    def __init__(self, storage: Storage, page_bytes: int, set_bytes: int | None) -> None:
        """`set_bytes` is the most for a member's page."""
        self.storage, self._page_bytes = storage, page_bytes
        self._set_bytes = set_bytes or _MOST_PAGE_BYTES
        self.pages: list[RowPage] = []
        self.sets: list[RowPage] = []
        self.tiles: dict[Weight, list[Tile]] = {}
        self._open: dict[Hashable, int] = {}  # filling: by `holds_vectors`, or a stack's owner

    def add(self, weight: Weight, is_looked_up: bool = False) -> list[Tile]:
        """Each tile of a matrix that is looked up starts a page."""
        if weight in self.tiles:
            return self.tiles[weight]
        tiles = self.tiles[weight] = []
        if isinstance(weight, Vector):
            tiles.append(self._place(weight, weight.values.nbytes))
            return tiles
        step = _tile_rows(weight, self._capacity(weight))
        for first in range(0, weight.rows, step):
            if is_looked_up:
                self._open.pop(False, None)
            rows = min(step, weight.rows - first)
            tiles.append(self._place(weight, rows * weight.row_bytes, first, rows))
        return tiles

    def slot_class(self, page: RowPage) -> SlotClass:
        alike = (each for each in self.pages if each.holds_vectors == page.holds_vectors)
        storage = Storage.BUFFER if page.holds_vectors else self.storage
        return slot_class(storage, max(each.size_bytes for each in alike))

    def _capacity(self, weight: Weight) -> int:
        if isinstance(weight, Vector):
            return min(self._page_bytes, _VECTOR_PAGE_BYTES)
        return self._set_bytes if isinstance(weight, Stack) else self._page_bytes

    def _place(self, weight: Weight, size_bytes: int, first: int = 0, rows: int = 0) -> Tile:
        key: Hashable = isinstance(weight, Vector)
        pages, members = self.pages, 1
        if isinstance(weight, Stack):
            key, pages, members = weight.owner, self.sets, len(weight.members)
        number = self._open.get(key)
        if number is None or pages[number].used_bytes + size_bytes > self._capacity(weight):
            number = self._open[key] = len(pages)
            pages.append(RowPage(isinstance(weight, Vector), members))
        page = pages[number]
        offset_bytes = page.used_bytes if page.tiles else 0
        page.tiles.append(Tile(weight, number, offset_bytes, size_bytes, first, rows))
        return page.tiles[-1]


def pages_for(listings: Sequence[Listing], storage: Storage, page_bytes: int | None) -> RowPages:
    operands = (x for each in listings for call in each.calls for x in call.operands.values())
    weights = list(dict.fromkeys(x for x in operands if isinstance(x, Weight)))
    looked_up = {lookup.matrix for each in listings for lookup in each.lookups}
    pages = RowPages(storage, page_bytes or _default_page_bytes(weights), page_bytes)
    for weight in weights:
        pages.add(weight, weight in looked_up)
    return pages


def slot_class(storage: Storage, capacity_bytes: int) -> SlotClass:
    if storage is Storage.BUFFER:
        return SlotClass(Format.BUFFER, 0, capacity_bytes)
    return SlotClass(Format.UINT32, INTEGER_PAGE_WIDTH_TEXELS, capacity_bytes)


def _tile_rows(matrix: Matrix | Stack, page_bytes: int) -> int:
    fitting = page_bytes // matrix.row_bytes
    if matrix.rows <= fitting:
        return matrix.rows
    unit = _GROUP_ROWS if fitting >= 4 * _GROUP_ROWS else LANES
    tiles = ceil_div(matrix.rows, max(fitting // unit, 1) * unit)
    return round_up(ceil_div(matrix.rows, tiles), unit)


def _default_page_bytes(weights: Iterable[Weight]) -> int:
    """The last matrix is the vocabulary, which is cut to suit the others."""
    *sizes, last = (each.rows * each.row_bytes for each in weights if isinstance(each, Matrix))
    return min(max(_LEAST_PAGE_BYTES, *sizes, last // _VOCABULARY_TILES), _MOST_PAGE_BYTES)
