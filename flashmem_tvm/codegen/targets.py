"""The kinds of GPU that a package can be compiled for."""

from dataclasses import dataclass
from enum import Enum

from flashmem_tvm.errors import Error

# Adreno gives out local memory as if a smaller group had this many items.
_WAVE_ITEMS = 128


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
    # A prompt's products then round their activations to 8 bits, so the same holds.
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
    # Unless 0, all the registers of a work item that keeps a phone's occupancy, in such vectors.
    register_room: int = 0
    # Unless 0, the local memory that each work item may bring without halving the occupancy.
    item_local_bytes: int = 0
    # Whether one instruction makes a float of any byte of a word.
    converts_bytes: bool = False
    capabilities: Capabilities = Capabilities()
    api: Api = Api.OPENCL

    @property
    def is_phone(self) -> bool:
        return self.register_room != 0

    @property
    def stages(self) -> bool:
        """Whether local memory is on the chip, so that what a group computes may stay there."""
        return self.fast_local_memory or self.item_local_bytes != 0

    def local_room(self, items: int) -> int:
        """The local memory of a group of this size that keeps the occupancy."""
        if not self.item_local_bytes:
            return self.local_bytes
        return min(self.item_local_bytes * max(items, _WAVE_ITEMS), self.local_bytes)

    @property
    def band_bytes(self) -> int:
        """The least that a band's largest tensor has, so that its launch still fills the device."""
        return 128 * self.busy_items


TARGETS = {
    target.name: target
    for target in (
        Target("gpu", 256, 32 << 10, 16384, 132, 32768, 16, fast_local_memory=True),
        Target(
            "adreno",
            256,
            16 << 10,
            16384,
            12,
            8192,
            8,
            fast_local_memory=False,
            launch_flops=10**9,
            register_room=20,
            item_local_bytes=64,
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
            register_room=11,
            converts_bytes=True,
        ),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]
