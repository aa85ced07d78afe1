"""Turns a decoder's past and present tensors into state that stays on the device.

The state also holds the count of tokens so far, which a run reads back before all else. So `past`
has its true length, and whatever the model computes from that is right. Where `present` is `past`
with the new tokens after it, they are added in place. Any other `present` is copied over the cache.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import control
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.cache import STORED_TYPES, Cache, Past, Text
from flashmem_tvm.frontends.onnx_format.pasts import (
    MASK,
    POSITIONS,
    USE_CACHE,
    attended_pasts,
    presents_of,
)
from flashmem_tvm.frontends.shapes import Declared, Given, InputShapes
from flashmem_tvm.frontends.tensor import Tensor, compute_type
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.ir.graph import READ_BACK, ReadBack
from flashmem_tvm.ir.sizes import Extent, Shape, Size, Variable, bound
from flashmem_tvm.support.wording import listed

# How the message of a run that would pass the maximum length begins.
FULL = "the text is over"
_SAMPLES = 33

# Takes the inputs that the decoder supplies, and returns all the model's outputs.
Walk = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class WindowsFound(Exception):
    """Some caches keep only their last tokens. The decoder now knows, so import the model again."""


class Decoder:
    """`cache` is the precision that the user asks for, if any."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        inputs: Mapping[str, Declared],
        types: Mapping[str, str],
        max_length: int,
        cache: CacheType | None = None,
    ) -> None:
        if not isinstance(max_length, int | np.integer) or max_length < 2:
            raise Error(f"the maximum length cannot be {max_length!r}; give 2 tokens or more")
        self._inputs, self._types, self._max_length = inputs, types, int(max_length)
        self.presents = presents_of(inputs, [entry.name for entry in graph.output])
        if any(".encoder." in name for name in inputs if name.startswith("past")):
            raise Error(
                "this decoder has a cache of its encoder's; compile the folder that holds both"
            )
        if not self.presents:
            raise Error(
                "a maximum length needs inputs named past..., each with an output named present... "
                f"to match, and the model takes {listed(inputs)}; export it with its cache"
            )
        self._stored_type = None if cache is None else STORED_TYPES[cache]
        self._attended = attended_pasts(graph, inputs)
        self._windows: dict[str, int] = {}
        self.caches: dict[str, Cache] = {}
        supplied = {*self.presents, MASK, POSITIONS, USE_CACHE}
        self._open = {name: sizes for name, sizes in inputs.items() if name not in supplied}

    def open_shapes(self, given: Given) -> InputShapes:
        """The inputs that the caller still gives. The first is the tokens, or their embeddings."""
        shapes = InputShapes(self._open, given)
        name, shape = next(iter(shapes.items()), ("", ()))
        if (
            len(shape) < 2
            or isinstance(shape[0], Size)
            or not 0 < bound(shape[1]) <= self._max_length
        ):
            raise Error(
                f"the decoder's first input {name!r} has shape {list(shape)}; it must be a "
                f"fixed batch of no more tokens than the maximum length, {self._max_length}"
            )
        return shapes

    def run(
        self, b: Builder, shapes: Mapping[str, Shape], walk: Walk, siblings: Sequence[Given]
    ) -> dict[str, Tensor]:
        """The outputs that the caller still gets. `siblings` are the other entries' shapes."""
        tokens, (batch, count, *_) = next(iter(shapes.items()))
        counted = b.add_state((1,), "int32")
        counts = [count, *(self.open_shapes(each)[tokens][1] for each in siblings)]
        text = self._begin(b, counted, count, max(map(bound, counts)))
        symbol = (self._inputs[tokens] or [None])[0]
        self.caches = {name: self._cache(b, name, int(batch), symbol) for name in self.presents}
        # Only single tokens are sure to get the same from a merged model's two branches.
        is_merged = USE_CACHE in self._inputs and bound(count) > 1
        if is_merged and isinstance(text.past, Size):
            outputs = self._either_step(b, text, int(batch), walk)
        else:
            outputs = self._step(b, text, int(batch), walk, uses_cache=not is_merged)
        for name, present in self.presents.items():
            if present in outputs:
                self.caches[name].rewrite(outputs.pop(present))
        b.update_state(counted, Tensor.from_sizes([text.total], "int32"))
        return outputs

    def _begin(self, b: Builder, counted: Tensor, count: Extent, most_tokens: int) -> Text:
        length = self._max_length
        full = f"{FULL} {length} tokens long; call reset_state(), or raise max_length"
        past = Variable("tokens so far", 0, length - sizes.bounds(count)[0])
        b.variables.append(past)
        b.emit_control(READ_BACK, ReadBack(past, full), [counted])
        text = Text(sizes.of(past) if past.high else 0, count, length, most_tokens)
        b.require(sizes.less(text.total, length + 1), full, full)
        return text

    def _either_step(self, b: Builder, text: Text, batch: int, walk: Walk) -> dict[str, Tensor]:
        """A text's first run takes the branch that was exported without a cache."""
        names: list[str] = []

        def later() -> list[Tensor]:
            outputs = self._step(b, text, batch, walk, uses_cache=True)
            names.extend(outputs)
            return list(outputs.values())

        def first() -> list[Tensor]:
            start = Text(0, text.count, text.max_length, text.most_tokens)
            outputs = self._step(b, start, batch, walk, uses_cache=False, rewritten=names)
            return [outputs[name] for name in names]

        results = control.branch(b, text.past, later, first)
        return dict(zip(names, results, strict=True))

    def _step(
        self,
        b: Builder,
        text: Text,
        batch: int,
        walk: Walk,
        uses_cache: bool,
        rewritten: Sequence[str] | None = None,
    ) -> dict[str, Tensor]:
        """The outputs, less the presents that are in their caches already.

        `rewritten` names those to return, where the other branch has settled that.
        """
        values = self._supplied(b, text, batch) | {USE_CACHE: Tensor.from_array([uses_cache])}
        pasts = {name: Past(cache, text) for name, cache in self.caches.items()}
        for name, past in pasts.items():
            cache, shape = past.cache, past.shape(text.past)
            values[name] = Tensor(shape, "float32") if cache.is_for_attention else cache.view(shape)
            b.note_past(values[name], past)
        outputs = walk(values)
        self._find_windows(pasts, outputs)
        for name, past in pasts.items():
            output = self.presents[name]
            is_stored = past.present is not None and _is_same(outputs[output], past.present)
            if is_stored and output not in (rewritten or ()):
                del outputs[output]
                continue
            outputs[output] = self._fitted(b, name, past, outputs[output], values[name])
            if rewritten is not None and output not in rewritten:
                past.cache.append(outputs.pop(output), 0)
        return outputs

    def _supplied(self, b: Builder, text: Text, batch: int) -> dict[str, Tensor]:
        values = {}
        if MASK in self._inputs:
            if len(self._inputs[MASK] or (None, None)) != 2:
                raise Error(
                    f"input {MASK!r} must have two axes, the batch and the tokens; export the "
                    "model so, or compile it without a maximum length"
                )
            values[MASK] = b.full((batch, text.total), 1, compute_type(self._types[MASK]))
        if POSITIONS in self._inputs:
            places = b.add(b.arange(text.count, "int32"), text.past)
            declared = self._inputs[POSITIONS] or (None, None)
            # Models that also see images have a row of positions for each direction.
            front = [n if isinstance(n, int) else 1 for n in declared[:-2]]
            shape = (*front, batch, text.count)[-len(declared) :]
            values[POSITIONS] = b.broadcast(
                b.cast(places, compute_type(self._types[POSITIONS])), shape
            )
        return values

    def _find_windows(self, pasts: Mapping[str, Past], outputs: Mapping[str, Tensor]) -> None:
        """A present that stops growing is a sliding window, and so is the past that it becomes."""
        known = len(self._windows)
        for name, past in pasts.items():
            axis, present = past.cache.axis, outputs[self.presents[name]]
            if axis is not None and present.rank > axis and name not in self._windows:
                length = present.shape[axis]
                window = sizes.minimum(past.text.total, most := bound(length))
                stops = 0 < most < self._max_length and _agree(length, window, past.text)
                if stops and not _agree(length, past.text.total, past.text):
                    self._windows[name] = most
        if len(self._windows) > known:
            raise WindowsFound

    def _fitted(self, b: Builder, name: str, past: Past, present: Tensor, given: Tensor) -> Tensor:
        wanted = past.shape(past.text.total)
        pairs = zip(present.shape, wanted, strict=False)
        fits = present.rank == len(wanted) and all(_agree(*pair, past.text) for pair in pairs)
        if not fits or _is_same(present, given):
            raise Error(
                f"output {self.presents[name]!r} has shape {list(present.shape)} and is not "
                f"{name!r} with the new tokens added, its last tokens, or a recurrent state; "
                "export the model with open lengths"
            )
        return b.fit(present, dict(enumerate(wanted)))

    def _cache(self, b: Builder, name: str, batch: int, batch_symbol: object) -> Cache:
        """The length is the last size that the model leaves open; one before it is the batch."""
        declared, own_type = list(self._inputs[name] or ()), self._types[name]
        if name in self._attended and len(declared) == 4 and not isinstance(declared[3], int):
            declared[3] = 0
        unknown = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        if len(unknown) > 2 or self._inputs[name] is None:
            raise Error(
                f"input {name!r} must leave its length open, and no other size but the batch; "
                "export the model so"
            )
        shape = [size if isinstance(size, int) else batch for size in declared]
        stored = "float16" if own_type == "float16" else compute_type(own_type)
        if not unknown or (len(unknown) == 1 and declared[unknown[0]] == (batch_symbol or 0)):
            return Cache(b, tuple(shape), None, own_type, stored)
        # A merged model's other branch has no past, and so fills a cache that the model can read.
        may_be_fused = self._attended.get(name, False) and USE_CACHE not in self._inputs
        if self._stored_type == "int8" and not may_be_fused:
            raise Error(
                "an int8 cache needs attention that can be fused, as GroupQueryAttention can, "
                f"and other operators read {name!r}; give --cache fp16, or export the model with "
                "onnxruntime-genai"
            )
        stored = (self._stored_type or stored) if stored.startswith("float") else stored
        shape[unknown[-1]] = self._windows.get(name, self._max_length)
        return Cache(
            b, tuple(shape), unknown[-1], own_type, stored, name in self._attended, may_be_fused
        )


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.var is not None and a.var.same_as(b.var))


def _agree(a: Extent, b: Extent, text: Text) -> bool:
    """Whether two sizes seem equal in every run that fits. A run still has to check it."""
    variables = list({v: None for size in (a - b, text.total) for v in sizes.variables_of(size)})
    if a == b or len(variables) > 2:
        return a == b
    samples = (np.linspace(each.low, each.high, _SAMPLES).astype(int) for each in variables)
    runs = (dict(zip(variables, each, strict=True)) for each in itertools.product(*samples))
    return all(
        sizes.evaluate(a - b, run) == 0
        for run in runs
        if sizes.evaluate(text.total, run) <= text.max_length
    )
