"""A frame is one thread's context for calling a model: its arena and its argument arrays."""

import ctypes
import itertools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.base.shared_definitions import ERRORS
from tessera_tvm.runtime import collectives
from tessera_tvm.runtime.artifact import Artifact, Site
from tessera_tvm.runtime.library import DATA_DEPENDENT, Arguments, Cause, Library, finalize
from tessera_tvm.runtime.outputs import OutputAllocator, out_of_memory
from tessera_tvm.runtime.signature import format_shape
from tessera_tvm.runtime.structure import Array

Shape = tuple[int, ...]


class Frame:
    """The Python side of a `Frame` in native/call.c. Fill in `inputs`, then call `run`."""

    def __init__(self, library: Library, artifact: Artifact, timeout: float | None) -> None:
        self._library, self._artifact = library, artifact
        self._handle = library.open_frame(0 if artifact.device else artifact.arena_bytes)
        if not self._handle:
            raise out_of_memory(artifact.arena_bytes, "the model's intermediate values")
        finalize(self, _close, library, self._handle)

        signature = artifact.signature
        ends = [0, *itertools.accumulate(len(spec.shape) for spec in signature.outputs)]
        self._dim_slices = [slice(*pair) for pair in itertools.pairwise(ends)]  # by output
        self._allocators = [OutputAllocator(spec) for spec in signature.outputs]
        self._measured: list[int] | None = None  # the symbol values that `_shapes` holds for
        self._shapes: list[Shape | None] = []  # None for a data-dependent output

        self.inputs = (ctypes.c_void_p * len(signature.inputs))()
        self._outputs = (ctypes.c_void_p * len(signature.outputs))()
        self._sizes = (ctypes.c_int64 * len(signature.symbols))()
        self._dims = (ctypes.c_int64 * ends[-1])()
        self._arguments = arguments = Arguments.from_address(self._handle)
        arguments.inputs = ctypes.addressof(self.inputs)
        arguments.outputs = ctypes.addressof(self._outputs)
        arguments.sizes, arguments.dims = map(ctypes.addressof, (self._sizes, self._dims))
        arguments.weights = artifact.weights.ctypes.data
        arguments.timeout_ns = 0 if timeout is None else max(int(min(timeout, 1e9) * 1e9), 1)
        if threading.current_thread() is threading.main_thread():  # only it sees Ctrl-C
            names = "PyGILState_Ensure", "PyOS_InterruptOccurred", "PyGILState_Release"
            hooks = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names)
            arguments.lock, arguments.interrupted, arguments.unlock = hooks

    def copy_site_to(self, address: int) -> None:
        """Makes each call write the index of the running site to the int32 at `address`."""
        self._arguments.site_copy = address

    def run(self, sizes: list[int]) -> list[Array]:
        """Calls the compiled code with these symbol values, and returns the flat outputs."""
        if sizes != self._measured:
            self._measure(sizes)
        results: list[Any] = [None] * len(self._shapes)
        for index, shape in enumerate(self._shapes):
            if shape is None:
                self._outputs[index] = None
                self._measured = None  # the call overwrites DATA_DEPENDENT in `_dims`
            else:
                results[index], self._outputs[index] = self._allocate(index, shape)
        if self._execute():
            if self._arguments.failure.cause != Cause.INTERRUPT:
                raise self._failure()
            self._interrupt()
            return self.run(sizes)  # the program's own signal handler returned, so try again
        if self._measured is None:
            return [self._copy_out(i) if out is None else out for i, out in enumerate(results)]
        return results

    def _allocate(self, index: int, shape: Shape) -> tuple[Array, int]:
        return self._allocators[index].allocate(shape)

    def _execute(self) -> int:
        return self._library.run(self._handle)

    @contextmanager
    def profiling(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields two arrays, in which calls add up each site's nanoseconds and its visits."""
        count, outer = len(self._artifact.sites), self._arguments.site_ns
        totals = np.zeros(2 * count + 1, np.int64)
        self._arguments.site_ns = totals[count:].ctypes.data
        try:
            yield totals[count:-1], totals[:count][::-1]
        finally:
            self._arguments.site_ns = outer

    def _measure(self, sizes: list[int]) -> None:
        self._measured = None
        self._sizes[:] = [*sizes]
        if self._library.measure(self._handle):
            raise self._failure()
        shapes = map(self._shape, range(len(self._dim_slices)))
        self._shapes = [None if DATA_DEPENDENT in shape else shape for shape in shapes]
        self._measured = sizes

    def _shape(self, index: int) -> Shape:
        shape = tuple(self._dims[self._dim_slices[index]])
        if any(DATA_DEPENDENT < size < 0 for size in shape):
            name = self._allocators[index].spec.name
            raise ERRORS["impossible_output"](name=name, shape=format_shape(shape))
        return shape

    def _copy_out(self, index: int) -> Array:
        """Copies an output with a data-dependent size out of the native heap."""
        array, address = self._allocate(index, self._shape(index))
        ctypes.memmove(address, self._outputs[index] or 0, array.nbytes)
        return array

    def _site(self) -> tuple[Site, errors.Location | str]:
        number, sites = self._arguments.failure.site, self._artifact.sites
        site = sites[number] if 0 <= number < len(sites) else Site("main", ())
        return site, site.locations[0] if site.locations else f"kernel {site.kernel}"

    def _interrupt(self) -> None:
        """Raises the SIGINT that the native code consumed, and adds the site to its exception."""
        where = self._site()[1]
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as interrupt:
            error = errors.TimeoutError("the call was stopped by Ctrl-C", where=where)
            interrupt.__dict__.update(error.__dict__)
            raise interrupt from error

    def _failure(self) -> errors.TesseraError:
        failure, (site, where) = self._arguments.failure, self._site()
        if isinstance(raised := collectives.take_failure(), errors.TesseraError):
            raised.place(where)
            return raised
        if raised:
            raise raised
        if failure.cause == Cause.DEADLINE:
            return ERRORS["timed_out"](where, seconds=f"{self._arguments.timeout_ns / 1e9:g}")
        if failure.cause == Cause.BOUNDS:
            error = ERRORS["out_of_bounds"]
            return error(where, kernel=site.kernel, index=failure.value, size=failure.bytes)
        if failure.cause == Cause.ALLOCATION:
            return out_of_memory(failure.bytes, "an intermediate value", where)
        if site.code:
            message = site.message.replace("{value}", str(failure.value))
            hints = [site.hint] if site.hint else []
            kind = errors.NumericsError if site.code == "E_NAN_INF" else errors.RuntimeError
            return kind(message, code=site.code, where=where, hints=hints, phase="run")
        text = failure.message.decode(errors="replace")
        detail = f": {text}" if failure.cause == Cause.ASSERTION else ""
        return ERRORS["kernel_failed"](where, kernel=site.kernel, detail=detail)


def _close(library: Library, handle: int) -> None:
    """Closes a frame. The finalizer's reference to `library` keeps that loaded until then."""
    library.close_frame(handle)
