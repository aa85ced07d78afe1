"""Computes a described decoder in numpy, from its own files and with none of the kernels.

It holds a few rows of one matrix at a time, so a model need not fit in memory.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flashmem_tvm.encodings import values
from flashmem_tvm.frontends.language import description as d

_HELD_WEIGHTS = 1 << 22
_HELD_LOGITS = 1 << 25


def logits(decoder: d.Decoder, ids: Sequence[int], first: int = 0) -> Iterator[np.ndarray]:
    """After each token from number `first` on, as if the text ended there."""
    switch = max(_switch_lengths(decoder), default=0)
    if first < switch < len(ids):
        yield from logits(decoder, ids[:switch], first)
        first = switch
    states = _states(decoder, np.asarray(ids))[first:]
    for part in np.array_split(states, -(-len(states) * decoder.vocabulary // _HELD_LOGITS)):
        found, cap = _linear(decoder.head, part) * decoder.logit_scale, decoder.logit_cap
        yield from cap * np.tanh(found / cap) if cap else found


def _switch_lengths(decoder: d.Decoder) -> Iterator[int]:
    for layer in decoder.layers:
        for branch in layer.branches:
            if isinstance(branch.block, d.Attention) and branch.block.rotary:
                yield branch.block.rotary.switch_length


def _states(decoder: d.Decoder, ids: np.ndarray) -> np.ndarray:
    x = values(decoder.embedding, ids) * decoder.embedding_scale
    inputs = []
    if extra := decoder.layer_embedding:
        own = values(extra.table, ids) * extra.table_scale
        own += norm(extra.norm, _linear(extra.projection, x))
        inputs = np.split(own, len(decoder.layers), axis=1)
    shared = {each.shares for each in decoder.blocks if isinstance(each, d.Attention)}
    caches: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for at, layer in enumerate(decoder.layers):
        for branch in layer.branches:
            y = norm(branch.before, x)
            match block := branch.block:
                case d.FeedForward():
                    y = _feed_forward(block, y)
                case d.Mixture():
                    y = _mixture(block, y)
                case d.LayerInput():
                    y = ACTIVATIONS[block.activation](_linear(block.gate, y)) * inputs[at]
                case d.ShortConvolution():
                    y = _short_convolution(block, y)
                case d.DeltaRule():
                    y = _delta_rule(block, y)
                case d.Attention():
                    cache = _cache(block, y) if block.shares is None else caches[block.shares]
                    if at in shared:
                        caches[at] = cache
                    y = _attend(block, y, *cache)
            if not isinstance(block, d.FeedForward | d.Mixture):
                y = _linear(block.output, y)
            x = x + branch.scale * norm(branch.after, y)
        x = x * layer.scale
    return norm(decoder.norm, x)


def _linear(part: d.Linear, x: np.ndarray) -> np.ndarray:
    matrix, x = part.matrix, x.astype(np.float32, copy=False)
    y, step = np.empty((len(x), matrix.rows), np.float32), _HELD_WEIGHTS // matrix.columns + 1
    for start in range(0, matrix.rows, step):
        y[:, start : start + step] = x @ values(matrix, range(matrix.rows)[start:][:step]).T
    return y if part.bias is None else y + part.bias


def norm(part: d.Norm | None, x: np.ndarray) -> np.ndarray:
    if part is None:
        return x
    runs = x.reshape(-1, len(part.gain))
    runs = runs / np.sqrt((runs * runs).mean(1, keepdims=True) + part.epsilon)
    return (runs * part.gain).reshape(x.shape)


@np.errstate(over="ignore")
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


ACTIVATIONS: dict[d.Activation, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
}


def _feed_forward(part: d.FeedForward, x: np.ndarray) -> np.ndarray:
    gate, up = _linear(part.gate, x), _linear(part.up, x)
    if (clamp := part.clamp) is None:
        return _linear(part.down, ACTIVATIONS[part.activation](gate) * up)
    gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit)
    return _linear(part.down, gate * sigmoid(clamp.slope * gate) * (up + 1))


def _route(part: d.Router, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's experts, and their weights."""
    scores = _linear(part.linear, norm(part.norm, x))
    if part.is_sigmoid:
        scores = sigmoid(scores)
    else:
        scores = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
    keys = scores if part.bias is None else scores + part.bias
    chosen = np.argsort(-keys, kind="stable")[:, : part.used]
    weights = np.take_along_axis(scores, chosen, 1)
    if part.normalises:
        weights /= weights.sum(1, keepdims=True) + part.epsilon
    return chosen, weights * part.scale * (1 if part.scales is None else part.scales[chosen])


def _mixture(part: d.Mixture, x: np.ndarray) -> np.ndarray:
    chosen, weights = _route(part.router, x)
    given, y = norm(part.norms[0], x), np.zeros_like(x)
    for number in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == number)
        y[tokens] += weights[tokens, ranks, None] * _feed_forward(
            part.experts[number], given[tokens]
        )
    y = norm(part.norms[1], y)
    if part.shared is None:
        return y
    shared = norm(part.shared_norms[1], _feed_forward(part.shared, norm(part.shared_norms[0], x)))
    return y + shared * (sigmoid(_linear(part.shared_gate, x)) if part.shared_gate else 1)


def convolve(taps: np.ndarray, x: np.ndarray) -> np.ndarray:
    padded = np.pad(x, ((taps.shape[1] - 1, 0), (0, 0)))
    return np.sum([padded[at : at + len(x)] * tap for at, tap in enumerate(taps.T)], axis=0)


def _short_convolution(part: d.ShortConvolution, x: np.ndarray) -> np.ndarray:
    y = convolve(part.taps, _linear(part.before, x) * _linear(part.signal, x))
    return (y if part.bias is None else y + part.bias) * _linear(part.after, x)


def _heads(part: d.Attention, linear: d.Linear, each: d.Norm | None, x: np.ndarray) -> np.ndarray:
    """As [heads, tokens, size]."""
    return norm(each, _linear(linear, x)).reshape(len(x), -1, part.head_size).swapaxes(0, 1)


def _rotate(rotary: d.Rotary | None, x: np.ndarray) -> np.ndarray:
    if rotary is None:
        return x
    tokens, frequencies = x.shape[1], rotary.frequencies
    if rotary.long_frequencies is not None and tokens > rotary.switch_length:
        frequencies = rotary.long_frequencies
    first, second, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=2)
    angles = np.arange(tokens, dtype=np.float32)[:, None] * frequencies
    turned = (first + 1j * second) * np.exp(1j * angles) * rotary.scale
    return np.concatenate([turned.real, turned.imag, rest], axis=2)


def _cache(part: d.Attention, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    assert part.key is not None
    keys = _rotate(part.rotary, _heads(part, part.key, part.key_norm, x))
    return keys, _heads(part, part.value or part.key, part.value_norm, x)


def _attend(part: d.Attention, x: np.ndarray, keys: np.ndarray, held: np.ndarray) -> np.ndarray:
    queries = _rotate(part.rotary, _heads(part, part.query, part.query_norm, x)) * part.scale
    positions = np.arange(len(x))[:, None]
    if growth := part.query_growth:
        queries *= 1 + growth.rate * np.log1p(positions // growth.period)
    is_seen = (positions >= positions.T) & (positions - (part.window or len(x)) < positions.T)
    results = []
    for head, query in enumerate(queries):
        own = head * part.cache_heads // part.heads
        scores = np.where(is_seen, query @ keys[own].T, -np.inf)
        sink = -np.inf if part.sinks is None else part.sinks[head]
        peaks = np.maximum(scores.max(1, keepdims=True), sink)
        weights = np.exp(scores - peaks)
        mass = weights.sum(1, keepdims=True) + np.exp(sink - peaks)
        results.append(weights @ held[own] / mass)
    y = np.hstack(results)
    return y if part.gate is None else y * sigmoid(_linear(part.gate, x))


def _delta_rule(part: d.DeltaRule, x: np.ndarray) -> np.ndarray:
    mixed = ACTIVATIONS["silu"](convolve(part.taps, _linear(part.mixed, x)))
    *pair, news = np.split(mixed, np.array([1, 2]) * part.key_heads * part.key_size, axis=1)
    heads = np.arange(part.value_heads)
    owners = heads % part.key_heads if part.cycles_keys else heads * part.key_heads // len(heads)
    pair = [each.reshape(len(x), part.key_heads, 1, -1)[:, owners] for each in pair]
    queries, keys = (each / np.sqrt((each * each).sum(3, keepdims=True) + 1e-6) for each in pair)
    decays = np.exp(part.decay_rates * np.logaddexp(0, _linear(part.decay, x)))[..., None, None]
    strengths = sigmoid(_linear(part.strength, x))[..., None, None]
    state, y = np.zeros((len(heads), part.key_size, part.value_size), np.float32), []
    for at, value in enumerate(news.reshape(len(x), len(heads), 1, -1)):
        state *= decays[at]
        state += keys[at].swapaxes(1, 2) * ((value - keys[at] @ state) * strengths[at])
        y.append((queries[at] @ state).ravel() * part.key_size**-0.5)
    return norm(part.norm, np.array(y)) * ACTIVATIONS["silu"](_linear(part.gate, x))
