"""A decoder's layers, from token ids to the last token's logits."""

from dataclasses import dataclass

from tvm import ir, tirx

from flashmem_tvm.frontends.language import description as d
from flashmem_tvm.frontends.language.attending import Attending
from flashmem_tvm.frontends.language.mixing import mix
from flashmem_tvm.frontends.language.net import Net, multiplied
from flashmem_tvm.frontends.language.recurrent import delta_rule, short_convolution
from flashmem_tvm.ir.declared import Activation
from flashmem_tvm.ir.listing import Port, Rows
from flashmem_tvm.ir.sizes import Extent


@dataclass(frozen=True)
class _Times:
    factor: float

    def __call__(self, x: ir.Expr) -> ir.Expr:
        return x * tirx.const(self.factor, "float32")


def has_state(block: d.Block) -> bool:
    return is_recurrent(block) or (isinstance(block, d.Attention) and block.shares is None)


def is_recurrent(block: d.Block) -> bool:
    return isinstance(block, d.ShortConvolution | d.DeltaRule)


def run_decoder(net: Net, decoder: d.Decoder, ids: Port, is_long: Extent, logits: Rows) -> None:
    """What comes after the last block with a state is done for the last token alone."""
    x = net.look_up(decoder.embedding, ids, decoder.embedding_scale)
    inputs = []
    if extra := decoder.layer_embedding:
        own = net.look_up(extra.table, ids, extra.table_scale)
        inputs = [net.norm(net.linear(x, extra.projection), extra.norm, residual=own)]
    branches = [(at, each) for at, layer in enumerate(decoder.layers) for each in layer.branches]
    attend = Attending(net, is_long)
    for number, (at, branch) in enumerate(branches):
        layer = decoder.layers[at]
        scale = layer.scale if branch is layer.branches[-1] else 1.0
        block, y = branch.block, net.norm(x, branch.before)
        # These are added by a block's last launch, unless a norm comes between.
        residual, factor = (x, branch.scale) if branch.after is None else (None, 1.0)
        if isinstance(block, d.Mixture):
            y = mix(net, y, block, residual, factor)
        else:
            y, output = _before_output(net, y, block, at, attend, inputs)
            y = net.linear(y, output, residual=residual, scale=factor)
        if branch.after is not None:
            x = net.norm(y, branch.after, factor=branch.scale, residual=x, scale=scale)
        else:
            x = y if scale == 1 else net.map(_Times(scale), y)
        if not any(has_state(later.block) for _, later in branches[number + 1 :]):
            x, *inputs = net.keep_last(x, *inputs)
    x = net.norm(x, decoder.norm)
    net.linear(x, decoder.head, into=logits, scale=decoder.logit_scale, soft_cap=decoder.logit_cap)


def _before_output(
    net: Net, x: Rows, block: d.Block, layer: int, attend: Attending, inputs: list[Rows]
) -> tuple[Rows, d.Linear]:
    """A block's last product, and its operand."""
    match block:
        case d.Attention():
            return attend(x, block, layer), block.output
        case d.FeedForward():
            return net.gated(x, block.gate, block.up, Activation(block.activation)), block.down
        case d.LayerInput():
            y = net.linear(x, block.gate, activation=Activation(block.activation))
            return net.map(multiplied, y, inputs[0].part(layer * y.width, y.width)), block.output
        case d.ShortConvolution():
            return short_convolution(net, x, block), block.output
    assert isinstance(block, d.DeltaRule)
    return delta_rule(net, x, block), block.output
