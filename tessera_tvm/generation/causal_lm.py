"""A Hugging Face causal model as one step of text generation.

The step takes the new tokens and each layer's earlier keys and values, and gives the last token's
logits and the new keys and values. It replaces only the model's attention function, so it does not
depend on the library's cache classes.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional as F

from tessera_tvm.base.errors import ExportError

_NAME = "tessera_cached"
_PROBE_TOKENS = 7
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "head_mask")


def refusal(problem: str) -> ExportError:
    return ExportError(
        f"cannot generate with this model: {problem}",
        code="E_UNSUPPORTED_OP",
        hints="it needs a Hugging Face causal model that mixes tokens by plain attention alone",
    )


def _idle(*_: Any, **__: Any) -> Any:
    raise refusal(f"it was left with the attention {_NAME!r}")


class Step(torch.nn.Module):
    def __init__(self, model: Any, has_window: bool) -> None:
        super().__init__()
        self.model, self._has_window = model, has_window
        accepted = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._past: list[Any] = []
        self._new: list[Any] = []

    def forward(self, tokens: Any, *past: Any) -> tuple[Any, Any]:
        """`tokens` is (count,), and each of `past` is (position, key or value, head, feature)."""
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
                raise refusal("it does not call the library's attention function with one shape")
            return result.logits[0, -1], torch.stack(self._new)
        finally:
            self._past.clear()
            self._new.clear()

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
    ) -> Any:
        if used := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise refusal(f"its attention uses {used[0]}")
        if mask is not None or key.shape != value.shape:
            raise refusal("its attention has a mask of its own, or values unlike its keys")
        layer, count = len(self._new), query.shape[2]
        self._new.append(torch.stack([x[0].transpose(0, 1) for x in (key, value)], 1))
        if self._past:
            earlier = (self._past[layer][:, n].transpose(0, 1)[None] for n in (0, 1))
            key, value = (torch.cat(pair, 2) for pair in zip(earlier, (key, value), strict=True))
        places = torch.arange(key.shape[2], device=key.device)
        ages = (torch.arange(count, device=key.device) + (key.shape[2] - count))[:, None] - places
        window = options.get("sliding_window") or self._window(layer)
        visible = (ages >= 0) & (ages < window) if window else ages >= 0
        result = F.scaled_dot_product_attention(
            query, key, value, visible, scale=options.get("scaling"), enable_gqa=True
        )
        return result.transpose(1, 2), None

    def _window(self, layer: int) -> int | None:
        """A model may leave its window to the mask, which is not made here."""
        config = self.model.config.get_text_config()
        window = config.sliding_window if self._has_window else None
        kinds = getattr(config, "layer_types", None)
        if not kinds:
            return window if getattr(config, "use_sliding_window", True) else None
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise refusal(f"it has layers of the type {min(unknown)}")
        return window if kinds[layer] == "sliding_attention" else None


def _obeys_window(model: Any, tokens: Any, expected: Any) -> bool:
    """A configuration may name a sliding window that its architecture ignores."""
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
def as_step(model: Any) -> Iterator[tuple[Step, tuple[Any, ...]]]:
    """The step and example inputs for it, once it has been found to compute what the model does."""
    if not all(hasattr(model, name) for name in ("forward", "set_attn_implementation")):
        raise refusal(f"it is a {type(model).__name__}")
    from transformers import AttentionInterface

    tokens = torch.arange(_PROBE_TOKENS, device=model.device) + 3
    with torch.no_grad():
        expected = getattr(model(input_ids=tokens[None], use_cache=False), "logits", None)
    if expected is None or model.training:
        raise refusal("it is in training mode" if model.training else "it gives no logits")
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
            raise refusal("it remembers more of earlier tokens than their keys and values")
        yield step, (tokens[4:], *past)
    finally:
        model.set_attn_implementation(before)
        AttentionInterface.register(_NAME, _idle)  # or the library would keep the model alive
