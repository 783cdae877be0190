"""Reproducible results, and loss scaling. `profile` can be used without PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.modes import profile

if TYPE_CHECKING:
    from tessera_tvm.lang.cross_hardware import validate_cross_hardware
    from tessera_tvm.lang.loss_scaling import LossScaler

__all__ = ["LossScaler", "profile", "validate_cross_hardware"]

_LAZY = {"LossScaler": "loss_scaling", "validate_cross_hardware": "cross_hardware"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"tessera_tvm.lang.{_LAZY[name]}"), name)
