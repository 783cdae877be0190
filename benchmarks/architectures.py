"""Architectures at a deployed width and input size, with seeded weights.

Layers repeat the same kernels, so most of these keep only two.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.networks import Example

_Inputs = dict[str, Callable[[], Tensor]]  # by argument, a function that makes it

_WORDS = 8000
_TEXT = {"vocab_size": _WORDS, "num_hidden_layers": 2}
_SMALL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLM = _TEXT | {"hidden_size": 768, "intermediate_size": 2048, "head_dim": 64}
_LLM |= {"num_attention_heads": 12, "num_key_value_heads": 4}
_BOTH_STACKS = {"encoder_layers": 2, "decoder_layers": 2}
_SAM_VISION = {"num_hidden_layers": 2, "global_attn_indexes": [1], "image_size": 512}


class FirstOutput(nn.Module):
    """Calls a Hugging Face model with named inputs, and returns its first output."""

    def __init__(self, inner: nn.Module, *names: str) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.inner(**dict(zip(self.names, inputs, strict=True)))[0]


def _tokens(length: int, name: str = "input_ids") -> _Inputs:
    return {name: lambda: torch.randint(3, _WORDS, (1, length))}


def _floats(name: str, *shape: int) -> _Inputs:
    return {name: lambda: torch.randn(1, *shape)}


def _image(size: int) -> _Inputs:
    return _floats("pixel_values", 3, size, size)


def _build(model: str, inputs: _Inputs, settings: dict[str, Any]) -> Example:
    kind = getattr(transformers, model)
    config = kind.config_class(**settings)
    config.use_cache = False
    return FirstOutput(kind(config), *inputs), tuple(make() for make in inputs.values())


def _model(model: str, inputs: _Inputs, **settings: Any) -> Callable[[], Example]:
    return partial(_build, model, inputs, settings)


_PROMPT = _tokens(256)
_TRANSLATION = _PROMPT | _tokens(64, "decoder_input_ids")

# fmt: off
ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "bert": _model("BertModel", _PROMPT, **_TEXT),
    "deberta_v2": _model(
        "DebertaV2Model", _PROMPT, **_TEXT, hidden_size=768, num_attention_heads=12,
        intermediate_size=3072, relative_attention=True, position_buckets=256,
        pos_att_type=["p2c", "c2p"]),
    "modernbert": _model(
        "ModernBertModel", _PROMPT, **_TEXT, **_SMALL_IDS, cls_token_id=1, sep_token_id=2),
    "gpt2": _model("GPT2LMHeadModel", _PROMPT, **_TEXT, **_SMALL_IDS),
    "llama": _model("LlamaForCausalLM", _PROMPT, **_LLM),
    "qwen3": _model("Qwen3ForCausalLM", _PROMPT, **_LLM),
    "mistral": _model("MistralForCausalLM", _PROMPT, **_LLM, sliding_window=128),
    "gemma2": _model("Gemma2ForCausalLM", _PROMPT, **_LLM, sliding_window=128),
    "mixtral": _model("MixtralModel", _tokens(96), **_LLM | {"intermediate_size": 768}),
    "qwen2_moe": _model(
        "Qwen2MoeModel", _PROMPT, **_LLM, num_experts=16, moe_intermediate_size=256,
        shared_expert_intermediate_size=1024),
    "mamba": _model("MambaModel", _tokens(32), **_TEXT),
    "t5": _model("T5Model", _TRANSLATION, vocab_size=_WORDS, num_layers=2),
    "bart": _model("BartModel", _TRANSLATION, vocab_size=_WORDS, **_BOTH_STACKS),
    "whisper": _model(
        "WhisperModel", _floats("input_features", 80, 3000) | _tokens(32, "decoder_input_ids"),
        **_BOTH_STACKS),
    "wav2vec2": _model("Wav2Vec2Model", _floats("input_values", 32000), num_hidden_layers=2),
    "vit": _model("ViTModel", _image(224), num_hidden_layers=2),
    "swin": _model("SwinModel", _image(224), depths=[2, 2, 2, 2]),
    "convnext": _model("ConvNextModel", _image(224), depths=[1] * 4, layer_scale_init_value=0.5),
    "resnet": _model("ResNetModel", _image(224), depths=[2] * 4),
    "mobilenet_v2": _model("MobileNetV2Model", _image(224)),
    "efficientnet": _model(
        "EfficientNetModel", _image(224), width_coefficient=1.0, depth_coefficient=1.0,
        hidden_dim=1280),
    "segformer": _model("SegformerForSemanticSegmentation", _image(512), depths=[1] * 4),
    "detr": _model(
        "DetrModel", _image(480), **_BOTH_STACKS,
        backbone_config={"model_type": "resnet", "depths": [1] * 4, "out_indices": [4]}),
    "clip": _model(
        "CLIPModel", _image(224) | _tokens(77), text_config=_TEXT | _SMALL_IDS,
        vision_config={"num_hidden_layers": 2}),
    "sam": _model("SamVisionModel", _image(512), **_SAM_VISION),
    "sam2": _model("Sam2VisionModel", _image(512)),
    "sam3": _model(
        "Sam3VisionModel", _image(336),
        backbone_config=_SAM_VISION | {"model_type": "sam3_vit_model", "image_size": 336}),
    "lstm": networks.lstm,
    "gru": networks.gru,
    "unet": networks.unet,
    "detector": networks.detector,
    "recommender": networks.recommender,
    "graph_network": networks.graph_network,
    "transformer": networks.transformer,
}
# fmt: on


def load(name: str) -> Example:
    """Builds an architecture for inference, with the same weights and inputs every time."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    module.eval()
    # Batch norms get the statistics of this input. With the initial ones, activations would vanish.
    norms = [x for x in module.modules() if isinstance(x, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            module(*inputs)
    return module.eval(), inputs
