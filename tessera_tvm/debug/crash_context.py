"""Lets a parent process find out what its child was doing when the child crashed or hung.

The child keeps its phase, pass, rule and kernel in shared memory, which outlives it.
"""

import contextlib
import ctypes
import dataclasses
import marshal
import mmap
from collections.abc import Callable
from dataclasses import dataclass

from tessera_tvm.base.errors import Location
from tessera_tvm.base.isolation import Limits, Outcome, isolated


@dataclass(frozen=True)
class CrashContext:
    """The last position that a child recorded."""

    phase: str = "export"
    pass_name: str = ""
    rule: str = ""
    location: Location = dataclasses.field(default_factory=Location)
    site: int = -1  # the index of the call site of the kernel that was running


class _SharedMemory(ctypes.Structure):
    _fields_ = (("site", ctypes.c_int32), ("position", ctypes.c_ubyte * 8000))


_shared: _SharedMemory | None = None  # only a child has one


def record(
    phase: str, pass_name: str = "", rule: str = "", location: tuple[str | int, ...] = ()
) -> None:
    """Records a child's position in about a microsecond. `location` has a `Location`'s fields."""
    data = marshal.dumps((phase, pass_name, rule, location))
    if _shared and len(data) <= len(_shared.position):
        ctypes.memmove(_shared.position, data, len(data))


def site_address() -> int:
    """Returns the address at which compiled code records its call site, or 0 outside a child."""
    return ctypes.addressof(_shared) if _shared else 0


def run_tracked(work: Callable[[], object], limits: Limits) -> tuple[Outcome, CrashContext]:
    """Runs `work` in a child process, and returns its outcome and its last position."""
    shared = _SharedMemory.from_buffer(mmap.mmap(-1, ctypes.sizeof(_SharedMemory)))
    shared.site = -1

    def tracked() -> object:
        global _shared
        _shared = shared
        return work()

    outcome = isolated(tracked, limits)
    # The child may have recorded nothing, or died in the middle of a record.
    with contextlib.suppress(EOFError, ValueError, TypeError):
        phase, pass_name, rule, place = marshal.loads(bytes(shared.position))
        return outcome, CrashContext(phase, pass_name, rule, Location(*place), shared.site)
    return outcome, CrashContext()
