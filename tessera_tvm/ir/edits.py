"""The changes that a user has made to a program's Schedule IR or Tile IR.

A program keeps its imported module, and each compile lowers that again and then makes the changes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.base.errors import Location
from tessera_tvm.base.tuning_records import Fields, Key


class CallSite(NamedTuple):
    """Identifies a call of a kernel. Unlike the kernel's name, this survives a new packing."""

    key: Key
    number: int  # its position among the calls of kernels that have this key


@dataclass(frozen=True)
class PlanEdit:
    """A new plan for one kernel."""

    kernel: str  # its name in the IR that was edited
    sites: tuple[CallSite, ...]
    sources: frozenset[Location]  # the places in the model that those calls came from
    fields: Fields
    reason: str
    where: Location  # the line of the edited text


@dataclass(frozen=True)
class KernelEdit:
    """A TIR function that takes the place of another."""

    kernel: str
    level: str  # "schedule" or "tile"
    original: tirx.PrimFunc
    replacement: tirx.PrimFunc


@dataclass(frozen=True)
class Edits:
    """A program's changes in the order that they were made. It is false if there are none."""

    changes: tuple[PlanEdit | KernelEdit, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)  # those that the IR was made with

    def __bool__(self) -> bool:
        return bool(self.changes)
