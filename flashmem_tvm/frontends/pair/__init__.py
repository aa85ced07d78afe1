"""A *pair*: an encoder and its decoder, such as Whisper or T5, in a folder of ONNX files."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.pair.entries import Entries
from flashmem_tvm.frontends.pair.files import find_pair, is_pair
from flashmem_tvm.frontends.pair.part import Part
from flashmem_tvm.frontends.shapes import InputShapes
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.support.notices import notify
from flashmem_tvm.text.files import read_json

__all__ = ["Entries", "find_pair", "import_pair", "is_pair"]

_DEFAULT_TOKENS = 512


def import_pair(model: str | os.PathLike[str], given: Inputs) -> Entries:
    """By default the encoder takes a batch of one, and each side up to 512 tokens."""
    if given.cache is CacheType.INT8:
        raise Error("a model with an encoder cannot have an int8 cache; give --cache fp16")
    files = find_pair(model)
    config = read_json(files.folder / "config.json")
    most = _positions(config.get("decoder") or config, "max_target_positions")
    length = given.max_length or min(most or _DEFAULT_TOKENS, _DEFAULT_TOKENS)
    if most and length > most:
        notify(f"the decoder has {most} positions, so that is the maximum length and not {length}")
        length = most
    source = _positions(config.get("encoder") or config, "max_source_positions")

    def shapes_for(encoder: Part) -> InputShapes:
        usual: dict[str, Any] = {
            name: (1, *sizes[1:])
            for name, sizes in encoder.shapes.items()
            if sizes and all(isinstance(size, int) for size in sizes[1:])
        }
        if "input_ids" in encoder.shapes.keys() - usual.keys() and not given.shapes:
            usual["input_ids"] = 1, range(1, min(source or _DEFAULT_TOKENS, _DEFAULT_TOKENS) + 1)
        shapes = InputShapes(encoder.shapes, usual | dict(given.shapes))
        if wide := [name for name, shape in shapes.items() if shape[:1] != (1,)]:
            raise Error(f"a conversation has one text, so give {wide[0]!r} a batch of 1")
        return shapes

    return Entries(files, replace(given, max_length=length), shapes_for)


def _positions(config: Mapping[str, Any], own_name: str) -> int | None:
    found = config.get(own_name) or config.get("max_position_embeddings")
    return found if isinstance(found, int) and found > 1 else None
