"""A compiled model as plain data. Both compiling and loading produce an `Artifact`."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError, Location
from tessera_tvm.runtime.signature import Signature

LEVELS = ("graph", "schedule", "tile", "target")  # of the IR that an artifact holds

_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Site:
    """One call of a kernel. If the kernel is a guard, the last three fields describe its error."""

    kernel: str
    locations: tuple[Location, ...]
    code: str = ""
    message: str = ""  # "{value}" stands for the value that failed the check
    hint: str = ""


@dataclass(frozen=True)
class KernelFacts:
    """Describes a kernel to profiles and the explorer. Costs are formulas in the symbolic sizes."""

    name: str
    symbols: tuple[str, ...]  # the names of its functions at the Target level
    operators: tuple[str, ...]
    plan: str
    reason: str  # why that plan was chosen
    dtype: str  # the dtype in which it multiplies
    flops: str  # empty if unknown
    bytes: str
    occupancy: float | None = None  # on a GPU, the fraction of an SM's threads that it can use


@dataclass(frozen=True)
class Machine:
    """The CPU that code was generated for. `features` are the instruction sets that it needs."""

    name: str
    triple: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Launchable:
    """A GPU kernel and its launch configuration."""

    name: str
    binary: int  # an index into `DeviceCode.binaries`
    threads: int  # in a block
    shared_bytes: int


# An artifact's header stores these by class name, with their fields in order. Neither may change.
STORED_CLASSES = (Site, KernelFacts, Machine, Launchable, Location)


@dataclass(frozen=True)
class DeviceCode:
    """A model's GPU code. The host library launches a kernel by its index in `kernels`."""

    vendor: str
    arch: str
    emulated: bool  # if so, the only binary is a shared library for the CPU
    replayable: bool  # whether the launches depend on sizes and addresses alone
    checks: bool  # whether a kernel may record a failure
    kernels: tuple[Launchable, ...] = field(repr=False)
    binaries: tuple[bytes, ...] = field(repr=False)
    ptx: tuple[bytes, ...] = field(repr=False)  # each binary's PTX, for newer GPUs

    @property
    def name(self) -> str:
        return f"{self.vendor}:{self.arch}" + " (emulated)" * self.emulated


@dataclass(frozen=True, eq=False)
class Artifact:
    """Everything that is needed to run, inspect and save a model."""

    name: str
    signature: Signature
    library: bytes = field(repr=False)  # a shared library: the kernels and the native runtime
    weights: np.ndarray = field(repr=False)  # bytes, laid out as the library expects
    state: tuple[np.ndarray, ...] = field(repr=False)  # initial values of `signature.state`
    arena_bytes: int
    sites: tuple[Site, ...] = field(repr=False)
    machine: Machine
    ir: Callable[[str], str] = field(repr=False)  # returns the text of an IR level
    device: DeviceCode | None = None
    kernels: tuple[KernelFacts, ...] = field(default=(), repr=False)
    numerics: str = "fast"  # the numerics profile that it was compiled under
    # A generator's sampling defaults, as JSON with a version of its own.
    generation: Mapping[str, object] = field(default_factory=dict, repr=False)
    others: tuple[Artifact, ...] = field(default=(), repr=False)  # variants for other CPUs


def allocate_weights(nbytes: int) -> np.ndarray:
    """Returns zeroed, writable, page-aligned bytes, on huge pages if they fill at least one."""
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise CompileError(
            f"cannot allocate {nbytes:,} bytes for the weights, with {config.free_memory():,} free",
            code="E_OOM",
            hints="free some memory, or compile on a larger machine",
        ) from error
    if alignment == _HUGE_PAGE:
        with contextlib.suppress(OSError):  # the kernel may have been built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]
