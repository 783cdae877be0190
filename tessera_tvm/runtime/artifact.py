"""A compiled model as data. Compiling and loading both end in an `Artifact`."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError, Location
from tessera_tvm.runtime.signature import Signature

_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Site:
    """One call of a kernel. If it checks something, the rest describes the error it raises."""

    kernel: str
    locations: tuple[Location, ...]
    code: str = ""
    message: str = ""  # "{value}" stands for the value that failed the check
    hint: str = ""


@dataclass(frozen=True)
class KernelFacts:
    """What profiles and the explorer say of a kernel. Costs are formulas in the model's sizes."""

    name: str
    symbols: tuple[str, ...]  # of its functions at the Target level
    operators: tuple[str, ...]
    plan: str
    reason: str
    dtype: str  # that it multiplies in
    flops: str  # empty if unknown
    bytes: str
    occupancy: float | None = None  # on a GPU, the share of a processor's threads that it can fill


@dataclass(frozen=True)
class Machine:
    """What the code was generated for. `features` are LLVM's names for what it needs."""

    name: str
    triple: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Launchable:
    """A kernel on a GPU."""

    name: str
    binary: int  # which holds it
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class DeviceCode:
    """The kernels that the library launches, by their numbers."""

    vendor: str
    arch: str
    emulated: bool  # then the one binary is a library for the CPU
    replayable: bool  # whether the launches depend on sizes and addresses alone
    checks: bool  # whether a kernel may record a failure
    kernels: tuple[Launchable, ...] = field(repr=False)
    binaries: tuple[bytes, ...] = field(repr=False)
    ptx: tuple[bytes, ...] = field(repr=False)  # of each binary, for newer GPUs

    @property
    def name(self) -> str:
        return f"{self.vendor}:{self.arch}" + " (emulated)" * self.emulated


@dataclass(frozen=True, eq=False)
class Artifact:
    """Everything that it takes to run, inspect and save a model."""

    name: str
    signature: Signature
    library: bytes = field(repr=False)  # a shared library: the kernels and the native runtime
    weights: np.ndarray = field(repr=False)  # bytes, laid out as the library expects
    state: tuple[np.ndarray, ...] = field(repr=False)  # first values of `signature.state`
    arena_bytes: int
    sites: tuple[Site, ...] = field(repr=False)
    machine: Machine
    ir: Callable[[str], str] = field(repr=False)  # the text of a level
    device: DeviceCode | None = None
    kernels: tuple[KernelFacts, ...] = field(default=(), repr=False)
    numerics: str = "fast"  # the profile that it was compiled under
    others: tuple[Artifact, ...] = field(default=(), repr=False)  # the model for other CPUs


def allocate_weights(nbytes: int) -> np.ndarray:
    """Zeroed, writable, page-aligned bytes, on huge pages if there are enough to fill one."""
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
