"""GGUF files with a published model's sizes, seeded Q4_0 layers and no tokenizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind


@dataclass(frozen=True)
class Sizes:
    """With experts it is a Qwen3 mixture, and `inner` is one expert's. Otherwise it is a Llama."""

    layers: int
    width: int
    heads: int
    cache_heads: int
    head_size: int
    inner: int
    vocabulary: int
    is_tied: bool = True
    experts: int = 0
    used: int = 0


MODELS = {
    "SmolLM2-135M": Sizes(30, 576, 9, 3, 64, 1536, 49152),
    "Llama 3.2 1B": Sizes(16, 2048, 32, 8, 64, 8192, 128256),
    "Llama 3.1 8B": Sizes(32, 4096, 32, 8, 128, 14336, 128256, is_tied=False),
    "Qwen3-30B-A3B": Sizes(48, 2048, 32, 4, 128, 768, 151936, False, experts=128, used=8),
}
TINY = Sizes(2, 64, 4, 2, 16, 96, 640)
# With routes, layers add so little that a token's own embedding decides its experts.
_ROUTED_GAIN = 0.01


def write(path: Path, sizes: Sizes, routes: np.ndarray | None = None) -> None:
    """A tensor at a time, so that a large file needs little memory.

    With `routes`, [steps, layers, experts], token number t ranks the experts of step t first.
    Later tokens choose at random. The logits of such a file say little about its experts' answers.
    """
    writer = gguf.GGUFWriter(path, "qwen3moe" if sizes.experts else "llama")
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.cache_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(8192)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(sizes.used)
        writer.add_expert_feed_forward_length(sizes.inner)
    tensors, rng = list(_tensors(sizes)), np.random.default_rng(0)
    for name, shape, kind in tensors:
        size_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape, kind in tensors:
        if routes is None:
            writer.write_tensor_data(_values(rng, shape, kind, 1))
            continue
        gain = (
            _ROUTED_GAIN if kind is Kind.Q4_0 else sizes.width**0.5 if name == "token_embd" else 1
        )
        writer.write_tensor_data(_routed(name, _values(rng, shape, kind, gain), routes))
    writer.close()


def set_used(path: Path, used: int) -> None:
    """Changes how many experts a token takes."""
    field = gguf.GGUFReader(path, "r+").fields["qwen3moe.expert_used_count"]
    field.parts[-1][0] = used


def _tensors(sizes: Sizes) -> Iterator[tuple[str, tuple[int, ...], Kind]]:
    width, inner = sizes.width, sizes.inner
    queries, cached = sizes.heads * sizes.head_size, sizes.cache_heads * sizes.head_size
    for name in ("token_embd", "output")[: 2 - sizes.is_tied]:
        yield name, (sizes.vocabulary, width), Kind.Q8_0
    yield "output_norm", (width,), Kind.F32
    floats: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,)}
    rounded: dict[str, tuple[int, ...]] = {"attn_q": (queries, width)}
    rounded |= {"attn_k": (cached, width), "attn_v": (cached, width)}
    rounded |= {"attn_output": (width, queries)}
    feeding = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if sizes.experts:
        floats |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (sizes.head_size,))
        floats["ffn_gate_inp"] = sizes.experts, width
        rounded |= {f"{name}_exps": (sizes.experts, *shape) for name, shape in feeding.items()}
    else:
        rounded |= feeding
    for layer in range(sizes.layers):
        for kind, shapes in ((Kind.F32, floats), (Kind.Q4_0, rounded)):
            yield from ((f"blk.{layer}.{name}", shape, kind) for name, shape in shapes.items())


def _values(
    rng: np.random.Generator, shape: tuple[int, ...], kind: Kind, gain: float
) -> np.ndarray:
    """Random codes, with scales that make a product about `gain` times as large as its operand."""
    if kind is Kind.F32:
        low, high = (0.8, 1.2) if len(shape) == 1 else np.array([-1, 1]) * shape[1] ** -0.5
        return rng.uniform(low, high, shape).astype(np.float32)
    stored = gguf.quant_shape_to_byte_shape(shape, kind)
    data = rng.bit_generator.random_raw(math.prod(stored) // 8 + 1).view(np.uint8)
    blocks = data[: math.prod(stored)].reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scale = np.float16(gain * shape[-1] ** -0.5 / (4.6 if kind is Kind.Q4_0 else 74))
    scales = blocks.view(np.uint16)[:, 0]
    scales[:] = scales & 0x8000 | scale.view(np.uint16)
    return blocks.reshape(stored)


def _routed(name: str, values: np.ndarray, routes: np.ndarray) -> np.ndarray:
    """The first axes of the embedding are one for each step, and only that step's token has it."""
    steps = len(routes)
    if name == "token_embd":
        weights, size_bytes = gguf.GGML_QUANT_SIZES[Kind.Q8_0]
        values[:, : -(-steps // weights) * size_bytes] = 0
        width = values.shape[1] // size_bytes * weights
        values[:steps] = gguf.quantize(np.eye(steps, width, dtype="f4") * width**0.5, Kind.Q8_0)
    elif name.endswith("ffn_gate_inp"):
        values[:, :steps] = 0
        values[routes[:, int(name.split(".")[1])], np.arange(steps)[:, None]] = 0.1
    return values
