"""Asks Linux to let this process use Intel AMX, whose instructions are illegal until then."""

import ctypes
import functools
import platform

from tessera_tvm.base import config
from tessera_tvm.base.shared_definitions import CONSTANTS, TABLES

SETS: tuple[str, ...] = TABLES["amx_sets"]


def is_disabled() -> bool:
    return config.is_set("TESSERA_DISABLE_AMX")


def is_usable() -> bool:
    """Tells whether code for this machine may use AMX, provided that the CPU has it."""
    return not is_disabled() and is_permitted()


@functools.cache
def is_permitted() -> bool:
    """Requests the tile registers for all threads, and for the children that are forked later.

    Linux refuses before 5.16, in some sandboxes, and if a thread's signal stack is too small.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return False
    syscall = ctypes.CFUNCTYPE(*[ctypes.c_long] * 4)(("syscall", ctypes.CDLL(None)))
    return not syscall(*(CONSTANTS[x] for x in ("arch_prctl", "request_permission", "tile_data")))
