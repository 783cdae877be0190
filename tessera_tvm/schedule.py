"""Hints for scheduling the tensor language's operators."""

from tessera_tvm.lang.ops.directives import hint

__all__ = ["hint"]
