"""`flashmem export` and `flashmem doctor`."""

import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from flashmem_tvm import runtime
from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import print_json, print_table
from flashmem_tvm.errors import Error
from flashmem_tvm.support.units import format_size, parse_size
from flashmem_tvm.tools.doctor import PROGRAM, target_of, write_doctor
from flashmem_tvm.tools.export import export as export_package


def export(
    package: flags.Package,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    embed: Annotated[
        bool, Option("--embed", help="Put the package and the runtime in one library.")
    ] = False,
    toolchain: Annotated[
        str | None,
        Option(metavar="PATH", help="A C++ compiler or CMake toolchain file, such as the NDK's."),
    ] = None,
    doctor: Annotated[bool, Option(help="Add the program that checks a device.")] = True,
    as_json: flags.Json = False,
) -> None:
    """Write a package, the runtime, its C header and an example, for an app to build against."""
    files = export_package(package, output, embed=embed, toolchain=toolchain, doctor=doctor)
    if as_json:
        print_json({"files": list(map(str, files))})
    else:
        print_table((file, format_size(file.stat().st_size)) for file in files)


def doctor(
    package: Annotated[
        Path | None, Argument(metavar="[PKG]", help="A package to time too.")
    ] = None,
    budget: flags.Budget = None,
    api: Annotated[str, Option(metavar="auto|opencl|vulkan", help="auto is both.")] = "auto",
    device: flags.Device = None,
    target: Annotated[
        str | None,
        Option(metavar="gpu|adreno|mali", help="Whose kernels to check; by default PKG's, or gpu."),
    ] = None,
    only: Annotated[
        str | None, Option(metavar="TEXT", help="Just the checks with this in their names.")
    ] = None,
    folder: Annotated[
        Path | None, Option(metavar="DIR", help="Where reads are timed; by default here.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the report here too.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Check each kind of kernel on each API, time the routes from flash, and write a report."""
    target = target or ("gpu" if package is None else target_of(runtime.inspect(package).target))
    values: dict[str, object] = {"budget": budget and f"{parse_size(budget)}B", "api": api}
    values |= {"device": device, "only": only, "folder": folder, "output": output}
    arguments = [f"--{name}={value}" for name, value in values.items() if value is not None]
    arguments += ["--json"] * as_json + ([] if package is None else [str(package.absolute())])
    with tempfile.TemporaryDirectory(prefix="flashmem-") as scratch:
        write_doctor(program := Path(scratch, PROGRAM), target)
        status = subprocess.run([program, *arguments], check=False).returncode
    if status < 0:
        raise Error(
            f"the driver ended the doctor with signal {-status}, in the last check that it "
            "printed; try the other API with --api, or other checks with --only"
        )
    raise Exit(status)
