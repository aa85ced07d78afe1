"""Collects everything unsupported in a model, so that one error can list it all."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.tensor import Misfit, Unsupported
from flashmem_tvm.ir.sizes import NotFixed
from flashmem_tvm.support.wording import last_line, listed

_MAX_LINES = 8


class RunTimeOperand(Unsupported):
    """An operand that decides a shape depends on the values of the model's `inputs`."""

    def __init__(self, message: str, inputs: Sequence[str]) -> None:
        super().__init__(message)
        self.inputs = inputs


class UnsupportedModel(Error):
    """The model cannot be compiled. Making `constant_inputs` constants would remove some causes."""

    def __init__(self, message: str, constant_inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.constant_inputs = constant_inputs


class RefusedRegion(Unsupported):
    """Leaves a branch or a loop's body, with everything that was refused in it."""

    def __init__(self, refusals: "Refusals") -> None:
        super().__init__("; ".join(refusals.lines()))
        self.refusals = refusals
        self.is_misfit = refusals.are_misfits


class Refusals:
    def __init__(self) -> None:
        self.are_misfits = True  # Other shapes might remove them all.
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._constant_inputs: set[str] = set()

    def add(self, subject: str, reason: str, place: str = "") -> None:
        self._places[subject, reason].append(place)

    @contextmanager
    def collecting(self, subject: str, place: str = "") -> Iterator[None]:
        """Records a failure of the block against `subject`, and carries on."""
        try:
            yield
        except RefusedRegion as region:
            self.are_misfits &= region.is_misfit
            self._constant_inputs |= region.refusals._constant_inputs
            for cause, places in region.refusals._places.items():
                self._places[cause] += places
        except (Unsupported, NotFixed) as refusal:
            self.are_misfits &= isinstance(refusal, Misfit)
            if isinstance(refusal, RunTimeOperand):
                self._constant_inputs.update(refusal.inputs)
            self.add(subject, str(refusal), place)
        except Error:
            raise
        except Exception as failure:
            # Operands that break an operator's rules surface as any exception of numpy's or TVM's.
            self.add(subject, f"invalid operands or attributes ({last_line(failure)})", place)

    def lines(self) -> list[str]:
        """Past a few, the causes are summed up by their subjects."""
        lines, causes = [], list(self._places.items())
        for (subject, reason), places in causes[:_MAX_LINES]:
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            where = f" (at {places[0]!r}{more})" if places[0] else ""
            lines.append(f"{subject}: {reason}{where}")
        if rest := dict.fromkeys(subject for (subject, _), _ in causes[_MAX_LINES:]):
            lines.append(f"and {len(causes) - _MAX_LINES} more causes, in {listed(rest, 20)}")
        return lines

    def check(self, constant_inputs: Collection[str] = ()) -> None:
        """`constant_inputs` are further inputs whose values, if fixed, might remove a cause."""
        if not (lines := [f"  {line}" for line in self.lines()]):
            return
        raise UnsupportedModel(
            "the model cannot be compiled:\n" + "\n".join(lines) + "\nCheck the input shapes, or "
            "export the model without these; docs/operators.md lists what is supported.",
            frozenset({*self._constant_inputs, *constant_inputs}),
        )
