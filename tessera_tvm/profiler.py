"""A profiling session that prints its own report when it ends."""

from tessera_tvm.profiling.profiles import reporting_session as session

__all__ = ["session"]
