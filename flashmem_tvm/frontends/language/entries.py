"""The four entries of a decoder's package, which docs/text-format.md describes."""

from dataclasses import dataclass

from flashmem_tvm.encodings import Precision
from flashmem_tvm.frontends.language.blocks import is_recurrent, run_decoder
from flashmem_tvm.frontends.language.description import Attention, Decoder
from flashmem_tvm.frontends.language.net import FLOAT_BYTES, Choices, Net
from flashmem_tvm.frontends.language.stock import Kept, Stock, padded
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.listing import Call, Listing, Port, Room, Rows
from flashmem_tvm.ir.selection import CANDIDATES, JoinSelection, SelectParts
from flashmem_tvm.ir.sizes import Variable


@dataclass(frozen=True)
class Entries:
    """The first listing uses every weight. The first part of the state is the logits."""

    listings: tuple[Listing, ...]
    state: tuple[Kept, ...]
    candidates: int
    rewindable_tokens: int
    switch_length: int


def list_entries(decoder: Decoder, precision: Precision, choices: Choices) -> Entries:
    stock, length = Stock(decoder, precision), choices.max_length
    width = padded(decoder.vocabulary)
    logits = Rows(stock.state("logits", width * FLOAT_BYTES), decoder.vocabulary, width)
    blocks = decoder.blocks
    rotaries = [each.rotary for each in blocks if isinstance(each, Attention) and each.rotary]
    switch = max(
        (each.switch_length for each in rotaries if each.switch_length < length), default=0
    )

    start, total = Variable("start", 0, length - 1), Variable("total", 1, length)
    places = [Port("start", "int32", 1, value=start)]
    places += [Port("total", "int32", 1, value=total)] * (switch > 0)
    is_long = sizes.less(switch, sizes.of(total)) if switch else 0

    def run(count: int | Variable) -> tuple[Net, Port]:
        tokens = sizes.of(count) if isinstance(count, Variable) else count
        net, ids = Net(stock, choices, sizes.of(start), tokens), Port("ids", "int32", count)
        run_decoder(net, decoder, ids, is_long, logits)
        return net, ids

    tokens = Variable("tokens", 1, choices.chunk)
    (one, one_id), (many, ids) = run(1), run(tokens)
    fits = sizes.less(sizes.of(start) + sizes.of(tokens), length + 1)
    full = f"the cache holds {length} tokens; feed fewer, or compile with a larger max_length"
    select = _selection(logits)
    decode = Listing(
        "decode",
        (one_id, *places, *select.inputs),
        select.outputs,
        tuple(one.lookups),
        (*one.calls, *select.calls),
    )
    # The last call makes the logits.
    prefill, feed = (
        Listing(name, (ids, *places), (), tuple(many.lookups), tuple(calls), ((fits, full),))
        for name, calls in (("prefill", many.calls), ("feed", many.calls[:-1]))
    )
    state = tuple(stock.kept.values())
    rewindable = min((part.tokens for part in state[1:]), default=length)
    return Entries(
        (decode, prefill, feed, select),
        state,
        min(CANDIDATES, decoder.vocabulary),
        0 if any(map(is_recurrent, blocks)) else rewindable,
        switch,
    )


def _selection(logits: Rows) -> Listing:
    kernel = SelectParts(logits.width, min(CANDIDATES, logits.width))
    words, results = Variable("seen_words", 0, ceil_div(logits.width, 32)), 2 * kernel.count + 1
    sampling, seen, parts, y = map(Room, (8, 4 * words.high, kernel.parts_bytes, 4 * results))
    operands = {"x": logits.room, "sampling": sampling, "seen": seen, "parts": parts, "y": y}
    given = {"seen_words": sizes.of(words)}
    return Listing(
        "select",
        (Port("sampling", "float32", 2, sampling), Port("seen", "uint32", words, seen)),
        (Port("candidates", "int32", results, y),),
        (),
        (Call(kernel, operands, given), Call(JoinSelection(kernel), operands, given)),
    )
