"""What every front end returns."""

from dataclasses import dataclass

import tvm

from flashmem_tvm.ir.weights import Weight

# Optional attributes of `main`.
# How many more inputs follow the named ones, and how many more outputs. These are state: each such
# output is the matching input of the next run.
STATES = "flashmem.states"
# A message for each int32 output after those; the run fails with it unless the output is 0.
GUARDS = "flashmem.guards"
# For each variable that is a tensor of the user's model, its position in `layer_names`.
LAYERS = "flashmem.layers"


@dataclass(frozen=True)
class Graph:
    """A model as Relax, with its weights left on disk.

    `module["main"]` is one dataflow block of Relax operators with static shapes, and returns a
    tuple with one tensor for each of `output_names`. Its parameters are the inputs, in the order of
    `input_names`, and then the weights; its attribute `num_input` counts the former. `weights` is
    keyed by parameter name. Names in the IR are our own, so a model's names never reach a kernel.
    Constants in the IR are small: anything over 1 KiB is a weight.
    """

    module: tvm.IRModule
    weights: dict[str, Weight]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    layer_names: tuple[str, ...] = ()
