"""A check for each kind of declared kernel, with numpy's answer."""

import dataclasses
import operator
from collections.abc import Iterator

import gguf
import numpy as np

from flashmem_tvm.codegen.targets import Api, Capabilities, find_target
from flashmem_tvm.encodings import Precision, encode
from flashmem_tvm.ir import choices, ordering, recurrence, selection
from flashmem_tvm.ir import declared as d
from flashmem_tvm.ir.encodings import BLOCK, ENCODINGS, Source
from flashmem_tvm.ir.noise import Noise
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.tools.check.evaluation import convolve, sigmoid
from flashmem_tvm.tools.doctor.check import Check
from flashmem_tvm.tools.doctor.launches import Case, check_of

_ROWS, _COLUMNS, _TOKENS = 44, 256, 5
# Where a block of each type keeps its float16 scales.
_SCALES = {"Q4_0": slice(0, 2), "Q8_0": slice(0, 2), "Q4_K": slice(0, 4), "Q6_K": slice(-2, None)}
# Philox 4x32-10 for a counter and a key of zeros, from its authors' test vectors.
_PHILOX_OF_ZERO = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


def checks(name: str) -> Iterator[Check]:
    target = dataclasses.replace(find_target(name), api=Api.BOTH)
    for cases in (_products, _rows, _attention, _experts, _recurrences, _ordering):
        yield from (check_of(each, target) for each in cases())
    with_integers = dataclasses.replace(
        target, capabilities=Capabilities(integer_dot_products=True)
    )
    yield check_of(_integer_product(), with_integers)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _matrix(kind: str, seed: int = 0) -> tuple[d.Product, np.ndarray, np.ndarray]:
    """A product, its random matrix as it is stored, and the values that the gguf library finds."""
    weights, size_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    shape = _ROWS, _COLUMNS // weights, size_bytes
    blocks = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    blocks[..., _SCALES[kind]].view(np.float16)[...] = 2**-9
    rows = blocks.reshape(_ROWS, -1)
    stored = encode(Source("matrix", _ROWS, _COLUMNS, kind, rows.__getitem__), Precision.SOURCE)
    values = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    return (
        d.Product(ENCODINGS[kind], Storage.TEXTURE, _COLUMNS, _ROWS),
        stored.read(np.arange(_ROWS)),
        values,
    )


def _products() -> Iterator[Case]:
    x, gain, sizes = _normal(_TOKENS, _COLUMNS), _normal(_COLUMNS), {"first": 0, "rows": _ROWS}
    product, stored, values = _matrix("Q4_0")
    yield Case(
        [product], {"x": x, "matrix": stored}, {"y": x @ values.T}, sizes | {"tokens": _TOKENS}
    )
    product, stored, values = _matrix("Q4_K")
    y = x[:1] / np.sqrt(np.mean(x[0] ** 2) + 1e-5) * gain @ values.T
    yield Case(
        [d.VectorProduct(product, 1e-5)], {"x": x, "gain": gain, "matrix": stored}, {"y": y}, sizes
    )
    product, stored, values = _matrix("Q6_K")
    yield Case(
        [d.Unpack(product.encoding, _COLUMNS)], {"x": stored}, {"y": values}, {"tokens": _ROWS}
    )
    x, words = _in_8_bits()
    yield Case([d.Quantise(_COLUMNS)], {"x": x}, {"y": words.view(np.int32)}, {"tokens": _TOKENS})


def _in_8_bits() -> tuple[np.ndarray, np.ndarray]:
    """Activations that are whole numbers up to 127, and what `Quantise` makes of them."""
    codes = np.rint(_normal(_TOKENS, _COLUMNS // BLOCK, BLOCK) * 20).astype(np.int8)
    codes[..., 0] = 127
    sums = codes.reshape(_TOKENS, -1, 2, BLOCK // 2).sum(3)
    floats = np.array(np.dstack([np.ones(sums.shape[:2]), sums, sums.sum(2)]), np.float32)
    words = np.dstack([codes.view(np.uint32), floats.view(np.uint32)])
    return np.array(codes, np.float32).reshape(_TOKENS, -1), words.reshape(_TOKENS, -1)


def _integer_product() -> Case:
    (product, stored, values), (x, words) = _matrix("Q4_0"), _in_8_bits()
    sizes = {"first": 0, "rows": _ROWS, "tokens": _TOKENS}
    kernel = dataclasses.replace(product, is_quantised=True)
    return Case([kernel], {"x": words, "matrix": stored}, {"y": x @ values.T}, sizes)


def _rows() -> Iterator[Case]:
    (x, other), gain, sizes = _normal(2, _TOKENS, 300), _normal(300), {"tokens": _TOKENS}
    y = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-5) * gain
    yield Case([d.Normalise(300, 1, 1e-5)], {"x": x, "gain": gain}, {"y": y}, sizes)
    yield Case([d.Map(operator.sub, 2, 300)], {"x0": x, "x1": other}, {"y": x - other}, sizes)
    frequencies = np.exp(-abs(gain[:12]))
    angles = np.arange(4000, 4000 + _TOKENS, dtype=np.float32)[:, None] * frequencies
    turns = {"cos": np.cos(angles), "sin": np.sin(angles)}
    yield Case(
        [d.Angles(12)], {"frequencies": frequencies}, turns, sizes | {"start": 4000, "is_long": 0}
    )
    move = d.MoveRows(x[0].nbytes, _TOKENS, 2)
    yield Case([move], {"x": x}, {"y": x[2:4]}, {"first": 2, "count": 2})
    logits, parts = _normal(5000), selection.SelectParts(5000, 8)
    best = np.argsort(-logits)[:8]
    operands = {"x": logits, "sampling": np.ones(2, np.float32), "seen": np.zeros(1, np.uint32)}
    operands["parts"] = np.zeros(parts.parts_bytes // 4, np.float32)
    y = np.array([*[np.nan] * 8, *logits[best], np.exp(logits - logits.max()).sum()], np.float32)
    yield Case(
        [parts, selection.JoinSelection(parts)],
        operands,
        {"y": y, "y/start": best},
        {"seen_words": 0},
    )


def _attention() -> Iterator[Case]:
    length, size, start = 70, 16, 70 - _TOKENS
    attention, heads = d.Attention(d.Cache(1, size, length, d.CacheType.FP16), 2), d.Heads(2, 1.0)
    cache, q = np.array(_normal(length, 2 * size), np.float16), _normal(_TOKENS, 2, size) / 2
    keys, values = np.split(np.array(cache, np.float32), 2, 1)
    is_seen = np.arange(length) <= np.arange(start, length)[:, None, None]
    scores = np.where(is_seen, q @ keys.T, -np.inf)
    y, sizes = _softmax(scores) @ values, {"start": start, "tokens": _TOKENS}
    rows = {"q": q.reshape(_TOKENS, -1), "k": keys[start:], "v": values[start:]}
    earlier = {"cache": np.vstack([cache[:start], np.zeros_like(cache[start:])])}
    yield Case([d.Append(attention.cache, heads)], rows | earlier, {"y": q, "cache": cache}, sizes)
    yield Case([attention], {"q": q, "cache": cache}, {"y": y}, sizes)

    parts, sizes = np.zeros((2, 2, size + 4), np.float32), {"start": length - 1}
    for number, own in enumerate((slice(d.SPLIT_POSITIONS), slice(d.SPLIT_POSITIONS, None))):
        peak = scores[-1, :, own].max(1, keepdims=True)
        weights = np.exp(scores[-1, :, own] - peak)
        parts[:, number] = np.hstack([weights @ values[own], *[peak, weights.sum(1)[:, None]] * 2])
    last = {name: each[-1:] for name, each in rows.items()} | {"cache": cache}
    yield Case([d.SplitAttention(attention, heads)], last, {"parts": parts}, sizes)
    yield Case([d.JoinSplits(2, size, length)], {"parts": parts}, {"y": y[-1]}, sizes)


def _experts() -> Iterator[Case]:
    logits = _normal(_TOKENS, 12)
    best = np.argsort(-logits)[:, :2]
    weights = np.array(_softmax(np.take_along_axis(logits, best, 1)), np.float32)
    yield Case(
        [choices.Route(12, 2)],
        {"x": logits},
        {"choices": best, "weights": weights},
        {"tokens": _TOKENS},
    )
    results = _normal(_TOKENS, 2, _ROWS)
    operands = {"x": results.reshape(-1, _ROWS), "weights": weights}
    yield Case(
        [choices.Mix(_ROWS, 2)],
        operands,
        {"y": (results * weights[..., None]).sum(1)},
        {"tokens": _TOKENS},
    )

    chosen, x = np.array([1, 0, 0, 1, 1], np.int32), _normal(_TOKENS, _COLUMNS)
    tally = np.array([2, 3, 0, 2, *np.argsort(chosen, kind="stable")], np.int32)
    yield Case([choices.Tally(2)], {"choices": chosen}, {"tally": tally}, {"pairs": _TOKENS})
    (product, first, one), (_, second, other) = _matrix("Q8_0"), _matrix("Q8_0", seed=1)
    matrices = np.stack([one, other])[chosen]
    operands = {"x": x, "choices": chosen, "tally": tally, "matrix0": first, "matrix1": second}
    sizes = {
        "first": 0,
        "rows": _ROWS,
        "pairs": _TOKENS,
        "live": 2,
        "stride": 0,
        "member0": 0,
        "member1": 1,
    }
    y, unpack = np.einsum("trc,tc->tr", matrices, x), d.Unpack(product.encoding, _COLUMNS)
    for kernel, answer in (
        (product, y),
        (d.VectorProduct(product), y),
        (unpack, matrices.reshape(_TOKENS, -1)),
    ):
        yield Case([choices.Chosen(kernel, Storage.TEXTURE, 2, 2)], operands, {"y": answer}, sizes)


def _recurrences() -> Iterator[Case]:
    x, taps, sizes = _normal(_TOKENS, 24), _normal(3, 24), {"start": 0, "tokens": _TOKENS}
    operands = {"x": x, "taps": taps, "state": np.zeros(64, np.float32)}
    yield Case([recurrence.Convolution(24, 3)], operands, {"y": convolve(taps.T, x)}, sizes)
    (decay, strength), state, y = _normal(2, _TOKENS, 4), np.zeros((8, 8)), []
    for (query, key, value), keep, step in zip(
        x.reshape(-1, 3, 8), decay[:, 0], strength[:, 0], strict=True
    ):
        key, state = key / np.linalg.norm(key), state * np.exp(-np.logaddexp(0, keep))
        state += np.outer(key, (value - key @ state) * sigmoid(step))
        y.append(query / np.linalg.norm(query) @ state / np.sqrt(8))
    operands |= {"decay": decay, "strength": strength, "rates": np.array([-1], np.float32)}
    yield Case([recurrence.DeltaRule(1, 1, 8, 8)], operands, {"y": np.array(y)}, sizes)


def _ordering() -> Iterator[Case]:
    keys = np.array(np.random.default_rng(0).integers(20, size=32), np.int32)
    runs = np.concatenate([at + np.argsort(keys[at : at + 16], kind="stable") for at in (0, 16)])
    given, merged = (
        np.array([keys[e], e], np.int32).T.ravel() for e in (runs, np.argsort(keys, kind="stable"))
    )
    sizes = {"rows": 1, "length": 32, "runs": 2, "span": 16, "width": 16, "merged": 32, "steps": 6}
    yield Case([ordering.MergeRuns()], {"x": given}, {"y": merged}, sizes)
    last = np.array([max(np.flatnonzero(keys == key), default=-1) for key in range(20)], np.int32)
    yield Case(
        [ordering.Collect()], {"x": merged}, {"y": last}, sizes | {"keys": 20, "x_stride": 0}
    )
    # The second box covers most of the first, and the third lies apart. The rest of `y` is scratch.
    boxes, scores = (
        np.array([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]], np.float32),
        np.array([0.5, 0.9, 0.1], np.float32),
    )
    operands = {
        "boxes": boxes,
        "scores": scores,
        "limits": np.array([0.5], np.float32),
        "y": np.zeros(6, np.int32),
    }
    picks = np.array([1, 2, -1, *[np.nan] * 3], np.float32)
    yield Case(
        [ordering.Suppress()],
        operands,
        {"y": picks},
        {"rows": 1, "length": 3, "classes": 1, "most": 3},
    )
    sizes = {"count": 4, "stream": 0, "step": 0, "outer_step": 0}
    uniform = (np.array(_PHILOX_OF_ZERO, np.uint32) >> 8) / 2**24
    yield Case([Noise(is_normal=False)], {"seed": np.zeros(2, np.uint32)}, {"y": uniform}, sizes)
