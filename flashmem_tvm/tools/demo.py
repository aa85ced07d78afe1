"""The job behind `flashmem demo`: a pretrained sentence encoder, on real text, in little memory."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np
from tokenizers import Tokenizer

from flashmem_tvm import runtime
from flashmem_tvm.compiler import api
from flashmem_tvm.errors import Error
from flashmem_tvm.support.progress import Progress
from flashmem_tvm.tools.check.accuracy import compare
from flashmem_tvm.tools.check.reference import run_reference

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can a big model run on a phone?"
ANSWERS = (
    "Stream the neural network's weights to the mobile GPU.",
    "Call me back when you get to the station.",
    "Bake the bread for forty minutes.",
)


@dataclass(frozen=True)
class Demo:
    """`streamed` and `resident` describe a second run, within the budget and with none."""

    device: str
    weight_bytes: int
    similarities: dict[str, float]
    streamed: runtime.ModelStats
    resident: runtime.ModelStats
    error: float
    same_bits: bool


def run_demo(engine: runtime.Engine, progress: Progress) -> Demo:
    source, vocabulary = _download("onnx/model.onnx"), _download("tokenizer.json")
    inputs = _tokenise(vocabulary, [QUESTION, *ANSWERS])
    with tempfile.TemporaryDirectory(prefix="flashmem-") as folder:
        package, shapes = Path(folder, "demo.fmem"), {n: x.shape for n, x in inputs.items()}
        api.compile(source, package, shapes=shapes, progress=progress)
        with engine.load(package) as model:
            results, stats = [], []
            for done in range(2):
                progress("Running", done, 2)
                model.run(inputs)
                results.append(model.run(inputs))
                stats.append(model.stats)
                engine.set_budget(None)
    (agreement,) = compare(results[0], run_reference(source, inputs))
    (streamed,), (resident,) = (each.values() for each in results)
    sums = (streamed * inputs["attention_mask"][..., None]).sum(1)
    question, *answers = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return Demo(
        model.device_name,
        model.info.weight_bytes,
        {text: float(question @ each) for text, each in zip(ANSWERS, answers, strict=True)},
        stats[0],
        stats[1],
        agreement.error,
        np.array_equal(streamed, resident),
    )


def _download(name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(MODEL, name))
    except Exception as failure:  # The client's errors have no common base.
        raise Error(
            f"cannot download {name} of {MODEL} from Hugging Face ({failure}); connect to the "
            "network, or try tutorials/first_model.py, which downloads nothing"
        ) from failure


def _tokenise(vocabulary: Path, texts: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in batch]),
        "attention_mask": np.array([each.attention_mask for each in batch]),
        "token_type_ids": np.array([each.type_ids for each in batch]),
    }
