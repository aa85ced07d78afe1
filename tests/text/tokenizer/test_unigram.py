"""Unigram models and SentencePiece's character map, against the `tokenizers` library."""

import struct

import tokenizers
from tokenizers import decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tests.text.tokenizer.samples import assert_same, compiled, texts

MAPPED = {"\ufb01": "fi", "\u00ad": "", "\t": " ", "\uff21": "A", "\u2026": "...", "\u33a7": "m/s"}


def character_map(mapping):
    """A double array in which each node has a block of 256 units to itself."""
    units, strings, blocks = [256 << 10] + [0] * 511, b"", {b"": 256}
    for key, value in mapping.items():
        for end in range(1, len(data := key.encode()) + 1):
            if data[:end] not in blocks:
                place, block = blocks[data[: end - 1]] ^ data[end - 1], len(units)
                units[place] = (place ^ block) << 10 | (end == len(data)) << 8 | data[end - 1]
                blocks[data[:end]] = block
                units += [0] * 256
        units[blocks[data]] = 1 << 31 | len(strings)
        strings += value.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + strings


def unigram():
    tokenizer = tokenizers.Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Precompiled(character_map(MAPPED))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Metaspace(), decoders.Metaspace()
    corpus = [text for text in texts(0, 2000) if text.isascii() and "<" not in text]
    special = ["<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=300, unk_token="<unk>", special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def test_a_unigram_model_encodes_and_decodes_as_the_library_does(tmp_path):
    tokenizer = unigram()
    samples = [text for text in texts(1, 500) if text.isascii() and "<" not in text]
    samples += [f"{key}the {key}{key}end\u4e00\u4e01 {key}" for key in MAPPED]
    assert len(samples) > 50
    assert_same(compiled(tokenizer, tmp_path), tokenizer, samples)
