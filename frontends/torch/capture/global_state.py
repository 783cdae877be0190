"""Protects PyTorch's global settings and random generator from the code of a model being traced."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from tessera_tvm.frontends.torch import internals

_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")
_FLAGS = (
    (torch.backends.mkldnn, "enabled"),
    (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, "fp32_precision"),
    (torch.backends.cudnn, "enabled"),
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "deterministic"),
)
_CUDA = torch.backends.cuda
# A getter and a setter for each setting.
_SETTINGS: tuple[tuple[Callable[[], object], Callable[..., object]], ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    *internals.PRIVATE_SETTINGS,
    *((getattr(_CUDA, f"{x}_sdp_enabled"), getattr(_CUDA, f"enable_{x}_sdp")) for x in _ATTENTIONS),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    *((partial(getattr, *flag), partial(setattr, *flag)) for flag in _FLAGS),
)


def _setting(read: Callable[[], object]) -> object:
    try:
        return read()
    except RuntimeError:  # the older flags for TF32 cannot be read once the newer ones are in use
        return None


@contextmanager
def restore_settings() -> Iterator[None]:
    before = [_setting(read) for read, _ in _SETTINGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_SETTINGS, before, strict=True):
            if value is not None and _setting(read) != value:
                write(value)


class GeneratorProxy:
    """Takes the place of the default generator, so that a model cannot seed the real one."""

    def __init__(self) -> None:
        self._real, self._thread = torch.random.default_generator, threading.get_ident()
        self._own = self._real.clone_state()
        self.was_seeded = False

    def __getattr__(self, name: str) -> object:
        if threading.get_ident() != self._thread:
            return getattr(self._real, name)
        self.was_seeded |= name == "manual_seed"
        return getattr(self._own, name)

    def installed(self) -> AbstractContextManager[object]:
        return patch.object(torch.random, "default_generator", self)
