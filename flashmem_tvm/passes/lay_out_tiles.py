"""Put each tile in the order in which the GPU reads it, in a texture or in a buffer."""

import dataclasses
import functools
import math

import numpy as np
import tvm
from tvm import ir

from flashmem_tvm.ir.expr import new_buffer, shape_of
from flashmem_tvm.ir.kernel import LANES, TEXTURE_SCOPE, Kernel
from flashmem_tvm.ir.operands import BITS, Storage
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.passes.body import Body, Weights


def LayOutTiles(weights: Weights, storage: Storage, in_words: bool = False) -> tvm.transform.Pass:
    """Takes a module whose weights are cut. Narrow rows are packed as `ir.operands` describes.

    In a texture, a tile is a run of *strips*: a strip is four rows of four columns, as four texels
    one above the other. Strips fill the image from left to right, so tiles of any shape pack
    without gaps, and what neighbouring work items read together is near in both directions.
    With `in_words`, a texture's 4-bit codes lie in integers, wherever a tile fills whole strips.
    """

    @tvm.transform.module_pass(opt_level=0, name="flashmem.LayOutTiles")
    def lay_out_tiles(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        body = Body(module, weights)
        functions: dict[ir.GlobalVar, ir.GlobalVar] = {}
        tiles: dict[ir.Expr, ir.Var] = {}
        for variable, value in body:
            call = body.kernel_call(value)
            if call is None or (position := call.kernel.tiled_input) is None:
                body.keep(variable, value)
                continue
            if call.function not in functions:
                name = f"{call.function.name_hint}_{storage.value}"
                functions[call.function] = body.add_kernel(
                    _kernel(call.kernel, position, storage, in_words), name
                )
            operands, tile = list(call.inputs), call.inputs[position]
            if tile not in tiles:
                tiles[tile] = body.add_weight(_laid_out(weights[tile.name], storage, in_words))
            operands[position] = tiles[tile]
            launch = body.emit_launch(functions[call.function], operands, call.tile, call.previous)
            body.replace(variable, launch)
        return body.finish()

    return lay_out_tiles


def _stored(
    shape: tuple[int, ...], dtype: str, storage: Storage, in_words: bool
) -> tuple[tuple[int, ...], str]:
    unit = "uint8" if BITS[dtype] < 8 else "uint32" if dtype == "bfloat16" else dtype
    if in_words and (dtype, storage) == ("uint4", Storage.TEXTURE) and shape[1] % (8 * LANES) == 0:
        unit = "uint32"
    size = math.prod(shape) * BITS[dtype] // (8 * np.dtype(unit).itemsize)
    return (size // LANES**2, LANES, LANES) if storage is Storage.TEXTURE else (size,), unit


def _packed(rows: np.ndarray, bits: int) -> np.ndarray:
    """As many rows of `bits` in each as its type has room for."""
    count = 8 * rows.itemsize // bits
    return functools.reduce(np.bitwise_or, (rows[at::count] << at * bits for at in range(count)))


def _laid_out(tile: Weight, storage: Storage, in_words: bool) -> Weight:
    shape, dtype = _stored(tile.shape, tile.dtype, storage, in_words)

    def read() -> np.ndarray:
        rows = tile.read().reshape(-1, tile.shape[2])
        if tile.dtype == "bfloat16":
            rows = _packed(rows.view(np.uint16).astype(np.uint32), 16)
        elif tile.dtype == "uint4":
            rows = _packed(rows.astype(dtype), 4)
        elif (bits := BITS[tile.dtype]) < 8:
            rows = np.vstack([_packed(rows & 15, 4), _packed(rows >> 4, bits - 4)])
        if storage is Storage.TEXTURE:
            # Moving whole texels is several times faster than moving their channels.
            texels = rows.view(f"V{LANES * rows.itemsize}").reshape(
                -1, LANES, tile.shape[2] // LANES
            )
            rows = np.ascontiguousarray(texels.transpose(0, 2, 1)).view(dtype)
        return rows.reshape(shape)

    return Weight(tile.name, shape, dtype, read)


def _kernel(kernel: Kernel, position: int, storage: Storage, in_words: bool) -> Kernel:
    old, scope = kernel.inputs[position], TEXTURE_SCOPE if storage is Storage.TEXTURE else ""
    new = new_buffer("w", *_stored(shape_of(old), str(old.dtype), storage, in_words), scope)
    operands = tuple(
        dataclasses.replace(each, storage=storage) if each.position == position else each
        for each in kernel.operands
    )
    return dataclasses.replace(kernel.with_input(position, new), operands=operands)
