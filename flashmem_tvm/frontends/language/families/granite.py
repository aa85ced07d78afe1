"""Granite: Llama with four multipliers, and perhaps experts. Granite 4 counts without Mamba."""

from dataclasses import replace

from flashmem_tvm.frontends.language.description import Decoder, FeedForward, Layer, Mixture
from flashmem_tvm.frontends.language.families import mixtures
from flashmem_tvm.frontends.language.families.llama import LLAMA
from flashmem_tvm.frontends.language.families.parts import FULL, Family, Parts

_DEFAULTS = LLAMA | {"attention_multiplier": 1.0}
_MOE = _DEFAULTS | {"num_experts": 8, "num_experts_per_tok": 2}
_HYBRID = "granitemoehybrid"


def _describe(parts: Parts) -> Decoder:
    settings, positions = parts.settings, parts.positions()
    _refuse_hybrids(parts)
    if parts.kind == _HYBRID:
        is_turned = settings.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    else:
        settings.expect("position_embedding_type", "rope")
        is_turned = settings.flag("rope.scaling.finetuned", True)
    scale = settings.number("attention_multiplier", parts.head_size**-0.5)
    residual, layers = settings.number("residual_multiplier", 1.0), []
    for at in parts.layers:
        attention = parts.attention(at, positions.rotary if is_turned else None)
        plain = parts.layer(at, replace(attention, scale=scale), _feed_forward(parts, at))
        layers.append(Layer(tuple(replace(branch, scale=residual) for branch in plain.branches)))
    return replace(
        parts.decoder(layers, positions),
        embedding_scale=settings.number("embedding_multiplier", 1.0),
        logit_scale=1 / settings.number("logits_scaling", 1.0),
    )


def _refuse_hybrids(parts: Parts) -> None:
    settings = parts.settings
    if parts.is_gguf and not all(parts.cache_heads):
        settings.refuse("num_key_value_heads", "0 marks Mamba layers, which are not supported")
    if parts.kind == _HYBRID:
        settings.choices("layer_types", len(parts.layers), (FULL, "attention"))
    settings.expect("normalization_function", "rmsnorm")
    settings.skip("mamba_.*", r"ssm\..*", "time_step_.*")


def _feed_forward(parts: Parts, layer: int) -> FeedForward | Mixture:
    """A dense Granite 4's is the shared expert of a mixture that has no others."""
    settings, at = parts.settings, f"blk.{layer}"
    size = settings.count("shared_intermediate_size", 0, least=0)
    settings.skip("intermediate_size", "feed_forward_length")
    if not parts.experts:
        if parts.kind == _HYBRID:
            return _shared(parts, layer, size)
        return parts.feed_forward(layer, parts.activation(), size)
    shared = _shared(parts, layer, size) if size else None
    size = settings.count("intermediate_size")
    if parts.is_gguf:
        experts = mixtures.experts(parts, layer, size, parts.activation())
    else:
        first, second = (f"{at}.block_sparse_moe.{n}_linear.weight" for n in ("input", "output"))
        experts = mixtures.stacked(parts, first, second, size, parts.activation())
    return Mixture(mixtures.router(parts, layer), experts, shared)


def _shared(parts: Parts, layer: int, size: int) -> FeedForward:
    if parts.is_gguf:
        return mixtures.shared(parts, layer, size)
    at = f"blk.{layer}.shared_mlp"
    gate, up = parts.tensors.linear(f"{at}.input_linear", 2 * size, parts.width).split(size, size)
    down = parts.tensors.linear(f"{at}.output_linear", parts.width, size)
    return FeedForward(gate, up, down, parts.activation())


FAMILY = Family(
    "Granite",
    _describe,
    model_types={
        "granite": _DEFAULTS,
        "granitemoe": _MOE,
        "granitemoeshared": _MOE,
        _HYBRID: _MOE | {"shared_intermediate_size": 1024},
    },
    architectures=("granite", "granitemoe", "granitehybrid"),
    keys={
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
        "shared_intermediate_size": "expert_shared_feed_forward_length",
    },
    names={"ffn_gate_inp": "block_sparse_moe.router.layer"},
    pairs_rows=True,
)
