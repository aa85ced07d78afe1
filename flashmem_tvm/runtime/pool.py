"""Where packages run: on a device of this machine, or on the devices behind an RPC tracker."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from flashmem_tvm.runtime import Model, load
from flashmem_tvm.support import page_cache
from flashmem_tvm.support.units import Size


class Pool(Protocol):
    """Equal devices, any of which can run a package. A pool can be pickled for another process."""

    def size(self) -> int:
        """How many packages can run at once without disturbing each other."""

    def load(
        self,
        path: str | os.PathLike[str],
        budget: Size = None,
        read_rate: Size = None,
        timeout_s: float | None = None,
        evict: bool = False,
    ) -> AbstractContextManager[Model]:
        """Hold one device until the block ends. A remote one is taken back after `timeout_s`.

        `evict` first drops the package from that device's page cache.
        """


@dataclass(frozen=True)
class LocalPool:
    device: str | int | None = None
    api: str = "auto"

    def size(self) -> int:
        return 1

    def load(
        self,
        path: str | os.PathLike[str],
        budget: Size = None,
        read_rate: Size = None,
        timeout_s: float | None = None,
        evict: bool = False,
    ) -> Model:
        if evict:
            page_cache.evict(Path(path))
        return load(path, budget, self.device, read_rate, api=self.api)
