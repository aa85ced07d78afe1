"""Turns a decoder's past and present tensors into state that stays on the device.

The cache always has `max_length` positions, with the newest last. A run of N tokens drops the N
oldest, which are still empty, and takes the model's own `present` as the new cache. So every shape
is fixed, and distances between positions are real, as sliding windows need. A count of the tokens
so far gives the mask that hides the empty positions, and the positions of the new tokens.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relax

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.shapes import Declared, Given, InputShapes
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, compute_type
from flashmem_tvm.ir.sizes import Shape, Size, bound
from flashmem_tvm.support.wording import listed

# The names that exporters give these inputs.
MASK, POSITIONS, USE_CACHE = "attention_mask", "position_ids", "use_cache_branch"
_PAST = re.compile(r"past(?:_key_values)?(.*)")
PRESENT = re.compile(r"present(?:_key_values)?(.*)")


class Decoder:
    def __init__(
        self,
        inputs: Mapping[str, Declared],
        types: Mapping[str, str],
        outputs: Sequence[str],
        max_length: int,
    ) -> None:
        if not isinstance(max_length, int | np.integer) or max_length < 2:
            raise Error(f"the maximum length cannot be {max_length!r}; give 2 tokens or more")
        self._inputs, self._types, self._max_length = inputs, types, int(max_length)
        presents = {found[1]: name for name in outputs if (found := PRESENT.fullmatch(name))}
        pasts = {found[1]: name for name in inputs if (found := _PAST.fullmatch(name))}
        if not pasts or not presents.keys() >= pasts.keys():
            raise Error(
                "a maximum length needs inputs named past..., each with an output named present... "
                f"to match, and the model takes {listed(inputs)}; export it with its cache"
            )
        if missing := [name for name in (MASK, POSITIONS) if name not in inputs]:
            raise Error(
                f"a cache of fixed size needs the input {' and '.join(missing)}, to tell its "
                "tokens from its empty positions; export the model with that input"
            )
        self._presents = {past: presents[suffix] for suffix, past in pasts.items()}
        self._states: dict[str, Tensor] = {}
        supplied = {*self._presents, MASK, POSITIONS, USE_CACHE}
        self._open = {name: sizes for name, sizes in inputs.items() if name not in supplied}

    def open_shapes(self, given: Given) -> InputShapes:
        """The inputs that the caller still gives. The first is the tokens, or their embeddings."""
        shapes = InputShapes(self._open, given)
        name, shape = next(iter(shapes.items()), ("", ()))
        if (
            len(shape) < 2
            or isinstance(shape[0], Size)
            or not 0 < bound(shape[1]) < self._max_length
        ):
            raise Error(
                f"the decoder's first input {name!r} has shape {list(shape)}; it must be a "
                f"fixed batch of fewer tokens than the maximum length, {self._max_length}"
            )
        return shapes

    def begin(self, b: Builder, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        """Values for the inputs that the caller no longer gives."""
        (batch, count), length = next(iter(shapes.values()))[:2], self._max_length
        before = b.add_state((1,), "int32")
        after = b.add(before, count)
        b.update_state(before, after)
        full = f"the text is over {length} tokens long; call reset_state(), or raise max_length"
        b.guards[full] = b.cast(b.apply(relax.op.greater, after, length), "int32")
        ages = Tensor.from_array(np.arange(length)[::-1], "int32")
        # Past the end the guard fails; until then, the positions must stay within any table.
        first = b.apply(relax.op.minimum, before, length - count)
        rows = {
            MASK: b.apply(relax.op.less, ages, after),
            POSITIONS: b.add(first, b.arange(count, "int32")),
        }
        values = {
            name: b.broadcast(b.cast(row, compute_type(self._types[name])), (batch, row.size))
            for name, row in rows.items()
        }
        values[USE_CACHE] = Tensor.from_array([True])
        for name in self._presents:
            shape, axis = self._cache_shape(name, int(batch))
            dtype = "float16" if self._types[name] == "float16" else compute_type(self._types[name])
            self._states[name] = b.add_state(shape, dtype)
            kept = b.slice(self._states[name], {axis: Span.between(count, length)})
            values[name] = b.cast(kept, compute_type(dtype))
        return values

    def end(self, b: Builder, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs that the caller still gets."""
        for name, state in self._states.items():
            present = outputs.pop(self._presents[name])
            if present.shape != state.shape or present.var is None:
                raise Error(
                    f"output {self._presents[name]!r} has shape {list(present.shape)}, so it is "
                    f"not {name!r} with the new tokens added; export the model with open lengths"
                )
            b.update_state(state, present)
        return outputs

    def _cache_shape(self, name: str, batch: int) -> tuple[tuple[int, ...], int]:
        """The length is the last size that the model leaves open; one before it is the batch."""
        sizes = self._inputs[name] or ()
        unknown = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
        if len(unknown) not in (1, 2):
            raise Error(
                f"input {name!r} must leave its length open, and no other size but the batch; "
                "export the model so"
            )
        shape = [size if isinstance(size, int) else batch for size in sizes]
        shape[unknown[-1]] = self._max_length
        return tuple(shape), unknown[-1]
