"""`flashmem export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flashmem_tvm.cli import flags
from flashmem_tvm.cli.output import print_json, print_table
from flashmem_tvm.support.units import format_size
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
    as_json: flags.Json = False,
) -> None:
    """Write a package, the runtime, its C header and an example, for an app to build against."""
    files = export_package(package, output, embed=embed, toolchain=toolchain)
    if as_json:
        print_json({"files": list(map(str, files))})
    else:
        print_table((file, format_size(file.stat().st_size)) for file in files)
