"""The kinds of GPU that a package can be compiled for."""

from dataclasses import dataclass
from enum import Enum

from flashmem_tvm.errors import Error


class Api(Enum):
    """What a package's kernels are printed for."""

    OPENCL = "opencl"
    VULKAN = "vulkan"
    BOTH = "both"


@dataclass(frozen=True)
class Capabilities:
    """What kernels may use beyond what every GPU has. A device that lacks one cannot run them."""

    # Matmuls then multiply and add in float16, so only the user can turn this on.
    half_arithmetic: bool = False
    subgroups: bool = False
    integer_dot_products: bool = False


@dataclass(frozen=True)
class Target:
    """Limits that kernels keep to, and the traits that choose their default schedules."""

    name: str
    max_group_size: int
    local_bytes: int
    max_image_height: int
    cores: int
    # Work items needed to keep the device busy; below this, reductions are split.
    busy_items: int
    # Accumulators, in RGBA vectors, that a work item can hold without spilling.
    register_quads: int
    # Whether local memory is faster than the cache, so that operands are worth staging there.
    fast_local_memory: bool
    # Unless 0, the most work in one launch: a few milliseconds, so that frames are drawn between.
    launch_flops: int = 0
    capabilities: Capabilities = Capabilities()
    api: Api = Api.OPENCL

    @property
    def band_bytes(self) -> int:
        """The least that a band's largest tensor has, so that its launch still fills the device."""
        return 128 * self.busy_items


TARGETS = {
    target.name: target
    for target in (
        Target("gpu", 256, 32 << 10, 16384, 132, 32768, 16, fast_local_memory=True),
        Target(
            "adreno", 256, 16 << 10, 16384, 12, 8192, 8, fast_local_memory=False, launch_flops=10**9
        ),
        Target(
            "mali",
            64,
            16 << 10,
            16384,
            16,
            4096,
            4,
            fast_local_memory=False,
            launch_flops=10**9 // 2,
        ),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]
