"""The way from a library's collectives to torch.distributed, which is imported at the first."""

from __future__ import annotations

import ctypes
import importlib
import threading
from typing import Any

from tessera_tvm.errors import DistributedError

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")

_raised = threading.local()  # no exception can pass through compiled code


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
def _hook(description: bytes, numbers: Any, count: int) -> int:
    try:
        engine = importlib.import_module("tessera_tvm.comm.collectives")
        engine.perform(description, numbers[:count])
    except ImportError as error:
        _raised.error = DistributedError(
            f"the model has collectives, which need PyTorch: {error}", hints="install torch"
        )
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
