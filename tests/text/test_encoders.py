"""An encoder and its decoder in one package, against onnxruntime."""

import collections

import numpy as np
import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.tools.export import export
from tests.cli.invoke import flashmem as command
from tests.tiny_pair import CHOICES, PLAIN, START, TinyPair, tiny_pair  # noqa: F401
from tests.tools.apps import build_example, chat_example

LONG, SHORT = "the rain in spain stays mainly in the plain", "no"


@pytest.fixture
def pair(tiny_pair):  # noqa: F811
    return tiny_pair


@pytest.fixture
def chat(pair):
    with flashmem.load(pair.package, flashmem.inspect(pair.package).min_budget_bytes) as model:
        yield model.conversation()
        assert model.stats.peak_bytes <= model.info.min_budget_bytes


def test_each_input_gives_its_own_tokens_from_one_conversation(pair, chat):
    for text in LONG, SHORT:
        chat.encode(inputs := pair.inputs(text))
        assert list(chat.generate(max_tokens=12)) == pair.greedy(inputs, 12)
        assert chat.tokens == [START, *pair.greedy(inputs, 12)]


def test_a_merged_decoder_with_a_half_cache_heeds_the_mask(pair, tmp_path):
    merged = TinyPair.write(tmp_path, is_merged=True).compiled(cache="fp16", max_length=9)
    inputs = pair.inputs(LONG)
    inputs["attention_mask"][:, 3:] = 0
    with flashmem.load(merged.package) as model, model.conversation() as chat:
        chat.encode(inputs)
        logits, wanted = chat.feed([START, 7, 8]), pair.logits(inputs, [START, 7, 8])
        assert np.abs(logits - wanted).max() < 1e-2 * np.abs(wanted).max()
        assert (len(list(chat.generate())), chat.stats.end) == (6, "full")


def test_a_message_is_encoded_and_answered_from_python_c_and_a_terminal(pair, chat, tmp_path):
    wanted = pair.tokenizer.decode(pair.greedy(pair.inputs(LONG), 10))
    assert "".join(chat.reply(LONG, max_tokens=10)) == wanted
    told = command("chat", pair.package, "--prompt", LONG, "--max-tokens", 10)
    assert told["replies"][0]["text"] == wanted
    export(pair.package, sdk := tmp_path / "sdk")
    program = [build_example(sdk) / "chat", sdk / "pair.fmem", 0, 10]
    assert chat_example(program, SHORT, LONG)[0].splitlines()[1] == wanted


def test_what_was_encoded_lasts_through_a_rewind_a_refusal_and_a_file(pair, chat, tmp_path):
    chat.encode(inputs := pair.inputs(LONG))
    wanted = pair.greedy(inputs, 8)
    assert list(chat.generate(max_tokens=3)) == wanted[:3]
    chat.save(tmp_path / "chat")
    with pytest.raises(flashmem.Error, match="same size"):
        chat.encode(inputs | {"attention_mask": [[1]]})
    with pytest.raises(flashmem.Error, match=r"has \d+ tokens and the encoder takes 40"):
        chat.reply(LONG * 9)
    assert chat.length == 4
    chat.rewind(0)
    assert list(chat.generate(max_tokens=8)) == wanted
    chat.encode(pair.inputs(SHORT))
    chat.restore(tmp_path / "chat")
    assert list(chat.generate(max_tokens=5)) == wanted[3:]


def test_nothing_is_generated_before_encoding_or_after_it_fails(pair, chat):
    for _ in range(2):
        for call in lambda: chat.feed([START]), chat.generate:
            with pytest.raises(flashmem.Error, match="call `encode`"):
                call()
        chat.encode(pair.inputs(SHORT))
        with pytest.raises(flashmem.Error, match="out of range"):
            chat.encode({"input_ids": [[999]], "attention_mask": [[1]]})


def test_the_opening_picks_a_language_and_suppressed_tokens_never_come(pair, tmp_path):
    inputs = pair.inputs(LONG)
    language = CHOICES[pair.logits(inputs, [START])[list(CHOICES)].argmax()]
    opening = [START, language, 5, PLAIN]
    best = np.argsort(-pair.logits(inputs, opening)).tolist()
    guided = TinyPair.write(
        tmp_path,
        lang_to_id={f"<|{n}|>": n for n in CHOICES},
        forced_decoder_ids=[[1, None], [2, 5]],
        no_timestamps_token_id=PLAIN,
        suppress_tokens=best[1:70],
        begin_suppress_tokens=best[:1],
    ).compiled()
    with flashmem.load(guided.package) as model, model.conversation() as chat:
        chat.encode(inputs)
        wanted = guided.greedy(inputs, 10, opening)
        assert list(chat.generate(max_tokens=10)) == wanted and wanted[0] == best[70]
        assert chat.tokens[:4] == opening
        drawn = collections.Counter()
        for seed in range(60):
            chat.rewind(4)
            drawn.update(chat.generate(temperature=1, top_k=3, seed=seed, max_tokens=1))
        assert set(drawn) == set(best[70:73])


def test_check_bench_and_inspect_know_such_a_package(pair):
    assert command("check", pair.package)["passed"]
    assert command("bench", pair.package, "--repeat", 1)["same_tokens"]
    assert command("inspect", pair.package)["language"]["has_encoder"]


@pytest.mark.parametrize(
    ("lost", "options", "message"),
    [
        ("decoder_with_past_model.onnx", {}, "-with-past"),
        ("generation_config.json", {}, "which token the decoder starts from"),
        (None, {"shapes": {"input_ids": (2, 5)}}, "a batch of 1"),
        (None, {"cache": "int8"}, "--cache fp16"),
        (None, {"chunk": 8}, "chunk does not apply"),
    ],
)
def test_a_folder_or_an_option_that_cannot_work_is_explained(lost, options, message, tmp_path):
    pair = TinyPair.write(tmp_path)
    if lost:
        (tmp_path / lost).unlink()
    with pytest.raises(flashmem.Error, match=message):
        pair.compiled(**options)


def test_the_decoder_alone_points_to_its_folder(pair, tmp_path):
    with pytest.raises(flashmem.Error, match="compile the folder"):
        flashmem.compile(pair.folder / "decoder_with_past_model.onnx", tmp_path / "m", max_length=9)
