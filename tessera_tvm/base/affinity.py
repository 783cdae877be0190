"""Undoes OpenMP's pinning of the calling thread, so that Tessera's workers can use every core.

Under OMP_PROC_BIND and similar variables, an OpenMP runtime pins the main thread to one place, and
every thread that it starts inherits that mask. The union of OpenMP's places is what the process was
given by taskset and its cpuset. A mask that anything else has set is left alone.
include/tessera_affinity.cpp does the same for the C++ library.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from tessera_tvm.base.shared_definitions import TABLES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PREFIXES = "|".join(TABLES["openmp_library_prefixes"])
_RUNTIME = re.compile(rf"/.*/(?:{_PREFIXES})[^/\n]*$".encode(), re.MULTILINE)


@dataclass(frozen=True)
class Binding:
    """How an OpenMP runtime binds the program's own threads."""

    masks: list[set[int]]  # the masks that it may give such a thread
    all_cpus: set[int]  # the union of its places
    cpu_count: int  # how many CPUs the process had before it was pinned

    @contextlib.contextmanager
    def unpin(self) -> Iterator[None]:
        """Lets this thread, and any that it starts meanwhile, run in every place."""
        own = os.sched_getaffinity(0)
        if own in self.masks:
            _set_mask(self.all_cpus)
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
    """Returns the widest binding. Of several runtimes, only the first to load saw all the cores."""
    if not any(map(os.environ.get, TABLES["openmp_variables"])):
        return None
    found, mask = [], os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        for path in set(_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            with contextlib.suppress(OSError, AttributeError):
                found.append(_binding_of(ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)))
    if os.sched_getaffinity(0) != mask:  # LLVM's runtime pins a thread that queries it
        _set_mask(mask)
    return max(filter(None, found), key=lambda x: (x.cpu_count, len(x.all_cpus)), default=None)


def unpinned(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a function so that it runs without OpenMP's pinning, if there is any."""
    binding = _binding()
    return binding.unpin()(function) if binding else function


def allowed_cpus() -> int:
    """Returns how many CPUs an `unpinned` function may run on."""
    binding = _binding()
    if binding is None or os.sched_getaffinity(0) not in binding.masks:
        return len(os.sched_getaffinity(0))
    with binding.unpin():  # the kernel leaves out the CPUs that the cpuset lacks
        return min(len(os.sched_getaffinity(0)), binding.cpu_count)
