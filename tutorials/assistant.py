"""An offline assistant in 96 MiB: Whisper hears a question, SmolLM2 answers, and Piper speaks.

Run it with `python tutorials/assistant.py [QUESTION.wav [ANSWER.wav]]`, for up to 30 seconds of
speech in 16-bit samples. With no file, Piper asks a question itself. It downloads the models, and
needs the `models` extra, `espeak-ng`, and `optimum-cli` from the package `optimum-onnx`. That wants
an older transformers, so give it an environment of its own.
"""

import json
import subprocess
import sys
import tempfile
import textwrap
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download

import flashmem_tvm as flashmem

WHISPER, SMOL = "openai/whisper-tiny", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
question_path = sys.argv[1] if len(sys.argv) > 1 else None
answer_path = sys.argv[2] if len(sys.argv) > 2 else "answer.wav"
temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)

# 1. Compile each model by itself. Piper's output is as long as its phonemes' durations add up to,
# so it needs a bound: 1,024 frames are 12 seconds.
task = "--task=automatic-speech-recognition-with-past"
export = ["optimum-cli", "export", "onnx", "--model", WHISPER, task, str(folder / "whisper")]
subprocess.run(export, check=True, stdout=sys.stderr)
flashmem.compile(folder / "whisper", folder / "ears.fmem", cache="fp16")
flashmem.compile(SMOL, folder / "mind.fmem", weights="int8", max_length=512)
piper = hf_hub_download(*VOICE)
shapes = {"input": (1, range(1, 401))}
flashmem.compile(piper, folder / "voice.fmem", shapes=shapes, max_extent=1024)
settings = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
rate = settings["audio"]["sample_rate"]


def piper_inputs(text: str, noise: float = 1) -> dict[str, np.ndarray]:
    command = ["espeak-ng", "-q", "--ipa", "-v", settings["espeak"]["voice"], "--stdin"]
    spelled = " ".join(subprocess.check_output(command, input=text, encoding="utf-8").split())
    spelled += text[-1] * (text[-1] in ".,?!")
    known = settings["phoneme_id_map"]
    ids = [n for each in f"^{spelled}" if each in known for n in known[each] + known["_"]]
    ids += known["$"]
    scales = np.array([0.667 * noise, 1, 0.8 * noise], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def speak(text: str) -> np.ndarray:
    pieces = (voice.run(piper_inputs(line))["output"].ravel() for line in textwrap.wrap(text, 120))
    return np.concatenate([np.zeros(0), *pieces])


def read_question(path: str) -> tuple[np.ndarray, int]:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} has {8 * file.getsampwidth()}-bit samples; save it with 16")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return frames.reshape(-1, file.getnchannels()).mean(1) / 32768, file.getframerate()


def hear(samples: np.ndarray, own_rate: int) -> str:
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    times = np.arange(0, len(samples), own_rate / extractor.sampling_rate)
    samples = np.interp(times, np.arange(len(samples)), samples)
    features = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")
    listening.encode({"input_features": features.input_features})
    return "".join(listening.generate_text()).strip()


# 2. One engine owns the memory. A model's pages stay until another needs the room.
with flashmem.Engine(budget="96MiB") as engine:
    models = [engine.load(folder / f"{name}.fmem") for name in ("ears", "mind", "voice")]
    ears, mind, voice = models
    listening, chat = ears.conversation(), mind.conversation(system="Answer in one sentence.")

    # 3. From sound to sound.
    asked = "Tell me the name of the capital of France."
    question = hear(*(read_question(question_path) if question_path else (speak(asked), rate)))
    print(f"Heard: {question}")
    answer = "".join(chat.reply(question, temperature=0, max_tokens=64))
    print(f"Answered: {answer}")
    with wave.open(answer_path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((speak(answer).clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {answer_path}, in which Whisper hears: {hear(*read_question(answer_path))}")
    weight_bytes = sum(model.info.weight_bytes for model in models)
    print(f"{weight_bytes >> 20} MiB of weights in {engine.stats.peak_bytes >> 20} MiB")

    # 4. Without its noise, Piper gives onnxruntime's samples.
    muted = piper_inputs("Hello.", noise=0)
    samples = voice.run(muted)["output"]
(wanted,) = onnxruntime.InferenceSession(piper).run(None, muted)
print(f"error {np.abs(samples - wanted).max() / np.abs(wanted).max():.1e}")
temporary.cleanup()
