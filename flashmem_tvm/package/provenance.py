"""What the compiler notes in a package for the tools that judge it. The runtime ignores it."""

import json
from dataclasses import asdict, dataclass

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Program


@dataclass(frozen=True)
class Layer:
    """A tensor of the user's model, as it lies in the arena just after launch number `launch`."""

    name: str
    launch: int
    arena_offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Provenance:
    """`narrowest_bits` is the lowest precision of any weight, activation or sum."""

    narrowest_bits: int = 32
    layers: tuple[tuple[Layer, ...], ...] = ()  # by entry

    def to_json(self) -> str:
        layers = [[list(asdict(each).values()) for each in entry] for entry in self.layers]
        return json.dumps({**asdict(self), "layers": layers}, separators=(",", ":"))

    @staticmethod
    def of(program: Program) -> "Provenance":
        try:
            fields = json.loads(program.options or "{}")
            layers = tuple(
                tuple(
                    Layer(name, launch, offset, dtype, tuple(shape), tuple(strides))
                    for name, launch, offset, dtype, shape, strides in entry
                )
                for entry in fields.get("layers", ())
            )
            return Provenance(int(fields.get("narrowest_bits", 32)), layers)
        except (ValueError, TypeError, AttributeError) as error:
            raise Error(f"the package's notes are damaged ({error}); compile it again") from error
