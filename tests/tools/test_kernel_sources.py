"""`flashmem inspect --kernels`."""

import dataclasses
import subprocess
from pathlib import Path

import pytest

from flashmem_tvm import Error, compile, inspect
from tests.cli.invoke import flashmem
from tests.released.models import every_rule
from tests.runtime.packages import write_chain

RELEASED = Path(__file__).parents[1] / "released/packages"


@pytest.mark.parametrize("name", ["today's", "int4-texture", "rewritten"])
def test_each_kernel_compiles_alone(name, tmp_path):
    package = RELEASED / f"{name}.bin"
    if name == "today's":
        compile(every_rule(), package := tmp_path / "m.fmem", weights="int8")
    files = flashmem("inspect", package, "--kernels", tmp_path / "new/folder")["kernel_files"]
    assert len(files) == inspect(package).kernels
    for file in map(Path, files):
        clang = ["clang", "-cl-std=CL1.2", "--target=spir64", "-S", "-emit-llvm", "-o", "-", file]
        assert f"spir_kernel void @{file.stem}(" in subprocess.check_output(clang, text=True)


def test_any_name_stays_in_the_folder_and_gets_its_own_file(tmp_path):
    def renamed(program):
        kernels = zip(program.kernels, ("../up", "___UP", "/root/x"), strict=True)
        kernels = tuple(dataclasses.replace(each, name=name) for each, name in kernels)
        return dataclasses.replace(program, kernels=kernels)

    package = write_chain(tmp_path / "m.fmem", layers=1, edit=renamed).path
    flashmem("inspect", package, "--kernels", tmp_path / "out")
    written = sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*.cl"))
    assert written == ["out/___UP-1.cl", "out/___up.cl", "out/_root_x.cl"]


def test_a_file_that_differs_is_kept_and_nothing_is_written(tmp_path):
    package, folder = write_chain(tmp_path / "m.fmem", layers=1).path, tmp_path / "out"
    for _ in range(2):
        flashmem("inspect", package, "--kernels", folder)
    (folder / "add.cl").unlink()
    (folder / "negative.cl").write_text("edited")
    with pytest.raises(Error, match=r"negative\.cl exists and differs"):
        flashmem("inspect", package, "--kernels", folder)
    assert (folder / "negative.cl").read_text() == "edited" and not (folder / "add.cl").exists()
    with pytest.raises(Error, match="cannot write to"):
        flashmem("inspect", package, "--kernels", package)
