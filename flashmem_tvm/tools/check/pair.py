"""The package of an encoder and its decoder against onnxruntime, which runs them with no cache."""

from pathlib import Path

import numpy as np

from flashmem_tvm.frontends.onnx_format.pasts import MASK, USE_CACHE
from flashmem_tvm.frontends.pair import find_pair
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.provenance import Provenance
from flashmem_tvm.runtime.inputs import match_inputs
from flashmem_tvm.runtime.pool import Pool
from flashmem_tvm.support.units import Size
from flashmem_tvm.tools.check.accuracy import compare
from flashmem_tvm.tools.check.checking import TOLERANCES, Verdict
from flashmem_tvm.tools.check.reference import Arrays, OnnxReference

_TOKENS = 5


def check_pair(
    package: Path, original: str, inputs: Arrays, pool: Pool, budget: Size, tolerance: float | None
) -> Verdict:
    """Encodes `inputs`, and compares the logits after each of a few made-up tokens."""
    with pool.load(package, budget) as model, model.conversation() as chat:
        chat.encode(inputs)
        entry, arrays = match_inputs(model.info.entries, inputs, "encode")
        tensors, device = model.info.entries[entry].inputs, model.device
        ours, ids, random = [chat.feed([0])], [0], np.random.default_rng(0)
        while len(ids) < min(_TOKENS, chat.max_length):
            ids.append(int(random.integers(len(ours[0]))))
            ours.append(chat.feed(ids[-1:]))
    theirs = _logits(original, {t.name: x for t, x in zip(tensors, arrays, strict=True)}, ids)
    names = [f"logits after {count + 1} tokens" for count in range(len(ids))]
    results = compare(*(dict(zip(names, each, strict=True)) for each in (ours, theirs)))
    provenance = Provenance.of(read_program(package))
    tolerance = TOLERANCES[provenance.narrowest_bits] if tolerance is None else tolerance
    passed = all(each.error <= tolerance for each in results)
    remedy = "check that the package was compiled from this model, and give real --inputs"
    return Verdict(device, tolerance, passed, results, None, None if passed else remedy)


def _logits(original: str, inputs: Arrays, ids: list[int]) -> np.ndarray:
    files = find_pair(original)
    hidden = next(iter(OnnxReference(files.encoder).run(inputs).values()))
    known = {
        "input_ids": np.array([ids]),
        "encoder_hidden_states": hidden,
        f"encoder_{MASK}": inputs.get(MASK, np.ones(hidden.shape[:2], np.int64)),
        USE_CACHE: np.array([False]),
    }
    decoder = OnnxReference(files.first)
    outputs = decoder.run({name: x for name, x in known.items() if name in decoder.input_names})
    return next(iter(outputs.values()))[0]
