"""The table's size, and what the C++ reader does with a damaged one."""

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre

from flashmem_tvm.errors import Error
from tests.runtime.builds import fuzz
from tests.text.tokenizer.native import Native, RefusedError
from tests.text.tokenizer.samples import MARK, compiled, made


def tiny(normalizer, pre_tokenizer, decoder, **settings):
    tokens = ["<unk>", "a", "b", MARK, "ab", "abab", f"{MARK}ab", "<0xC3>", "<0xA9>", "\u00c3"]
    merges = [("a", "b"), ("ab", "ab"), (MARK, "ab")]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", **settings))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    marker = AddedToken("<s>", lstrip=True, rstrip=True, special=True)
    tokenizer.add_tokens([marker, AddedToken("the", normalized=True)])
    return tokenizer


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    split = pre.Split(Regex(r" ?[a-z]+|\s+(?!\S)"), "isolated")
    spell = pre.ByteLevel(use_regex=False)
    spaces = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    kinds = [
        tiny(None, pre.Sequence([split, spell]), decoders.ByteLevel(), ignore_merges=True),
        tiny(normalizers.Prepend(MARK), pre.Metaspace(), spaces, byte_fallback=True),
        tiny(normalizers.NFC(), None, None),
    ]
    folder = tmp_path_factory.mktemp("tables")
    return [compiled(tokenizer, folder).table for tokenizer in kinds]


def test_a_table_of_any_other_length_is_refused(tables):
    for table in tables[:2]:
        for other in (*(table[:length] for length in range(len(table))), table + b"\0"):
            with pytest.raises(RefusedError, match=r"tokenizer is damaged .* compile it again"):
                Native(other)


def test_a_later_version_is_refused_by_number(tables):
    with pytest.raises(RefusedError, match="has version 3, and this library reads"):
        Native(tables[0][:4] + b"\3" + tables[0][5:])


def test_a_token_costs_one_merge_however_many_ways_join_it(tmp_path):
    tokens = ["a" * length for length in range(1, 101)]
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    model = models.BPE({token: n for n, token in enumerate(tokens)}, merges, ignore_merges=True)
    table = compiled(tokenizers.Tokenizer(model), tmp_path).table
    assert len(table) < sum(map(len, tokens)) + 20 * len(tokens) + 200


def test_a_tokenizer_past_a_limit_is_refused_at_compile_time(tmp_path):
    tokenizer = made("gemma", added=False)
    tokenizer.add_tokens(["\U0001f600" * 1023])
    assert len(compiled(tokenizer, tmp_path).encode("\U0001f600" * 1023)) == 1
    tokenizer.add_tokens(["a" * 1024])
    with pytest.raises(Error, match="1,024 characters in a token"):
        compiled(tokenizer, tmp_path)


def test_fuzzing_the_tokenizer_table_finds_nothing(tmp_path, tables):
    fuzz("tokenizer_fuzz", tables, tmp_path, runs=10_000)
