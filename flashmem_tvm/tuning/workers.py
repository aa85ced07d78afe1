"""Worker processes that time candidates, so that a hang or a crash costs one candidate."""

import math
import os
import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from tvm.support.popen_pool import PopenWorker

from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.schedules.rule import Setting
from flashmem_tvm.tuning.records import Trial
from flashmem_tvm.tuning.trial import Subject, measure


class Workers:
    """There are at least as many as the pool has devices, so that all of them are used at once."""

    def __init__(self, pool: Pool, target: Target, timeout_s: float) -> None:
        self._pool, self._target, self._timeout_s = pool, target, timeout_s
        devices = pool.size()
        # Generating and compiling candidates takes far longer than timing them.
        self.count = max(devices, min((os.cpu_count() or 1) - 1, 8 * devices))
        self._queued_for_device = math.ceil(self.count / devices)
        self._all = [PopenWorker() for _ in range(self.count)]
        self._idle: queue.SimpleQueue[PopenWorker] = queue.SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.count)
        self._is_closed = False

    def submit(self, subject: Subject, settings: Sequence[Setting]) -> Future[list[Trial]]:
        return self._threads.submit(self._trials, subject, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for worker in self._all:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def _trials(self, subject: Subject, settings: Sequence[Setting]) -> list[Trial]:
        """After a failure, halve the batch until the candidate to blame is found."""
        try:
            times = zip(settings, self._measure(subject, settings), strict=True)
            return [Trial(setting, ms, subject.at) for setting, ms in times]
        except Error:
            # If the default setting alone fails too, the device is at fault, and that is the error.
            self._measure(subject, [])
        if len(settings) == 1:
            try:
                return [Trial(settings[0], self._measure(subject, settings)[0], subject.at)]
            except Error:
                return [Trial(settings[0], math.inf, subject.at)]
        half = len(settings) // 2
        return self._trials(subject, settings[:half]) + self._trials(subject, settings[half:])

    def _measure(self, subject: Subject, settings: Sequence[Setting]) -> list[float]:
        if self._is_closed:
            raise Error("tuning has stopped")
        worker = self._idle.get()
        try:
            arguments = (subject, self._target, settings, self._pool, self._timeout_s)
            # It may first wait for the device while other workers use it.
            limit_s = self._timeout_s * (self._queued_for_device + 1)
            worker.send(_attempt, arguments, timeout=limit_s)
            result: list[float] | Error = worker.recv()
        except TimeoutError:
            raise Error(
                f"a kernel did not finish in {self._timeout_s:g} s; check that the device works, "
                "or raise `--timeout`"
            ) from None
        except ChildProcessError:
            raise Error(
                "the process that was timing a kernel crashed; check the device's driver, "
                "and tune again to resume"
            ) from None
        finally:
            self._idle.put(worker)
        if isinstance(result, Error):
            raise result
        return result


def _attempt(*arguments: Any) -> list[float] | Error:
    """Returns our errors, since a worker replaces the message of one that is raised."""
    try:
        return measure(*arguments)
    except Error as error:
        return Error(str(error))
