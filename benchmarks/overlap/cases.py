"""One model at one batch size, and the packages that it is compiled to."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path

from flashmem_tvm import runtime
from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import Writer, read_program, replace_program
from flashmem_tvm.package.program import Program
from flashmem_tvm.runtime.sample_inputs import sample_inputs
from flashmem_tvm.support import npz
from flashmem_tvm.support.units import parse_rate


@dataclass(frozen=True)
class Case:
    path: Path
    folder: Path
    batch: int | None
    weights: str
    read_rate: int | None
    has_table: bool

    @staticmethod
    def parse(text: str, work: Path, weights: str) -> "Case":
        """From FILE[,batch=N][,weights=fp16][,rate=1.5GB/s][,table]."""
        path, *rest = text.split(",")
        fields = dict(each.partition("=")[::2] for each in rest)
        batch, rate = fields.get("batch"), fields.get("rate")
        if fields.keys() - {"batch", "weights", "rate", "table"} or not (batch or "1").isdecimal():
            raise Error(f"cannot read {text!r}; write FILE,batch=8,weights=fp16,rate=1.5GB/s,table")
        if not Path(path).is_file():
            raise Error(f"there is no file {path}; give a model or a package")
        weights = fields.get("weights", weights)
        parts = [Path(path).stem, *([] if path.endswith(".fmem") else [weights])]
        parts += [f"batch{batch}"] * bool(batch)
        return Case(
            Path(path),
            work / "-".join(parts),
            int(batch) if batch else None,
            weights,
            parse_rate(rate) if rate else None,
            "table" in fields,
        )

    @property
    def name(self) -> str:
        return self.folder.name + (f" at {self.read_rate / 1e9:g} GB/s" if self.read_rate else "")

    @property
    def fusions(self) -> tuple[str, ...]:
        """Kernels can be changed only from the model."""
        return ("fused", "split") if self.has_table and self.path.suffix != ".fmem" else ("fused",)

    def package(self, fusion: str) -> Path:
        return self.folder / f"{fusion}.fmem"

    def shell(self, name: str) -> Path:
        return self.folder / f"{name}.shell"


def write_shell(path: Path, program: Program) -> None:
    """A package with a hole where its weights would be. It can be planned, and takes no room."""
    with path.open("wb") as file:
        Writer(file).finish(program)
    replace_program(path, program)  # This moves it beyond the pages.


def prepare(case: Case, fusion: str, tuning: Path | None, device: str | None) -> None:
    """Compiles, unless an earlier run has, and fills the kernel cache. This may run in parallel."""
    package, plain = case.package(fusion), case.shell(fusion)
    rewritten = case.shell(f"{fusion}-rewritten")
    case.folder.mkdir(parents=True, exist_ok=True)
    wants_rewritten = len(case.fusions) > 1
    if case.path.suffix == ".fmem":
        shutil.copyfile(case.path, package)
        write_shell(plain, read_program(package))
    elif not plain.exists() or (wants_rewritten and not rewritten.exists()):
        _compile(case, fusion, tuning, rewritten if wants_rewritten else None)
        write_shell(plain, read_program(package))
    for shell in [rewritten] * wants_rewritten + [plain]:
        replace_program(package, read_program(shell))
        with runtime.load(package, runtime.inspect(package).min_budget_bytes, device) as model:
            if model.device.type == "cpu":  # PoCL finishes a kernel at its first launch.
                model.run(sample_inputs(package))


def _compile(case: Case, fusion: str, tuning: Path | None, rewritten: Path | None) -> None:
    from flashmem_tvm.compiler.api import load_entries
    from flashmem_tvm.compiler.graphs import compile_graphs
    from flashmem_tvm.compiler.options import Options
    from flashmem_tvm.planner.rewrite import rewrite_kernels

    graphs = load_entries(case.path, None if case.batch is None else _shapes(case.path, case.batch))
    options = Options.parse(case.weights)
    if fusion == "split":
        names = frozenset(each.name for each in graphs["main"].weights.values())
        options = dataclasses.replace(options, split_weights=names)
    with open(case.package(fusion), "wb") as file:
        compiled = compile_graphs(graphs, file, options, tuning)
    if rewritten is not None:
        program = read_program(case.package(fusion))
        write_shell(rewritten, rewrite_kernels(program, compiled.entries, compiled.settings))


def _shapes(model: Path, batch: int) -> dict[str, tuple[int, ...]]:
    """Those of the inputs that `benchmarks.models` wrote beside the model, at another batch."""
    inputs = npz.read(model.with_suffix(".inputs.npz"))
    return {name: (batch, *array.shape[1:]) for name, array in inputs.items()}
