"""Checking a package against its model, and finding the first layer that goes wrong."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.model_file import model_format
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import SEED_INPUT
from flashmem_tvm.package.provenance import Provenance
from flashmem_tvm.runtime import Device
from flashmem_tvm.runtime.inputs import match_inputs
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.support.units import Size
from flashmem_tvm.tools.check.accuracy import Agreement, compare
from flashmem_tvm.tools.check.decoding import Arrays, DecoderReference, Run, run_texts
from flashmem_tvm.tools.check.reference import reference_layers, run_reference
from flashmem_tvm.tools.check.stepping import step_through

# By the bits of the narrowest number in a package.
TOLERANCES = {32: 1e-4, 16: 1e-2, 8: 1e-1, 6: 3e-1, 5: 4e-1, 4: 5e-1}


@dataclass(frozen=True)
class Verdict:
    """`first_wrong_layer` is sought only after a failure. Layers inside a kernel cannot be seen.

    For a decoder, each of `outputs` is that of the run in which it is furthest off.
    """

    device: Device
    tolerance: float
    passed: bool
    outputs: list[Agreement]
    first_wrong_layer: Agreement | None
    remedy: str | None


def check(
    package: Path,
    model: Path,
    inputs: Mapping[str, np.ndarray],
    pool: Pool,
    budget: Size = None,
    tolerance: float | None = None,
    entry_name: str | None = None,
) -> Verdict:
    program = read_program(package)
    provenance = Provenance.of(program)
    is_decoder = program.state_bytes > 0 and model_format(model) == "onnx"
    inputs = _without_constants(inputs, provenance.values)
    with pool.load(package, budget) as loaded:
        entry, arrays = match_inputs(loaded.info.entries, inputs, entry_name)
        entry_name = loaded.info.entries[entry].name
        names = [tensor.name for tensor in loaded.info.entries[entry].inputs]
        inputs, device = dict(zip(names, arrays, strict=True)), loaded.device
        texts = (
            list(run_texts(loaded, program, entry, inputs))
            if is_decoder
            else [[Run(entry, inputs, loaded.run(inputs, entry=entry_name))]]
        )
    if tolerance is None:
        tolerance = TOLERANCES[provenance.narrowest_bits]
    decoder = DecoderReference(model, provenance.values) if is_decoder else None

    def expected(runs: Sequence[Run], layers: Sequence[str] | None = None) -> list[Arrays]:
        if decoder is not None:
            return decoder.outputs([run.inputs for run in runs], layers)
        fed = {n: x for n, x in {**inputs, **provenance.values}.items() if n != SEED_INPUT}
        if layers is None:
            return [run_reference(model, fed, entry_name)]
        return [reference_layers(model, fed, layers, entry_name)]

    found: list[Agreement] = []
    wrong: list[tuple[np.ndarray, np.ndarray]] = []
    failed: Sequence[Run] = ()  # a text, up to the first run that went wrong
    for runs in texts:
        for at, (run, references) in enumerate(zip(runs, expected(runs), strict=True)):
            varying = [tensor.name for tensor in program.entries[run.entry].outputs if tensor.sizes]
            found += (results := compare(run.outputs, references, varying))
            names = [each.name for each in results if each.error > tolerance]
            wrong += ((run.outputs[name], references[name]) for name in names)
            failed = failed or (runs[: at + 1] if names else ())
    worst = {each.name: each for each in sorted(found, key=lambda each: each.error)}
    culprit = None
    if failed and provenance.layers:
        layers = provenance.layers[failed[-1].entry]
        references = expected(failed, [each.name for each in layers])[-1]
        layers = tuple(
            each
            for each in layers
            if each.name in references and (each.terms or references[each.name].shape == each.shape)
        )
        earlier = [(program.entries[run.entry].name, run.inputs) for run in failed[:-1]]
        steps = step_through(package, failed[-1].entry, layers, failed[-1].inputs, pool, earlier)
        with contextlib.closing(steps):
            agreements = (compare({n: x}, {n: references[n]}, [n])[0] for n, x in steps)
            culprit = next((each for each in agreements if each.error > tolerance), None)
    remedy = _remedy(provenance, wrong) if failed else None
    if failed and SEED_INPUT in inputs:
        remedy = "the two runtimes draw different random numbers, so give --inputs that mute them"
    outputs = [worst[name] for name in texts[0][0].outputs]
    return Verdict(device, tolerance, not failed, outputs, culprit, remedy)


def _remedy(provenance: Provenance, wrong: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """`wrong` has each output that failed, and its reference."""
    same_model = "check that the package was compiled from this model"
    if provenance.rounding:
        return f"{same_model}, and try a higher precision than {' '.join(provenance.rounding)}"
    if all(_is_one_step_off(*each) for each in wrong):
        return (
            "no integer is more than one step off, which is what a quantised value near a tie "
            "gives; if the output is quantised, raise --tolerance to accept that"
        )
    if provenance.rounding is None and provenance.narrowest_bits < 32:
        return f"{same_model}, and compile it again without any option that lowers its precision"
    if provenance.narrowest_bits < 32:
        return (
            f"{same_model}. If so, the two runtimes round the model's own narrow numbers "
            "differently; judge it by its task on real --inputs, and set --tolerance to match"
        )
    return f"{same_model}, and give real --inputs; if it still fails, please report the model"


def _is_one_step_off(output: np.ndarray, reference: np.ndarray) -> bool:
    is_narrow = output.dtype.kind in "iu" and output.itemsize <= 2
    if not is_narrow or output.shape != reference.shape:
        return False
    return bool(np.abs(output.astype(np.int64) - reference).max(initial=0) <= 1)


def _without_constants(
    inputs: Mapping[str, np.ndarray], constants: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A file of the model's inputs may well hold those that the package has made constants."""
    for name in inputs.keys() & constants.keys():
        given, constant = np.ravel(inputs[name]), constants[name].ravel()
        if given.dtype.kind == constant.dtype.kind == "f":
            given = given.astype(constant.dtype)
        if given.tolist() != constant.tolist():
            raise Error(
                f"input {name!r} is {inputs[name]} and the package was compiled with --value "
                f"{name}={constants[name]}; leave it out, or compile again with that value"
            )
    return {name: array for name, array in inputs.items() if name not in constants}
