"""Timing settings of one kernel on a device. This runs in a worker process, which may be killed."""

import dataclasses
import functools
import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.expr import shape_of, substitute
from flashmem_tvm.ir.kernel import TEXTURE_SCOPE, Kernel, read_kernel, write_kernel
from flashmem_tvm.ir.size_vars import sizes_in, variable_for
from flashmem_tvm.runtime.pool import LocalPool, Pool
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.schedules.rule import Setting
from flashmem_tvm.tuning.trial_package import Values, write_trial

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
        return tuple(int(sizes.evaluate(axis.size, self.values)) for axis in self.kernel().all_axes)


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
