"""Generate text with SmolLM2-135M in a tenth of the memory of its weights.

Run it with `python tutorials/text_generation.py`. It needs the `models` extra, and downloads the
model.
"""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

import flashmem_tvm as flashmem

NAME, NEW_TOKENS, CHUNK = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 4
folder = tempfile.TemporaryDirectory()
source, package = Path(folder.name, "decoder.onnx"), Path(folder.name, "decoder.fmem")
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
original = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="eager", dtype=torch.float32
)


class Decoder(torch.nn.Module):
    """The model with its cache as plain tensors: a key and a value for each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.model = original

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, mask, positions, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


# 1. Any ONNX decoder will do that has past and present tensors, attention_mask and position_ids.
config, ones = original.config, torch.ones((1, 5), dtype=torch.long)
parts = [f"{at}.{part}" for at in range(config.num_hidden_layers) for part in ("key", "value")]
past = [torch.zeros(1, config.num_key_value_heads, 3, config.head_dim) for _ in parts]
sizes = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
sizes |= {f"past.{part}": {2: "past"} for part in parts}
with torch.no_grad(), warnings.catch_warnings(action="ignore"):
    torch.onnx.export(
        Decoder().eval(),
        (ones[:, :2], ones, torch.tensor([[3, 4]]), *past),
        source,
        input_names=list(sizes),
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_axes=sizes,
        dynamo=False,
        opset_version=17,
    )

# 2. `max_length` keeps the cache on the device, so only the tokens are left as an input. Each shape
#    is an entry point: one reads the prompt in chunks, one takes a token, and both share the pages.
shapes = [{"input_ids": (1, CHUNK)}, {"input_ids": (1, 1)}]
flashmem.compile(source, package, shapes=shapes, max_length=64)

# 3. The shape of the input chooses the entry point. `reset_state()` would begin a new text.
prompt = tokenizer.encode("A phone can run a large neural network if")
unread, generated, start = prompt, [], time.perf_counter()
with flashmem.load(package, budget="64MiB") as model:
    while len(generated) < NEW_TOKENS:
        count = CHUNK if len(unread) >= CHUNK else 1
        logits, unread = model.run({"input_ids": [unread[:count]]})["logits"], unread[count:]
        if not unread:
            generated.append(int(logits[0, -1].argmax()))
            unread = generated[-1:]
    print(tokenizer.decode(prompt + generated))
    print(
        f"{model.info.weight_bytes >> 20} MiB of weights in {model.stats.peak_bytes >> 20} MiB, "
        f"{time.perf_counter() - start:.1f} s on {model.device_name}"
    )

# 4. These are the tokens that transformers gives.
expected = original.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
assert generated == expected[0, len(prompt) :].tolist()
wanted = original(expected[:, :-1]).logits[0, -1].detach().numpy()
print(f"error {np.abs(logits[0, -1] - wanted).max() / np.abs(wanted).max():.1e}")
folder.cleanup()
