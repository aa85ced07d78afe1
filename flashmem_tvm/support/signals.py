"""Ending a command on Ctrl-C, SIGTERM or a hang-up: quietly, and with every clean-up run.

A signal raises KeyboardInterrupt wherever the command is. If that is inside a call from TVM, the
exception may be changed into another, or dropped. So the signal is remembered too.
"""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

# A signal often comes twice, to the process and to its group. The second must not end a clean-up.
_ECHO_S = 1.0
_received: list[tuple[int, float]] = []


def stop_if_signalled() -> None:
    if _received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """After a signal, any failure of the block exits with 128 plus the signal's number."""

    def handle(number: int, _: object) -> None:
        if not _received or time.monotonic() - _received[-1][1] > _ECHO_S:
            _received.append((number, time.monotonic()))
            raise KeyboardInterrupt

    def dropped(failure: Any) -> None:
        if not _received:
            sys.__unraisablehook__(failure)

    sys.unraisablehook = dropped
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handle)
    try:
        yield
    except BaseException as failure:
        if _received and not (isinstance(failure, SystemExit) and not failure.code):
            sys.exit(128 + _received[0][0])
        raise
