"""Named arrays in .npz files, under whatever names a model uses."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.support.atomic import atomic_write


def read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except Exception as error:
        raise Error(
            f"{path} is not an .npz file of numeric arrays ({error}); "
            "write it with numpy.savez(path, NAME=array), using the model's input names"
        ) from error


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Unlike numpy.savez, this takes a name such as "file", and adds no suffix to the path."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
