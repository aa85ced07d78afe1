"""What each precision of weights costs pretrained models, against their float32 originals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import flashmem_tvm as flashmem
from benchmarks.workspace import Build, Workspace, run_benchmark
from flashmem_tvm.tools.check.accuracy import compare
from flashmem_tvm.tools.check.reference import run_reference

TOKENIZERS = {"gpt2": "openai-community/gpt2", "bert_base": "google-bert/bert-base-uncased"}
BUILDS = [
    Build(name, f"--weights {precision}")
    for name in ("resnet50", "vit_base", *TOKENIZERS)
    for precision in ("fp16", "int8", "int4")
]
TEXT = (
    "The old bridge over the river was closed in the spring, after a survey found that two of its "
    "stone arches had begun to crack. For most of the summer, people who lived on the north bank "
    "had to drive ten miles to reach the shops, the school and the railway station. The council "
    "promised that the work would be finished by the end of August, but heavy rain delayed it "
    "again and again. When the bridge finally opened in November, the whole town came out to walk "
    "across it. There was a band, the mayor made a short speech, and the children were given the "
    "afternoon off. By the next morning, everyone was complaining about the traffic as before."
)


def _inputs(workspace: Workspace, build: Build) -> dict[str, np.ndarray]:
    """Language models get 128 tokens of English. Image models keep their seeded noise."""
    inputs = workspace.inputs(build)
    if build.model in TOKENIZERS:
        tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZERS[build.model], "tokenizer.json"))
        ids = np.array([tokenizer.encode(TEXT).ids[:128]])
        inputs = {name: ids if name == "input_ids" else np.ones_like(ids) for name in inputs}
    return inputs


def _perplexity(logits: np.ndarray, ids: np.ndarray) -> float:
    scores = logits[0, :-1].astype(np.float64)
    chosen = scores[np.arange(len(scores)), ids[0, 1:]]
    return float(np.exp(np.mean(np.logaddexp.reduce(scores, 1) - chosen)))


def measure(workspace: Workspace, builds: Sequence[Build]) -> dict[str, Any]:
    if workspace.size_flags != ("--pretrained",):
        raise flashmem.Error("seeded weights say nothing about accuracy; give --pretrained")
    rows = {}
    for build in builds:
        inputs = _inputs(workspace, build)
        expected = run_reference(workspace.onnx(build), inputs)
        with flashmem.load(workspace.package(build)) as model:
            outputs = model.run(inputs)
        (agreement,) = compare(outputs, expected)
        row = {"error": agreement.error, "cosine": agreement.cosine}
        if build.model == "gpt2":
            for name, result in (("perplexity", outputs), ("original_perplexity", expected)):
                row[name] = _perplexity(result["output"], inputs["input_ids"])
        rows[f"{build.model} {build.flags}"] = row
    return {"device": model.device_name, "models": rows}


if __name__ == "__main__":
    run_benchmark(__doc__, BUILDS, measure)
