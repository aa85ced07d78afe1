"""How a kernel's matrices are encoded and stored. `schedules.operands` reads them accordingly."""

import dataclasses
import json
from dataclasses import dataclass
from enum import Enum

from tvm import ir


class Storage(Enum):
    """A texture holds a run of *strips*: four rows of four columns, as four texels in a stack."""

    TEXTURE = "texture"
    BUFFER = "buffer"


@dataclass(frozen=True)
class Codes:
    """value = (code - zero) * scale. Stored 4-bit codes go two rows to a byte, the even one low.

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

    With no `codes`, that input holds the values in its own type. It has no `storage` until it is
    laid out.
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
