"""The servers under one key of a tracker, as a place to run packages."""

import contextlib
import numbers
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flashmem_tvm import runtime
from flashmem_tvm.errors import Error
from flashmem_tvm.rpc_tools.tracker import count_servers, parse_address, queues, request
from flashmem_tvm.runtime.engine import api_for
from flashmem_tvm.runtime.toolchain import library
from flashmem_tvm.support.units import Size, parse_size

if TYPE_CHECKING:
    from flashmem_tvm.rpc_tools.host import RemoteHost
    from flashmem_tvm.rpc_tools.session import Session

_MAX_SECONDS = 1e6
_LISTING_S = 20.0


@dataclass(frozen=True)
class TrackerPool:
    """The devices that have `key` at the tracker `tracker`, which is HOST:PORT.

    `device` chooses among a server's devices, of `api`. `toolchain` builds the runtime for a server
    that is another kind of machine (see `runtime.toolchain`). `cache_size` bounds what stays
    on the device between sessions. `patience_s` bounds the wait for a free server, and each call.
    """

    tracker: str
    key: str
    device: str | int | None = None
    toolchain: str | None = None
    cache_size: str | int = "8GiB"
    patience_s: float = 300.0
    api: str = "auto"

    def __post_init__(self) -> None:
        parse_address(self.tracker)
        if not self.key:
            raise Error(
                "a tracker needs the key of its servers; "
                f"`flashmem devices --tracker {self.tracker}` lists the keys"
            )
        parse_size(self.cache_size)
        _check_seconds("patience_s", self.patience_s)

    def size(self) -> int:
        return count_servers(self.tracker, self.key)

    @contextlib.contextmanager
    def load(
        self,
        path: str | os.PathLike[str],
        budget: Size = None,
        read_rate: Size = None,
        timeout_s: float | None = None,
        evict: bool = False,
    ) -> Iterator[runtime.Model]:
        """Holds one server until the block ends, or for `timeout_s`, which includes the upload.

        `evict` drops the package from the device's page cache first.
        """
        from flashmem_tvm.rpc_tools.host import Upload

        runtime.inspect(path)
        api = api_for(path, self.api)
        with open(path, "rb") as file:
            package = Upload(file, ".fmem")
            with self._hold(timeout_s) as (session, host):
                remote = host.send(package)
                session.rename(remote, os.fspath(path))
                if evict:
                    host.drop_from_page_cache(package)
                try:
                    with runtime.load(
                        remote, budget, self.device, read_rate, api=api, host=host
                    ) as model:
                        yield model
                except Error as error:
                    # The damage may be in the device's copy alone, so the next session sends it.
                    if "damaged" in str(error):
                        with contextlib.suppress(Error):
                            host.forget(package)
                    raise

    def devices(self) -> list[runtime.Device]:
        """Those of one of the servers: OpenCL's, unless `api` is "vulkan"."""
        with self._hold(self.patience_s) as (_, host):
            return runtime.devices(host, "opencl" if self.api == "auto" else self.api)

    @contextlib.contextmanager
    def _hold(self, timeout_s: float | None) -> Iterator[tuple["Session", "RemoteHost"]]:
        from flashmem_tvm.rpc_tools.host import RemoteHost

        if timeout_s is not None:
            _check_seconds("timeout_s", timeout_s)
        servers = self.size()  # A wrong address or key is reported before a long build.
        agent, binding = (library(f"flashmem_{name}", self.toolchain) for name in ("rpc", "ffi"))
        with contextlib.closing(self._connect(servers, timeout_s)) as session:
            cache_bytes = parse_size(self.cache_size)
            yield session, RemoteHost(session, agent, binding, cache_bytes, self.patience_s)

    def _connect(self, servers: int, timeout_s: float | None) -> "Session":
        from flashmem_tvm.rpc_tools.session import Session, Unreachable

        def connect() -> Session:
            offer = request(self.tracker, self.key, self.patience_s)
            return Session(offer, timeout_s, self.patience_s)

        # A server may have died since it was offered. Each of the others gets its chance.
        for _ in range(servers - 1):
            with contextlib.suppress(Unreachable):
                return connect()
        return connect()


@dataclass(frozen=True)
class KeyStatus:
    """`devices` are those of one free server. If there are none, `problem` says why."""

    key: str
    free: int
    busy: int
    devices: tuple[runtime.Device, ...]
    problem: str | None


def list_pool(tracker: str, toolchain: str | None = None, api: str = "opencl") -> list[KeyStatus]:
    """Every key that has a server. It holds one free server of each for a moment."""
    statuses = []
    for key, queue in queues(tracker).items():
        devices: list[runtime.Device] = []
        problem: str | None = "every server is busy"
        if queue.free:
            try:
                devices = TrackerPool(
                    tracker, key, None, toolchain, patience_s=_LISTING_S, api=api
                ).devices()
                problem = None if devices else "it has no device"
            except Error as error:
                problem = str(error)
        if queue.servers:
            busy = queue.servers - queue.free
            statuses.append(KeyStatus(key, queue.free, busy, tuple(devices), problem))
    return statuses


def _check_seconds(name: str, seconds: float) -> None:
    if not isinstance(seconds, numbers.Real) or not 0 < seconds <= _MAX_SECONDS:
        raise Error(f"{name} cannot be {seconds!r}; give seconds, above 0 and up to a million")
