"""The tokens that a decoder opens with, against transformers' Whisper."""

import json

import pytest
import torch
import transformers

from flashmem_tvm.errors import Error
from flashmem_tvm.text.opening import read_pair_text

WHISPER = {
    "decoder_start_token_id": 10,
    "lang_to_id": {"<|en|>": 11, "<|hi|>": 12},
    "task_to_id": {"translate": 13, "transcribe": 14},
    "no_timestamps_token_id": 15,
}


def opening(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(WHISPER | settings))
    return read_pair_text(folder)[1].opening


def transformers_opening(settings):
    """With every language in the place of one that it detects."""
    sizes = {"vocab_size": 16, "d_model": 12, "num_mel_bins": 4, "max_source_positions": 2}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, encoder_layers=1, decoder_layers=1)
    model, fed = transformers.WhisperForConditionalGeneration(config), []
    model.generation_config = transformers.GenerationConfig(**WHISPER, **tokens, **settings)
    model.detect_language = lambda **_: torch.tensor([1])
    model.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, ids: fed.append(ids[0]))
    model.generate(torch.zeros(1, 4, 4), max_new_tokens=1)
    return tuple((11, 12) if token == 1 else (token,) for token in fed[0][0].tolist())


@pytest.mark.parametrize("forced", [None, [[1, None], [2, 14]], [[1, 11], [2, 13], [3, 15]]])
@pytest.mark.parametrize("task", [None, "translate"])
@pytest.mark.parametrize("language", [None, "HI", "<|hi|>"])
def test_whisper_opens_as_in_transformers(forced, task, language, tmp_path):
    settings = {"forced_decoder_ids": forced, "task": task, "language": language}
    assert opening(tmp_path, settings) == transformers_opening(settings)


def test_a_language_must_be_given_by_its_code(tmp_path):
    with pytest.raises(Error, match=r"language is 'hindi'.* one of these codes: en, hi"):
        opening(tmp_path, {"language": "hindi"})
