"""The choices that shape a package, checked as the user gave them."""

from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from typing import TypeVar

from flashmem_tvm.codegen.targets import Api, Capabilities, Target, find_target
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.ir.kernel import PAGE_WIDTH_TEXELS
from flashmem_tvm.package.program import ALIGNMENT_BYTES
from flashmem_tvm.passes import Precision, Storage
from flashmem_tvm.support.units import parse_size

DEFAULT_PAGE_BYTES = 4 << 20
_SMALLEST_TEXEL_BYTES = 4
# Beyond this a position is not exact as a float32.
_MOST_TOKENS = 1 << 24

E = TypeVar("E", bound=Enum)


class Floats(Enum):
    FP32 = "fp32"
    FP16 = "fp16"


class Arithmetic(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


@dataclass(frozen=True)
class Options:
    precision: Precision
    storage: Storage
    target: Target
    page_bytes: int | None  # None leaves it to the tuning records, or to the default
    half_activations: bool = False
    # Set for a package with several entries, which then share their pages.
    for_any_shape: bool = False
    # Set by adaptive fusion: contractions with these weights lose their epilogue to a new kernel.
    split_weights: frozenset[str] = frozenset()
    # Set by tuning: the sizes of the convolutions that go by Winograd's method.
    winograd: frozenset[str] = frozenset()
    # For a decoder. None leaves the choice to its route.
    cache: CacheType | None = None
    chunk: int | None = None

    @property
    def narrowest_bits(self) -> int:
        """The lowest precision that these choices give any weight, activation or sum."""
        asked = self.target.capabilities
        is_half = asked.half_arithmetic or self.half_activations
        bits = 8 if asked.integer_dot_products else 16 if is_half else 32
        return min(bits, self.precision.bits, 8 * self.cache.size_bytes if self.cache else 32)

    def rounding(self) -> tuple[str, ...]:
        """The choices that lower the precision, as the command line spells them."""
        chosen = {
            f"--weights {self.precision.value}": self.precision is not Precision.SOURCE,
            "--activations fp16": self.half_activations,
            "--arithmetic fp16": self.target.capabilities.half_arithmetic,
            "--arithmetic int8": self.target.capabilities.integer_dot_products,
            "--cache fp16": self.cache is CacheType.FP16,
            "--cache int8": self.cache is CacheType.INT8,
        }
        return tuple(flag for flag, is_chosen in chosen.items() if is_chosen)

    @staticmethod
    def parse(
        weights: str = "source",
        storage: str = "texture",
        target: str = "gpu",
        page_size: int | str | None = None,
        activations: str = "fp32",
        arithmetic: str = "fp32",
        cache: str | None = None,
        chunk: int | None = None,
        api: str = "opencl",
    ) -> "Options":
        found, chosen = find_target(target), _member(Arithmetic, arithmetic, "arithmetic")
        asked = DEFAULT_PAGE_BYTES if page_size is None else parse_size(page_size)
        largest = found.max_image_height * PAGE_WIDTH_TEXELS * _SMALLEST_TEXEL_BYTES
        if not ALIGNMENT_BYTES <= asked <= largest:
            raise Error(
                f"page size {page_size} is out of range for target {target}; "
                f"choose from {ALIGNMENT_BYTES >> 10} KiB to {largest >> 20} MiB"
            )
        return Options(
            _member(Precision, weights, "weights"),
            _member(Storage, storage, "storage"),
            replace(
                found,
                capabilities=Capabilities(
                    half_arithmetic=chosen is Arithmetic.FP16,
                    integer_dot_products=chosen is Arithmetic.INT8,
                ),
                api=_member(Api, api, "api"),
            ),
            None if page_size is None else asked - asked % ALIGNMENT_BYTES,
            _member(Floats, activations, "activations") is Floats.FP16,
            cache=None if cache is None else _member(CacheType, cache, "cache"),
            chunk=None if chunk is None else token_count(chunk, "chunk"),
        )


def token_count(value: int, option: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or not least <= value <= _MOST_TOKENS:
        raise Error(f"{option} cannot be {value!r}; give {least} to {_MOST_TOKENS} tokens")
    return int(value)


def _member(kind: type[E], value: str, option: str) -> E:
    try:
        return kind(value)
    except ValueError:
        choices = ", ".join(member.value for member in kind)
        raise Error(f"unknown {option} {value!r}; choose one of {choices}") from None
