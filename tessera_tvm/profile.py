"""Where the time of compiled models goes."""

from __future__ import annotations

from tessera_tvm.profiling.profiles import Profile, Session, load

__all__ = ["Profile", "Session", "load", "session"]


def session(name: str = "") -> Session:
    """Record the calls within a `with` block. Its `report()` shows them."""
    return Session(name, reports=False)
