"""Reads the tokenizer in a checkpoint's folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flashmem_tvm.text.files import Json, is_there, read_file, read_json, reading
from flashmem_tvm.text.tokenizer import components, named, pieces
from flashmem_tvm.text.tokenizer.description import Prepend, Tokenizer

# Without tokenizer.json, only the name of transformers' class says how text is split.
_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


def check_text(tokenizer: Tokenizer) -> Tokenizer:
    """Raises unless every token is a string that UTF-8 can hold."""
    texts = [token for token in tokenizer.tokens if token is not None]
    "".join([*texts, *(token.content for token in tokenizer.added)]).encode()
    return tokenizer


def read_folder(
    folder: Path, settings: Json, model_type: str
) -> tuple[Tokenizer | None, tuple[int, ...] | None]:
    """The tokenizer, and the ids that go before a text if its own file says."""
    start = None
    if is_there(path := folder / "tokenizer.json"):
        document = read_json(path)
        with reading(path):
            tokenizer = check_text(components.read_components(document))
            start = components.start_tokens(document)
    elif is_there(path := folder / "tokenizer.model"):
        with reading(path):
            legacy = settings.get("legacy") is not False
            tokenizer = pieces.read_model(read_file(path), settings.get("add_prefix_space"), legacy)
    elif is_there(folder / "vocab.json"):
        tokenizer = _from_vocabulary(folder, settings, model_type)
    elif is_there(folder / "tekken.json"):
        components.refuse("only tekken.json", "put the model's tokenizer.json beside it")
    else:
        return None, None
    older = read_json(folder / "added_tokens.json")
    with reading(f"the list of added tokens in {folder}"):
        entries = {int(n): entry for n, entry in settings.get("added_tokens_decoder", {}).items()}
        if not entries and start is None:
            entries = {int(number): {"content": content} for content, number in older.items()}
        return check_text(_with_added(tokenizer, entries, may_rename=start is None)), start


def _from_vocabulary(folder: Path, settings: Json, model_type: str) -> Tokenizer:
    usual = "Qwen2Tokenizer" if model_type.startswith("qwen") else "GPT2Tokenizer"
    usual = "Qwen3_5Tokenizer" if model_type.startswith("qwen3_5") else usual
    given = str(settings.get("tokenizer_class") or usual).removesuffix("Fast")
    if given not in _CLASSES:
        components.refuse(f"the class {given} with no tokenizer.json", "put that file beside it")
    with reading(path := folder / "merges.txt"):
        lines = [line.decode("utf-8-sig") for line in read_file(path).splitlines() if line]
        merges = [components.merge_pair(line) for line in lines if not line.startswith("#version")]
    with reading(path := folder / "vocab.json"):
        tokens = components.tokens_by_id(read_json(path))
        tokenizer = check_text(named.byte_level(_CLASSES[given], tokens, merges))
    if not settings.get("add_prefix_space"):
        return tokenizer
    # GPT-2 puts the space before the text, and Qwen before each word.
    split, spell = tokenizer.pre_tokenizer
    space = Prepend(" ", unless_present=True)
    steps = (space, split, spell) if given == "GPT2Tokenizer" else (split, space, spell)
    return replace(tokenizer, pre_tokenizer=steps)


def _with_added(tokenizer: Tokenizer, entries: Mapping[int, Any], may_rename: bool) -> Tokenizer:
    """The settings' added tokens replace the tokenizer's own, as they do in transformers."""
    added = {token.id: token for token in tokenizer.added}
    spellings = dict(enumerate(tokenizer.tokens)) | {n: token.content for n, token in added.items()}
    contents = {token.content for token in tokenizer.added}
    for number, entry in entries.items():
        token = components.added_token(number, entry, tokenizer.normalizer)
        spelling = spellings.get(number)
        new = spelling is None and token.content not in contents
        if may_rename or new or spelling in (token.content, entry["content"]):
            added[number] = token
    return replace(tokenizer, added=tuple(added.values()))
