"""Scheduling a declared kernel, by the recipe for its kind."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.kernels import generate
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.errors import Error
from flashmem_tvm.ir import choices, declared, noise, ordering
from flashmem_tvm.ir.recurrence import Convolution, DeltaRule
from flashmem_tvm.ir.selection import JoinSelection, SelectParts
from flashmem_tvm.package import program
from flashmem_tvm.schedules import (
    append,
    attention,
    recurrence,
    routing,
    rowwise,
    selection,
    split_attention,
)
from flashmem_tvm.schedules.chosen import chosen_recipe
from flashmem_tvm.schedules.direct_product import product_recipe
from flashmem_tvm.schedules.noise import Noise
from flashmem_tvm.schedules.ordering import Collect, MergeRuns, Suppress
from flashmem_tvm.schedules.recipe import Recipe
from flashmem_tvm.schedules.vector_product import VectorProduct
from flashmem_tvm.schedules.writer import Memory, Writer

RECIPES: dict[type[declared.Declared], Callable[[Any, Target], Recipe[Any]]] = {
    declared.Product: product_recipe,
    declared.Quantise: rowwise.Quantise,
    declared.VectorProduct: VectorProduct,
    declared.Unpack: rowwise.Unpack,
    declared.Normalise: rowwise.Normalise,
    declared.Map: rowwise.Map,
    declared.Angles: rowwise.Angles,
    declared.Append: append.Append,
    declared.MoveRows: append.MoveRows,
    declared.Attention: attention.Attention,
    declared.SplitAttention: split_attention.SplitAttention,
    declared.JoinSplits: split_attention.JoinSplits,
    SelectParts: selection.SelectParts,
    JoinSelection: selection.JoinSelection,
    Convolution: recurrence.Convolution,
    DeltaRule: recurrence.DeltaRule,
    choices.Route: routing.Route,
    choices.Tally: routing.Tally,
    choices.Chosen: chosen_recipe,
    choices.Mix: routing.Mix,
    noise.Noise: Noise,
    ordering.MergeRuns: MergeRuns,
    ordering.Collect: Collect,
    ordering.Suppress: Suppress,
}


@dataclass(frozen=True)
class Written:
    """Its arguments are each distinct pointer, then each memory's offset, and then the sizes."""

    recipe: Recipe[Any]
    code: program.Kernel
    memories: tuple[Memory, ...]
    sizes: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def write_declared(
    kernel: declared.Declared, target: Target, together: frozenset[str] = frozenset()
) -> Written:
    """`together` names operands that every launch has in one buffer."""
    recipe, w = RECIPES[type(kernel)](kernel, target), Writer(together, target)
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        recipe.write(w)
    if w.local_bytes > target.local_bytes:
        raise Error(
            f"this model's {recipe.name} kernel needs {w.local_bytes} bytes of local memory and "
            f"the target {target.name} has {target.local_bytes}; compile for another target"
        )
    memories = tuple(w.memories.values())
    pointers = dict.fromkeys(each.pointer for each in memories)
    offsets = [each.offset for each in memories]
    function = tirx.PrimFunc([*pointers, *offsets, *w.sizes.values()], builder.get().body)
    code = generate(function, target, recipe.name, w.group_size, w.local_bytes)
    return Written(recipe, code, memories, tuple(w.sizes))
