"""Waiting for things that could hang, or that a busy machine could make a test miss."""

import contextlib
import time
from collections.abc import Callable, Iterator

import pytest

from flashmem_tvm import Error


@contextlib.contextmanager
def fails_within(seconds: float, message: str) -> Iterator[None]:
    start = time.monotonic()
    with pytest.raises(Error, match=message):
        yield
    assert time.monotonic() - start < seconds


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)


def overtaken(engine, slow, inputs, interrupt, after_bytes):
    """The outputs of a run that stepped aside for `interrupt`, once it had read so much.

    It runs again if it had ended by then.
    """
    for _ in range(10):
        enough, future = engine.stats.bytes_read + after_bytes, slow.submit(inputs)
        while engine.stats.bytes_read < enough and not future.done():
            time.sleep(0.001)
        interrupt()
        outputs = future.result(30)
        if slow.stats.preemptions:
            assert slow.stats.preemptions == 1
            return outputs
    pytest.fail("no run was overtaken")
