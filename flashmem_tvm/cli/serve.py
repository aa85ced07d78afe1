"""`flashmem serve`."""

import contextlib
import ipaddress
import signal
from typing import Annotated

import typer


def serve(
    key: Annotated[str, typer.Option(help="The name that clients ask for.")] = "local",
    servers: Annotated[int, typer.Option(help="How many RPC servers to start.")] = 1,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches it can run any code.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The tracker's port; 0 is any free one.")] = 9190,
) -> None:
    """Start a TVM RPC tracker and server on this machine, to try remote runs and tuning."""
    from flashmem_tvm.rpc_tools import local_tracker

    if not _is_loopback(host):
        typer.echo(
            f"warning: TVM RPC has no authentication; whoever can reach {host} can run any code "
            "as you",
            err=True,
        )
    with contextlib.suppress(KeyboardInterrupt), local_tracker(key, servers, host, port) as started:
        typer.echo(f"Serving until Ctrl-C. Use: --tracker {started.address} --key {key}")
        while True:
            signal.pause()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
