"""The way from a library's collectives to torch.distributed, which is imported at the first."""

from __future__ import annotations

import ctypes
import importlib
import threading
from collections.abc import Sequence
from typing import Any

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.signature import Share

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")

_raised = threading.local()  # no exception can pass through compiled code


def _engine(name: str) -> Any:
    try:
        return importlib.import_module(f"tessera_tvm.runtime.comm.{name}")
    except ImportError as error:
        message = f"the model is one rank's, and needs PyTorch: {error}"
        raise DistributedError(message, hints="install torch") from None


def taking_part(share: Share | None, values: Sequence[Any]) -> Any:
    """The context for a call that other ranks make too."""
    claims = _engine("desync")
    return claims.claiming(claims.of_model(share, values))


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
def _hook(description: bytes, numbers: Any, count: int) -> int:
    try:
        _engine("collectives").perform(description, numbers[:count])
    except BaseException as error:
        _raised.error = error
    else:
        return 0
    return 1


def connect(library: ctypes.CDLL) -> None:
    if hasattr(library, "tessera_set_collective"):  # an older artifact has none
        library.tessera_set_collective(_hook)


def take_failure() -> BaseException | None:
    """What made this thread's latest collective fail."""
    return vars(_raised).pop("error", None)
