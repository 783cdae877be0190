"""The pretrained models that are measured, and their inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE = (1, 3, 224, 224)


# Architectures that are built with seeded weights, and the settings that each one needs.
_SEEDED: dict[str, dict[str, Any]] = {
    "mobilenet_v2": {},
    "convnext": {"layer_scale_init_value": 0.5},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
}


def _settle_norms(module: Any, inputs: tuple[Any, ...]) -> None:
    """Gives batch norms the statistics of one input. Without them, activations would vanish."""
    import torch

    norms = [x for x in module.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()
        norm.train().momentum = 1.0
    with torch.no_grad():
        module(*inputs)
    module.eval()


@dataclass(frozen=True)
class Case:
    checkpoint: str
    auto_class: str
    shape: tuple[int, ...]  # two dimensions mean token ids, which come with a mask
    submodule: str = ""

    def load(self) -> tuple[Any, tuple[Any, ...]]:
        """Returns a float32 module with a single output tensor, and seeded inputs for it."""
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if self.checkpoint in _SEEDED:
            torch.manual_seed(0)
            module, inputs = self.from_config(
                {"model_type": self.checkpoint, **_SEEDED[self.checkpoint]}
            )
            _settle_norms(module, inputs)
            return module, inputs
        loader = getattr(transformers, self.auto_class)
        return self._around(loader.from_pretrained(self.checkpoint, dtype=torch.float32))

    def from_config(self, config: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """Works like `load`, but builds the model from `config` with random weights."""
        import transformers

        settings = transformers.AutoConfig.for_model(**config)
        return self._around(getattr(transformers, self.auto_class).from_config(settings).float())

    def _around(self, whole: Any) -> tuple[Any, tuple[Any, ...]]:
        import torch

        class FirstOutput(torch.nn.Module):
            def __init__(self, inner: torch.nn.Module) -> None:
                super().__init__()
                self.inner = inner

            def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
                return (self.inner(x) if mask is None else self.inner(x, attention_mask=mask))[0]

        whole.config.use_cache = False
        module = FirstOutput(whole.get_submodule(self.submodule)).eval()

        random = torch.Generator().manual_seed(0)
        if len(self.shape) != 2:
            return module, (torch.randn(self.shape, generator=random),)
        batch, length = self.shape
        ids = torch.randint(whole.config.vocab_size, self.shape, generator=random)
        unpadded = torch.arange(length) < length * 7 // 8
        return module, (ids, unpadded.long().repeat(batch, 1))


CASES = {
    "minilm": Case(_MINILM, "AutoModel", (1, 128)),
    "minilm-short": Case(_MINILM, "AutoModel", (1, 16)),
    "minilm-batch": Case(_MINILM, "AutoModel", (8, 256)),
    "distilgpt2": Case("distilbert/distilgpt2", "AutoModelForCausalLM", (1, 128)),
    "resnet50": Case("microsoft/resnet-50", "AutoModelForImageClassification", _IMAGE),
    "vit": Case("google/vit-base-patch16-224", "AutoModelForImageClassification", _IMAGE),
    "whisper-encoder": Case("openai/whisper-tiny", "AutoModel", (1, 80, 3000), "encoder"),
}
DEPTHWISE = {name: Case(name, "AutoModel", _IMAGE) for name in _SEEDED}
ALL_CASES = CASES | DEPTHWISE
