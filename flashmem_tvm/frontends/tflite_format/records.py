"""What a TFLite file holds, as plain records."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flashmem_tvm.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class Quantisation:
    """value = (code - zero) * scale, with one scale, or one to a position or block of `axis`."""

    scale: Weight
    zero: Weight
    axis: int = 0
    block: int = 0

    @staticmethod
    def of(scale: Any, zero: Any = 0, axis: int = 0) -> "Quantisation":
        return Quantisation(
            Weight.from_array("constant", np.array(scale, np.float32)),
            Weight.from_array("constant", np.array(zero, np.int64)),
            axis,
        )

    def equals(self, other: "Quantisation | None") -> bool:
        """Whether both give every element the same one scale and zero."""
        return other is not None and all(
            mine.shape in ((), (1,)) and np.array_equal(mine.read().ravel(), its.read().ravel())
            for mine, its in ((self.scale, other.scale), (self.zero, other.zero))
        )


@dataclass(frozen=True, eq=False)
class TensorRecord:
    """`open_shape` is `shape` with None for each size that the model lets its user change.

    A variable tensor is changed in place by its operator, and keeps its value between runs.
    """

    name: str
    shape: tuple[int, ...]
    open_shape: tuple[int | None, ...]
    dtype: str
    quantisation: Quantisation | None
    weight: Weight | None
    is_variable: bool


@dataclass(frozen=True, eq=False)
class OperatorRecord:
    """An absent operand is None. `subgraphs` has the numbers of those that it calls."""

    name: str
    inputs: tuple[TensorRecord | None, ...]
    outputs: tuple[TensorRecord, ...]
    options: dict[str, Any]
    custom_options: bytes
    subgraphs: tuple[int, ...]


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[TensorRecord, ...]
    operators: tuple[OperatorRecord, ...]
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]


@dataclass(frozen=True)
class Signature:
    """A subgraph that a user may call, with the names of its inputs and outputs.

    `key` is its name in the file, if it has one there.
    """

    key: str | None
    subgraph: int
    inputs: dict[str, TensorRecord]
    outputs: dict[str, TensorRecord]


@dataclass(frozen=True)
class ModelRecord:
    """The first signature is the first subgraph's.

    If the file gives that none, it is called "main", and has the names of its tensors.
    """

    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Signature]
