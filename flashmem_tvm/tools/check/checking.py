"""Checking a package against its model, and finding the first layer that goes wrong."""

import contextlib
import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Argument, ArgumentKind, Entry, Plan, Tensor, Visit
from flashmem_tvm.package.provenance import Layer, Provenance
from flashmem_tvm.runtime import Device, inspect
from flashmem_tvm.runtime.inputs import match_inputs
from flashmem_tvm.runtime.pool import Pool, Size
from flashmem_tvm.tools.check.accuracy import Agreement, compare
from flashmem_tvm.tools.check.reference import reference_layers, run_reference

# By the bits of the narrowest number in a package.
_TOLERANCES = {32: 1e-4, 16: 1e-2, 8: 1e-1, 4: 5e-1}
_ARENA = "arena"


@dataclass(frozen=True)
class Verdict:
    """`first_wrong_layer` is sought only after a failure. Layers inside a kernel cannot be seen."""

    device: Device
    tolerance: float
    passed: bool
    outputs: list[Agreement]
    first_wrong_layer: Agreement | None


def check(
    package: Path,
    model: Path,
    inputs: Mapping[str, np.ndarray],
    pool: Pool,
    budget: Size = None,
    tolerance: float | None = None,
) -> Verdict:
    with pool.load(package, budget) as loaded:
        entry, arrays = match_inputs(loaded.info.entries, inputs, None)
        names = [tensor.name for tensor in loaded.info.entries[entry].inputs]
        inputs = dict(zip(names, arrays, strict=True))
        outputs, device = loaded.run(inputs), loaded.device
    program = read_program(package)
    provenance, is_decoder = Provenance.of(program), program.state_bytes > 0
    if tolerance is None:
        tolerance = _TOLERANCES[provenance.narrowest_bits]
    results = compare(outputs, run_reference(model, inputs, is_decoder))
    passed, culprit = all(each.error <= tolerance for each in results), None
    if not passed and provenance.layers:
        layers = provenance.layers[entry]
        expected = reference_layers(model, inputs, [each.name for each in layers], is_decoder)
        layers = tuple(
            each
            for each in layers
            if each.name in expected and expected[each.name].shape == each.shape
        )
        with contextlib.closing(_step_through(package, entry, layers, inputs, pool)) as steps:
            agreements = (compare({n: x}, {n: expected[n]})[0] for n, x in steps)
            culprit = next((each for each in agreements if each.error > tolerance), None)
    return Verdict(device, tolerance, passed, results, culprit)


def _step_through(
    package: Path,
    entry: int,
    layers: tuple[Layer, ...],
    inputs: Mapping[str, np.ndarray],
    pool: Pool,
) -> Generator[tuple[str, np.ndarray], None, None]:
    """Each layer's value, from the package's own kernels and pages.

    A copy of the package gets an entry for the launches up to each layer. The whole arena is the
    output of one and the input of the next.
    """
    if not layers:
        return
    program = read_program(package)
    starts = [0, *(layer.launch + 1 for layer in layers)]
    steps = tuple(
        _part(program.entries[entry], str(number), start, end)
        for number, (start, end) in enumerate(itertools.pairwise(starts))
    )
    plan = Plan(program.plan.lookahead_bytes, program.plan.keep_order)
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        path = Path(shutil.copyfile(package, Path(folder, package.name)))
        replace_program(path, dataclasses.replace(program, entries=steps, plan=plan))
        # Each page is used once, so there is no gain in keeping any.
        with pool.load(path, 2 * inspect(path).min_budget_bytes) as stepped:
            for number, layer in enumerate(layers):
                inputs = stepped.run(inputs, entry=str(number))
                strides = [stride * np.dtype(layer.dtype).itemsize for stride in layer.strides]
                arena = inputs[_ARENA].data
                yield (
                    layer.name,
                    np.ndarray(layer.shape, layer.dtype, arena, layer.arena_offset, strides),
                )


def _part(entry: Entry, name: str, start: int, end: int) -> Entry:
    """The launches from `start` to before `end`."""
    arena = (Tensor(_ARENA, "uint8", (entry.arena_bytes,), 0),)
    kept = {
        number: Visit(
            each.page, max(each.first_launch - start, 0), min(each.last_launch, end - 1) - start
        )
        for number, each in enumerate(entry.visits)
        if each.first_launch < end and each.last_launch >= start
    }
    numbers = {old: new for new, old in enumerate(kept)}

    def renumbered(argument: Argument) -> Argument:
        is_page = argument.kind is ArgumentKind.PAGE
        return Argument(argument.kind, numbers[argument.value]) if is_page else argument

    launches = tuple(
        dataclasses.replace(launch, arguments=tuple(map(renumbered, launch.arguments)))
        for launch in entry.launches[start:end]
    )
    inputs, lookups = (arena, ()) if start else (entry.inputs, entry.lookups)
    return Entry(
        name, entry.arena_bytes, inputs, arena, lookups, (), tuple(kept.values()), launches
    )
