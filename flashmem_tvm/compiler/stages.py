"""A graph through the passes, to launches whose kernels are not scheduled yet."""

from dataclasses import dataclass

from flashmem_tvm.compiler.options import DEFAULT_PAGE_BYTES, Options
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.arithmetic import HALF_TYPES
from flashmem_tvm.ir.calls import live_shape
from flashmem_tvm.ir.graph import Graph, map_graphs
from flashmem_tvm.lowering.entry import Signature
from flashmem_tvm.lowering.flow import Call, Flow
from flashmem_tvm.lowering.row_pages import RowPages
from flashmem_tvm.passes import pipeline
from flashmem_tvm.passes.body import Body, KernelCall, Weights
from flashmem_tvm.passes.fusion import LAYER_LAYOUTS
from flashmem_tvm.passes.winograd import Convolutions
from flashmem_tvm.support.progress import Progress, track


@dataclass(frozen=True, eq=False)
class Lowered:
    """`graph` is as the passes left it."""

    graph: Graph
    weights: Weights
    signature: Signature
    options: Options
    narrowest_bits: int
    # The sizes of the convolutions that could go by Winograd's method, the most work first.
    convolutions: tuple[str, ...] = ()

    def flow(self) -> Flow:
        page_bytes = self.options.page_bytes or DEFAULT_PAGE_BYTES
        stacks = RowPages(self.options.storage, page_bytes, page_bytes)
        return Flow(self.graph, self.weights, [shape for _, shape in self.signature.inputs], stacks)

    def calls(self) -> list[KernelCall | None]:
        """One for each launch, in order. That of a declared kernel is None."""
        return [call.kernel if isinstance(call, Call) else None for call in self.flow().calls]


def lower(graph: Graph, options: Options, progress: Progress | None = None) -> Lowered:
    if options.target.capabilities.integer_dot_products:
        raise Error(
            "`--arithmetic int8` is for the prompts of a GGUF file or a checkpoint, and this model "
            "is a graph; choose fp32 or fp16"
        )
    weights, bits = dict(graph.weights), _narrowest_bits(graph, options)
    body = Body(graph.module, weights)
    for _ in body:
        pass
    inputs = tuple(zip(graph.input_names, map(live_shape, body.inputs), strict=False))
    outputs = tuple(
        (name, graph.empty_outputs.get(name) or live_shape(result))
        for name, result in zip(graph.output_names, body.outputs(), strict=False)
    )
    # Codes would round a weight after its transform, which magnifies their error.
    can_transform = options.target.is_phone and options.precision.bits >= 16
    convolutions = Convolutions(options.winograd)
    passes = pipeline(
        weights,
        options.precision,
        options.storage,
        options.page_bytes or DEFAULT_PAGE_BYTES,
        half_activations=options.half_activations,
        for_any_shape=options.for_any_shape,
        split_weights=options.split_weights,
        band_bytes=options.target.band_bytes,
        for_phone=options.target.is_phone,
        loads_halves=options.target.is_phone and options.target.capabilities.half_arithmetic,
        convolutions=convolutions if can_transform else None,
    )
    for each in track(passes, "Running passes", progress):
        graph = map_graphs(graph, each)
    layouts = graph.module["main"].attrs[LAYER_LAYOUTS].items()
    layers = {int(number): (graph.layer_names[int(number)], each) for number, each in layouts}
    offered = tuple(name for name, _ in convolutions.offered.most_common())
    return Lowered(graph, weights, Signature(inputs, outputs, layers), options, bits, offered)


def _narrowest_bits(graph: Graph, options: Options) -> int:
    bits = [options.narrowest_bits]
    for weight in graph.weights.values():
        bits += [16] * (weight.dtype in HALF_TYPES) + ([8] if weight.codes else [])
    return min(bits)
