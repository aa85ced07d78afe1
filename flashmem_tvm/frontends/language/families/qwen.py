"""Qwen 2 and 2.5, whose queries, keys and values have biases, and Qwen 3, with QK norms.

Both have mixtures of experts too.
"""

from flashmem_tvm.frontends.language.description import Decoder, Linear, Mixture
from flashmem_tvm.frontends.language.families import mixtures
from flashmem_tvm.frontends.language.families.parts import Family, Parts

_QWEN2 = {
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3 = _QWEN2 | {"head_dim": 128}
_QWEN3_VL = _QWEN3 | {"max_position_embeddings": 128000, "rope_theta": 5e5}
_MIXED = {"hidden_size": 2048, "num_hidden_layers": 24}
_QWEN2_MOE = (
    _QWEN2
    | _MIXED
    | {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }
)
_QWEN3_MOE = (
    _QWEN2
    | _MIXED
    | {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "max_window_layers": 0,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
)
NAMES = {f"ffn_{n}_shexp": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")} | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
}


def mixture(parts: Parts, layer: int, normalises: bool) -> Mixture:
    settings = parts.settings
    settings.skip("intermediate_size", "feed_forward_length")
    size = settings.count("moe_intermediate_size")
    router = mixtures.router(parts, layer, normalises)
    experts = mixtures.experts(parts, layer, size, parts.activation())
    if not (size := settings.count("shared_expert_intermediate_size", 0, least=0)):
        return Mixture(router, experts)
    gate = parts.tensors.row(f"blk.{layer}.ffn_gate_inp_shexp.weight", parts.width)
    return Mixture(router, experts, mixtures.shared(parts, layer, size), Linear(gate))


def _is_mixed(parts: Parts, layer: int) -> bool:
    if not isinstance(dense := parts.settings.value("mlp_only_layers", []), list):
        parts.settings.refuse("mlp_only_layers", "it must be a list")
    step = parts.settings.count("decoder_sparse_step", 1)
    return parts.experts > 0 and layer not in dense and (layer + 1) % step == 0


def _describe(parts: Parts) -> Decoder:
    settings, positions, is_third = parts.settings, parts.positions(), "qwen3" in parts.kind
    settings.skip("use_mrope", "n_deepstack_layers")  # They concern images.
    window, first = parts.window(), settings.count("max_window_layers", 0, least=0)
    is_used = settings.flag("use_sliding_window", parts.is_gguf)
    sliding = parts.sliding(at >= first for at in parts.layers)
    if parts.kind == "qwen3_moe":  # Its window is for every layer.
        sliding = [True] * len(sliding)
    elif parts.kind == "qwen2_moe":
        sliding = parts.sliding(at % 2 == 0 and at < first for at in parts.layers)
    normalises, layers = settings.flag("norm_topk_prob", parts.is_gguf and is_third), []
    for at in parts.layers:
        attention = parts.attention(
            at,
            positions.rotary,
            window if is_used and sliding[at] else None,
            input_bias=None if is_third else settings.flag("qkv_bias", True),
            has_norms=is_third,
        )
        block = mixture(parts, at, normalises) if _is_mixed(parts, at) else None
        layers.append(parts.layer(at, attention, block))
    return parts.decoder(layers, positions)


FAMILY = Family(
    "Qwen 2 and 3",
    _describe,
    model_types={
        "qwen2": _QWEN2,
        "qwen3": _QWEN3,
        "qwen3_vl_text": _QWEN3_VL,
        "qwen2_moe": _QWEN2_MOE,
        "qwen3_moe": _QWEN3_MOE,
    },
    architectures=("qwen2", "qwen3", "qwen3vl", "qwen2moe", "qwen3moe"),
    names=NAMES,
)
