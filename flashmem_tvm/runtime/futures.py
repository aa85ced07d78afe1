"""Futures for an engine's submitted runs."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.host import call, call_for_json

Outputs = dict[str, np.ndarray]
Results = Callable[[Any], Outputs]  # from the shapes that an ended run reports
_WAIT_MS = 200


class Submissions:
    """Completes futures on a thread that lives only while some are outstanding.

    A future stays pending until its run ends, so `cancel` also stops a run that has begun.
    """

    def __init__(self, engine: Any) -> None:
        self._cancel, self._collect = engine["cancel"], engine["collect"]
        self._next_ended = engine["next_ended"]
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._pending: dict[int, tuple[Future[Outputs], Results, object]] = {}
        self._collecting = False

    def add(self, model: Any, arguments: list[Any], results: Results) -> Future[Outputs]:
        number = next(self._numbers)
        future: Future[Outputs] = Future()
        with self._lock:
            # These keep the model and the run's memory alive until it ends.
            self._pending[number] = future, results, (model, arguments)
            try:
                call(model.module["submit"], number, *arguments)
            except Exception:
                del self._pending[number]
                raise
            finally:
                if self._pending and not self._collecting:
                    self._collecting = True
                    threading.Thread(target=self._collect_all, name="flashmem").start()
        future.add_done_callback(lambda done: done.cancelled() and self._cancel(number))
        return future

    def _collect_all(self) -> None:
        while True:
            try:
                number = self._next_ended(_WAIT_MS)
            except Exception as error:  # Nothing else would ever complete these futures.
                self._abandon_all(error)
            else:
                if number >= 0:
                    self._complete(number)
            with self._lock:
                if not self._pending:
                    self._collecting = False
                    return

    def _abandon_all(self, cause: Exception) -> None:
        with self._lock:
            numbers = list(self._pending)
        for number in numbers:
            # A run that is still going must end before its memory is let go.
            with contextlib.suppress(Exception):
                self._cancel(number)
                self._collect(number)
            self._resolve(number, _unanswered(cause))

    def _complete(self, number: int) -> None:
        with self._lock:
            if number not in self._pending:  # Abandoned.
                return
            results = self._pending[number][1]
        try:
            outcome: Outputs | Error = results(call_for_json(self._collect, number))
        except Error as error:
            outcome = error
        except Exception as error:
            outcome = _unanswered(error)
        self._resolve(number, outcome)

    def _resolve(self, number: int, outcome: Outputs | Error) -> None:
        with self._lock:
            future = self._pending.pop(number)[0]
        if not future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, Error):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _unanswered(cause: Exception) -> Error:
    return Error(f"the runtime did not answer ({cause}); if it is remote, connect again")
