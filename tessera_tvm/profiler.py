"""Profiling that needs no second statement."""

from __future__ import annotations

from tessera_tvm.profiling.profiles import Session

__all__ = ["session"]


def session(name: str = "") -> Session:
    """As `profile.session`, but it shows its report as the block ends, unless it has already."""
    return Session(name, reports=True)
