"""Random numbers from a counter, so that no launch needs state and every device agrees."""

import math

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import Intrinsic
from flashmem_tvm.ir import noise
from flashmem_tvm.ir.expr import ceil_div
from flashmem_tvm.ir.kernel import LANES
from flashmem_tvm.ir.sizes import Extent
from flashmem_tvm.schedules.expressions import real, word
from flashmem_tvm.schedules.recipe import Recipe, Sizes
from flashmem_tvm.schedules.writer import Writer

_ITEMS = 64
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


class Noise(Recipe[noise.Noise]):
    name = "noise"

    def groups(self, sizes: Sizes) -> Extent:
        return ceil_div(sizes["count"], _ITEMS * LANES)

    def flops(self, sizes: Sizes) -> Extent:
        return 2 * _ROUNDS * sizes["count"]

    def traffic_bytes(self, sizes: Sizes) -> Extent:
        return 4 * sizes["count"]

    def write(self, w: Writer) -> None:
        with w.launch(_ITEMS) as (group, item):
            quad = w.let(group * _ITEMS + item, "quad")
            counter = (quad, *map(w.size, ("stream", "step", "outer_step")))
            words = _philox(w, [each.astype("uint32") for each in counter])
            values = [w.let((x >> word(8)).astype("float32") * real(2**-24)) for x in words]
            if self.kernel.is_normal:
                values = [*_normal_pair(w, *values[:2]), *_normal_pair(w, *values[2:])]
            for lane, value in enumerate(values):
                with w.when(quad * LANES + lane < w.size("count")):
                    w.memory("y").store(quad * LANES + lane, value)


def _philox(w: Writer, x: list[ir.Expr]) -> list[ir.Expr]:
    seed = [w.memory("seed", "uint32").load(at) for at in range(2)]
    for turn in range(_ROUNDS):
        keys = [k + word(turn * step % (1 << 32)) for k, step in zip(seed, _KEY_STEPS, strict=True)]
        factors = list(zip(x[::2], map(word, _MULTIPLIERS), strict=True))
        high = [Intrinsic.HIGH_PRODUCT("uint32", *pair) for pair in factors]
        low = [a * b for a, b in factors]
        x = list(map(w.let, (high[1] ^ x[1] ^ keys[0], low[1], high[0] ^ x[3] ^ keys[1], low[0])))
    return x


def _normal_pair(w: Writer, u: ir.Expr, v: ir.Expr) -> list[ir.Expr]:
    radius, angle = w.let(tirx.sqrt(real(-2) * tirx.log(real(1) - u))), w.let(real(2 * math.pi) * v)
    return [radius * tirx.cos(angle), radius * tirx.sin(angle)]
