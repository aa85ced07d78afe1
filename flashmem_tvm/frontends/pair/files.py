"""The files of an encoder and its decoder, as optimum exports them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashmem_tvm.errors import Error

_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_APART = ("decoder_model.onnx", "decoder_with_past_model.onnx")


@dataclass(frozen=True)
class PairFiles:
    """`first` is the decoder without a cache and `later` the one with. They may be one file."""

    folder: Path
    encoder: Path
    first: Path
    later: Path


def is_pair(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and _models_folder(Path(model)) is not None


def find_pair(model: str | os.PathLike[str]) -> PairFiles:
    folder = Path(model).absolute()
    models = _models_folder(folder)
    assert models is not None
    if all((models / name).exists() for name in _APART):
        return PairFiles(folder, models / _ENCODER, models / _APART[0], models / _APART[1])
    if (models / _MERGED).exists():
        return PairFiles(folder, models / _ENCODER, models / _MERGED, models / _MERGED)
    raise Error(
        f"{models} has an encoder, and neither {_MERGED} nor both {' and '.join(_APART)}; export "
        "it with `optimum-cli export onnx` and a --task that ends in -with-past"
    )


def _models_folder(folder: Path) -> Path | None:
    """A repository on the hub keeps them in a folder of their own."""
    return next((at for at in (folder, folder / "onnx") if os.path.lexists(at / _ENCODER)), None)
