"""Controls Tessera's log, which is the standard `logging` logger called "tessera_tvm"."""

from tessera_tvm.base.logging import set_level

__all__ = ["set_level"]
