"""Measures where compiled models spend their time."""

from tessera_tvm.profiling.profiles import Profile, Session, load, session

__all__ = ["Profile", "Session", "load", "session"]
