"""Timing settings of one kernel on a device. This runs in a worker process, which may be killed."""

import dataclasses
import functools
import math
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import round_up, shape_of, substitute
from flashmem_tvm.ir.kernel import TEXTURE_SCOPE, Kernel, read_kernel, write_kernel
from flashmem_tvm.ir.size_vars import sizes_in, variable_for
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.lowering.arena import ALIGNMENT_BYTES
from flashmem_tvm.lowering.convention import Place, launch_of
from flashmem_tvm.lowering.terms import Terms
from flashmem_tvm.package import program
from flashmem_tvm.package.file import Writer
from flashmem_tvm.package.program import ArgumentKind
from flashmem_tvm.passes.pack_pages import PageLayout, slot_class_for
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.schedules import Scheduled, rule_for, schedule
from flashmem_tvm.schedules.rule import Setting

# A value for each variable of a run.
Values = Mapping[sizes.Variable, int]

_REPEATS = 9
_SIZE_VARIABLES = "flashmem.size_variables"
# Settings differ only in the order of their sums.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 2e-2


@dataclasses.dataclass(frozen=True)
class Subject:
    """A kernel and the run that it is timed in. It can be pickled, which a `Kernel` cannot."""

    function: tirx.PrimFunc
    stand_for: tuple[sizes.Size, ...]  # what each variable in the attribute `_SIZE_VARIABLES` is
    values: Values

    @staticmethod
    def of(kernel: Kernel, values: Values) -> "Subject":
        """A variable with no value is at its bound."""
        function = write_kernel(kernel)
        found = sizes_in(function.body)
        variables = (each for size in found.values() for each in sizes.variables_of(size))
        return Subject(
            function.with_attr(_SIZE_VARIABLES, list(found)),
            tuple(found.values()),
            {each: values.get(each, each.high) for each in variables},
        )

    def kernel(self) -> Kernel:
        """With this process's own size variables."""
        pairs = zip(self.function.attrs[_SIZE_VARIABLES], self.stand_for, strict=True)
        own = {variable: variable_for(size) for variable, size in pairs}
        return read_kernel(self.function.with_body(substitute(self.function.body, own)))

    @functools.cached_property
    def at(self) -> tuple[int, ...]:
        """The sizes of its axes in the run, if they can vary."""
        if not self.stand_for:
            return ()
        kernel = self.kernel()
        axes = (*kernel.axes, *(each.k for each in kernel.reductions))
        return tuple(int(sizes.evaluate(axis.size, self.values)) for axis in axes)


def measure(
    subject: Subject,
    target: Target,
    settings: Sequence[Setting],
    pool: Pool,
    timeout_s: float,
) -> list[float]:
    """Each setting's milliseconds, or infinity where its answer is not the default setting's."""
    kernel = subject.kernel()
    rule = rule_for(kernel, target)
    candidates = [schedule(rule, setting) for setting in (rule.default(), *settings)]
    random = np.random.default_rng(0)
    is_half = target.capabilities.half_arithmetic or str(kernel.output.dtype) == "float16"
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    arrays = [_random_content(buffer, random) for buffer in (*kernel.inputs, kernel.output)]
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        # Thousands of candidates would bury the kernels that the user's cache is for. A remote pool
        # keeps no kernels there, and needs the runtime that its toolchain has built.
        if isinstance(pool, LocalPool):
            os.environ["FLASHMEM_CACHE_DIR"] = folder
        path = Path(folder, "trial.fmem")
        with open(path, "wb") as file:
            inputs = write_trial(
                file, target, [(each, subject.values) for each in candidates], arrays
            )
        with pool.load(path, timeout_s=timeout_s) as model:
            expected, times = model.run(inputs, entry="0")["y"], []
            for number in range(1, len(candidates)):
                if _agrees(model.run(inputs, entry=str(number))["y"], expected, tolerance):
                    times.append(statistics.median(model.profile(inputs, entry=str(number))))
                else:
                    times.append(math.inf)
    return times


def _random_content(buffer: ir.Var, random: np.random.Generator) -> np.ndarray:
    shape, dtype = shape_of(buffer), str(buffer.dtype)
    if dtype.startswith("float"):
        return (random.random(shape, np.float32) - np.float32(0.25)).astype(dtype)
    if dtype == "uint32" and buffer.scope() == TEXTURE_SCOPE:  # Pairs of bfloat16
        return (random.random((*shape, 2)) - 0.25).astype(ml_dtypes.bfloat16).view(dtype)[..., 0]
    return random.integers(256 if dtype == "uint8" else 2, size=shape).astype(dtype)


def _agrees(result: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(result, expected, rtol=0, atol=tolerance * scale, equal_nan=True))


def write_trial(
    file: BinaryIO,
    target: Target,
    trials: Sequence[tuple[Scheduled, Values]],
    arrays: list[np.ndarray],
    repeats: int = _REPEATS,
) -> dict[str, np.ndarray]:
    """A package with an entry for each trial of one kernel, and its inputs.

    The output is an input too, since a tile writes only part of it.
    """
    writer, kernel = Writer(file), trials[0][0].kernel
    pages: list[program.Page] = []
    classes: list[program.SlotClass] = []
    tensors: list[program.Tensor] = []
    places: list[Place] = []
    inputs, arena_bytes = {}, 0
    for number, (buffer, array) in enumerate(
        zip((*kernel.inputs, kernel.output), arrays, strict=True)
    ):
        if buffer.scope() == TEXTURE_SCOPE:
            weight = Weight.from_array("tile", array)
            slot_class = slot_class_for(
                weight, True, round_up(array.nbytes, program.ALIGNMENT_BYTES)
            )
            layout = PageLayout(slot_class, array.nbytes, {"tile": 0})
            places.append(Place(ArgumentKind.PAGE, 0, len(pages)))
            pages.append(writer.add_page(len(classes), layout.assemble({"tile": weight})))
            classes.append(slot_class)
            continue
        inputs[f"x{number}"] = array
        tensors.append(program.Tensor(f"x{number}", array.dtype.name, array.shape, arena_bytes))
        places.append(Place(ArgumentKind.ARENA, arena_bytes))
        arena_bytes += round_up(array.nbytes, ALIGNMENT_BYTES)
    tile = [axis.extent - 1 for axis in kernel.tile_axes]
    output = program.Tensor("y", tensors[-1].dtype, tensors[-1].shape, tensors[-1].arena_offset)
    kernels = list(dict.fromkeys(each.code for each, _ in trials))
    visits = tuple(program.Visit(page, 0, repeats - 1) for page in range(len(pages)))

    def entry(number: int, each: Scheduled, at: Values) -> program.Entry:
        terms = Terms()  # A trial has one set of sizes, so its terms are constants.

        def term_for(size: sizes.Extent) -> int:
            return terms.term(int(sizes.evaluate(size, at)))

        launches = (launch_of(each, kernels.index(each.code), places, tile, term_for),) * repeats
        return program.Entry(
            str(number),
            arena_bytes,
            tuple(tensors),
            (output,),
            (),
            (),
            visits,
            launches,
            terms=terms.terms,
        )

    entries = tuple(entry(number, *each) for number, each in enumerate(trials))
    plan = program.Plan(0, tuple(range(len(pages))))
    writer.finish(
        program.Program(
            target.name,
            0,
            writer.chunk_bytes,
            0,
            prelude(target),
            tuple(kernels),
            tuple(classes),
            tuple(pages),
            (),
            entries,
            plan,
            half_arithmetic=target.capabilities.half_arithmetic,
            launch_flops=target.launch_flops,
        )
    )
    return inputs
