"""The cache of experts: what is read, what stays, and that neither changes a bit."""

import shutil
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import flashmem_tvm as flashmem
from benchmarks import seeded_gguf
from flashmem_tvm import Error
from flashmem_tvm.package import program
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.runtime.records import PackageInfo

LAYERS, EXPERTS, USED, STEPS = 6, 12, 3, 40
SIZES = seeded_gguf.Sizes(LAYERS, 256, 4, 2, 16, 96, 640, experts=EXPERTS, used=USED)
TOKEN_PAGES, ALL_PAGES = LAYERS * USED, LAYERS * EXPERTS


@dataclass(frozen=True)
class Mixture:
    """Token t takes the experts `routes[t]`. Each layer has one that every token takes."""

    path: Path
    routes: np.ndarray
    info: PackageInfo
    page_bytes: int

    def budget(self, pages):
        """Keeps every other weight. With one reader, it has room for that many experts."""
        return self.info.resident_budget_bytes - (ALL_PAGES - pages) * (self.page_bytes + 256)

    def load(self, pages, **options):
        return flashmem.load(
            self.path,
            self.budget(pages) + STAGING_BYTES * (pages < ALL_PAGES),
            readers=1,
            **options,
        )


STAGING_BYTES = 520 << 10


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("mixture"), np.random.default_rng(0)
    others = rng.random((STEPS, LAYERS, EXPERTS - 1)).argsort()[..., : USED - 1]
    routes = np.pad(others, ((0, 0), (0, 0), (0, 1)), constant_values=EXPERTS - 1)
    seeded_gguf.write(folder / "m.gguf", SIZES, routes)
    flashmem.compile(folder / "m.gguf", path := folder / "m.fmem", max_length=64, chunk=32)
    return Mixture(path, routes, flashmem.inspect(path), read_program(path).pages[-1].size_bytes)


def step(token):
    ids = {"ids": np.int32([token]), "start": np.int32([token])}
    return ids | {"sampling": np.float32([1, 1]), "seen": np.uint32([])}


def talk(model, tokens=range(8)):
    """A prompt, and then single tokens."""
    with model.conversation() as chat:
        return b"".join(chat.feed(ids).tobytes() for ids in [range(20), *([t] for t in tokens)])


def test_a_token_reads_the_experts_that_it_chooses_and_no_others(mixture):
    first, seen = mixture.info.pages - ALL_PAGES, set()
    with flashmem.load(mixture.path) as model:
        for token, route in enumerate(mixture.routes[:4]):
            spans = model.trace(step(token), entry="decode")
            pages = {
                kind: {e.index for e in spans if e.kind == kind} for kind in ("hit", "miss", "read")
            }
            chosen = set((first + route + EXPERTS * np.arange(LAYERS)[:, None]).flat)
            assert (pages["hit"], pages["miss"]) == (chosen & seen, chosen - seen)
            assert {page for page in pages["read"] if page >= first} == chosen - seen
            stats = model.stats
            assert (stats.expert_hits, stats.expert_misses) == (
                len(pages["hit"]),
                len(pages["miss"]),
            )
            seen |= chosen


@pytest.mark.parametrize("driver", ["plain", "mali", "nvidia"])
def test_every_budget_gives_the_same_bits_under_delays(mixture, spy, driver):
    with flashmem.load(mixture.path) as model:
        expected = talk(model)
    spy.upload_delay_us, spy.launch_delay_us = 400, 100
    spy.poison, spy.phone, spy.as_nvidia = driver != "nvidia", driver == "mali", driver == "nvidia"
    for budget in (mixture.info.min_budget_bytes, mixture.budget(40)):
        spy.peak_bytes = 0
        with flashmem.load(mixture.path, budget, host=spy.host) as model:
            assert talk(model) == expected
            assert spy.peak_bytes <= model.stats.peak_bytes <= budget


def test_slots_share_an_image_where_the_driver_rounds_each_one_up(mixture, spy):
    counts = []
    for spy.as_nvidia in (False, True):
        before = spy.allocations
        with flashmem.Engine(mixture.budget(68), host=spy.host, readers=1) as engine:
            expected = talk(model := engine.load(mixture.path))
            counts.append(spy.allocations - before)
            engine.set_budget(mixture.budget(40))
            assert spy.device_bytes < mixture.budget(40)
            assert talk(model) == expected
    assert counts[1] < counts[0] - 20


def test_a_cache_that_is_smaller_than_a_token_still_hits_and_then_allocates_nothing(mixture, spy):
    with mixture.load(TOKEN_PAGES * 2 // 3, host=spy.host) as model, model.conversation() as chat:
        for token in range(STEPS):
            chat.feed([token])
            stats = model.stats
            assert stats.cached_bytes < TOKEN_PAGES * mixture.page_bytes
            if token < 8:
                allocations = spy.allocations
                continue
            assert stats.expert_hits >= LAYERS
            # What every token needs has stayed.
            assert stats.bytes_read < (stats.expert_misses + 0.5) * mixture.page_bytes
        assert spy.allocations == allocations


@pytest.mark.parametrize("driver", ["plain", "mali"])
def test_with_room_for_all_a_token_waits_for_no_route(mixture, spy, driver):
    spy.phone, spy.poison, spy.upload_delay_us = driver == "mali", True, 200
    waits, answers = [], set()
    with flashmem.Engine(host=spy.host) as engine:
        chat = (model := engine.load(mixture.path)).conversation()
        for budget in (None, mixture.budget(40), None):
            engine.set_budget(budget)
            chat.rewind(0)
            chat.feed(range(20))
            before = spy.waits
            answers.add(chat.feed([5]).tobytes())
            waits.append(spy.waits - before)
            assert model.stats.expert_hits + model.stats.expert_misses == TOKEN_PAGES
            assert spy.device_bytes < (budget or 1 << 30)
    assert len(answers) == 1
    assert waits[1] >= waits[0] + LAYERS


def test_a_set_that_failed_to_arrive_whole_is_read_again(mixture, tmp_path):
    path, whole = Path(shutil.copy(mixture.path, tmp_path)), mixture.path.read_bytes()
    at = read_program(path).pages[-2].file_offset
    with mixture.load(40) as model:
        expected = talk(model)
    with flashmem.load(path) as model:
        path.write_bytes(whole[:at] + b"bad" + whole[at + 3 :])
        with pytest.raises(Error, match="damaged"):
            talk(model)
        path.write_bytes(whole)
        assert talk(model) == expected


def test_a_prompt_reads_no_expert_twice_in_the_smallest_budget(mixture):
    with flashmem.load(mixture.path, mixture.info.min_budget_bytes) as model:
        spans = model.trace({"ids": np.arange(32, dtype="i4"), "start": [0]}, entry="prefill")
    reads = [each.index for each in spans if each.kind == "read"]
    assert len(reads) == len(set(reads)) > ALL_PAGES - EXPERTS


def test_experts_that_are_there_compute_while_the_others_are_read(mixture):
    def overlaps():
        with flashmem.load(mixture.path, read_rate="4MB/s") as model:
            model.run(step(0), entry="decode")
            spans = model.trace(step(1), entry="decode")
        missed = next(each for each in spans if each.kind == "miss")
        read = next(each for each in spans if each.kind == "read" and each.index == missed.index)
        return any(e.kind == "launch" and missed.start_ns < e.start_ns < read.end_ns for e in spans)

    assert any(overlaps() for _ in range(5))  # On a busy machine a launch may wait for a core.


@pytest.mark.opencl
def test_the_cache_follows_the_budget(mixture):
    with flashmem.Engine(readers=1) as engine:
        expected = talk(model := engine.load(mixture.path))
        kept_bytes = model.stats.kept_bytes
        engine.set_budget(mixture.budget(20))
        assert model.stats.kept_bytes == kept_bytes
        assert model.stats.cached_bytes < 21 * mixture.page_bytes
        assert talk(model) == expected
        engine.set_budget(None)
        talk(model), talk(model)
        assert model.stats.expert_misses == 0


def test_an_urgent_model_takes_the_room_of_experts_and_keeps_it(mixture, chain):
    budget = mixture.budget(20) + flashmem.inspect(chain.path).resident_budget_bytes
    with flashmem.Engine(budget, readers=1) as engine:
        model, urgent = engine.load(mixture.path), engine.load(chain.path)
        expected, before = talk(model), model.stats
        urgent.run(chain.inputs, priority=1)
        assert talk(model) == expected
        assert 0 < model.stats.cached_bytes < before.cached_bytes
        assert model.stats.kept_bytes == before.kept_bytes
        assert urgent.stats.kept_bytes >= urgent.info.page_bytes


def test_two_mixtures_in_a_pipeline_share_the_room(mixture):
    with flashmem.Engine(2 * mixture.budget(24), readers=1) as engine:
        models = [engine.load(mixture.path) for _ in range(2)]
        engine.set_pipeline(models)
        for token in range(8):
            for model in models:
                model.run(step(token), entry="decode")
        assert all(model.stats.expert_hits >= LAYERS for model in models)


@pytest.mark.parametrize("pages", [8, 2 * ALL_PAGES])
def test_a_run_that_is_overtaken_among_its_experts_loses_nothing(mixture, tiny, pages):
    with flashmem.Engine(mixture.budget(pages) + (2 << 20), read_rate="20MB/s") as engine:
        model, urgent = engine.load(mixture.path), engine.load(tiny.path)
        expected, found = talk(model, [1]), []
        (thread := threading.Thread(target=lambda: found.append(talk(model, [1])))).start()
        while thread.is_alive():
            urgent.run(tiny.inputs, priority=1)
            time.sleep(0.01)
        assert found == [expected]
        assert engine.stats.preemptions > 3


@pytest.mark.parametrize("pages", [8, ALL_PAGES])
def test_a_run_that_is_cancelled_among_its_experts_loses_nothing(mixture, pages):
    with mixture.load(40) as model:
        expected = talk(model, [1])
    with mixture.load(pages, read_rate="20MB/s") as model:
        with model.conversation() as chat, pytest.raises(Error, match="cancelled"):
            threading.Timer(0.05, chat.cancel).start()
            chat.feed(range(32))
        assert talk(model, [1]) == expected


def test_a_saved_conversation_lets_prefetch_warm_its_experts(mixture, tmp_path):
    with mixture.load(TOKEN_PAGES) as model, model.conversation() as chat:
        for _ in range(4):
            chat.feed([5])
        chat.save(tmp_path / "chat")
    for prefetches in (False, True):
        with mixture.load(TOKEN_PAGES) as model, model.conversation() as chat:
            chat.restore(tmp_path / "chat")
            if prefetches:
                model.prefetch()
            chat.feed([5])
            assert model.stats.expert_hits == TOKEN_PAGES * prefetches


@pytest.mark.parametrize("fault", ["damaged", "truncated"])
def test_a_conversation_goes_on_from_the_token_before_a_bad_read(mixture, fault, tmp_path):
    path, whole = Path(shutil.copy(mixture.path, tmp_path)), mixture.path.read_bytes()
    expert = min({*mixture.routes[1, -1]} - {*mixture.routes[0, -1]})
    with flashmem.load(path) as model, model.conversation() as chat:
        expected = [chat.feed([token]).tobytes() for token in (0, 1)]
    at = read_program(path).pages[expert - EXPERTS].file_offset
    with flashmem.load(path, mixture.budget(40)) as model, model.conversation() as chat:
        chat.feed([0])
        path.write_bytes(whole[:at] + (b"bad" + whole[at + 3 :]) * (fault == "damaged"))
        with pytest.raises(Error, match=fault):
            chat.feed([1])
        assert chat.tokens == [0]
        path.write_bytes(whole)
        assert chat.feed([1]).tobytes() == expected[1]


def _changed_step(whole, **changes):
    entry = whole.entries[0]
    steps = (replace(e, **changes) if isinstance(e, program.Choose) else e for e in entry.steps)
    return replace(whole, entries=(replace(entry, steps=tuple(steps)),))


@pytest.mark.parametrize(
    "change",
    [
        lambda whole: _changed_step(whole, page_set=LAYERS),
        lambda whole: _changed_step(whole, lanes=1),
        lambda whole: _changed_step(whole, variable=20),
        lambda whole: replace(whole, sets=whole.sets[:-1]),
        lambda whole: replace(whole, pages=(*whole.pages[:-1], whole.pages[0])),
    ],
)
def test_a_choice_that_does_not_fit_its_package_is_refused(mixture, change, tmp_path):
    replace_program(path := shutil.copy(mixture.path, tmp_path), change(read_program(path)))
    with pytest.raises(Error, match="damaged"):
        flashmem.inspect(path)
