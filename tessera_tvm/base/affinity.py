"""The cores that a call may use, when OpenMP has pinned the calling thread to one of them.

Under OMP_PROC_BIND and its like, an OpenMP runtime binds the main thread to one place, and
every thread started from there inherits that mask. Its places together are what the process was
given, within taskset and its cpuset. A mask that anything else has set is left alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME = re.compile(rb"/.*/lib[gi]?omp5?(?:-\w+)?\.so[\d.]*$", re.MULTILINE)


@dataclass(frozen=True)
class Binding:
    """How an OpenMP runtime binds the program's own threads."""

    masks: list[set[int]]  # that it may have given such a thread
    every: set[int]  # the CPUs of all its places
    processors: int  # how many the process had before

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Let this thread, and those that it starts meanwhile, run in every place."""
        own = os.sched_getaffinity(0)
        if own in self.masks:
            _set_mask(self.every)
        try:
            yield
        finally:
            if own in self.masks:
                _set_mask(own)


def _set_mask(cpus: set[int]) -> None:
    with contextlib.suppress(OSError):  # a sandbox may forbid it, or the cpuset may have shrunk
        os.sched_setaffinity(0, cpus)


def _binding_of(runtime: ctypes.CDLL) -> Binding | None:
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    if not places:
        return None
    # GCC's runtime always takes the first place. LLVM's and Intel's may take any.
    masks = places if hasattr(runtime, "kmp_get_affinity") else places[:1]
    return Binding(masks, set().union(*places), runtime.omp_get_num_procs())


def _binding() -> Binding | None:
    """Packages bring runtimes of their own. Only the first to load saw all of the cores."""
    if not any(map(os.environ.get, _VARIABLES)):
        return None
    found, mask = [], os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        for path in set(_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            with contextlib.suppress(OSError, AttributeError):
                found.append(_binding_of(ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)))
    if os.sched_getaffinity(0) != mask:  # LLVM's runtime binds a thread that asks about places
        _set_mask(mask)
    return max(filter(None, found), key=lambda x: (x.processors, len(x.every)), default=None)


def unpinned(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function, made to run with OpenMP's binding lifted if there is one."""
    binding = _binding()
    return binding.lifted()(function) if binding else function


def allowed_cpus() -> int:
    """How many CPUs an `unpinned` function may run on."""
    binding = _binding()
    if binding is None or os.sched_getaffinity(0) not in binding.masks:
        return len(os.sched_getaffinity(0))
    with binding.lifted():  # the kernel leaves out the CPUs that the cpuset lacks
        return min(len(os.sched_getaffinity(0)), binding.processors)
