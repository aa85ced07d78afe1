"""The instructions of a kernel's inner loop, from Mesa's listing for Adreno."""

import re
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """One turn's instructions, by name. One that repeats counts each time, and so does a `nop`."""

    mix: Counter[str]

    @property
    def instructions(self) -> int:
        return self.mix.total()

    @property
    def multiply_adds(self) -> int:
        return self.mix["mad.f32"] + self.mix["mad.f16"] + self.mix["dp4acc"]

    @property
    def loads(self) -> int:
        return sum(count for name, count in self.mix.items() if re.match("i?sam|ld", name))

    @property
    def conversions(self) -> int:
        """Of integers to floats."""
        return self.mix["cov.s32f32"] + self.mix["cov.u32f32"]

    @property
    def products(self) -> int:
        """The first of a sum's products has nothing to add to."""
        return self.multiply_adds + self.mix["mul.f"]


def busiest_loop(listing: str) -> Loop | None:
    """Of the loops that hold no other, the one that multiplies what it loads most."""
    lines = [line.strip() for line in listing.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if re.fullmatch(r"l\d+:", line)}
    ends = {
        labels[jump[1]]: at
        for at, line in enumerate(lines)
        if (jump := re.search(r"#(l\d+)", line)) and labels[jump[1]] < at
    }
    loops = [
        _loop(lines[start : end + 1])
        for start, end in ends.items()
        if not any(start < other and ends[other] <= end for other in ends)
    ]
    return max(loops, key=lambda each: each.loads * each.products, default=None)


def _loop(lines: list[str]) -> Loop:
    mix: Counter[str] = Counter()
    for line in lines:
        if not line.endswith(":"):
            repeats = re.search(r"\(rpt(\d)\)", line)
            name = re.sub(r"^(\([^)]*\) ?)*", "", line).split()[0]
            mix["dp4acc" if name.startswith("dp4acc") else name] += 1 + int(
                repeats[1] if repeats else 0
            )
    return Loop(mix)
