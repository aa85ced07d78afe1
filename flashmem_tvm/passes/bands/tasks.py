"""A module as a list of tasks, with the bytes that are alive at each."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from tvm import ir, relax

from flashmem_tvm.ir.calls import tensor_dtype, tensor_shape
from flashmem_tvm.passes.bands.reach import Reach, read_reach, write_reach
from flashmem_tvm.passes.body import Body, KernelCall
from flashmem_tvm.passes.pack_pages import size_bytes


@dataclass(eq=False)
class Task:
    """The launches that make one tensor, a tile each. Any other binding is a task with none."""

    position: int
    calls: list[KernelCall]
    variables: list[ir.Var]
    size_bytes: int
    weight_bytes: int = 0
    # For each of the kernel's inputs that is no weight, by its position: the task that makes it.
    sources: dict[int, "Task"] = field(default_factory=dict)
    readers: set["Task"] = field(default_factory=set)
    last_use: int = 0


class Tasks:
    """The inputs are tasks too, and come first. `usage` has the bytes alive at each position."""

    def __init__(self, body: Body) -> None:
        self.all: list[Task] = []
        self.of: dict[ir.Expr, Task] = {}
        self.reads = functools.cache(self._reads)
        self.writes = functools.cache(self._writes)
        self._kernels: dict[ir.GlobalVar, KernelCall] = {}
        for each in body.inputs:
            self._add(each, None)
        for variable, value in body:
            call = body.kernel_call(value)
            task = self._add(variable, call)
            for at, operand in enumerate(body.reads(value)):
                if (weight := body.weight(operand)) is not None:
                    task.weight_bytes += size_bytes(weight)
                else:
                    source = task.sources[at] = self.of[operand]
                    source.readers.add(task)
                    source.last_use = task.position
        for each in body.outputs():
            self.of[each].last_use = len(self.all)
        self.usage = np.zeros(len(self.all), np.int64)
        for task in self.all:
            self.usage[task.position : task.last_use + 1] += task.size_bytes

    def _add(self, variable: ir.Var, call: KernelCall | None) -> Task:
        if call is None or call.previous is None:
            is_tensor = isinstance(variable.ty, relax.TensorType)
            self.all.append(Task(len(self.all), [], [], _size_bytes(variable) if is_tensor else 0))
        task = self.of[variable] = self.all[-1]
        task.variables.append(variable)
        if call is not None:
            task.calls.append(call)
            self._kernels[call.function] = call
        return task

    def axes(self, task: Task) -> Iterator[int]:
        """Which of its kernel's axes could be cut into bands. A tile's columns cannot."""
        kernel = task.calls[0].kernel
        numbers = (1, 0, 2) if kernel.tiled_input is None else (1,)
        return (number for number in numbers if kernel.axes[number].extent > 1)

    def _reads(self, function: ir.GlobalVar, axis: int, position: int) -> Reach | None:
        kernel = self._kernels[function].kernel
        return read_reach(kernel, kernel.axes[axis], kernel.inputs[position])

    def _writes(self, function: ir.GlobalVar, axis: int) -> Reach | None:
        kernel = self._kernels[function].kernel
        return write_reach(kernel, kernel.axes[axis])


def _size_bytes(tensor: ir.Expr) -> int:
    return math.prod(tensor_shape(tensor)) * np.dtype(tensor_dtype(tensor)).itemsize
