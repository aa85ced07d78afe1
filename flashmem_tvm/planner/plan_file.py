"""A plan as a file of its own, and putting one in a package. Neither needs a solver."""

import dataclasses
import os
from dataclasses import dataclass

from xxhash import xxh3_128_hexdigest

from flashmem_tvm import runtime
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Plan, Program
from flashmem_tvm.planner.check import check_form
from flashmem_tvm.support.documents import read_document, write_document

VERSION = 1


@dataclass(frozen=True)
class PlanFile:
    """Only `program` and `plan` take effect. The rest says what the plan was made for."""

    program: str
    device: str
    goal: str
    simulated_ms: float
    plan: Plan

    def save(self, path: str | os.PathLike[str]) -> None:
        write_document(path, "plan", VERSION, self)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "PlanFile":
        return read_document(path, "plan", VERSION, PlanFile)

    def apply(self, package: str | os.PathLike[str]) -> None:
        """Changes the package in place, without copying its weights."""
        runtime.inspect(package)
        program = read_program(package)
        if program_key(program) != self.program:
            raise Error(
                f"the plan was made for another program than that of {package}: the model's "
                "structure, its shapes or the compiler's options differ; plan this package again"
            )
        if faults := check_form(program, self.plan):
            raise Error(f"the plan is damaged: {faults[0]}; plan the package again")
        replace_program(package, dataclasses.replace(program, plan=self.plan))


def program_key(program: Program) -> str:
    """Covers what a plan depends on. Kernel sources are left out, as a weight can be a literal."""
    pages = [(page.slot_class, page.size_bytes) for page in program.pages]
    classes = [(int(c.format), c.width_texels, c.capacity_bytes) for c in program.slot_classes]
    entries = [
        (
            entry.arena_bytes,
            [(visit.page, visit.first_launch, visit.last_launch) for visit in entry.visits],
            [launch.flops for launch in entry.launches],
        )
        for entry in program.entries
    ]
    return xxh3_128_hexdigest(repr((program.chunk_bytes, classes, pages, entries)).encode())
