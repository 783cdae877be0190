"""Decides which sizes of a call's tensors may vary, and makes example inputs to trace with.

`transformers` names its arguments consistently, so a name tells the *role* of each axis, such as
"batch" or "length". Axes with one role share a symbol. Examples have the same sizes whatever the
first call is, because a trace's sizes are a part of its key in the cache.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim

from tessera_tvm.integrations.huggingface.flattening import Leaf, Path

Axes = tuple[str, ...]  # the role of each axis

_FIXED = "fixed"  # an axis whose size is compiled in
_FREE = "free"  # an axis with no known role, which varies if the model lets it
_TOKENS = ("input_ids", "token_type_ids", "position_ids", "global_attention_mask", "input_values")
_ROLES: dict[str, Sequence[Axes]] = {
    **dict.fromkeys(_TOKENS, (("batch", "length"), ("batch", "choices", "length"))),
    **dict.fromkeys(
        ("inputs_embeds", "hidden_states", "last_hidden_state", "token_embeddings", "bbox"),
        (("batch", "length", _FIXED),),
    ),
    "attention_mask": (("batch", "length"), ("batch", _FREE, "length", "length")),
    "decoder_input_ids": (("batch", "target"),),
    "decoder_inputs_embeds": (("batch", "target", _FIXED),),
    "decoder_attention_mask": (("batch", "target"),),
    "encoder_hidden_states": (("batch", "source", _FIXED),),
    "encoder_attention_mask": (("batch", "source"),),
    "pixel_values": (("images", _FIXED, "height", "width"),),
    "pixel_mask": (("images", "height", "width"),),
    **dict.fromkeys(("keys", "values"), (("batch", _FIXED, "past", _FIXED),)),
}
_USUAL = {"batch": 2, "images": 2, "choices": 3, "past": 4, "target": 5, "source": 6, "length": 7}
_USUAL_IMAGE, _USUAL_SAMPLES = (224, 256), 16_000
_MAY_BE_FIXED = ("height", "width", _FREE)


class Example(NamedTuple):
    """Inputs to trace with, and an entry of `dynamic_shapes` for each."""

    leaves: list[Leaf]
    shapes: list[object]


def _shape(leaf: Leaf) -> Sequence[int]:
    return leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,)


def _by_name(path: Path, leaf: Leaf, is_seq2seq: bool) -> Axes:
    """Returns the roles that a leaf's name suggests."""
    if not isinstance(leaf, torch.Tensor):
        return ("past",)
    name = "last_hidden_state" if path[-2:] == ("encoder_outputs", 0) else str(path[-1])
    if name == "labels" and is_seq2seq:
        name = "decoder_input_ids"
    unknown = ("batch", *[_FREE] * leaf.ndim)[: leaf.ndim]
    axes = next((x for x in _ROLES.get(name, ()) if len(x) == leaf.ndim), unknown)
    return _renamed(axes, "past", "length") if "cross_attention_cache" in path else axes


def _renamed(axes: Axes, old: str, new: str) -> Axes:
    return tuple(new if role == old else role for role in axes)


def _sizes(roles: Sequence[Axes], leaves: Sequence[Leaf]) -> dict[str, int]:
    """Returns the largest size that each role has."""
    sizes: dict[str, int] = {}
    for axes, leaf in zip(roles, leaves, strict=True):
        for role, size in zip(axes, _shape(leaf), strict=True):
            if role not in (_FIXED, _FREE):
                sizes[role] = max(size, sizes.get(role, 0))
    return sizes


def roles_of(paths: Sequence[Path], leaves: Sequence[Leaf], is_seq2seq: bool) -> tuple[Axes, ...]:
    """Returns the roles of each leaf's axes. An axis keeps a role only if its size agrees."""
    names = [path[-1] for path in paths]
    roles = [_by_name(path, leaf, is_seq2seq) for path, leaf in zip(paths, leaves, strict=True)]
    if "input_ids" not in names:
        roles = [_renamed(axes, "images", "batch") for axes in roles]
    has_choices, has_past = (any(role in axes for axes in roles) for role in ("choices", "past"))
    for index, name in enumerate(names):
        if name == "attention_mask" and has_choices and len(roles[index]) == 3:
            roles[index] = "batch", "choices", "length"
        if has_past and name == ("decoder_attention_mask" if is_seq2seq else "attention_mask"):
            roles[index] = (*roles[index][:-1], "total")[: len(roles[index])]
    sizes = _sizes(roles, leaves)

    def settled(role: str, size: int) -> str:
        if role == _FREE and size > 1 and size == sizes.get("length"):
            return "length"
        if role == _FIXED or size == sizes.get(role):
            return role
        return _FREE if size > 1 else _FIXED

    return tuple(tuple(map(settled, x, _shape(y))) for x, y in zip(roles, leaves, strict=True))


def _usual_sizes(paths: Sequence[Path], sizes: dict[str, int], config: object) -> dict[str, int]:
    usual = dict(_USUAL)
    if any(path[-1] == "input_values" for path in paths):
        usual["length"] = _USUAL_SAMPLES
    elif any(path[-1] == "input_features" for path in paths):  # their length may be fixed
        del usual["length"]
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    image = getattr(vision, "image_size", None)
    image = (image, image) if isinstance(image, int) else image
    is_pair = isinstance(image, tuple | list) and len(image) == 2
    usual["height"], usual["width"] = image if is_pair else _USUAL_IMAGE  # type: ignore[misc]
    usual["total"] = usual["past"] + _USUAL["target" if "target" in sizes else "length"]
    return usual


def _longest(module: nn.Module) -> int | None:
    """Returns the size of a model's one table of positions. It saves tracing a longer input."""
    tables = [x for path, x in module.named_modules() if path.endswith(".position_embeddings")]
    size = getattr(tables[0], "num_embeddings", 0) if len(tables) == 1 else 0
    return size if size > _USUAL["length"] else None


def examples(
    paths: Sequence[Path], leaves: Sequence[Leaf], roles: Sequence[Axes], module: nn.Module
) -> Iterator[Example]:
    """Yields three ways to trace a call, from the most general to the least.

    The first has the usual sizes. The second has the call's own, and the third fixes them.
    """
    usual = _usual_sizes(paths, _sizes(roles, leaves), getattr(module, "config", None))
    limits = {"length": _longest(module)} if any(x[-1] == "input_ids" for x in paths) else {}
    dims = {x: Dim(x, min=1, max=limits.get(x)) for x in usual if x not in _MAY_BE_FIXED}

    def shapes(named: dict[str, Dim]) -> list[object]:
        entries = (
            {n: named.get(x, Dim.AUTO) for n, x in enumerate(axes) if x != _FIXED} for axes in roles
        )
        pairs = zip(entries, leaves, strict=True)
        return [entry if torch.is_tensor(leaf) else Dim.AUTO for entry, leaf in pairs]

    def resized(leaf: Leaf, axes: Axes) -> Leaf:
        shape = list(map(usual.get, axes, _shape(leaf)))
        return leaf.new_zeros(shape) if isinstance(leaf, torch.Tensor) else shape[0]

    yield Example(list(map(resized, leaves, roles)), shapes(dims))
    layout = torch.contiguous_format
    own = [x if isinstance(x, int) else x.detach().clone(memory_format=layout) for x in leaves]
    yield Example(own, shapes({"batch": dims["batch"]}))
    yield Example(own, [None] * len(own))
