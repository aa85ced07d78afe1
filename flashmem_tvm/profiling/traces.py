"""The course that a traced run took."""

import dataclasses
from collections.abc import Sequence

from flashmem_tvm.package.course import Course, specialise
from flashmem_tvm.package.program import Program
from flashmem_tvm.package.variables import Given
from flashmem_tvm.runtime import Span


def follow(
    program: Program, inputs: Given, spans: Sequence[Span], entry: str | None = None
) -> tuple[Course, list[Span]]:
    """The course, and the spans with its numbers for launches, in place of the package's."""
    launched = [span.index for span in spans if span.kind == "launch"]
    places = iter(range(len(launched)))
    renumbered = [
        dataclasses.replace(span, index=next(places)) if span.kind == "launch" else span
        for span in spans
    ]
    return specialise(program, inputs, entry, launched), renumbered
