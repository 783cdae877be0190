"""Reproducible results, and loss scaling."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.modes import NUMERICS, Choice

if TYPE_CHECKING:
    from tessera_tvm.lang.hardware import validate_cross_hardware
    from tessera_tvm.lang.scaling import LossScaler

__all__ = ["LossScaler", "profile", "validate_cross_hardware"]

_LAZY = {"LossScaler": "scaling", "validate_cross_hardware": "hardware"}


def profile(name: str) -> Choice:
    """Choose how what is compiled from now on, or within a `with` block, may round.

    "fast" is the default. "deterministic" gives the same bits in every run and at any number of
    threads, and "strict" also on every target.
    """
    return Choice(NUMERICS, name)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"tessera_tvm.lang.{_LAZY[name]}"), name)
