"""The kernel cache saves compiling, and nothing that happens to it costs more than time."""

import random
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from xxhash import xxh64

from flashmem_tvm.runtime import inspect, load
from tests.runtime.packages import write_chain
from tests.runtime.spy import PHONES


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "nested" / "cache"
    monkeypatch.setenv("FLASHMEM_CACHE_DIR", str(folder))
    return folder


def compiled(sample, **options):
    with load(sample.path, **options) as model:
        sample.check(model.run(sample.inputs))
        return model.stats.kernels_compiled


def test_models_share_kernels_and_a_changed_source_misses(tmp_path, cache, tiny, chain, spy):
    def double_biases(program):
        layer = program.kernels[0]
        source = layer.source.replace("+ biases", "+ 2 * biases")
        return replace(program, kernels=(replace(layer, source=source), *program.kernels[1:]))

    assert compiled(tiny) == 3
    assert compiled(chain, host=spy.host) == spy.source_builds == 0
    changed = write_chain(tmp_path / "changed.fmem", edit=double_biases)
    with load(changed.path) as model:
        assert model.stats.kernels_compiled == 1
        assert (model.run(changed.inputs)["y"] != changed.expected).any()
    assert compiled(tiny) == 0


@pytest.mark.parametrize("suffix", ["kernel", "binary"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "swap"])
def test_a_damaged_entry_is_compiled_again_and_mended(cache, tiny, suffix, damage):
    compiled(tiny)
    files = sorted(cache.glob(f"*.{suffix}"))
    contents = [bytearray(file.read_bytes()) for file in files]
    for file, content, other in zip(files, contents, [b"?", *contents], strict=False):
        if damage == "flip":
            content[random.Random(0).randrange(len(content))] ^= 1
        file.write_bytes({"truncate": content[:-1], "swap": other}.get(damage, content))
        if damage == "delete":
            file.unlink()
    assert compiled(tiny) == 3
    assert compiled(tiny) == 0


def test_another_devices_binaries_are_not_used(cache, tiny, spy):
    assert compiled(tiny, host=spy.host) == 3
    spy.phone = PHONES["mali"]
    assert [compiled(tiny, host=spy.host) for _ in range(2)] == [3, 0]


@pytest.mark.opencl
def test_a_whole_binary_that_the_driver_no_longer_takes_is_compiled_again(cache, tiny):
    compiled(tiny)
    stale = b"from the driver before the update" * 10
    (cache / f"{xxh64(stale).hexdigest()}.binary").write_bytes(stale)
    number = struct.pack("<Q", xxh64(stale).intdigest())
    for file in cache.glob("*.kernel"):
        file.write_bytes(number + struct.pack("<Q", xxh64(number, int(file.stem, 16)).intdigest()))
    assert [compiled(tiny) for _ in range(2)] == [3, 0]


def test_the_cache_works_in_a_budget_too_small_to_hold_a_binary(cache, tiny):
    budget = inspect(tiny.path).min_budget_bytes
    assert [compiled(tiny, budget=budget) for _ in range(2)] == [3, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(cache, tiny):
    cache.parent.write_text("a file where a folder should be")
    assert compiled(tiny) == compiled(tiny) == 3


def test_concurrent_writers_leave_a_whole_cache(cache, tiny):
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(compiled, [tiny] * 4)) == 3
    assert compiled(tiny) == 0
    assert {file.suffix for file in cache.iterdir()} == {".kernel", ".binary"}
