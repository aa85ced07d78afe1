"""The Fourier transform, as audio models use it."""

import numpy as np
from tvm import relax

from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.builder import Builder
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, Complex, translates
from flashmem_tvm.ir.sizes import bound, minimum
from flashmem_tvm.ir.weights import Weight

op = relax.op


def _waves(samples: int, frequencies: int, length: int) -> Complex:
    """exp(-2 pi i sample frequency / length)."""
    limits.check_shape("the table of RFFT2D", (samples, frequencies))

    def part(wave: np.ufunc) -> Tensor:
        def read() -> np.ndarray:
            turns = np.outer(np.arange(samples), np.arange(frequencies)) % length / length
            return np.asarray(wave(-2 * np.pi * turns), np.float32)

        return Tensor.from_weight(Weight("fourier", (samples, frequencies), "float32", read))

    return Complex(part(np.cos), part(np.sin))


def _transformed(b: Builder, x: Tensor, waves: Complex) -> Complex:
    """Along the last axis."""
    kept = {0: Span(0, x.shape[-1])}
    return Complex(*(b.apply(op.matmul, x, b.slice(part, kept)) for part in waves))


@translates("RFFT2D")
def _rfft2d(call: Call) -> Complex:
    """Padding with zeros adds nothing to a sum, so only cropping takes any work."""
    b, x, (height, width) = call.builder, call[0], call.required(1, "length")
    rows, columns = minimum(x.shape[-2], height), minimum(x.shape[-1], width)
    x = b.slice(x, {x.rank - 2: Span(0, rows), x.rank - 1: Span(0, columns)})
    across = _transformed(b, x, _waves(bound(columns), width // 2 + 1, width))
    if height == 1:
        return across
    order, waves = (*range(x.rank - 2), x.rank - 1, x.rank - 2), _waves(bound(rows), height, height)
    p, q = (_transformed(b, b.transpose(part, order), waves) for part in across)
    parts = b.subtract(p.real, q.imaginary), b.add(p.imaginary, q.real)
    return Complex(*(b.transpose(part, order) for part in parts))


@translates("COMPLEX_ABS", "REAL", "IMAG")
def _of_complex(call: Call) -> Tensor:
    b, parts = call.builder, call.inputs[0]
    if not isinstance(parts, list):
        raise Unsupported("its operand is not complex")
    if call.op == "COMPLEX_ABS":
        return b.apply(op.sqrt, b.add(*(b.multiply(part, part) for part in parts)))
    return parts[call.op == "IMAG"]
