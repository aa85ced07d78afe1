"""The entries of an encoder and its decoder, which docs/text-format.md describes.

`encode` runs the encoder, and the part of the decoder that makes cross-attention's keys and values.
Those stay in the state. The other entries run the decoder with its caches, a token at a time, since
an export with a cache is traced for one token and need not mask several.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.cache import STORED_TYPES, Cache, Past, Text
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.onnx_format.pasts import MASK, POSITIONS, USE_CACHE
from flashmem_tvm.frontends.pair.files import PairFiles
from flashmem_tvm.frontends.pair.part import Part
from flashmem_tvm.frontends.shapes import InputShapes
from flashmem_tvm.frontends.tensor import Tensor
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.graph import READ_BACK, Graph, ReadBack
from flashmem_tvm.ir.selection import CANDIDATES, JoinSelection, SelectParts
from flashmem_tvm.ir.sizes import Extent, Shape, Size, Variable, bound_shape

_IDS, _HIDDEN, _SOURCE_MASK = "input_ids", "encoder_hidden_states", "encoder_attention_mask"
_PAST, _PRESENT, _CROSS = "past_key_values.", "present.", ".encoder."
# The state begins with these two, and the kept tensors follow in their order.
LOGITS, LENGTHS, FIRST_KEPT = range(3)


@dataclass(frozen=True)
class Kept:
    """An input of the decoder that lies in the state, with its tokens outermost.

    `length` numbers the size along `axis` among those that `encode` leaves. The decoder's own
    cache has none.
    """

    shape: tuple[int, ...]
    axis: int | None
    own_type: str
    stored_type: str
    length: int | None = None

    @property
    def is_own(self) -> bool:
        return self.axis is not None and self.length is None

    @property
    def size_bytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.stored_type).itemsize


@dataclass(frozen=True)
class _State:
    logits: Tensor
    lengths: Tensor
    caches: dict[str, Cache]


class Entries:
    """`given` has the encoder's shapes and the maximum length."""

    def __init__(
        self, files: PairFiles, given: Inputs, shapes_for: Callable[[Part], InputShapes]
    ) -> None:
        assert given.max_length is not None
        self._given, self.max_length = given, given.max_length
        self._encoder, self._first = Part(files.encoder), Part(files.first)
        self._later = self._first if files.later == files.first else Part(files.later)
        self._shapes = shapes_for(self._encoder)
        self.kept: dict[str, Kept] = {}
        self.vocabulary = 0
        self.lengths: list[Size] = []
        fills = {"encode": self._encode, "decode": self._decode}
        fills |= {"feed": self._feed, "select": self._select}
        self.graphs = {name: self._graph(fill) for name, fill in fills.items()}

    def _graph(self, fill: Callable[[Builder], dict[str, Tensor]]) -> Graph:
        b = Builder(self._given.max_extent)
        return b.graph(lambda: fill(b))

    def _state(self, b: Builder) -> _State:
        logits = b.add_state((self.vocabulary,), "float32")
        lengths = b.add_state((max(len(self.lengths), 1),), "int32")
        caches = {
            name: Cache(b, each.shape, each.axis, each.own_type, each.stored_type)
            for name, each in self.kept.items()
        }
        for each in (logits, lengths, *(cache.state for cache in caches.values())):
            b.update_state(each, each)
        return _State(logits, lengths, caches)

    def _encode(self, b: Builder) -> dict[str, Tensor]:
        self._shapes.require_steps(b)
        types = self._encoder.types
        inputs = {
            name: b.add_input(name, shape, types[name]) for name, shape in self._shapes.items()
        }
        hidden = next(iter(self._encoder.run(b, inputs).values()))
        mask = inputs.get(MASK) or b.full(hidden.shape[:2], 1, "int64")
        made = {_HIDDEN: hidden, _SOURCE_MASK: mask}
        nothing = {
            name: Tensor.empty((0,), "float32") for name in self._first.types if _PAST in name
        }
        token = self._token(b, Tensor.from_array([0]), 0, uses_cache=False)
        outputs = self._first.run(b, nothing | made | token)
        self.vocabulary = int(next(iter(outputs.values())).shape[-1])
        made |= {name.replace(_PRESENT, _PAST): x for name, x in outputs.items()}
        for name in self._later.types:
            if name in made and self._later.reads_with_cache(name):
                self.kept[name] = self._kept(name, made[name])
        if not any(each.is_own for each in self.kept.values()):
            raise Error(
                f"{self._later.path} has no cache; export the model with a --task that ends in "
                "-with-past"
            )
        state = self._state(b)
        for name, each in self.kept.items():
            if not each.is_own:
                state.caches[name].rewrite(made[name])
        if self.lengths:
            b.update_state(state.lengths, Tensor.from_sizes(self.lengths, "int32"))
        return {}

    def _kept(self, name: str, first: Tensor) -> Kept:
        own_type, shape = self._later.types[name], list(bound_shape(first.shape))
        is_rounded = self._given.cache is not None and own_type.startswith("float")
        stored = STORED_TYPES[self._given.cache] if self._given.cache and is_rounded else own_type
        if name.startswith(_PAST) and _CROSS not in name:
            declared = enumerate(self._later.shapes[name] or ())
            axis = max(
                (at for at, n in declared if not isinstance(n, int) and shape[at] == 1), default=0
            )
            shape[axis] = self.max_length
            return Kept(tuple(shape), axis, own_type, stored)
        live = {axis: size for axis, size in enumerate(first.shape) if isinstance(size, Size)}
        if not live:
            return Kept(tuple(shape), None, own_type, stored)
        (axis, size), *others = live.items()
        if others:
            raise Error(f"several sizes of {name!r} vary; give the encoder's inputs fixed shapes")
        self.lengths += [size] * (size not in self.lengths)
        return Kept(tuple(shape), axis, own_type, stored, self.lengths.index(size))

    def _token(self, b: Builder, ids: Tensor, start: Extent, uses_cache: bool) -> dict[str, Tensor]:
        mask = b.full((1, start + 1), 1, "int64")
        return {
            _IDS: b.reshape(ids, (1, 1)),
            USE_CACHE: Tensor.from_array([uses_cache]),
            POSITIONS: Tensor.from_sizes([[start]]),
            "cache_position": Tensor.from_sizes([start]),
            MASK: mask,
            f"decoder_{MASK}": mask,
        }

    def _step(self, b: Builder) -> tuple[_State, Tensor]:
        """Adds a token to the caches, and gives its logits."""
        ids, given_start = (b.add_input(name, (1,), "int32") for name in ("ids", "start"))
        state = self._state(b)
        text = Text(_read(b, given_start, "start", self.max_length - 1), 1, self.max_length, 1)
        lengths = [
            _read(b, b.select(state.lengths, 0, at), f"encoded length {at}", sizes.bound(size), 1)
            for at, size in enumerate(self.lengths)
        ]
        # What is not kept is not read.
        values = dict.fromkeys((_HIDDEN, _SOURCE_MASK), Tensor.empty((0,), "float32"))
        values |= self._token(b, ids, text.past, uses_cache=True)
        pasts: dict[str, Past] = {}
        for name, each in self.kept.items():
            cache = state.caches[name]
            length = text.past if each.length is None else lengths[each.length]
            values[name] = cache.view(_with_length(each, length))
            if each.is_own:
                b.note_past(values[name], pasts.setdefault(name, Past(cache, text)))
        outputs = self._later.run(b, values)
        _require_grown(pasts, outputs)
        return state, b.reshape(next(iter(outputs.values())), (self.vocabulary,))

    def _feed(self, b: Builder) -> dict[str, Tensor]:
        self._step(b)
        return {}

    def _decode(self, b: Builder) -> dict[str, Tensor]:
        state, logits = self._step(b)
        b.update_state(state.logits, logits)
        return _candidates(b, logits)

    def _select(self, b: Builder) -> dict[str, Tensor]:
        return _candidates(b, self._state(b).logits)


def _read(b: Builder, x: Tensor, name: str, high: int, low: int = 0) -> Extent:
    b.variables.append(variable := Variable(name, low, high))
    b.emit_control(READ_BACK, ReadBack(variable), [x])
    return sizes.of(variable)


def _with_length(kept: Kept, length: Extent) -> Shape:
    return tuple(length if axis == kept.axis else size for axis, size in enumerate(kept.shape))


def _require_grown(pasts: Mapping[str, Past], outputs: Mapping[str, Tensor]) -> None:
    for name, past in pasts.items():
        present = outputs.get(name.replace(_PAST, _PRESENT))
        grown = None if past.present is None else past.present.var
        if grown is None or present is None or not grown.same_as(present.var):
            raise Error(
                f"the decoder does not give {name!r} back with the new token added; export the "
                "model with `optimum-cli export onnx`, and without optimising it"
            )


def _candidates(b: Builder, logits: Tensor) -> dict[str, Tensor]:
    kernel = SelectParts(logits.size, min(CANDIDATES, logits.size))
    words = sizes.of(Variable("seen_words", 0, ceil_div(logits.size, 32)))
    sampling = b.add_input("sampling", (2,), "float32")
    seen = b.add_input("seen", (words,), "uint32")
    operands, live = {"x": logits, "sampling": sampling, "seen": seen}, {"seen_words": words}
    parts = b.launch(kernel, operands, "parts", (kernel.parts_bytes // 4,), live, dtype="uint32")
    operands, shape = {"parts": parts, "sampling": sampling}, (2 * kernel.count + 1,)
    return {
        "candidates": b.launch(JoinSelection(kernel), operands, "y", shape, live, dtype="int32")
    }
