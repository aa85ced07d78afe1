"""Reading a tokenizer and its settings from a checkpoint's folder and from GGUF metadata."""

import json
import random
import struct
from pathlib import Path

import pytest
import tokenizers

from flashmem_tvm.errors import Error
from flashmem_tvm.support.notices import Notice
from flashmem_tvm.text.source import SamplingDefaults, from_folder, from_gguf
from flashmem_tvm.text.tokenizer.table import encode_table
from tests.text.tokenizer.native import Native
from tests.text.tokenizer.samples import MARK, SPECIAL, assert_same, made, texts

GGML = "tokenizer.ggml."


def write(folder, **files):
    """`tokenizer_config=...` writes tokenizer_config.json."""
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def document(style):
    return json.loads(made(style, added=False).to_str())


def pieces(tokenizer):
    """Each token with its SentencePiece type."""
    added = tokenizer.get_added_tokens_decoder()
    for number in range(tokenizer.get_vocab_size()):
        token = tokenizer.id_to_token(number)
        if number in added:
            yield token, 2 if token == "<unk>" else 3 if added[number].special else 4
        else:
            yield token, 6 if token.startswith("<0x") and len(token) == 6 else 1


def metadata(tokenizer, model, **more):
    tokens, kinds = map(list, zip(*pieces(tokenizer), strict=True))
    fields = {"model": model, "tokens": tokens, "token_type": kinds, "bos_token_id": 1}
    if model == "llama":
        fields["scores"] = [-float(number) for number in range(len(tokens))]
    else:
        fields["merges"] = [" ".join(m) for m in json.loads(tokenizer.to_str())["model"]["merges"]]
    return {GGML + key: value for key, value in {**fields, "eos_token_id": 2, **more}.items()}


def sentencepiece_model(tokenizer, kind=2, trims=False):
    def field(number, value):
        if isinstance(value, float):
            return bytes([number << 3 | 5]) + struct.pack("<f", value)
        if isinstance(value, int):
            return bytes([number << 3, value])
        return bytes([number << 3 | 2, len(value)]) + value

    data = b"".join(
        field(1, field(1, token.encode()) + field(2, -float(number)) + field(3, type_))
        for number, (token, type_) in enumerate(pieces(tokenizer))
    )
    return data + field(2, field(3, kind)) + field(3, field(1, b"identity") + field(4, int(trims)))


def untied(seed):
    """SentencePiece joins the leftmost of two pairs that make one piece, and a list of merges the
    one that it names first. Only a text that repeats itself has two such pairs side by side."""
    words = [*SPECIAL, " ", "\n", "the", "other", "camelCase", "\u4f60", "\U0001f600", "\u0f00"]
    rng = random.Random(seed)
    return ["".join(rng.sample(words, rng.randrange(9))) for _ in range(300)]


@pytest.mark.parametrize(
    ("style", "model", "more"),
    [
        ("gpt2", "gpt2", {"pre": "gpt-2"}),
        ("smollm", "gpt2", {"pre": "smollm"}),
        ("llama3", "gpt2", {"pre": "llama-bpe"}),
        ("qwen2", "gpt2", {"pre": "qwen2"}),
        ("qwen35", "gpt2", {"pre": "qwen35"}),
        ("tekken", "gpt2", {"pre": "tekken"}),
        ("gpt4o", "gpt2", {"pre": "gpt-4o"}),
        ("gemma", "gemma4", {}),
        ("gemma", "llama", {"add_space_prefix": False}),
        ("llama2", "llama", {}),
    ],
)
def test_gguf_metadata_gives_the_original_tokenizer(style, model, more):
    tokenizer = made(style, added=False)
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    native = Native(from_gguf(metadata(tokenizer, model, **more)))
    assert_same(native, tokenizer, untied(0) if model == "llama" else texts(style, 200))


def test_scores_order_the_merges_and_the_leftmost_wins_a_tie():
    tokens = ["a", "b", "c", "ab", "bc"]
    for scores, wanted in [
        ([0, 0, 0, -2, -1], ["a", "bc"]),
        ([0, 0, 0, -1, -2], ["ab", "c"]),
        ([0, 0, 0, -1, -1], ["ab", "c"]),
    ]:
        fields = {"model": "llama", "tokens": tokens, "scores": scores, "add_space_prefix": False}
        native = Native(from_gguf({GGML + key: value for key, value in fields.items()}))
        assert [tokens[number] for number in native.encode("abc")] == wanted


def test_gguf_names_the_stop_tokens_the_template_and_the_sampling():
    tokenizer = made("llama2", added=False)
    added = ["<|user|>", "<|im_end|>", "<|endoftext|>", "<eot>", "[PAD9]"]
    tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in added])
    number = tokenizer.token_to_id
    fields = metadata(tokenizer, "llama", eot_token_id=number("<eot>"), padding_token_id=0xFFFFFFFF)
    fields |= {"tokenizer.chat_template": "<|user|><|end|>", "general.sampling.top_k": 20}
    source = from_gguf(fields)
    assert source.stop_tokens == tuple(map(number, ["</s>", "<eot>", "<|end|>", "<|endoftext|>"]))
    assert source.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert (source.start_tokens, source.sampling) == ((1,), SamplingDefaults(top_k=20))
    native = Native(source)
    assert number("<|user|>") not in native.encode("<|user|>")
    assert native.decode([number("[PAD9]")]) == ""
    assert native.encode("<|user|>\n", trusted=True) != [number("<|user|>")]
    phi3 = Native(from_gguf({**fields, "general.architecture": "phi3"}))
    assert phi3.encode("<|user|>\n", trusted=True) == [number("<|user|>")]
    harmony = from_gguf({**fields, "tokenizer.chat_template": "<|end|><|return|>"})
    assert number("<|end|>") not in harmony.stop_tokens


def test_a_model_without_a_tokenizer_keeps_its_stop_tokens(tmp_path):
    for source in (
        from_gguf({GGML + "model": "none", GGML + "eos_token_id": 7}),
        from_folder(write(tmp_path, config={"text_config": {"eos_token_id": 7}})),
    ):
        assert (source.tokenizer, source.stop_tokens) == (None, (7,))


def test_a_gguf_file_that_does_not_say_how_to_split_gets_a_notice():
    with pytest.warns(Notice, match="GPT-2's pattern is used"):
        from_gguf(metadata(made("gpt2", added=False), "gpt2"))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel', which is not supported"),
        ({"model": "rwkv"}, "model 'rwkv'"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"token_type": [1]}, "token_type has 1 values for"),
        ({"eos_token_id": 10**6}, "eos_token_id is 1000000"),
        ({"merges": ["one"]}, "merge 'one' is not two tokens"),
        ({"merges": ["no such"]}, "merges use 'no'"),
        ({"tokens": 5}, "GGUF file is damaged"),
    ],
)
def test_what_is_wrong_in_gguf_metadata_is_named(more, cause):
    fields = metadata(made("gpt2", added=False), "gpt2", pre="gpt-2")
    with pytest.raises(Error, match=cause):
        source = from_gguf(fields | {GGML + key: value for key, value in more.items()})
        encode_table(source.tokenizer)


@pytest.mark.parametrize(("style", "settings"), [("llama2", {}), ("mistral", {"legacy": False})])
def test_a_folder_may_have_only_a_sentencepiece_model(tmp_path, style, settings):
    tokenizer = made(style, added=False)
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(tokenizer))
    tokenizer.add_special_tokens(["<extra>"])
    added = {tokenizer.token_to_id("<extra>"): {"content": "<extra>", "special": True}}
    settings = {**settings, "added_tokens_decoder": added}
    source = from_folder(write(tmp_path, tokenizer_config=settings, config={"bos_token_id": 1}))
    assert_same(Native(source), tokenizer, [*untied(1), "the<extra>other"])
    assert source.start_tokens == (1,)


def test_a_sentencepiece_model_that_is_cut_short_or_unsupported_is_refused(tmp_path):
    tokenizer = made("llama2", added=False)
    whole = sentencepiece_model(tokenizer)
    for data, cause in [
        *((whole[:length], "not a whole SentencePiece") for length in range(0, len(whole), 499)),
        (sentencepiece_model(tokenizer, kind=1), "Unigram"),
        (sentencepiece_model(tokenizer, trims=True), "remove_extra_whitespaces"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (tmp_path / "tokenizer.model").write_bytes(data)
        with pytest.raises(Error, match=cause):
            from_folder(tmp_path)


@pytest.mark.parametrize(
    ("style", "settings", "config"),
    [
        ("gpt2", {}, {}),
        ("space_first", {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}, {}),
        ("qwen2", {}, {"model_type": "qwen3"}),
    ],
)
def test_a_folder_may_have_only_a_vocabulary_and_merges(tmp_path, style, settings, config):
    tokenizer = made(style, added=False)
    tokenizer.model.save(str(tmp_path))
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    names = {"eos_token": {"content": "</s>"}, "additional_special_tokens": SPECIAL}
    write(tmp_path, tokenizer_config=settings, config=config, special_tokens_map=names)
    source = from_folder(tmp_path)
    assert_same(Native(source), tokenizer, texts(style, 100))
    assert source.stop_tokens == (2,)


def test_a_folder_reads_as_it_does_in_transformers(tmp_path):
    from transformers import GenerationConfig, PreTrainedTokenizerFast

    tokenizer = made("llama3")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>"},
        chat_template={"tool_use": "other", "default": "{{ bos_token }}\u00e9<|end|>\n"},
    ).save_pretrained(tmp_path)
    advice = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    GenerationConfig(do_sample=True, eos_token_id=[9, 2], **advice).save_pretrained(tmp_path)
    source = from_folder(write(tmp_path, config={"eos_token_id": 5}))
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert source.template == reference.get_chat_template()
    assert source.special_tokens == reference.special_tokens_map
    assert source.start_tokens == tuple(reference.encode("")[:-1])
    assert (source.stop_tokens, source.sampling) == ((9, 2, 3), SamplingDefaults(**advice))
    assert_same(Native(source), reference.backend_tokenizer, texts(4, 100, ["<image>", "<s>"]))


def test_a_template_is_found_wherever_it_is_kept(tmp_path):
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": "listed"}]
    assert from_folder(tmp_path).template is None
    assert from_folder(write(tmp_path, chat_template={"chat_template": "json"})).template == "json"
    with pytest.warns(Notice, match="no chat template is named default"):
        from_folder(write(tmp_path, tokenizer_config={"chat_template": named[:1]}))
    write(tmp_path, tokenizer_config={"chat_template": named})
    assert from_folder(tmp_path).template == "listed"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert from_folder(tmp_path).template == "one\ntwo"


def test_the_settings_add_tokens_and_change_their_flags(tmp_path):
    tokenizer = made("mistral", added=False)
    saved = json.loads(tokenizer.to_str())
    flags = {"special": True, "rstrip": True, "normalized": False}
    tokenizer.add_tokens([tokenizers.AddedToken(each, **flags) for each in ("<|end|>", "<new>")])
    added = {
        tokenizer.token_to_id(each): {"content": each, **flags} for each in ("<|end|>", "<new>")
    }
    write(tmp_path, tokenizer=saved, tokenizer_config={"added_tokens_decoder": added})
    assert_same(Native(from_folder(tmp_path)), tokenizer, texts(5, 100, ["<|end|> ", "<new>\n"]))


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("normalizer", {"type": "NFKC"}, "normalizer NFKC"),
        ("normalizer", {"type": "Prepend", "prepend": MARK * 2}, "only one character"),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "pre-tokenizer UnicodeScripts"),
        ("decoder", {"type": "WordPiece"}, "decoder .*WordPiece"),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "decoder .*Strip"),
        ("model", {"type": "WordPiece"}, "model WordPiece"),
        ("model", {"type": "BPE", "dropout": 0.1}, "setting dropout"),
        ("model", {"type": "BPE", "end_of_word_suffix": "</w>"}, "setting end_of_word_suffix"),
        ("model", {"type": "BPE", "vocab": {"a": 1 << 40}, "merges": []}, "ids from 0 to"),
        ("model", {"type": "BPE", "vocab": {"\ud800": 0}, "merges": []}, "damaged .*surrogates"),
    ],
)
def test_an_unsupported_part_is_refused_by_name(tmp_path, part, value, cause):
    with pytest.raises(Error, match=cause):
        from_folder(write(tmp_path, tokenizer={**document("gemma"), part: value}))


@pytest.mark.filterwarnings("ignore:no chat template is named default")
def test_any_value_of_the_wrong_kind_gives_an_error_or_a_table(tmp_path):
    def places(node):
        keys = node if isinstance(node, dict) else range(len(node)) if type(node) is list else ()
        for key in list(keys):
            yield node, key
            yield from places(node[key])

    tokenizer = document("llama2")
    tokenizer["pre_tokenizer"] = document("mistral")["pre_tokenizer"]
    tokenizer["model"] |= {"vocab": {"<unk>": 0, "a": 1, "aa": 2}, "merges": [["a", "a"]]}
    del tokenizer["added_tokens"][2:]
    settings = {"bos_token": "<s>", "added_tokens_decoder": {"9": {"content": "<x>"}}}
    files = {
        "tokenizer": tokenizer,
        "tokenizer_config": {**settings, "chat_template": "t", "extra_special_tokens": ["<x>"]},
        "generation_config": {"eos_token_id": [2], "top_k": 5},
        "config": {"bos_token_id": 1, "text_config": {}},
    }
    refused = 0
    for node, key in list(places(files)):
        kept = node[key]
        for node[key] in (None, -1, 1e99, "", "x y", [1], {"a": []}):
            try:
                source = from_folder(write(tmp_path, **files))
                Native(source).encode("a <s> aa")
            except Error:
                refused += 1
        node[key] = kept
    assert refused > 200


def test_a_file_that_is_cut_short_or_gone_is_named(tmp_path):
    path = write(tmp_path, tokenizer=document("gemma")) / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(Error, match=r"tokenizer\.json is damaged .* download it again"):
        from_folder(tmp_path)
    path.unlink()
    path.symlink_to("blob")
    with pytest.raises(Error, match=r"cannot read .*tokenizer\.json"):
        from_folder(tmp_path)


@pytest.mark.full_size
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_real_tokenizers_equal_the_library(name):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["token*.json", "*config.json"]))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    source = from_folder(folder)
    manual = [path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("*.md")]
    assert_same(Native(source), tokenizer, [*texts(name, 5000, added), *manual])
    assert source.special_tokens["eos_token"] in map(tokenizer.id_to_token, source.stop_tokens)
