"""The two kernels that probes have of their own, for the APIs that a package has."""

import dataclasses

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.codegen.kernels import generate
from flashmem_tvm.codegen.targets import TARGETS, Api
from flashmem_tvm.package.program import Kernel, Program
from flashmem_tvm.schedules.expressions import QUAD, div, mod, word
from flashmem_tvm.schedules.writer import Writer

WIDTH_TEXELS, COPY_GROUP_SIZE = 256, 32


def spin_kernel(like: Program) -> Kernel:
    """Takes the arena and a count of steps, which keep the device busy. It never writes."""
    w = Writer()
    with IRBuilder() as builder, T.prim_func(s_tir=True), w.launch(1) as (group, _):
        arena, steps = w.memory("arena", "uint32").pointer, w.size("steps")
        state = w.private(1, group.astype("uint32"))
        with w.loop(steps, unroll=1):
            state[0] = (state[0] ^ state[0] >> word(15)) * word(747796405) | word(1)
        with w.when(tirx.all(steps > 0, tirx.EQ(state[0], word(0)))):
            T.evaluate(Intrinsic.STORE("void", arena, group, state[0]))
    return _generated([arena, steps], builder, like, "probe_spin", 1)


def copy_kernel(like: Program) -> Kernel:
    """Takes a buffer, and an image that it copies that to."""
    w = Writer()
    with (
        IRBuilder() as builder,
        T.prim_func(s_tir=True),
        w.launch(COPY_GROUP_SIZE) as (group, item),
    ):
        source, image = w.memory("source").pointer, w.memory("image", is_texture=True).pointer
        at = w.let(group * COPY_GROUP_SIZE + item)
        place = mod(at, WIDTH_TEXELS), div(at, WIDTH_TEXELS)
        T.evaluate(Intrinsic.WRITE_TEXEL("void", image, *place, Intrinsic.LOAD(QUAD, source, at)))
    return _generated([source, image], builder, like, "probe_copy", COPY_GROUP_SIZE)


def _generated(
    parameters: list[ir.Var], builder: IRBuilder, like: Program, name: str, group_size: int
) -> Kernel:
    has_shaders, has_sources = (
        any(k.shader for k in like.kernels),
        any(k.source for k in like.kernels),
    )
    api = Api.OPENCL if not has_shaders else Api.BOTH if has_sources else Api.VULKAN
    target = dataclasses.replace(TARGETS["gpu"], api=api)
    return generate(tirx.PrimFunc(parameters, builder.get().body), target, name, group_size, 0)
