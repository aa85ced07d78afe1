"""A conversation under the budget's promises."""

import json
import re

import pytest

import flashmem_tvm as flashmem
from flashmem_tvm import Error
from tests.frontends.language import tiny
from tests.runtime.builds import build
from tests.runtime.test_native import execute
from tests.text.conversation.models import KINDS, compiled


@pytest.mark.opencl
def test_each_conversation_counts_in_the_budget_until_it_is_closed(llama):
    info = flashmem.inspect(llama.path)
    with flashmem.Engine(info.min_budget_bytes) as engine:
        model = engine.load(llama.path)
        first = model.conversation()
        with pytest.raises(Error, match="no room for another conversation") as refusal:
            model.conversation()
        list(first.reply("Hi", max_tokens=3))
        first.close()
        assert model.conversation().feed([1]).any()
        assert model.conversation().feed([1]).any()  # Dropping one closes it.
        assert engine.stats.peak_bytes <= info.min_budget_bytes
        more_bytes = int(re.search(r"takes (\d+) KiB", str(refusal.value))[1]) << 10
        engine.set_budget(info.min_budget_bytes + more_bytes)
        assert all(chat.feed([1]).any() for chat in [model.conversation(), model.conversation()])


def test_conversations_of_one_model_do_not_mix(llama, model):
    texts, chats = [tiny.token_ids(40, seed) for seed in (1, 2)], []
    for text in texts:
        chats.append(model.conversation())
        chats[-1].feed(text[:20])
    for chat, text in zip(chats, texts, strict=True):
        assert llama.error(chat.feed(text[20:]), text) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_every_budget_gives_the_same_bits(kind):
    path, answers, reads = compiled(kind).path, set(), []
    info = flashmem.inspect(path)
    middle = (info.min_budget_bytes + info.resident_budget_bytes) // 2
    for budget in (info.min_budget_bytes, middle, None):
        with flashmem.load(path, budget) as model, model.conversation() as chat:
            text = "".join(chat.reply("Why is the sky blue?", temperature=1, seed=1, max_tokens=9))
            answers.add((text, chat.feed([3]).tobytes()))
            reads.append(model.stats.bytes_read)
    assert len(answers) == 1
    assert reads[0] > reads[-1]


def test_an_outside_count_stays_in_budget_and_a_token_allocates_nothing(llama):
    budget = flashmem.inspect(llama.path).min_budget_bytes
    flashmem.load(llama.path).close()  # Fills the kernel cache.
    result = json.loads(execute([build("audit"), "converse", budget, llama.path]).stdout)
    assert 0 < result["counted_bytes"] <= result["reported_bytes"] <= budget
    assert result["steady_allocations"] == 0
    assert result["errors"] > 20  # Of allocations that were made to fail, each without a leak.
