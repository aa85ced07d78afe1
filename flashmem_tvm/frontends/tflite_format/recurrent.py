"""TFLite's recurrent layers, whose state lies in variable tensors and lasts between runs."""

import functools
from collections.abc import Callable, Sequence

from tvm import relax

from flashmem_tvm.frontends import control
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.tensor import Misfit, Tensor
from flashmem_tvm.frontends.tflite_format.call import Call, translates
from flashmem_tvm.frontends.tflite_format.quantisation import rounded
from flashmem_tvm.ir.sizes import Extent, Size

op = relax.op
_LAYER_NORM_EPSILON = 1e-8
# From one step's share of each gate and the states, to the next states. The first is the result.
_Cell = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


def _dense(b: Builder, x: Tensor, weight: Tensor) -> Tensor:
    return b.apply(op.matmul, x, b.transpose(weight, (1, 0)))


def _total(b: Builder, *terms: Tensor | None) -> Tensor:
    return functools.reduce(b.add, filter(None, terms))


def _state(call: Call, position: int, batch: Extent, width: int) -> Tensor:
    x = call[position]
    if not isinstance(batch, Size) and x.size != batch * width:
        raise Misfit(
            f"its state of shape {x.shape} does not suit a batch of {batch}; convert the model "
            "with that batch size"
        )
    return call.builder.reshape(x, (-1, width))


def _held(call: Call, position: int, x: Tensor) -> Tensor:
    record = call.record.inputs[position]
    assert record is not None
    return rounded(call.builder, x, record)


def _keep(call: Call, position: int, x: Tensor) -> None:
    record = call.record.inputs[position]
    if record is not None and record.is_variable:
        call.variables.assign(record, call.builder.reshape(x, record.shape))


def _over_time(
    call: Call, cell: _Cell, fed: Sequence[Tensor], states: dict[int, int], backward: bool
) -> Tensor:
    """`fed` has time first, like the result. `states` has the width of each, by its position."""
    b, (count, batch, _) = call.builder, fed[0].shape
    state = [_state(call, at, batch, width) for at, width in states.items()]
    fed = [b.fit(x, {1: state[0].shape[0]}) for x in fed]

    def advance(step: Extent, state: Sequence[Tensor]) -> list[Tensor]:
        shares = [b.select(x, 0, step) for x in fed]
        following = [_held(call, *pair) for pair in zip(states, cell(shares, state), strict=True)]
        return [*following, following[0]]

    *state, history = control.recurrence(b, count, state, advance, backward)
    for position, x in zip(states, state, strict=True):
        _keep(call, position, x)
    return history


def _time_first(call: Call, x: Tensor) -> Tensor:
    """Between the operator's layout and ours, either way."""
    b = call.builder
    if "SEQUENCE" not in call.op:
        return b.reshape(x, (1, *x.shape) if x.rank == 2 else x.shape[1:])
    return x if call.option("TimeMajor") else b.transpose(x, (1, 0, 2))


def _fed(call: Call, *pairs: tuple[Tensor | None, Tensor | None]) -> Tensor:
    """The part of a gate that needs no state, for all steps at once."""
    b = call.builder
    return _total(b, *(_dense(b, _time_first(call, x), w) for x, w in pairs if x and w))


def _rnn(
    call: Call, x: Tensor, first: int, backward: bool = False, extra: tuple[int, int] | None = None
) -> Tensor:
    """The operands from `first` on are the weights, recurrent weights, bias and state."""
    b, recurrent = call.builder, call[first + 1]
    others = [(call.optional(extra[0]), call.optional(extra[1]))] if extra else []
    fed = _total(b, _fed(call, (x, call[first]), *others), call.optional(first + 2))

    def cell(shares: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        return [call.activated(b.add(shares[0], _dense(b, state[0], recurrent)))]

    return _time_first(
        call, _over_time(call, cell, [fed], {first + 3: recurrent.shape[0]}, backward)
    )


def _lstm(
    call: Call,
    x: Tensor,
    first: int,
    hidden_at: int,
    backward: bool = False,
    extra: tuple[int, int] | None = None,
) -> Tensor:
    """The gates are input, forget, cell and output. With no input gate, it is 1 - forget.

    `extra` has the positions of a second input and of its four weights.
    """
    b, optional = call.builder, call.optional
    weights, recurrent = ([optional(first + at + gate) for gate in range(4)] for at in (0, 4))
    peepholes = optional(first + 8), optional(first + 9), None, optional(first + 10)
    biases = [optional(first + 11 + gate) for gate in range(4)]
    projection, projection_bias = optional(first + 15), optional(first + 16)
    norms = [None if extra else optional(20 + gate) for gate in range(4)]
    gates = [gate for gate in range(4) if weights[gate]]
    width = call[first + 3].shape[0]

    def fed(gate: int) -> Tensor:
        others = [(optional(extra[0]), optional(extra[1] + gate))] if extra else []
        return _total(
            b, _fed(call, (x, weights[gate]), *others), None if norms[1] else biases[gate]
        )

    def clipped(values: Tensor, option: str) -> Tensor:
        return b.clip(values, -limit, limit) if (limit := call.option(option)) > 0 else values

    def cell(shares: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        hidden, memory = state

        def summed(gate: int, seen: Tensor) -> Tensor:
            weight, peephole, norm = recurrent[gate], peepholes[gate], norms[gate]
            assert weight is not None
            recalled = b.multiply(hidden, weight) if weight.rank == 1 else _dense(b, hidden, weight)
            peeped = peephole and b.multiply(peephole, seen)
            total = _total(b, shares[gates.index(gate)], recalled, peeped)
            if norm is None:
                return total
            normal = call.onnx("LayerNormalization", total, norm, epsilon=_LAYER_NORM_EPSILON)
            return _total(b, normal, biases[gate])

        keep = b.apply(op.sigmoid, summed(1, memory))
        admit = b.apply(op.sigmoid, summed(0, memory)) if weights[0] else b.subtract(1, keep)
        news = b.multiply(admit, call.activated(summed(2, memory)))
        memory = clipped(b.add(b.multiply(keep, memory), news), "CellClip")
        hidden = b.multiply(b.apply(op.sigmoid, summed(3, memory)), call.activated(memory))
        if projection:
            hidden = clipped(_total(b, _dense(b, hidden, projection), projection_bias), "ProjClip")
        return [hidden, memory]

    states = {hidden_at: projection.shape[0] if projection else width, hidden_at + 1: width}
    return _time_first(call, _over_time(call, cell, list(map(fed, gates)), states, backward))


@translates("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _one_way_rnn(call: Call) -> Tensor:
    return _rnn(call, call[0], 1)


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _one_way_lstm(call: Call) -> Tensor:
    call.choice("KernelType", 0)
    return _lstm(call, call[0], 1, 18)


def _backward_input(call: Call, second: int, its_weight: int) -> Tensor:
    """A second input with no weights of its own is the layer below's backward result."""
    return call[0] if call.optional(its_weight) else call.optional(second) or call[0]


def _both(call: Call, *ways: Tensor) -> list[Tensor]:
    return [call.builder.concat(ways, 2)] if call.option("MergeOutputs") else list(ways)


@translates("BIDIRECTIONAL_SEQUENCE_RNN")
def _two_way_rnn(call: Call) -> list[Tensor]:
    forward = _rnn(call, call[0], 1, False, (9, 10))
    # LiteRT's batch-major kernel feeds both directions from the first input.
    x = _backward_input(call, 9, 10) if call.option("TimeMajor") else call[0]
    return _both(call, forward, _rnn(call, x, 5, True, (9, 11)))


@translates("BIDIRECTIONAL_SEQUENCE_LSTM")
def _two_way_lstm(call: Call) -> list[Tensor]:
    forward = _lstm(call, call[0], 1, 35, False, (39, 40))
    return _both(call, forward, _lstm(call, _backward_input(call, 39, 41), 18, 37, True, (39, 44)))


@translates("SVDF")
def _svdf(call: Call) -> Tensor:
    """Each filter remembers its last few values, and weighs them."""
    b, (filters, length) = call.builder, call[2].shape
    past = b.reshape(_state(call, 4, call[0].shape[0], filters * length), (-1, filters, length))
    newest = b.fit(_held(call, 4, _dense(b, call[0], call[1])), {0: past.shape[0]})
    memory = b.concat(
        [b.slice(past, {2: range(1, length)}), b.reshape(newest, (-1, filters, 1))], 2
    )
    _keep(call, 4, memory)
    terms = b.reshape(
        b.multiply(memory, call[2]), (past.shape[0], -1, call.option("Rank") * length)
    )
    return call.activated(_total(b, b.apply(op.sum, terms, axis=[2]), call.optional(3)))
