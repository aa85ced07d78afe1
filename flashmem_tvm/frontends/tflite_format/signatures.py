"""Makes a package's entries from the signatures of a TFLite file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.shapes import check_fit, checked_shape, fits
from flashmem_tvm.frontends.tflite_format import import_signature
from flashmem_tvm.frontends.tflite_format.file import read_model
from flashmem_tvm.frontends.tflite_format.records import ModelRecord, Signature
from flashmem_tvm.frontends.tflite_format.variables import Assignments
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.support.notices import notify


def import_tflite(path: Path, given: Inputs) -> Graph:
    """The first subgraph alone."""
    model = read_model(path)
    first = next(iter(model.signatures.values()))
    return import_signature(model, first, given, Assignments(model).state([first.subgraph]))


def import_entries(
    path: Path, variants: Mapping[str, Inputs], chosen: Sequence[str] = ()
) -> dict[str, Graph]:
    """An entry for each of `variants`, of each signature that is chosen, or else that compiles.

    With one signature, entries have the names of the variants. With more they have the
    signature's, and after a colon the variant's if it has several. Released programs ask for the
    first signature by the variant's name alone, so that is its alias.
    """
    model = read_model(path)
    if strangers := [name for name in chosen if name not in model.signatures]:
        raise Error(
            f"{path.name} has no signature {strangers[0]!r}; choose from "
            + ", ".join(map(repr, model.signatures))
        )
    wanted = {name: model.signatures[name] for name in chosen or model.signatures}
    shares = {variant: _shared_out(given, wanted) for variant, given in variants.items()}
    assignments, first = Assignments(model), next(iter(wanted))
    while True:
        state = assignments.state(each.subgraph for each in wanted.values())
        entries: dict[str, Graph] = {}
        for name, signature in list(wanted.items()):
            is_needed = bool(chosen) or name == first
            own = _named(model, name, {variant: each[name] for variant, each in shares.items()})
            try:
                entries |= {
                    entry: replace(
                        import_signature(model, signature, shares[variant][name], state),
                        is_optional=not is_needed,
                        alias=variant if name == first and variant != entry else "",
                    )
                    for entry, variant in own.items()
                }
            except Error as error:
                if is_needed:
                    if len(model.signatures) > 1:
                        error.args = (_with_choices(error, name, model),)
                    raise
                notify(f"the signature {name!r} is left out, as {error}")
                del wanted[name]
        # A variable that only a lost signature assigns is a weight after all.
        if state == assignments.state(each.subgraph for each in wanted.values()):
            values = {name: x for graph in entries.values() for name, x in graph.values.items()}
            return {name: replace(graph, values=values) for name, graph in entries.items()}


def signature_of(model: ModelRecord, entry: str | None) -> Signature:
    """The one that the entry of this name was made from."""
    names = (entry or "", (entry or "").rpartition(":")[0], *model.signatures)
    return next(model.signatures[name] for name in names if name in model.signatures)


def _with_choices(error: Error, name: str, model: ModelRecord) -> str:
    others = ", ".join(repr(other) for other in model.signatures if other != name)
    return f"{error}\nThat is the signature {name!r}; --signature can choose from {others}."


def _named(model: ModelRecord, name: str, variants: Mapping[str, Inputs]) -> dict[str, str]:
    """The variant that each entry of a signature is made from."""
    if len(model.signatures) == 1:
        return {variant: variant for variant in variants}
    distinct: dict[str, str] = {}
    for variant, given in variants.items():
        if all(repr(given.shapes) != repr(variants[each].shapes) for each in distinct.values()):
            distinct[f"{name}:{variant}"] = variant
    return distinct if len(distinct) > 1 else dict.fromkeys([name], *distinct.values())


def _shared_out(given: Inputs, signatures: Mapping[str, Signature]) -> dict[str, Inputs]:
    """Each signature gets the shapes that fit it, and the values of its own inputs.

    What suits none goes to the first, which then says what is wrong with it.
    """
    first = next(iter(signatures))

    def having(key: str) -> list[str]:
        return [name for name, each in signatures.items() if key in each.inputs] or [first]

    def fitting(key: str) -> list[str]:
        shape = checked_shape(key, given.shapes[key])
        records = {name: signatures[name].inputs.get(key) for name in having(key)}
        names = [name for name, x in records.items() if x and fits(x.open_shape, shape)]
        if not names and (x := next(iter(records.values()))):
            check_fit(key, x.open_shape, shape)
        return names or [first]

    return {
        name: replace(
            given,
            shapes={key: x for key, x in given.shapes.items() if name in fitting(key)},
            values={key: x for key, x in given.values.items() if name in having(key)},
        )
        for name in signatures
    }
