"""The Fourier transform, as audio models use it."""

from tvm import relax

from flashmem_tvm.frontends.operators.spectra import transformed
from flashmem_tvm.frontends.spans import Span
from flashmem_tvm.frontends.tensor import Tensor, Unsupported
from flashmem_tvm.frontends.tflite_format.call import Call, Complex, translates
from flashmem_tvm.ir.sizes import minimum

op = relax.op


@translates("RFFT2D")
def _rfft2d(call: Call) -> Complex:
    b, x, (height, width) = call.builder, call[0], call.required(1, "length")
    if height == 1:
        x = b.slice(x, {x.rank - 2: Span(0, minimum(x.shape[-2], 1))})
    y = transformed(b, b.reshape(x, (*x.shape, 1)), width, False, True)
    if height != 1:
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank)
        y = b.transpose(transformed(b, b.transpose(y, order), height, False, False), order)
    return Complex(*(b.select(y, x.rank, part) for part in range(2)))


@translates("COMPLEX_ABS", "REAL", "IMAG")
def _of_complex(call: Call) -> Tensor:
    b, parts = call.builder, call.inputs[0]
    if not isinstance(parts, list):
        raise Unsupported("its operand is not complex")
    if call.op == "COMPLEX_ABS":
        return b.apply(op.sqrt, b.add(*(b.multiply(part, part) for part in parts)))
    return parts[call.op == "IMAG"]
