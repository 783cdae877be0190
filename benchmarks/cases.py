"""The models that are measured, and their inputs. PyTorch is imported only to load one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Case:
    """A pretrained Hugging Face model."""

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


@dataclass(frozen=True)
class Seeded:
    """One of `benchmarks.architectures`."""

    name: str

    def load(self) -> tuple[Any, tuple[Any, ...]]:
        from benchmarks import architectures

        return architectures.load(self.name)


@dataclass(frozen=True)
class Published:
    """An ONNX file as its publisher ships it, with symbolic sizes."""

    repository: str
    file: str
    inputs: Callable[[np.random.Generator], list[np.ndarray]]
    tolerance: float  # the error's norm divided by the output's norm

    def download(self) -> str:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(self.repository, self.file)


def _sentences(random: np.random.Generator) -> list[np.ndarray]:
    ids = random.integers(30_000, size=(2, 100))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def _phonemes(random: np.random.Generator) -> list[np.ndarray]:
    no_noise = np.array([0, 1, 0], np.float32)  # the scales of noise, length and duration noise
    return [random.integers(10, 100, (1, 50)), np.array([50]), no_noise]


CASES = {
    "minilm": Case(_MINILM, "AutoModel", (1, 128)),
    "minilm-short": Case(_MINILM, "AutoModel", (1, 16)),
    "minilm-batch": Case(_MINILM, "AutoModel", (8, 256)),
    "distilgpt2": Case("distilbert/distilgpt2", "AutoModelForCausalLM", (1, 128)),
    "resnet50": Case("microsoft/resnet-50", "AutoModelForImageClassification", _IMAGE),
    "vit": Case("google/vit-base-patch16-224", "AutoModelForImageClassification", _IMAGE),
    "whisper-encoder": Case("openai/whisper-tiny", "AutoModel", (1, 80, 3000), "encoder"),
}
_KINDS = "mobilenet_v2 efficientnet swin t5 mixtral lstm unet detector recommender graph_network"
MODULES = CASES | {name: Seeded(name) for name in _KINDS.split()}
_VOICE = "en/en_US/john/medium/en_US-john-medium.onnx"
FILES = {
    # Its activations are quantized at run time, so runtimes differ by whole rounding steps.
    "minilm-int8": Published(
        "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _sentences, 0.2
    ),
    "piper": Published("rhasspy/piper-voices", _VOICE, _phonemes, 1e-2),
}
