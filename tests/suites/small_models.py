"""Builds any architecture of `transformers` from a small config, and makes up inputs for it."""

import inspect
import re

import torch
import transformers as hf

_MOST_PARAMETERS = 120_000_000
_VOCABULARY = 300

# By a pattern for a setting's name, the most that it may be.
_FEWER = {
    r"(?!.*(conv|extract))(\w+_)?(layers?|blocks)|depth": 2,
    r"(num|n)_(\w+_)?experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"\w*vocab_size\w*": _VOCABULARY,
    r"\w+_token_(id|index)": 2,
}
_NARROWER = {
    r"(\w+_)?(hidden|embed|embedding)_(size|dim)|d_model|n_embd|dim": 64,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|ff_dim)|d_ff|d_inner|n_inner": 96,
    r"(num_|n_)?(\w+_)?(attention_)?heads?": 4,
    r"\w+_lora_rank": 32,
}
_SMALL_HEADS = {r"head_dim|d_kv|d_head|kv_channels|rotary_dim": 16, r"emb_dim": 64}
_TWO_HEADS = {r"(\w+_)?hidden_size": 256, r"(num_)?(\w+_)?heads": 2}  # of the usual 128 features
_RECIPES = (
    _FEWER | _NARROWER | _SMALL_HEADS,
    _FEWER | _NARROWER,
    _TWO_HEADS | _FEWER | _NARROWER,
    _FEWER,
    {},
)


def _shrunk(config, limits):
    """Returns the settings that differ from a config's, those of its parts included."""
    changes = {}
    for name, value in vars(config).items():
        most = next((n for pattern, n in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            defaults = type(value)().to_dict()
            own = {k: x for k, x in value.to_dict().items() if x != defaults.get(k)}
            own.pop("layer_types", None)  # it follows from the number of layers
            changes[name] = own | _shrunk(value, limits) | {"model_type": value.model_type}
        elif type(value) is int and most is not None and value > most:
            changes[name] = most
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [min(n, 2) for n in value]
    return changes


def candidates(model_type):
    """Returns functions that each try to build the model, the smallest config first."""

    def build(limits):
        kind = hf.CONFIG_MAPPING[model_type]
        config = kind(**_shrunk(kind(), limits))
        with torch.device("meta"):
            size = hf.AutoModel.from_config(config).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
        torch.manual_seed(0)
        model = hf.AutoModel.from_config(config, dtype=torch.float32).eval()
        for weight in (x for x in model.parameters() if x.is_floating_point()):
            weight.data += 0.02 * torch.randn(
                weight.shape
            )  # zeros would hide faults, and make ties
        return model

    return [lambda limits=limits: build(limits) for limits in _RECIPES]


def _setting(config, names, default):
    parts = [getattr(config, x, None) for x in ("vision_config", "audio_config", "encoder_config")]
    values = (getattr(x, name, None) for x in (*parts, config) for name in names)
    return next((x for x in values if x), default)


def inputs(model, batch, length):
    """Returns keyword arguments, and the axis of each that `length` decides, if any."""
    config, names = model.config, inspect.signature(model.forward).parameters
    random, main = torch.Generator().manual_seed(batch), model.main_input_name
    wanted = {main} if isinstance(main, str) else set(main)
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        wanted = {"input_ids", "pixel_values"}
    wanted |= {name for name, formal in names.items() if formal.default is formal.empty}
    made, lengths = {}, {}
    if "input_ids" in wanted:
        made["input_ids"] = torch.randint(3, 20, (batch, length), generator=random)
        made["attention_mask"] = (
            torch.arange(length) < length - torch.arange(batch)[:, None]
        ).long()
        lengths = {"input_ids": 1, "attention_mask": 1}
    if "pixel_values" in wanted:
        size = _setting(config, ["image_size"], 64)
        frames = [n] if (n := _setting(config, ["num_frames"], 0)) else []
        image = (size, size) if isinstance(size, int) else tuple(size)
        shape = batch, *frames, _setting(config, ["num_channels"], 3), *image
        made["pixel_values"] = torch.randn(shape, generator=random)
    if "input_values" in wanted:
        made["input_values"] = torch.randn(batch, 400 * length, generator=random)
        lengths["input_values"] = 1
    if "input_features" in wanted:
        bins = _setting(config, ["num_mel_bins", "input_feat_per_channel"], 80)
        is_whisper = hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins")
        shape = (bins, 2 * config.max_source_positions) if is_whisper else (8 * length, bins)
        made["input_features"] = torch.randn(batch, *shape, generator=random)
        lengths |= {} if is_whisper else {"input_features": 1}
    if "decoder_input_ids" in names:
        made["decoder_input_ids"] = torch.randint(3, 20, (batch, 5), generator=random)
    made = {name: x for name, x in made.items() if name in names}
    return made, {name: axis for name, axis in lengths.items() if name in made}
