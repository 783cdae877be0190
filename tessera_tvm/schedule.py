"""Steering how the tensor language's operators are scheduled."""

from tessera_tvm.lang.ops.directives import hint

__all__ = ["hint"]
