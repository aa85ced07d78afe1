"""How a kernel's matrices are encoded and stored. `schedules.operands` reads them accordingly."""

import dataclasses
import json
from dataclasses import dataclass
from enum import Enum

from tvm import ir

# Of a tile's elements, by their type before it is laid out.
BITS = {"float32": 32, "float16": 16, "bfloat16": 16} | {f"uint{n}": n for n in (8, 6, 5, 4)}


def row_step_of(dtype: str) -> int:
    """A tile has a multiple of this many rows, so that they are stored as whole strips."""
    return {"float32": 4, "float16": 4, "uint6": 16, "uint5": 32}.get(dtype, 8)


class Storage(Enum):
    """A texture holds a run of *strips*: four rows of four columns, as four texels in a stack."""

    TEXTURE = "texture"
    BUFFER = "buffer"


@dataclass(frozen=True)
class Codes:
    """value = (code - zero) * scale.

    Of codes under 8 bits, the low four go two rows to a byte, the even one low. Any other bits
    follow those of the whole tile, as many rows to a byte as fit, the first lowest. In an input of
    uint32, 4-bit codes go eight rows to a word instead.

    Each `group` of rows has a scale for every column, in the kernel's input number `scales`.
    The input `zeros` is like it; where there is none, every zero is `zero`.
    """

    bits: int
    group: int
    scales: int
    zeros: int | None = None
    zero: float = 0.0


@dataclass(frozen=True, eq=False)
class Operand:
    """Expressions load float32 from `elements`, [b, k, n], which lie in the input `position`.

    With no `codes`, that input holds the values in its own type, or as uint32 two rows of bfloat16,
    the even one low. It has no `storage` until it is laid out.
    """

    elements: ir.Var
    position: int
    codes: Codes | None = None
    storage: Storage | None = None

    def to_json(self) -> str:
        """All but `elements`."""
        codes = self.codes and dataclasses.asdict(self.codes)
        storage = self.storage and self.storage.value
        return json.dumps({"position": self.position, "codes": codes, "storage": storage})

    @staticmethod
    def from_json(elements: ir.Var, text: str) -> "Operand":
        fields = json.loads(text)
        codes, storage = fields["codes"], fields["storage"]
        return Operand(
            elements, fields["position"], codes and Codes(**codes), storage and Storage(storage)
        )
