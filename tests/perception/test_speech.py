"""Pretrained Whisper, T5, Piper and Kokoro. `make test-models` runs these, which download."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx import helper

import flashmem_tvm as flashmem
from tests.android.jvm import Jvm
from tests.frontends import philox
from tests.frontends.harness import run_onnxruntime
from tests.perception.exports import optimum

pytestmark = pytest.mark.full_size
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = (
    "Good morning.",
    "The quick brown fox jumps over the lazy dog.",
    "Reading each part only when it is needed keeps the memory free for other things.",
)


def phonemes(text, voice="en-us"):
    command = ["espeak-ng", "-q", "--ipa", "-v", voice, text]
    return " ".join(subprocess.check_output(command, encoding="utf-8").split()) + text[-1]


def error(y, wanted):
    assert y.shape == wanted.shape
    print(f"{y.shape}: {(found := np.abs(y - wanted).max() / np.abs(wanted).max()):.1e}")
    return found


def smallest(path):
    print(f"{path.name} runs in {flashmem.inspect(path).min_budget_bytes / 2**20:.1f} MiB")
    return flashmem.load(path, flashmem.inspect(path).min_budget_bytes)


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    """Each sentence's inputs and samples, from one package."""
    path = tmp_path_factory.mktemp("piper") / "piper.fmem"
    shapes = {"input": (1, range(1, 257))}
    flashmem.compile(hf_hub_download(*VOICE), path, shapes=shapes, max_extent=1024)
    settings = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    found, known = [], settings["phoneme_id_map"]
    with smallest(path) as model:
        for seed, text in enumerate(SENTENCES):
            spelled = phonemes(text, settings["espeak"]["voice"])
            ids = [n for each in f"^{spelled}" for n in (*known[each], 0)] + known["$"]
            inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
            inputs["scales"] = np.float32([0.667, 1, 0.8])
            found.append((inputs, model.run(inputs | {"flashmem_seed": seed})["output"]))
    return found


def with_noise(model, seed):
    """Each random node takes the numbers that the seed gives ours."""
    nodes, stream = [], 0
    for node in model.graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        like, (y,), noise = node.input[0], node.output, philox.normal(seed, 1 << 18, stream=stream)
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise, f"{y}.all"))
        nodes += [
            helper.make_node("Constant", [], [f"{y}.zero"], value_ints=[0]),
            helper.make_node("Shape", [like], [f"{y}.shape"]),
            helper.make_node("ReduceProd", [f"{y}.shape"], [f"{y}.count"]),
            helper.make_node("Slice", [f"{y}.all", f"{y}.zero", f"{y}.count"], [f"{y}.flat"]),
            helper.make_node("Reshape", [f"{y}.flat", f"{y}.shape"], [y]),
        ]
        stream += 1
    assert stream == 2
    model.graph.CopyFrom(
        helper.make_graph(
            nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    return model


def test_piper_matches_onnxruntime_with_the_same_noise(spoken):
    for seed, (inputs, samples) in enumerate(spoken):
        model = with_noise(onnx.load(hf_hub_download(*VOICE)), seed)
        assert error(samples, run_onnxruntime(model, inputs)["output"]) < 1e-3


def words(text):
    """Speech has no punctuation or capitals."""
    return re.findall(r"\w+", text.lower())


def test_whisper_gives_transformers_tokens_and_hears_what_piper_says(spoken, tmp_path):
    name, path = "openai/whisper-tiny", tmp_path / "whisper.fmem"
    flashmem.compile(optimum(name, "automatic-speech-recognition-with-past", tmp_path), path)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    original = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    with smallest(path) as model, model.conversation() as chat:
        for text, (_, samples) in zip(SENTENCES, spoken, strict=True):
            times = np.arange(0, samples.size, 22050 / 16000)
            samples = np.interp(times, np.arange(samples.size), samples.ravel())
            inputs = dict(extractor(samples, sampling_rate=16000, return_tensors="np"))
            chat.encode(inputs)
            tokens = list(chat.generate())
            assert tokens == original.generate(torch.tensor(inputs["input_features"]))[0].tolist()
            assert words(model.tokenizer.decode(tokens)) == words(text)
        assert Jvm(tmp_path).build_on_installed_runtime().encoded(path, 99, inputs) == chat.tokens


@pytest.mark.parametrize("left_out", ["decoder_model_merged.onnx", "decoder_model.onnx"])
def test_flan_t5_gives_transformers_tokens(left_out, tmp_path):
    name, path = "google/flan-t5-small", tmp_path / "t5.fmem"
    (optimum(name, "text2text-generation-with-past", tmp_path) / left_out).unlink()
    flashmem.compile(tmp_path, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.T5ForConditionalGeneration.from_pretrained(name)
    messages = (
        "Hi",
        "Translate to German: My \ufb01rst caf\u00e9 is  open\u2026",
        f"Summarize: {' '.join(SENTENCES * 5)}",
    )
    with smallest(path) as model, model.conversation() as chat:
        for message in messages:
            inputs = tokenizer(message, return_tensors="pt")
            assert model.tokenizer.encode(message) == inputs.input_ids[0, :-1].tolist()
            wanted = original.generate(**inputs, max_new_tokens=40)[0].tolist()
            text = "".join(chat.reply(message, max_tokens=40))
            assert chat.tokens + [tokenizer.eos_token_id] * (chat.stats.end == "stop") == wanted
            assert text == tokenizer.decode(wanted, skip_special_tokens=True)


def test_kokoro_matches_onnxruntime_with_the_same_excitation(tmp_path):
    """Its vocoder is driven by the phases of frequencies that hold nothing but rounding errors.

    So onnxruntime's own samples change by most of their height when the style changes by its last
    bit. Here both get onnxruntime's spectrum of the excitation, and ours is compared in magnitude.
    """
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    known = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())["model"][
        "vocab"
    ]
    magnitudes, spectrum = (
        f"/decoder/decoder/generator/{n}_output_0" for n in ("Sqrt", "Concat_3")
    )
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, (magnitudes, spectrum)))
    runs = []
    for text in SENTENCES:
        ids = [0, *(known[each] for each in phonemes(text) if each in known), 0]
        style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 100
        inputs = {"input_ids": np.array([ids]), "style": style, "speed": np.float32([1])}
        runs.append((inputs, run_onnxruntime(model, inputs)))
    model.graph.output.pop()
    model.graph.node.remove(next(each for each in model.graph.node if spectrum in each.output))
    model.graph.input.append(helper.make_tensor_value_info(spectrum, 1, (1, 22, "frames")))
    shapes = {"input_ids": (1, range(1, 129)), spectrum: (1, 22, range(1, 120 * 512 + 2))}
    flashmem.compile(model, tmp_path / "kokoro.fmem", shapes=shapes, max_extent=512)
    with smallest(tmp_path / "kokoro.fmem") as loaded:
        for inputs, wanted in runs:
            found = loaded.run(inputs | {spectrum: wanted[spectrum]})
            assert error(found["waveform"], wanted["waveform"]) < 1e-3
            assert error(found[magnitudes], wanted[magnitudes]) < 5e-2
