"""With one slot, readers fill staging with the next page before the slot is free."""

import itertools

import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, inspect, load
from tests.runtime.packages import CHUNK_BYTES, WIDTH, write_chain
from tests.runtime.spy import PHONES
from tests.waiting import wait_until

STAGING_BYTES = CHUNK_BYTES + (8 << 10)


@pytest.fixture(params=["copied", "mapped"])
def host(request, spy):
    spy.poison = 1
    if request.param == "mapped":
        spy.phone, spy.pitch_texels = PHONES["mali"], WIDTH // 4
    return spy.host


@pytest.fixture
def sample(tmp_path):
    return write_chain(tmp_path / "m.fmem")


def with_staging(sample, chunks):
    return inspect(sample.path).min_budget_bytes + (chunks - 1) * STAGING_BYTES


@pytest.mark.parametrize(("chunks", "overlaps"), [(1, False), (4, True)])
def test_the_flash_goes_on_to_the_next_page_and_reads_nothing_twice(sample, host, chunks, overlaps):
    with load(sample.path, with_staging(sample, chunks), read_rate="4MB/s", host=host) as model:
        sample.check(model.run(sample.inputs))
        outputs, spans = model.run_traced(sample.inputs)
    sample.check(outputs)
    pages, classes = sample.program.pages, sample.program.slot_classes
    reads = [[s for s in spans if (s.kind, s.index) == ("read", n)] for n in range(len(pages))]
    for own, page in zip(reads, pages, strict=True):
        assert sum(s.size_bytes for s in own) in (0, page.size_bytes)
    images = [
        own
        for own, page in zip(reads, pages, strict=True)
        if own and classes[page.slot_class].width_texels
    ]
    is_early = [
        min(s.start_ns for s in later) < max(s.end_ns for s in sooner)
        for sooner, later in itertools.pairwise(images)
    ]
    assert len(is_early) >= 10
    assert any(is_early) == overlaps


def test_a_damaged_first_chunk_fails_the_run_and_not_the_next(sample, host):
    whole = sample.path.read_bytes()
    with load(sample.path, with_staging(sample, 4), read_rate="20MB/s", host=host) as model:
        for page in sample.program.pages[4:8]:
            at = page.file_offset + 9
            sample.path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(Error, match=f"checksum at offset {page.file_offset}"):
                model.run(sample.inputs)
            sample.path.write_bytes(whole)
            sample.check(model.run(sample.inputs))


def test_a_run_that_steps_aside_gives_up_what_it_read_early(sample, host):
    budget = with_staging(sample, 4)
    with Engine(budget, read_rate="2MB/s", host=host) as engine:
        model = engine.load(sample.path)

        def shrink_and_grow():
            engine.set_budget(with_staging(sample, 1))
            engine.set_budget(budget)

        for after_bytes in (100_000, 250_000):
            future, enough = model.submit(sample.inputs), engine.stats.bytes_read + after_bytes
            wait_until(lambda enough=enough: engine.stats.bytes_read >= enough)
            shrink_and_grow()
            sample.check(future.result(30))
