"""Qwen 3.5: most layers follow the gated delta rule, and the others' attention has a gate."""

from dataclasses import replace

import numpy as np

from flashmem_tvm.frontends.language.description import (
    Attention,
    Decoder,
    DeltaRule,
    Linear,
    Norm,
    Rotary,
)
from flashmem_tvm.frontends.language.families import qwen
from flashmem_tvm.frontends.language.families.parts import FULL, Family, Parts

_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE = _DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _describe(parts: Parts) -> Decoder:
    parts.settings.expect("attn_output_gate", True)
    parts.settings.expect("output_gate_type", "silu", "swish")
    parts.settings.expect("hidden_act", "silu", "swish")
    parts.settings.expect("mlp_only_layers", [])
    parts.settings.expect("norm_topk_prob", True)
    parts.settings.expect("decoder_sparse_step", 1)
    parts.settings.skip("mtp_.*")
    positions, layers = parts.positions(share=0.25), []
    for at, is_recurrent in enumerate(_recurrent(parts)):
        mixer = _delta_rule(parts, at) if is_recurrent else _attention(parts, at, positions.rotary)
        block = qwen.mixture(parts, at, normalises=True) if parts.experts else None
        layers.append(parts.layer(at, mixer, block, norm="post_attention_norm"))
    return parts.decoder(layers, positions)


def _recurrent(parts: Parts) -> list[bool]:
    settings, count = parts.settings, len(parts.layers)
    interval = settings.count("full_attention_interval", 4)
    if settings.has("layer_types"):
        kinds = settings.choices("layer_types", count, (FULL, "linear_attention"))
        return [kind != FULL for kind in kinds]
    if settings.has("attention.recurrent_layers"):
        return list(map(bool, settings.counts("attention.recurrent_layers", count)))
    return [(at + 1) % interval != 0 for at in parts.layers]


def _attention(parts: Parts, layer: int, rotary: Rotary) -> Attention:
    """Each head's query is followed by its gate."""
    both = parts.attention(layer, rotary, has_norms=True, query_rows=2)
    rows = np.arange(both.query.matrix.rows).reshape(both.heads, 2, -1)
    query, gate = (both.query.take(rows[:, half].ravel()) for half in range(2))
    return replace(both, query=query, gate=gate)


def _delta_rule(parts: Parts, layer: int) -> DeltaRule:
    settings, tensors, at = parts.settings, parts.tensors, f"blk.{layer}"
    key_heads, heads = (settings.count(f"linear_num_{name}_heads") for name in ("key", "value"))
    if heads % key_heads:
        settings.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
    key_size = settings.count("linear_key_head_dim")
    length = settings.count("linear_conv_kernel_dim")
    if parts.is_gguf:
        value_size = settings.count("ssm.inner_size") // heads
        settings.expect("ssm.inner_size", value_size * heads)
    else:
        value_size = settings.count("linear_value_head_dim")
    values = heads * value_size
    channels = 2 * key_heads * key_size + values

    def pair(joined: str, **rows: int) -> list[Linear]:
        """Newer GGUF files join the projections that share an input."""
        if tensors.has(f"{at}.{joined}.weight"):
            whole = tensors.linear(f"{at}.{joined}", sum(rows.values()), parts.width)
            return whole.split(*rows.values())
        return [tensors.linear(f"{at}.{name}", size, parts.width) for name, size in rows.items()]

    mixed, gate = pair("attn_qkv_gate", attn_qkv=channels, attn_gate=values)
    strength, decay = pair("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    rates = tensors.vector(f"{at}.ssm_a", heads)
    return DeltaRule(
        mixed,
        parts.taps(f"{at}.ssm_conv1d", channels, length),
        replace(decay, bias=tensors.vector(f"{at}.ssm_dt.bias", heads)),
        rates if parts.is_gguf else -np.exp(np.minimum(rates, 80)),
        strength,
        gate,
        # Unlike the other norms, this one stores its whole gain.
        Norm(tensors.vector(f"{at}.ssm_norm.weight", value_size), parts.epsilon),
        tensors.linear(f"{at}.ssm_out", parts.width, values),
        key_heads,
        heads,
        key_size,
        value_size,
        cycles_keys=parts.is_gguf,
    )


FAMILY = Family(
    "Qwen 3.5",
    _describe,
    model_types={"qwen3_5_text": _DEFAULTS, "qwen3_5_moe_text": _MOE},
    architectures=("qwen35", "qwen35moe"),
    keys={
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    },
    names=qwen.NAMES
    | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    gain_offset=1.0,
)
