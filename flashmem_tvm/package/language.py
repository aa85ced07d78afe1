"""What a package's attachments say of its language model, for tools that do not load it."""

import os
import struct
from dataclasses import dataclass

from xxhash import xxh64_intdigest

from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import Program

DECODER_VERSION = 2  # Version 1 has no encoder.
_FIRST_WORDS = struct.Struct("<4Q")


@dataclass(frozen=True)
class LanguageInfo:
    vocabulary: int
    max_length: int
    chunk: int
    has_tokenizer: bool
    has_template: bool
    has_encoder: bool = False


def is_language(program: Program) -> bool:
    return any(each.name == "decoder" for each in program.attachments)


def read_language(package: str | os.PathLike[str]) -> LanguageInfo | None:
    """None for a package of any other model."""
    attachments = {each.name: each for each in read_program(package).attachments}
    if (decoder := attachments.get("decoder")) is None:
        return None
    with open(package, "rb") as file:
        file.seek(decoder.file_offset)
        table = file.read(decoder.size_bytes)
    if len(table) < _FIRST_WORDS.size or xxh64_intdigest(table) != decoder.checksum:
        raise Error(f"{package} is damaged (its decoder table); copy or compile it again")
    version, vocabulary, max_length, chunk = _FIRST_WORDS.unpack_from(table)
    if not 1 <= version <= DECODER_VERSION:
        raise Error(
            f"{package} has a decoder table of version {version}, and this release reads "
            f"{DECODER_VERSION}; upgrade FlashMem, or compile the model again"
        )
    return LanguageInfo(
        vocabulary,
        max_length,
        chunk,
        "tokenizer" in attachments,
        "template" in attachments,
        version > 1,
    )
