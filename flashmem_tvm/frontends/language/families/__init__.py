"""The families of decoders. Each has a file, which describes one from either kind of source."""

from pathlib import Path

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language.description import Decoder
from flashmem_tvm.frontends.language.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    olmoe,
    phi,
    qwen,
    qwen35,
)
from flashmem_tvm.frontends.language.families.parts import Family, Parts
from flashmem_tvm.frontends.language.stored import Stored
from flashmem_tvm.support.wording import listed

FAMILIES = tuple(
    each.FAMILY
    for each in (llama, qwen, qwen35, gemma3, gemma4, phi, lfm2, granite, olmoe, gpt_oss)
)


def find(path: Path, kind: str, is_gguf: bool) -> Family:
    for family in FAMILIES:
        if kind in (family.architectures if is_gguf else family.model_types):
            return family
    raise Error(
        f"{path} is a model of the family {kind!r}, which is not supported; choose one of "
        f"{'; '.join(family.name for family in FAMILIES)}, or export it to ONNX"
    )


def describe(family: Family, stored: Stored) -> Decoder:
    parts = Parts(family, stored)
    decoder = family.describe(parts)
    if unknown := parts.settings.unread():
        remedy = "gguf-editor-gui" if stored.is_gguf else "a text editor"
        raise Error(
            f"{stored.path} has settings that are unknown in the family {stored.kind}: "
            f"{listed(unknown)}; if they do not change what the model computes, remove them from "
            f"a copy with {remedy}"
        )
    if unknown := parts.tensors.untaken():
        raise Error(
            f"{stored.place} has tensors that its family ({stored.kind}) and settings have no use "
            f"for: {listed(unknown)}; choose a model that is made for generating text, as it was "
            "published"
        )
    return decoder
