"""What a language model's token costs the driver and the flash."""

import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from tests.frontends.language import tiny

CHUNK = 16


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """As many launches as a real model has, and a few dozen pages."""
    folder = tmp_path_factory.mktemp("deep")
    tiny.checkpoint(folder, num_hidden_layers=32)
    options = {"max_length": 128, "chunk": CHUNK, "page_size": "128KiB"}
    flashmem.compile(folder, folder / "deep.fmem", **options)
    return folder / "deep.fmem"


def begun(model):
    """Past the tokens that fill the slots."""
    chat = model.conversation()
    chat.feed(tiny.token_ids(CHUNK))
    tokens = chat.generate(temperature=0, stop_tokens=[])
    for _ in range(4):
        next(tokens)
    return tokens


def test_a_resident_token_waits_once_and_sets_only_arguments_that_change(deep, spy):
    decode = next(each for each in read_program(deep).entries if each.name == "decode")
    names = ("calls", "launches", "launch_events", "arguments", "flushes", "waits")
    with flashmem.load(deep, host=spy.host) as model:
        tokens = begun(model)
        before = [getattr(spy, name) for name in names]
        next(tokens)
        calls, launches, events, arguments, flushes, waits = (
            getattr(spy, name) - count for name, count in zip(names, before, strict=True)
        )
    assert launches == len(decode.launches) > 128
    assert (events, waits) == (0, 1)
    assert arguments < sum(len(each.arguments) for each in decode.launches) / 4
    assert flushes <= launches / 16 + 1
    # The embedding's row and the sampling settings go in, and the candidates come out.
    assert calls - launches - arguments - flushes - waits <= 3


def test_a_chosen_limit_on_queued_launches_holds_for_a_token(deep, spy):
    with flashmem.Engine(host=spy.host, max_queued_launches=8) as engine:
        begun(engine.load(deep))
    assert spy.most_queued == 8


@pytest.mark.opencl
def test_a_prompt_reads_each_page_once_and_a_token_only_those_that_are_not_kept(deep):
    pages = read_program(deep).pages
    page_bytes = sum(page.size_bytes for page in pages)
    slack_bytes = max(page.size_bytes for page in pages)  # For embeddings, and a page read ahead.
    least = flashmem.inspect(deep).min_budget_bytes
    with flashmem.Engine(least + page_bytes * 2 // 3, readers=1) as engine:
        model = engine.load(deep)
        with model.conversation() as chat:
            chat.feed(tiny.token_ids(CHUNK))
        assert page_bytes <= engine.stats.bytes_read < page_bytes + slack_bytes
        tokens, count = begun(model), 10
        kept_bytes, before = model.stats.kept_bytes, engine.stats.bytes_read
        for _ in range(count):
            next(tokens)
        assert kept_bytes > page_bytes / 3
        assert (engine.stats.bytes_read - before) / count < page_bytes - kept_bytes + slack_bytes
