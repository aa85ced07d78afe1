"""Each family, compiled and run, against transformers."""

import itertools

import gguf
import numpy as np
import pytest

import flashmem_tvm as flashmem
from tests.frontends.language import tiny, tiny_gguf

IDS = tiny.token_ids(62)
CHUNK = 16
# Within a window, one token, across a window and a chunk, single tokens across LongRoPE's switch,
# exactly one chunk, and to the end of the cache.
ENDS = [5, 6, 38, 39, 40, 41, 42, 58, 62]


def assert_matches(model, reference, package, **options):
    flashmem.compile(model, package, max_length=len(IDS), cache="fp32", chunk=CHUNK, **options)
    with flashmem.load(package) as loaded, loaded.conversation() as chat:
        found = [chat.feed(IDS[start:end]) for start, end in itertools.pairwise([0, *ENDS])]
        chat.rewind(20)
        found.append(chat.feed(IDS[20:23]))
    expected = tiny.logits_so_far(reference, IDS)[np.array([*ENDS, 23]) - 1]
    assert max(map(tiny.error, found, expected)) < 1e-4


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_checkpoint_and_its_gguf_file_give_the_logits_of_transformers(name, tmp_path):
    reference = tiny.checkpoint(tmp_path, name)
    for model in (tmp_path, tiny_gguf.convert(tmp_path, tmp_path / "model.gguf")):
        assert_matches(model, reference, tmp_path / "model.fmem")


@pytest.mark.parametrize(
    "options",
    [
        {"target": "adreno", "page_size": "16KiB"},
        {"target": "mali", "storage": "buffer"},
    ],
    ids=str,
)
def test_experts_are_right_for_phones_and_in_small_pages(options, tmp_path):
    reference = tiny.checkpoint(tmp_path, "gpt_oss")
    assert_matches(tmp_path, reference, tmp_path / "model.fmem", **options)


def test_experts_keep_the_values_of_each_block_type(tmp_path):
    """The gate and up differ in type, so they cannot share a launch."""
    tiny.checkpoint(tmp_path, "qwen3_moe")

    def mix(_, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            kind = {"gate": "Q4_0", "up": "Q5_1", "down": "MXFP4"}[name.split("_")[1]]
            tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType[kind]), kind

    def widen(keys, tensors):
        mix(keys, tensors)
        for name, (blocks, kind) in [each for each in tensors.items() if "_exps" in each[0]]:
            tensors[name] = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])

    found = []
    for edit in (mix, widen):
        source = tiny_gguf.convert(tmp_path, tmp_path / "model.gguf", edit=edit)
        flashmem.compile(source, package := tmp_path / "model.fmem", max_length=64, cache="fp32")
        with flashmem.load(package) as loaded, loaded.conversation() as chat:
            found.append(np.array([chat.feed(IDS[:20]), chat.feed(IDS[20:21])]))
    assert tiny.error(*found) < 1e-4


def test_a_precision_rounds_the_experts(tmp_path):
    reference, sizes = tiny.checkpoint(tmp_path, "olmoe"), {}
    for weights in ("source", "int4", "int8"):
        flashmem.compile(tmp_path, package := tmp_path / "m.fmem", max_length=64, weights=weights)
        sizes[weights] = flashmem.inspect(package).weight_bytes
    assert sizes["int4"] < 0.75 * sizes["int8"] < 0.3 * sizes["source"]
    with flashmem.load(package) as loaded, loaded.conversation() as chat:
        found = [chat.feed([token]) for token in IDS[:9]]
    # Rounding may change a close choice, and with it all of a token's logits.
    assert 1e-4 < np.median([*map(tiny.error, found, tiny.logits(reference, IDS[:9]))]) < 0.05


@pytest.mark.parametrize(("name", "target"), [("llama", "adreno"), ("qwen3_moe", "mali")])
def test_8_bit_arithmetic_stays_near_the_float_answer_and_reads_no_more(name, target, tmp_path):
    tiny.checkpoint(tmp_path, name)
    logits, reads = [], []
    for arithmetic in ("fp32", "int8"):
        options = {"weights": "int8", "arithmetic": arithmetic, "target": target, "max_length": 64}
        flashmem.compile(tmp_path, package := tmp_path / "model.fmem", **options)
        budget = flashmem.inspect(package).min_budget_bytes
        with flashmem.load(package, budget) as loaded, loaded.conversation() as chat:
            logits.append(chat.feed(IDS[:40]))
            reads.append(loaded.stats.expert_misses)
    assert 1e-5 < tiny.error(*logits) < 3e-2
    assert reads[1] <= reads[0] + 1
