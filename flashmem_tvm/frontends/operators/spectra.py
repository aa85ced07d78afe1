"""Fourier transforms, as products with tables, and the filters that follow them."""

from typing import Any

import numpy as np
from tvm import relax

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.operators.node import Node, converts, from_front, numpy_type
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Misfit, Tensor, compute_type
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.weights import Weight


def transformed(b: Builder, x: Tensor, length: int, is_inverse: bool, is_onesided: bool) -> Tensor:
    """`x` ends in an axis of samples, and one with their real and perhaps imaginary parts."""
    if length < 1 or x.shape[-1] not in (1, 2):
        raise Misfit(f"a signal of shape {x.shape} has no transform of length {length}")
    is_real, half = is_inverse and is_onesided, length // 2 + 1
    # Padding with zeros adds nothing to a sum, so only cropping takes any work.
    live, parts = sizes.minimum(x.shape[-2], half if is_real else length), x.shape[-1]
    count, results = sizes.bound(live), half if is_onesided and not is_real else length
    shape = count * parts, results * (2 - is_real)
    limits.check_shape("the table of a Fourier transform", shape)

    def read() -> np.ndarray:
        turns = np.outer(np.arange(count), np.arange(results)) % length / length
        waves = np.exp(2j * np.pi * turns) / length if is_inverse else np.exp(-2j * np.pi * turns)
        if is_real:  # Each frequency but the lowest and the highest stands for its mirror too.
            waves[1 : (length + 1) // 2] *= 2
        waves = np.stack([waves, 1j * waves][:parts], 1)
        return np.stack([waves.real, waves.imag][: 2 - is_real], 3).astype("f4").reshape(shape)

    table = b.slice(
        Tensor.from_weight(Weight("fourier", shape, "float32", read)), {0: Span(0, live * parts)}
    )
    rows = b.reshape(b.slice(x, {x.rank - 2: Span(0, live)}), (*x.shape[:-2], live * parts))
    return b.reshape(b.apply(relax.op.matmul, rows, table), (*x.shape[:-2], results, 2 - is_real))


@converts("DFT")
def _dft(node: Node) -> Tensor:
    b, x, (is_inverse, is_onesided) = (
        node.builder,
        node[0],
        (bool(node.attrs[n]) for n in ("inverse", "onesided")),
    )
    axis = from_front((node.numbers(2, "axis") or [-2])[0], x.rank)
    own = 2 * (x.shape[axis] - 1) if is_inverse and is_onesided else x.shape[axis]
    (length,) = node.numbers(1, "length") or [own]
    order = [*(at for at in range(x.rank - 1) if at != axis), axis, x.rank - 1]
    y = transformed(b, b.transpose(x, order), int(length), is_inverse, is_onesided)
    return b.transpose(y, map(order.index, range(x.rank)))


@converts("STFT")
def _stft(node: Node) -> Tensor:
    b, x, window, (step,) = node.builder, node[0], node.optional(2), node.required(1, "frame step")
    x = b.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    (length,) = node.numbers(3, "frame length") or [int(window.size if window else x.shape[1])]
    if step < 1:
        raise Misfit(f"its frame step is {step}")
    b.require(sizes.less(length - 1, x.shape[1]), f"{x.shape[1]} samples hold no frame of {length}")

    def sample(at: Any) -> tuple[Any, ...]:
        return at[0], at[1] * step + at[2], at[3]

    shape = x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]
    frames = b.view("frames", x, shape, sample)
    frames = b.multiply(frames, b.reshape(window, (length, 1))) if window else frames
    return transformed(b, frames, length, False, bool(node.attrs["onesided"]))


@converts("MelWeightMatrix")
def _mel_weights(node: Node) -> Tensor:
    """Triangles between whole frequency bins, which are evenly spaced in mels."""
    count, length, rate, *ends = (node.known(x, "parameters").item() for x in node.tensors)
    limits.check_shape("the result of MelWeightMatrix", (length // 2 + 1, count))
    first, last = np.log1p(np.array(ends) / 700)
    logs = np.linspace(first, last, count + 2, endpoint=False)
    edges, bins = (length + 1) * 700 * np.expm1(logs) // rate, np.arange(length // 2 + 1)[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (
        (bins - low) / np.maximum(middle - low, 1),
        (high - bins) / np.maximum(high - middle, 1),
    )
    weights = np.select([bins < middle, bins > middle], [rising, falling], 1).clip(0)
    return Tensor.from_array(weights, compute_type(numpy_type(node.attrs["output_datatype"]).name))
