"""Granite's mixture of experts, against transformers. `make test-models` runs this."""

import hashlib
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from flashmem_tvm.tools.bench.language import hit_rate
from tests.runtime.conftest import kernel_cache, private_kernel_cache  # noqa: F401
from tests.runtime.spy import loaded_spy, spy  # noqa: F401
from tests.talker import Talker

pytestmark = pytest.mark.full_size
NAME, COUNT = "ibm-granite/granite-3.1-1b-a400m-instruct", 64
MESSAGE = "Explain in detail why the sky is blue, and why a sunset is red."


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """The package, and transformers' prompt and tokens."""
    checkpoint = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"]))
    path = tmp_path_factory.mktemp("granite") / "granite.fmem"
    flashmem.compile(checkpoint, path, max_length=256, cache="fp32")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    talker = Talker(path, model, transformers.AutoTokenizer.from_pretrained(checkpoint))
    prompt = talker.prompt(MESSAGE)
    found = path, prompt, talker.greedy(prompt, COUNT)
    del model, talker
    yield found
    path.unlink()


def test_every_budget_gives_the_same_bits_and_the_tokens_of_transformers(granite, spy):  # noqa: F811
    (path, prompt, tokens), digests = granite, set()
    for budget in (None, 1 << 30, flashmem.inspect(path).min_budget_bytes):
        spy.upload_delay_us, spy.poison, spy.peak_bytes = 400 * bool(budget), bool(budget), 0
        with flashmem.load(path, budget, host=spy.host) as model, model.conversation() as chat:
            logits = [chat.feed(ids) for ids in (prompt, *([token] for token in tokens[:-1]))]
            assert spy.peak_bytes <= model.stats.peak_bytes <= (budget or 1 << 40)
        assert [each.argmax() for each in logits] == tokens
        digests.add(hashlib.sha256(b"".join(logits)).digest())
    assert len(digests) == 1


def test_room_for_a_quarter_of_the_experts_gives_42_percent_hits(granite):
    path, prompt, tokens = granite
    info, page_bytes = flashmem.inspect(path), read_program(path).pages[-1].size_bytes
    experts_bytes = info.expert_pages * (page_bytes + 256)
    budget = info.resident_budget_bytes - experts_bytes * 3 // 4
    # Streaming takes more staging than a resident run. A prompt shows what that leaves the cache.
    with flashmem.load(path, budget) as model, model.conversation() as chat:
        chat.feed(prompt)
        budget += experts_bytes // 4 - model.stats.cached_bytes
    with flashmem.load(path, budget) as model:
        chat = model.conversation()
        found = chat.reply(MESSAGE, temperature=0, max_tokens=COUNT)
        runs = [model.stats for _ in found]
        assert chat.tokens == prompt + tokens
    print(f"hits {hit_rate(runs):.1%}, with {runs[-1].cached_bytes / experts_bytes:.1%} cached")
    assert runs[-1].cached_bytes == experts_bytes // 4
    assert hit_rate(runs) >= 0.42
