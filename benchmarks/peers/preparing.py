"""Builds the models, and converts each for every peer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flashmem_tvm as flashmem
from benchmarks.peers.convert import converted
from benchmarks.peers.engines import PEERS
from benchmarks.workspace import Build, Workspace, python


def prepare(workspace: Workspace, builds: Sequence[Build], is_half: bool = False) -> None:
    if "--pretrained" in workspace.size_flags:
        raise flashmem.Error("these models have only seeded weights; leave out --pretrained")
    workspace.prepare(builds)

    def convert(peer: str, source: Path) -> None:
        if not converted(source, peer, is_half).exists():
            python(
                "benchmarks.peers.convert",
                peer,
                source,
                *workspace.size_flags,
                *["--half"] * is_half,
            )

    sources = dict.fromkeys(map(workspace.onnx, builds))
    with ThreadPoolExecutor(workspace.jobs) as pool:
        for job in [pool.submit(convert, peer, source) for source in sources for peer in PEERS]:
            job.result()
