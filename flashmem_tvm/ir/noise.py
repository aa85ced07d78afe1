"""The declared kernel that draws random numbers."""

from dataclasses import dataclass

from flashmem_tvm.ir.declared import Declared


@dataclass(frozen=True)
class Noise(Declared):
    """Fills `y` with `count` floats, uniform in [0, 1) or standard normal, from the int64 `seed`.

    Elements 4i to 4i + 3 come from Philox 4x32-10, with the seed as its key and the counter i,
    `stream`, `step`, `outer_step`. The upper 24 bits of a word make a uniform number. Each pair of
    those, u and v, gives sqrt(-2 log(1 - u)) times the cosine and the sine of 2 pi v.
    """

    is_normal: bool
