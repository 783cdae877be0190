"""What one thread needs to call a model: its arena, and the arrays that pass the arguments."""

from __future__ import annotations

import ctypes
import itertools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.runtime import collectives
from tessera_tvm.runtime.artifact import Artifact, Site
from tessera_tvm.runtime.library import (
    DATA_DEPENDENT,
    FAILED_ALLOCATION,
    FAILED_ASSERTION,
    FAILED_BOUNDS,
    FAILED_DEADLINE,
    FAILED_INTERRUPT,
    Arguments,
    Library,
    release,
)
from tessera_tvm.runtime.outputs import Output, out_of_memory

Shape = tuple[int, ...]


class Frame:
    """The Python side of a `Frame` in native/call.c. Set `inputs`, then `run`."""

    def __init__(self, library: Library, artifact: Artifact, timeout: float | None) -> None:
        self._library, self._artifact = library, artifact
        self._handle = library.open_frame(0 if artifact.device else artifact.arena_bytes)
        if not self._handle:
            raise out_of_memory(artifact.arena_bytes, "the model's intermediate values")
        release(self, _close, library, self._handle)

        signature = artifact.signature
        ends = [0, *itertools.accumulate(len(spec.shape) for spec in signature.outputs)]
        self._spans = [slice(*pair) for pair in itertools.pairwise(ends)]  # of each output's dims
        self._allocators = [Output(spec) for spec in signature.outputs]
        self._measured: list[int] | None = None  # the sizes that `_shapes` is for
        self._shapes: list[Shape | None] = []

        self.inputs = (ctypes.c_void_p * len(signature.inputs))()
        self._outputs: Any = (ctypes.c_void_p * len(signature.outputs))()
        self._sizes: Any = (ctypes.c_int64 * len(signature.symbols))()
        self._dims = (ctypes.c_int64 * ends[-1])()
        arrays: tuple[Any, ...] = (self.inputs, self._outputs, self._sizes, self._dims)
        self._arguments = arguments = Arguments.from_address(self._handle)
        addresses = map(ctypes.addressof, arrays)
        arguments.inputs, arguments.outputs, arguments.sizes, arguments.dims = addresses
        arguments.weights = artifact.weights.ctypes.data
        arguments.timeout_ns = 0 if timeout is None else max(int(min(timeout, 1e9) * 1e9), 1)
        if threading.current_thread() is threading.main_thread():
            names = "PyGILState_Ensure", "PyOS_InterruptOccurred", "PyGILState_Release"
            hooks = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names)
            arguments.lock, arguments.interrupted, arguments.unlock = hooks

    def copy_site_to(self, address: int) -> None:
        """Keep the int32 at `address` up to date with the site that is running."""
        self._arguments.site_copy = address

    def run(self, sizes: list[int]) -> list[np.ndarray]:
        """Call the compiled code with these values of the symbols, and return the flat outputs."""
        if sizes != self._measured:
            self._measure(sizes)
        results: list = [None] * len(self._shapes)
        for index, shape in enumerate(self._shapes):
            if shape is None:
                self._outputs[index] = None
                self._measured = None  # the call overwrites the marks in `_dims`
            else:
                results[index], self._outputs[index] = self._allocate(index, shape)
        if self._execute():
            if self._arguments.failure.cause != FAILED_INTERRUPT:
                raise self._failure()
            self._interrupt()
            return self.run(sizes)  # the program's own handler chose to go on
        if self._measured is None:
            return [self._copy_out(i) if out is None else out for i, out in enumerate(results)]
        return results

    def _allocate(self, index: int, shape: Shape) -> tuple[Any, int]:
        return self._allocators[index].allocate(shape)

    def _execute(self) -> int:
        return self._library.run(self._handle)

    @contextmanager
    def profiling(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Add up, in the arrays that this yields, each site's nanoseconds and its visits."""
        count, outer = len(self._artifact.sites), self._arguments.site_ns
        totals = np.zeros(2 * count + 1, np.int64)
        self._arguments.site_ns = totals[count:].ctypes.data
        try:
            yield totals[count:-1], totals[:count][::-1]
        finally:
            self._arguments.site_ns = outer

    def _measure(self, sizes: list[int]) -> None:
        self._measured = None
        self._sizes[:] = sizes
        if self._library.measure(self._handle):
            raise self._failure()
        shapes = map(self._shape, range(len(self._spans)))
        self._shapes = [None if DATA_DEPENDENT in shape else shape for shape in shapes]
        self._measured = sizes

    def _shape(self, index: int) -> Shape:
        shape = tuple(self._dims[self._spans[index]])
        if any(DATA_DEPENDENT < size < 0 for size in shape):
            name = self._allocators[index].spec.name
            raise errors.LaunchError(
                f"these inputs give output '{name}' the impossible shape {list(shape)}",
                hints="an input is probably too small for the model",
            )
        return shape

    def _copy_out(self, index: int) -> np.ndarray:
        """Take an output whose size depended on data out of the native heap."""
        array, address = self._allocate(index, self._shape(index))
        ctypes.memmove(address, self._outputs[index], array.nbytes)
        return array

    def _site(self) -> tuple[Site, errors.Location | str]:
        number, sites = self._arguments.failure.site, self._artifact.sites
        site = sites[number] if 0 <= number < len(sites) else Site("main", ())
        return site, site.locations[0] if site.locations else f"kernel {site.kernel}"

    def _interrupt(self) -> None:
        """Deliver the signal that the native code took. It stays a KeyboardInterrupt."""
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
        if failure.cause == FAILED_DEADLINE:
            return errors.TimeoutError(
                f"the call ran past its timeout of {self._arguments.timeout_ns / 1e9:g} s",
                where=where,
                hints="look for a loop that never ends, or raise the timeout",
            )
        if failure.cause == FAILED_BOUNDS:
            return errors.RuntimeError(
                f"kernel {site.kernel} reached element {failure.value} of {failure.bytes}",
                code="E_ILLEGAL_ADDRESS",
                where=where,
                hints="unless the kernel is your own, the fault is Tessera's: run tessera.bisect",
            )
        if failure.cause == FAILED_ALLOCATION:
            return out_of_memory(failure.bytes, "an intermediate value", where)
        if site.code:
            message = site.message.replace("{value}", str(failure.value))
            hints = [site.hint] if site.hint else []
            kind = errors.NumericsError if site.code == "E_NAN_INF" else errors.RuntimeError
            return kind(message, code=site.code, where=where, hints=hints, phase="run")
        message = f"kernel {site.kernel} failed"
        if failure.cause == FAILED_ASSERTION:
            message += f": {failure.message.decode(errors='replace')}"
        return errors.RuntimeError(message, where=where, hints="check the kernel's own assertions")


def _close(library: Library, handle: int) -> None:
    """Taking the library as an argument keeps it loaded until its last frame is closed."""
    library.close_frame(handle)
