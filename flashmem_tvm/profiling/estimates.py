"""Profiles of two phone GPUs, estimated from published figures. Neither was measured."""

import os

from flashmem_tvm.errors import Error
from flashmem_tvm.profiling.profile import MAX_READERS, Profile, ReadRate, Transfer

_READ_LATENCY_S = 150e-6


def _phone(device: str, notes: str, flash: float, flops: float, memory: float) -> Profile:
    """The rates are per second. Every fixed cost is an assumption, the same for both phones."""
    reads = tuple(
        ReadRate(size, threads, min(flash, threads * size / (_READ_LATENCY_S + size / flash)))
        for size in (16 << 10, 128 << 10, 512 << 10, 2 << 20)
        for threads in (1, 2, 4, MAX_READERS)
    )
    # A driver copies with one core; a kernel's copy reads and writes every byte.
    by_driver, by_kernel = Transfer(0.05, memory / 8), Transfer(0, memory / 2)
    return Profile(
        device=device,
        estimated=True,
        notes=notes,
        readers=MAX_READERS,
        reads=reads,
        maps_pages=True,
        image_upload=Transfer(0.02, memory),
        buffer_upload=Transfer(0.02, memory),
        kernel_copy=by_kernel,
        input_copy=by_driver,
        output_copy=by_driver,
        serial_output_copy=by_driver,
        load_ms_per_kernel=1.0,
        launch_gap_ms=0.01,
        handoff_ms=0.1,
        traffic=Transfer(0.01, memory),
        flops_per_second=flops,
        launches=(),
    )


ESTIMATES = {
    "adreno-750": _phone(
        "Adreno 750",
        "Flash: the 1.5 GB/s of the OnePlus 12 in the FlashMem paper. Arithmetic: 0.5 TFLOP/s, "
        "inside the 0.25 to 0.7 that the paper's times imply. Memory: 60% of 76.8 GB/s, which is "
        "LPDDR5X at 4800 MHz on 64 bits.",
        flash=1.5e9,
        flops=0.5e12,
        memory=0.6 * 76.8e9,
    ),
    "mali-g78": _phone(
        "Mali-G78 MP20",
        "Arithmetic: a quarter of 1.09 TFLOP/s, which is 20 cores at Google Tensor's 848 MHz "
        "and the 64 operations a cycle that clpeak shows on a G78AE core. Assumed: flash at "
        "1 GB/s, and memory at 60% of 51.2 GB/s, which is LPDDR5 at 3200 MHz on 64 bits.",
        flash=1e9,
        flops=0.25 * 20 * 848e6 * 64,
        memory=0.6 * 51.2e9,
    ),
}


def find_profile(name: str | os.PathLike[str]) -> Profile:
    """A file that `flashmem profile` wrote, or the name of an estimate."""
    if os.path.exists(name):
        return Profile.read(name)
    if os.fspath(name).lower() not in ESTIMATES:
        raise Error(
            f"there is no profile {os.fspath(name)!r}; give a file from `flashmem profile`, or one "
            f"of the estimates {', '.join(ESTIMATES)}"
        )
    return ESTIMATES[os.fspath(name).lower()]
