"""What the compiler notes in a package for the tools that judge it. The runtime ignores it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Program


@dataclass(frozen=True)
class Layer:
    """A tensor of the user's model, as it lies in the arena just after launch number `launch`.

    If a run chooses its sizes, `terms` has one for each size and then for each stride.
    """

    name: str
    launch: int
    arena_offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    terms: tuple[int, ...] = ()


@dataclass(frozen=True)
class PeakTensor:
    """One of the tensors that are alive when the arena is at its fullest."""

    name: str
    size_bytes: int


@dataclass(frozen=True)
class Provenance:
    """`narrowest_bits` is the lowest precision of any weight, activation or sum.

    `values` are the inputs that were made constants. `rounding` has the compiler's options that
    lowered the precision, and is None where the package does not say. `source` is a language
    model's name, as it was given.
    """

    narrowest_bits: int = 32
    layers: tuple[tuple[Layer, ...], ...] = ()  # by entry
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    rounding: tuple[str, ...] | None = None
    source: str | None = None
    peak: tuple[PeakTensor, ...] = ()  # of the entry with the largest arena, largest first

    def to_json(self) -> str:
        layers = [[list(asdict(each).values()) for each in entry] for entry in self.layers]
        values = {
            name: {"dtype": x.dtype.name, "shape": x.shape, "data": x.ravel().tolist()}
            for name, x in self.values.items()
        }
        fields = {"narrowest_bits": self.narrowest_bits, "layers": layers, "values": values}
        fields |= {"rounding": self.rounding} | ({"source": self.source} if self.source else {})
        fields |= (
            {"peak": [[each.name, each.size_bytes] for each in self.peak]} if self.peak else {}
        )
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def of(program: Program) -> "Provenance":
        try:
            fields = json.loads(program.options or "{}")
            layers = tuple(
                tuple(
                    Layer(name, launch, offset, dtype, *map(tuple, sizes))
                    for name, launch, offset, dtype, *sizes in entry
                )
                for entry in fields.get("layers", ())
            )
            values = {
                name: np.array(x["data"], x["dtype"]).reshape(x["shape"])
                for name, x in fields.get("values", {}).items()
            }
            noted = fields.get("rounding")
            rounding = None if noted is None else tuple(map(str, noted))
            bits, source = int(fields.get("narrowest_bits", 32)), str(fields.get("source", ""))
            peak = tuple(PeakTensor(str(name), int(size)) for name, size in fields.get("peak", ()))
            return Provenance(bits, layers, values, rounding, source or None, peak)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise Error(f"the package's notes are damaged ({error}); compile it again") from error
