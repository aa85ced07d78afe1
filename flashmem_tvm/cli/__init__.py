"""The `flashmem` command. A command imports TVM and ONNX only if it needs them."""

import importlib.metadata
from typing import Annotated

import typer

from flashmem_tvm.cli import building, chatting, demo, measuring, planning, running, serve, shipping

app = typer.Typer(
    help="Run big neural networks on a GPU in a small, fixed amount of memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"flashmem {importlib.metadata.version('flashmem-tvm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


for command in (
    demo.demo,
    running.devices,
    shipping.doctor,
    building.compile,
    running.run,
    chatting.chat,
    running.inspect,
    measuring.check,
    shipping.export,
    measuring.bench,
    building.tune,
    planning.profile,
    planning.plan,
    planning.report,
    serve.serve,
):
    app.command()(command)
