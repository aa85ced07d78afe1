"""How long work reports its progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

# Called with what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def track(items: Sequence[T], description: str, progress: Progress | None) -> Iterator[T]:
    for done, item in enumerate(items):
        if progress is not None:
            progress(description, done, len(items))
        yield item
    if progress is not None and items:
        progress(description, len(items), len(items))
