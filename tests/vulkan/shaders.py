"""The kernels of the hand-made packages, as shaders."""

import inspect

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.codegen.kernels import generate
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.ir.expr import cast
from flashmem_tvm.ir.kernel import TEXTURE_SCOPE
from flashmem_tvm.schedules.expressions import QUAD, WORDS, bits_as, spread, word
from flashmem_tvm.schedules.writer import Writer

_MODULUS = 251
_POINTERS = {
    **dict.fromkeys(("arena", "biases", "to", "source"), ("float32", "global")),
    **{"flags": ("int32", "global"), "page": ("float32", TEXTURE_SCOPE)},
}


def _store(*arguments):
    T.evaluate(Intrinsic.STORE("void", *arguments))


def _layer(w, i, arena, at, page, rows, scale, biases, bias):
    v = w.private(1, Intrinsic.LOAD(QUAD, arena, at + i) + Intrinsic.LOAD(QUAD, biases, bias + i))
    with w.loop(rows) as row:
        texel = Intrinsic.READ_TEXEL(QUAD, page, i, row) * spread(cast(scale, "float32"))
        whole = cast(v[0] * spread(3) + tirx.nearbyint(texel), "int32x4")
        v[0] = cast(tirx.Mod(whole, tirx.Broadcast(_MODULUS, 4)), QUAD)
    _store(arena, at + i, v[0])


def _add(w, i, to, to_at, source, from_at, count, factor, keep):
    old = tirx.Select(tirx.NE(keep, 0), Intrinsic.LOAD(QUAD, to, to_at + i), spread(0))
    added = Intrinsic.LOAD(QUAD, source, from_at + tirx.truncmod(i, count))
    _store(to, to_at + i, old + added * spread(cast(factor, "float32")))


def _negative(w, i, flags, flag):
    with w.when(tirx.EQ(i, 0)):
        _store(
            flags, flag, cast(bits_as("float32", Intrinsic.LOAD("int32", flags, i)) < 0, "int32")
        )


def _words(w, i, arena, page, rows):
    v, modulus = w.private(1, cast(Intrinsic.LOAD(QUAD, arena, i), WORDS)), spread(word(_MODULUS))
    with w.loop(rows) as row:
        texel = tirx.Mod(Intrinsic.READ_TEXEL(WORDS, page, i, row), modulus)
        v[0] = tirx.Mod(v[0] * spread(word(3)) + texel, modulus)
    _store(arena, i, cast(v[0], QUAD))


def shader_of(name, group_size):
    def variable(name):
        if name not in _POINTERS:
            return ir.Var(name, "int32")
        return ir.Var(name, ir.PointerType(ir.PrimType(_POINTERS[name][0]), _POINTERS[name][1]))

    write, w = globals()[f"_{name}"], Writer()
    parameters = list(map(variable, list(inspect.signature(write).parameters)[2:]))
    with IRBuilder() as builder, T.prim_func(s_tir=True), w.launch(group_size) as (group, item):
        write(w, w.let(group * group_size + item), *parameters)
    function = tirx.PrimFunc(parameters, builder.get().body)
    return generate(function, Options.parse(api="vulkan").target, name, group_size, 0).shader
