"""What a schedule rule is."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from flashmem_tvm.codegen.targets import Api, Target
from flashmem_tvm.ir.kernel import Kernel, Kind
from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.schedules.code import Code
from flashmem_tvm.schedules.workload import describe

# A value for each of a rule's knobs. Beside those, it may have this switch, as 1.
Setting = Mapping[str, int]
TEXTURED = "textured"


class Rule(ABC):
    """One way of mapping a kind of kernel to work groups. Every setting that fits is correct."""

    kind: ClassVar[Kind]
    name: ClassVar[str]
    knobs: ClassVar[Mapping[str, tuple[int, ...]]]

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target

    @abstractmethod
    def operator_class(self) -> OperatorClass: ...

    @abstractmethod
    def fits(self, setting: Setting) -> bool:
        """Whether `setting` keeps to the target's limits and is not plainly wasteful."""

    @abstractmethod
    def default(self) -> Setting: ...

    def estimate(self, setting: Setting) -> float:
        """A guess at the time, in any unit, that steers the tuner until it has measured enough."""
        return 1.0

    def settings(self) -> list[Setting]:
        """Every setting that fits."""
        grid = itertools.product(*self.knobs.values())
        return list(filter(self.fits, (dict(zip(self.knobs, each, strict=True)) for each in grid)))

    def accepts(self, setting: Setting) -> bool:
        """Like `fits`, for a setting that comes from a file."""
        is_known = all(setting.get(knob) in values for knob, values in self.knobs.items())
        return is_known and len(setting) == len(self.knobs) and self.fits(setting)

    def viewed(self, setting: Setting) -> tuple[int, ...]:
        """The positions of the inputs that `setting` reads through a texture."""
        return ()

    def workload(self) -> str:
        """A name that kernels share when they are best scheduled alike, in whatever model."""
        kernel = self.kernel
        axes = kernel.all_axes
        sizes = "x".join(str(axis.extent) for axis in axes)
        half = "+half" * self.target.capabilities.half_arithmetic
        api = "+vulkan" * (self.target.api is Api.VULKAN)
        text = f"{self.target.name}{half}{api} {describe(kernel)}"
        return f"{self.name}-{sizes}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    @abstractmethod
    def write(self, code: Code, setting: Setting) -> None: ...


def typical(samples: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """For a knob that grows with the sizes, this sample's choice is the least wrong at worst."""
    return samples[len(samples) // 2]


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def without_textures(setting: Setting) -> Setting:
    return {knob: value for knob, value in setting.items() if knob != TEXTURED}
