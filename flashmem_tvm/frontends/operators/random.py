"""Random operators. A model that has any gets one more input, the seed."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from flashmem_tvm.frontends.operators.node import Node, converts, numpy_type
from flashmem_tvm.frontends.tensor import Tensor, Unsupported, compute_type, require_device_type
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.noise import Noise
from flashmem_tvm.ir.sizes import Extent

op = relax.op


def _draw(node: Node, shape: Sequence[Extent], is_normal: bool = False) -> Tensor:
    """Nodes with the same `seed` attribute draw alike. All others differ, as do a loop's steps."""
    b = node.builder
    if len(b.loop_steps) > 2:
        raise Unsupported("it lies inside more than two loops")
    b.check_result(shape)
    outer_step, step = [0, 0, *b.loop_steps][-2:]
    if (own := node.attrs.get("seed")) is None:
        stream = next(b.streams)
    else:
        stream = int(np.float32(own).view(np.uint32)) % (1 << 30) + (1 << 30)
    live = {"count": sizes.product(shape), "stream": stream, "step": step, "outer_step": outer_step}
    return b.launch(Noise(is_normal), {"seed": b.seed()}, "y", tuple(shape), live)


def _result_type(node: Node, default: str) -> str:
    dtype = numpy_type(node.attrs["dtype"]).name if "dtype" in node.attrs else default
    require_device_type(compute_type(dtype))
    return dtype


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> Tensor:
    b, attrs = node.builder, node.attrs
    shape = node[0].shape if node.inputs else attrs["shape"]
    if "Normal" in node.op:
        x = b.add(b.multiply(_draw(node, shape, is_normal=True), attrs["scale"]), attrs["mean"])
    else:
        x = b.add(b.multiply(_draw(node, shape), attrs["high"] - attrs["low"]), attrs["low"])
    return b.convert(x, _result_type(node, "float32"))


@converts("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    b, chances = node.builder, node[0]
    require_device_type(chances.dtype)
    is_one = b.apply(op.less, _draw(node, chances.shape), chances)
    return b.convert(is_one, _result_type(node, chances.dtype))


@converts("Multinomial")
def _multinomial(node: Node) -> Tensor:
    """The best of the logits plus Gumbel noise is a draw from their softmax."""
    b, (rows, classes) = node.builder, node[0].shape
    uniform = b.add(_draw(node, (rows, node.attrs["sample_size"], classes)), 2.0**-26)
    noise = b.apply(op.log, b.apply(op.negative, b.apply(op.log, uniform)))
    scores = b.subtract(b.reshape(node[0], (rows, 1, classes)), noise)
    (best,) = node.as_standard("ArgMax", scores, axis=2, keepdims=0)
    return b.cast(best, _result_type(node, "int32"))
