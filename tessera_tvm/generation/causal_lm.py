"""Wraps a Hugging Face causal model as one step of text generation.

The step takes the new tokens and each layer's cached keys and values, and returns the last token's
logits and the new keys and values. Only the model's attention function is replaced, so the step
does not depend on the library's cache classes.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from tessera_tvm.base.errors import ExportError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAME = "tessera_cached"
_PROBE_TOKENS = 7
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "head_mask")


def unsupported_model(problem: str) -> ExportError:
    return ExportError(
        f"cannot generate with this model: {problem}",
        code="E_UNSUPPORTED_OP",
        hints="it needs a Hugging Face causal model that mixes tokens by plain attention alone",
    )


def _retired_attention(*_: object, **__: object) -> NoReturn:
    raise unsupported_model(f"its attention implementation is still {_NAME!r}")


class Step(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, has_window: bool) -> None:
        super().__init__()
        self.model, self._has_window = model, has_window
        accepted = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._past: list[Tensor] = []
        self._new: list[Tensor] = []

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, Tensor]:
        """Takes `tokens` of shape (count,) and a cache (position, 2, head, feature) per layer."""
        start = past[0].shape[0] if past else 0
        positions = torch.arange(tokens.shape[0], device=tokens.device) + start
        self._past.extend(past)
        try:
            result = self.model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                **self._options,
            )
            if not self._new or len({x.shape[1:] for x in self._new}) > 1:
                raise unsupported_model("its layers do not all use transformers' attention alike")
            return result.logits[0, -1], torch.stack(self._new)
        finally:
            self._past.clear()
            self._new.clear()

    def attend(
        self, _: object, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """Attends over the cached and the new tokens. `transformers` calls this for each layer."""
        if used := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise unsupported_model(f"its attention uses {used[0]}")
        if mask is not None or key.shape != value.shape:
            raise unsupported_model("its attention has its own mask, or values unlike its keys")
        layer, count = len(self._new), query.shape[2]
        self._new.append(torch.stack([x[0].transpose(0, 1) for x in (key, value)], 1))
        if self._past:
            earlier = (self._past[layer][:, n].transpose(0, 1)[None] for n in (0, 1))
            key, value = (torch.cat(pair, 2) for pair in zip(earlier, (key, value), strict=True))
        positions = torch.arange(key.shape[2], device=key.device)
        queries = torch.arange(count, device=key.device) + (key.shape[2] - count)
        ages = queries[:, None] - positions
        window = options.get("sliding_window") or self._window(layer)
        visible = (ages >= 0) & (ages < window) if window else ages >= 0
        result = F.scaled_dot_product_attention(
            query, key, value, visible, scale=options.get("scaling"), enable_gqa=True
        )
        return result.transpose(1, 2), None

    def _window(self, layer: int) -> int | None:
        """Reads a layer's sliding window from the config, for models that apply it by a mask."""
        config = self.model.config.get_text_config()
        window = config.sliding_window if self._has_window else None
        kinds = getattr(config, "layer_types", None)
        if not kinds:
            return window if getattr(config, "use_sliding_window", True) else None
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise unsupported_model(f"it has layers of the type {min(unknown)}")
        return window if kinds[layer] == "sliding_attention" else None


def _obeys_window(model: PreTrainedModel, tokens: Tensor, expected: Tensor) -> bool:
    """Tests whether the config's sliding window has an effect, as some architectures ignore it."""
    config = model.config.get_text_config()
    if not (window := getattr(config, "sliding_window", None)):
        return False
    try:
        config.sliding_window = 3 if window == 2 else 2
        with torch.no_grad():
            return not torch.equal(model(input_ids=tokens[None], use_cache=False).logits, expected)
    finally:
        config.sliding_window = window


@contextmanager
def as_step(model: PreTrainedModel) -> Iterator[tuple[Step, tuple[Tensor, ...]]]:
    """Yields the step and example inputs, after checking that it computes what the model does."""
    if not all(hasattr(model, name) for name in ("forward", "set_attn_implementation")):
        raise unsupported_model(f"it is a {type(model).__name__}")
    from transformers import AttentionInterface

    tokens = torch.arange(_PROBE_TOKENS, device=model.device) + 3
    with torch.no_grad():
        expected = getattr(model(input_ids=tokens[None], use_cache=False), "logits", None)
    if expected is None or model.training:
        raise unsupported_model(
            "it is in training mode" if model.training else "it gives no logits"
        )
    step = Step(model, _obeys_window(model, tokens, expected)).eval()
    before = model.config._attn_implementation
    AttentionInterface.register(_NAME, step.attend)
    try:
        model.set_attn_implementation(_NAME)
        with torch.no_grad():
            past = tuple(x.clone() for x in step(tokens[:4])[1])
            logits, _ = step(tokens[4:], *past)
        allowed = 1e-3 if logits.element_size() > 2 else 0.1
        if not (logits - expected[0, -1]).abs().max() <= allowed * expected.abs().max():
            raise unsupported_model("it remembers more of earlier tokens than keys and values")
        yield step, (tokens[4:], *past)
    finally:
        model.set_attn_implementation(before)
        AttentionInterface.register(_NAME, _retired_attention)  # or the model would stay alive
