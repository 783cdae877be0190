"""Connects a library's collectives to `comm/`, which is imported lazily because it needs torch."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.signature import Share

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")

_raised = threading.local()  # holds an exception, which cannot pass through compiled code


def desync_checked(share: Share | None, values: Sequence[object]) -> AbstractContextManager[None]:
    """Returns the context for a call that the other ranks make too."""
    try:
        from tessera_tvm.runtime.comm import desync
    except ImportError as error:
        message = f"the model communicates with other ranks, which needs PyTorch: {error}"
        raise DistributedError(message, hints="install torch") from None
    return desync.checked_run(desync.call_fingerprint(share, values))


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
def _hook(description: bytes, numbers: Sequence[int], count: int) -> int:
    try:
        from tessera_tvm.runtime.comm.collectives import perform

        perform(description, numbers[:count])
    except BaseException as error:  # the caller gets it from `take_failure`
        _raised.error = error
    else:
        return 0
    return 1


def connect(library: ctypes.CDLL) -> None:
    if hasattr(library, "tessera_set_collective"):  # an older artifact has none
        library.tessera_set_collective(_hook)


def take_failure() -> BaseException | None:
    """Returns and clears the exception that made this thread's latest collective fail."""
    return vars(_raised).pop("error", None)
