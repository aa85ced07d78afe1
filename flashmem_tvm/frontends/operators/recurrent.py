"""RNN, GRU and LSTM, unrolled over time, or as a loop where the length is long or open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from flashmem_tvm.frontends import control
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.movement import split
from flashmem_tvm.frontends.operators.node import Node, converts
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.ir.sizes import Extent, bounds

op = relax.op
_ACTIVATIONS = {"sigmoid": op.sigmoid, "tanh": op.tanh, "relu": op.nn.relu}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}


@dataclass(frozen=True)
class _Direction:
    """The recurrent half of one direction: `weight` is hidden by gates times hidden."""

    node: Node
    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[str]

    def activate(self, which: int, x: Tensor, clipped: bool = True) -> Tensor:
        b, limit = self.node.builder, self.node.attrs.get("clip")
        x = b.clip(x, -limit, limit) if limit and clipped else x
        return b.apply(_ACTIVATIONS[self.activations[which]], x)

    def project(self, hidden: Tensor, gates: range) -> Tensor:
        b, width = self.node.builder, hidden.shape[1]
        columns = range(gates.start * width, gates.stop * width)
        product = b.apply(op.matmul, hidden, b.slice(self.weight, {1: columns}))
        return b.add(product, b.slice(self.bias, {0: columns}))


def _gates(b: Builder, x: Tensor, count: int) -> list[Tensor]:
    return split(b, x, x.rank - 1, [x.shape[-1] // count] * count)


def _rnn_step(b: Builder, cell: _Direction, fed: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [cell.activate(0, b.add(fed, cell.project(state[0], range(1))))]


def _gru_step(b: Builder, cell: _Direction, fed: Tensor, state: list[Tensor]) -> list[Tensor]:
    (hidden,), fed_gates = state, _gates(b, fed, 3)
    update, reset = (
        cell.activate(0, b.add(outer, inner))
        for outer, inner in zip(
            fed_gates, _gates(b, cell.project(hidden, range(2)), 2), strict=False
        )
    )
    if cell.node.attrs["linear_before_reset"]:
        recalled = b.multiply(reset, cell.project(hidden, range(2, 3)))
    else:
        recalled = cell.project(b.multiply(reset, hidden), range(2, 3))
    candidate = cell.activate(1, b.add(fed_gates[2], recalled))
    return [b.add(candidate, b.multiply(update, b.subtract(hidden, candidate)))]


def _lstm_step(b: Builder, cell: _Direction, fed: Tensor, state: list[Tensor]) -> list[Tensor]:
    hidden, memory = state
    sums = _gates(b, b.add(fed, cell.project(hidden, range(4))), 4)

    def gate(position: int, seen: Tensor) -> Tensor:
        if cell.peepholes is None:
            return cell.activate(0, sums[position])
        peephole = _gates(b, cell.peepholes, 3)[position]
        return cell.activate(0, b.add(sums[position], b.multiply(peephole, seen)))

    admit = gate(0, memory)
    keep = b.subtract(1, admit) if cell.node.attrs["input_forget"] else gate(2, memory)
    memory = b.add(b.multiply(keep, memory), b.multiply(admit, cell.activate(1, sums[3])))
    return [b.multiply(gate(1, memory), cell.activate(2, memory, clipped=False)), memory]


_STEPS: dict[str, Callable[[Builder, _Direction, Tensor, list[Tensor]], list[Tensor]]] = {
    "RNN": _rnn_step,
    "GRU": _gru_step,
    "LSTM": _lstm_step,
}


@converts(*_STEPS)
def _recurrent(node: Node) -> list[Tensor]:
    b, batch_first = node.builder, node.attrs.get("layout")
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]

    def time_first(x: Tensor) -> Tensor:
        return b.transpose(x, (1, 0, 2)) if batch_first else x

    x = time_first(node[0])
    zeros = b.full((2, x.shape[1], node[2].shape[2]), 0, "float32")
    initial = [node.optional(position) for position in ((5, 6) if node.op == "LSTM" else (5,))]
    states = [b.fit(time_first(state), {1: x.shape[1]}) if state else zeros for state in initial]
    if x.shape[0] == 0:
        final = time_first(b.full((len(backwards), *zeros.shape[1:]), 0, "float32"))
        shape = (0, len(backwards), *zeros.shape[1:])
        order = (2, 0, 1, 3) if batch_first else range(4)
        return [Tensor.empty([shape[axis] for axis in order], "float32"), *[final] * len(states)]
    runs = [
        _run(node, x, index, backward, [b.select(state, 0, index) for state in states])
        for index, backward in enumerate(backwards)
    ]
    history, *finals = zip(*runs, strict=True)
    outputs = b.stack(history, 1)
    if batch_first:
        outputs = b.transpose(outputs, (2, 0, 1, 3))
    return [outputs, *(time_first(b.stack(final, 0)) for final in finals)]


def _run(node: Node, x: Tensor, index: int, backward: bool, state: list[Tensor]) -> list[Tensor]:
    """One direction: the hidden state at every step, and then the final states."""
    b, lengths, biases, peepholes = (
        node.builder,
        node.optional(4),
        node.optional(3),
        node.optional(7),
    )
    feed, recur = (b.transpose(b.select(node[i], 0, index), (1, 0)) for i in (1, 2))
    no_bias = Tensor.from_array(np.zeros(2 * feed.shape[1], np.float32))
    feed_bias, recur_bias = _gates(b, b.select(biases, 0, index) if biases else no_bias, 2)
    peepholes = peepholes and b.select(peepholes, 0, index)
    cell = _Direction(node, recur, recur_bias, peepholes, _activations(node, index))
    fed = b.add(b.apply(op.matmul, x, feed), feed_bias)
    count = x.shape[0]

    def advance(step: Extent, state: Sequence[Tensor]) -> list[Tensor]:
        following = _STEPS[node.op](b, cell, b.select(fed, 0, step), list(state))
        shown = following[0]
        if lengths is not None:
            within = b.apply(op.greater, b.fit(b.reshape(lengths, (-1, 1)), {0: x.shape[1]}), step)
            shown = b.apply(op.where, within, shown, 0)
            following = [
                b.apply(op.where, within, *pair) for pair in zip(following, state, strict=True)
            ]
        return [*following, shown]

    *state, history = control.recurrence(b, count, state, advance, backward)
    # As in onnxruntime, a sequence with no steps ends in zeros, not in its initial state.
    if lengths is None and bounds(count)[0] == 0:
        lengths = Tensor.from_sizes(count)
    if lengths is not None and not (lengths.is_constant and lengths.array().all()):
        began = b.apply(op.greater, b.reshape(lengths, (-1, 1)), 0)
        state = [b.apply(op.where, began, each, 0) for each in state]
    return [history, *state]


def _activations(node: Node, index: int) -> list[str]:
    count = len(_DEFAULT_ACTIVATIONS[node.op])
    given = node.attrs.get("activations", [])[index * count : (index + 1) * count]
    for name in given:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"activation {name} is not supported")
    return [name.lower() for name in given] or _DEFAULT_ACTIVATIONS[node.op]
