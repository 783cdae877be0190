"""PyTorch's global state, which a model's code may read or change while it is traced."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch._tensor_str import PRINT_OPTS

_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")
_FLAGS = (
    (torch.backends.mkldnn, "enabled"),
    (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, "fp32_precision"),
    (torch.backends.cudnn, "enabled"),
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "deterministic"),
)
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], object]], ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch._C._get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32),
    (lambda: dict(vars(PRINT_OPTS)), vars(PRINT_OPTS).update),
    *(
        (
            getattr(torch.backends.cuda, f"{x}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{x}_sdp"),
        )
        for x in _ATTENTIONS
    ),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    *((partial(getattr, *flag), partial(setattr, *flag)) for flag in _FLAGS),
)


def _setting(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # the older flags for TF32 cannot be read once the newer ones are in use
        return None


@contextmanager
def keeping_settings() -> Iterator[None]:
    before = [_setting(read) for read, _ in _SETTINGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_SETTINGS, before, strict=True):
            if value is not None and _setting(read) != value:
                write(value)


class Seeding:
    """Takes the place of the default generator, so that a model cannot seed the real one."""

    def __init__(self) -> None:
        self._real, self._tracer = torch.random.default_generator, threading.get_ident()
        self._own = self._real.clone_state()
        self.was_seeded = False

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() != self._tracer:
            return getattr(self._real, name)
        self.was_seeded |= name == "manual_seed"
        return getattr(self._own, name)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patch.object(torch.random, "default_generator", self):
            yield


@contextmanager
def sparing_real_tensors() -> Iterator[None]:
    """Fake mode really runs `add_` and a few like it if no operand is fake. This stops that."""
    original = fake_tensor.should_allow_numbers_as_tensors

    def is_computed(op: torch._ops.OpOverload) -> bool:
        return original(op) and not op._schema.is_mutable

    with patch.object(fake_tensor, "should_allow_numbers_as_tensors", is_computed):
        yield
