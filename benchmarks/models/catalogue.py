"""Every benchmark model with its sizes and inputs. docs/models.md sets them beside the paper's."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.models import convolutional, plain
from benchmarks.models import from_transformers as hf
from benchmarks.models.deepvit import DeepViT
from benchmarks.models.diffusion import UNet
from benchmarks.models.from_transformers import configured, downloaded, encoder_settings
from benchmarks.models.spec import Inputs, Size, Spec

_TINY_VOCABULARY = 211
_TINY_TEXT = {"vocab_size": _TINY_VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}


def _image(side: int) -> Callable[[], Inputs]:
    return lambda: {"pixel_values": torch.randn(1, 3, side, side)}


def _tokens(count: int = 128, vocabulary: int = 20000) -> Inputs:
    return {"input_ids": torch.randint(vocabulary // 20, vocabulary, (1, count))}


def _padded_tokens(count: int = 128, vocabulary: int = 20000) -> Inputs:
    mask = (torch.arange(count) < count * 25 // 32).long()[None]
    return {**_tokens(count, vocabulary), "attention_mask": mask}


def _narrow_tokens(count: int = 128, vocabulary: int = 20000) -> Inputs:
    """WebGPU and ncnn have no 64-bit integers."""
    return {"input_ids": _tokens(count, vocabulary)["input_ids"].int()}


def _audio(positions: int) -> Callable[[], Inputs]:
    return lambda: {"input_features": torch.randn(1, 80, 2 * positions)}


def _transcript(count: int, vocabulary: int, positions: int, width: int) -> Callable[[], Inputs]:
    return lambda: {**_tokens(count, vocabulary), "audio_states": torch.randn(1, positions, width)}


def _latents(side: int, words: int, width: int) -> Callable[[], Inputs]:
    return lambda: {
        "sample": torch.randn(1, 4, side, side),
        "timestep": torch.tensor([321]),
        "text_states": torch.randn(1, words, width),
    }


_tiny_tokens = partial(_tokens, 12, _TINY_VOCABULARY)
_RESNET, _VIT = "ResNetForImageClassification", "ViTForImageClassification"
_DEPTH, _WHISPER = "DepthAnythingForDepthEstimation", "WhisperForConditionalGeneration"
_TINY_VIT = Size(
    configured(_VIT, **encoder_settings(32, 2, 2), image_size=32, patch_size=8, num_labels=10),
    _image(32),
)
_TINY_GPT_NEO = Size(
    hf.gpt_neo(32, 2, 2, window_size=5, max_position_embeddings=64, **_TINY_TEXT), _tiny_tokens
)
_TINY_WHISPER_ENCODER = Size(
    hf.whisper(hf.whisper_states, 32, 2, 2, max_source_positions=12), _audio(12)
)
_TINY_DEPTH = Size(
    hf.depth_anything(
        32, 2, [1, 2, 3, 4], 70, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8, head_hidden_size=8
    ),
    _image(56),
)


def _gpt_neo(width: int, layers: int, heads: int, published: str) -> Spec:
    pretrained = downloaded("GPTNeoForCausalLM", f"EleutherAI/{published}", hf.causal_logits)
    return Spec(
        Size(hf.gpt_neo(width, layers, heads), _tokens), _TINY_GPT_NEO, pretrained, gain=0.3
    )


_BASE, _TINY = plain.Stack(768, 12, 12), plain.Stack(32, 2, 2)


def _plain_text(build: Callable[..., torch.nn.Module], vocabulary: int) -> Spec:
    tiny_tokens = partial(_narrow_tokens, 12, _TINY_VOCABULARY)
    return Spec(
        Size(partial(build, _BASE, 128, vocabulary), _narrow_tokens),
        Size(partial(build, _TINY, 12, _TINY_VOCABULARY), tiny_tokens),
    )


MODELS: dict[str, Spec] = {
    "resnet50": Spec(
        Size(configured(_RESNET, num_labels=1000), _image(224)),
        Size(
            configured(
                _RESNET, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=10
            ),
            _image(32),
        ),
        downloaded(_RESNET, "microsoft/resnet-50"),
    ),
    "vit_base": Spec(
        Size(configured(_VIT, num_labels=1000), _image(224)),
        _TINY_VIT,
        downloaded(_VIT, "google/vit-base-patch16-224"),
    ),
    "bert_base": Spec(
        Size(configured("BertModel"), _padded_tokens),
        Size(
            configured("BertModel", **encoder_settings(32, 2, 2), vocab_size=_TINY_VOCABULARY),
            partial(_padded_tokens, 12, _TINY_VOCABULARY),
        ),
        downloaded("BertModel", "google-bert/bert-base-uncased"),
    ),
    "gpt2": Spec(
        Size(configured("GPT2LMHeadModel", hf.causal_logits), _tokens),
        Size(
            configured(
                "GPT2LMHeadModel", hf.causal_logits, n_embd=32, n_layer=2, n_head=2, **_TINY_TEXT
            ),
            _tiny_tokens,
        ),
        downloaded("GPT2LMHeadModel", "openai-community/gpt2", hf.causal_logits),
    ),
    "plain_vit_base": Spec(
        Size(partial(plain.ViT, _BASE, 224, 16, 1000), _image(224)),
        Size(partial(plain.ViT, _TINY, 32, 8, 10), _image(32)),
    ),
    "plain_bert_base": _plain_text(plain.bert, 30522),
    "plain_gpt2": _plain_text(plain.gpt2, 50257),
    "gpt_neo_small": _gpt_neo(768, 12, 12, "gpt-neo-125m"),
    "gpt_neo_1_3b": _gpt_neo(2048, 24, 16, "gpt-neo-1.3B"),
    "gpt_neo_2_7b": _gpt_neo(2560, 32, 20, "gpt-neo-2.7B"),
    "llama": Spec(
        Size(
            configured(
                "LlamaForCausalLM",
                hf.causal_logits,
                **encoder_settings(576, 30, 9) | {"intermediate_size": 1536},
                num_key_value_heads=3,
                vocab_size=49152,
                tie_word_embeddings=True,
            ),
            _tokens,
        ),
        Size(
            configured(
                "LlamaForCausalLM",
                hf.causal_logits,
                **encoder_settings(32, 2, 4),
                num_key_value_heads=2,
                tie_word_embeddings=True,
                **_TINY_TEXT,
            ),
            _tiny_tokens,
        ),
        downloaded("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", hf.causal_logits),
    ),
    "mobilenet_v3": Spec(
        Size(
            partial(convolutional.mobilenet_v3, convolutional.MOBILENET_LARGE, 1280, 1000),
            _image(224),
        ),
        Size(partial(convolutional.mobilenet_v3, convolutional.MOBILENET_TINY, 30, 10), _image(30)),
        gain=1.6,
    ),
    "yolo": Spec(
        Size(
            partial(convolutional.Yolo, [16, 32, 64, 128, 256], [1, 2, 2, 1], 3, 80, 16),
            _image(640),
        ),
        Size(partial(convolutional.Yolo, [8, 8, 8], [1, 1], 2, 8, 2), _image(32)),
        gain=2.0,
    ),
    "vit_14_layers": Spec(
        Size(configured(_VIT, num_hidden_layers=14, num_labels=1000), _image(224)), _TINY_VIT
    ),
    "deepvit": Spec(
        Size(partial(DeepViT, 224, 16, 1024, 16, 16, 1000), _image(224)),
        Size(partial(DeepViT, 32, 8, 32, 2, 2, 10), _image(32)),
    ),
    "sam2_encoder": Spec(
        Size(
            hf.sam2(
                144,
                2,
                512,
                256,
                blocks_per_stage=[2, 6, 36, 4],
                global_attention_blocks=[23, 33, 43],
                window_size_per_stage=[8, 4, 16, 8],
            ),
            _image(512),
        ),
        Size(
            hf.sam2(
                8,
                1,
                64,
                8,
                blocks_per_stage=[1, 1, 2, 1],
                global_attention_blocks=[3],
                window_size_per_stage=[8, 4, 6, 2],
            ),
            _image(64),
        ),
        outputs=("stride_4", "stride_8", "stride_16"),
    ),
    "sd_unet": Spec(
        Size(partial(UNet, [320, 640, 1280, 1280], 2, 768, 8, 32), _latents(32, 77, 768)),
        Size(partial(UNet, [16, 16], 1, 12, 2, 4), _latents(8, 5, 12)),
    ),
    "sd_unet_64": Spec(
        Size(partial(UNet, [320, 640, 1280, 1280], 2, 768, 8, 32), _latents(64, 77, 768)),
        Size(partial(UNet, [16, 16], 1, 12, 2, 4), _latents(12, 5, 12)),
    ),
    "whisper_medium_encoder": Spec(
        Size(hf.whisper(hf.whisper_states, 1024, 24, 16, max_source_positions=180), _audio(180)),
        _TINY_WHISPER_ENCODER,
    ),
    "whisper_tiny_encoder": Spec(
        Size(hf.whisper(hf.whisper_states, 384, 4, 6), _audio(1500)),
        _TINY_WHISPER_ENCODER,
        downloaded(_WHISPER, "openai/whisper-tiny", hf.whisper_states),
    ),
    "whisper_tiny_decoder": Spec(
        Size(hf.whisper(hf.whisper_logits, 384, 4, 6), _transcript(32, 20000, 1500, 384)),
        Size(
            hf.whisper(hf.whisper_logits, 32, 2, 2, **_TINY_TEXT),
            _transcript(12, _TINY_VOCABULARY, 12, 32),
        ),
        downloaded(_WHISPER, "openai/whisper-tiny", hf.whisper_logits),
    ),
    "depth_anything_small": Spec(
        Size(hf.depth_anything(384, 6, [3, 6, 9, 12], 518), _image(280)),
        _TINY_DEPTH,
        downloaded(_DEPTH, "depth-anything/Depth-Anything-V2-Small-hf"),
    ),
    "depth_anything_large": Spec(
        Size(
            hf.depth_anything(
                1024,
                16,
                [5, 12, 18, 24],
                518,
                neck_hidden_sizes=[256, 512, 1024, 1024],
                fusion_hidden_size=256,
            ),
            _image(280),
        ),
        _TINY_DEPTH,
        downloaded(_DEPTH, "depth-anything/Depth-Anything-V2-Large-hf"),
    ),
}
