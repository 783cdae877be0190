"""What one thread needs to call a model on a GPU."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.frame import Frame, Shape
from tessera_tvm.runtime.gpu import tensors
from tessera_tvm.runtime.gpu.driver import NOT_READY
from tessera_tvm.runtime.gpu.graphs import Graphs
from tessera_tvm.runtime.gpu.resident import Resident
from tessera_tvm.runtime.library import (
    FAILED_ALIGNMENT,
    FAILED_ALLOCATION,
    FAILED_BARRIER,
    FAILED_DEADLINE,
    FAILED_DRIVER,
    FAILED_INTERRUPT,
    FAILED_RACE,
    Library,
    release,
)
from tessera_tvm.runtime.structure import leaves

_STATUS_BYTES = 64
_UNTIMED = 2  # an event's flag
_DRIVER_FUNCTIONS = "launch", "allocate", "release", "copy", "upload", "download", "synchronize"
# What only the emulator can see.
_FAULTS = {
    FAILED_ALIGNMENT: ("E_MISALIGNED_ACCESS", "made a misaligned access of {} bytes"),
    FAILED_RACE: ("E_NONDETERMINISTIC", "races on, or reads unwritten, shared memory at byte {}"),
    FAILED_BARRIER: ("E_NONDETERMINISTIC", "has a barrier that only a part of warp {} reaches"),
}


class Device(ctypes.Structure):
    """`Device` in native/runtime.h."""

    _fields_ = (
        *((name, c_void_p) for name in _DRIVER_FUNCTIONS),
        *(
            (name, c_void_p)
            for name in ("stream", "kernels", "status", "arena", "spans", "read_back")
        ),
        ("capacity", c_int64),
        ("most_threads", c_int64),
    )


class GpuFrame(Frame):
    """A call waits for the device only if it has something to learn from it."""

    def __init__(
        self, library: Library, artifact: Artifact, timeout: float | None, resident: Resident
    ) -> None:
        super().__init__(library, artifact, timeout)
        self._resident, self._gpu, self._timeout = resident, resident.gpu, timeout
        self._driver = driver = resident.gpu.driver
        self._device = device = Device(
            *(ctypes.cast(driver.raw[name], c_void_p) for name in _DRIVER_FUNCTIONS)  # type: ignore[arg-type]
        )
        self._buffers: dict[Any, tuple[int, int]] = {}  # (address, size) of the host's tensors
        undo: list[tuple[Any, ...]] = []
        release(self, _close, resident, library, undo, self._buffers)
        with self._gpu.current():
            device.most_threads = (1 << 32 if driver.name == "HIP" else 1 << 62) - 1
            device.kernels = ctypes.addressof(resident.kernels)
            device.arena = self._buffer("arena", artifact.arena_bytes, "intermediate values")
            device.status = self._buffer("status", _STATUS_BYTES, "the call's status")
            driver.call("upload", device.status, bytes(_STATUS_BYTES), _STATUS_BYTES, None)
            driver.call("synchronize", None)
            self._idle = driver.make("new_event", _UNTIMED)
            undo += [("drop_event", self._idle), (library.close_device, ctypes.pointer(device))]
            # Between the kernels of a graph there is no look at the clock.
            replays = resident.code.replayable and timeout is None
            self._graphs = Graphs(driver, self._idle) if replays else None
            undo += [(self._graphs.close, None)] if self._graphs else []
            undo.append(("wait", self._idle))
        self._arguments.device, self._arguments.weights = ctypes.addressof(device), resident.weights

        signature = artifact.signature
        trees = signature.result, *(x.contents for x in signature.assignments)
        self._wanted = {leaf.value for tree in trees for leaf in leaves(tree)}
        self._wanted |= {output for output, n in signature.updates if n not in resident.state}
        can_fail = resident.code.emulated or resident.code.checks
        self._always_waits = can_fail or bool(resident.state) or timeout is not None
        self._to_host = self._waits = self._abandoned = False

    def call(self, values: Sequence[Any], sizes: list[int], on_gpu: bool) -> list[Any]:
        """Run on dense `values`, whose addresses are in `inputs`. Results go where those are."""
        driver, device, state = self._driver, self._device, self._resident.state
        self._to_host, self._waits = not on_gpu, self._always_waits or not on_gpu
        stream = tensors.current_stream(self._gpu.ordinal) if on_gpu else 0
        with self._gpu.current():
            if self._abandoned:  # what it recorded after the caller left is of no interest
                self._library.settle(self._handle)
            if stream != (device.stream or 0):  # the last call may still be using the arena
                driver.call("follow", stream, self._idle, 0)
                device.stream = stream
            for n, value in enumerate(values):
                if n in state:
                    self.inputs[n] = state[n]
                elif not tensors.is_on_gpu(value):
                    self.inputs[n] = self._upload(n, self.inputs[n] or 0, value.nbytes)
            self._abandoned = True
            results = self.run(sizes)
            self._deliver(results)
            self._abandoned = False
        return results

    def _buffer(self, key: Any, size: int, what: str) -> int:
        address, held = self._buffers.get(key, (0, -1))
        if size > held:
            if self._buffers.pop(key, None):
                self._driver.call("wait", self._idle)
                self._driver.call("release", address)
            address = self._gpu.allocate(size, what)
            self._buffers[key] = address, size
        return address

    def _upload(self, number: int, source: int, size: int) -> int:
        address = self._buffer(("input", number), size, "an input")
        if size:
            self._driver.call("upload", address, source, size, self._device.stream)
        self._waits = True  # for the source to be read
        return address

    def _allocate(self, index: int, shape: Shape) -> tuple[Any, int]:
        spec = self._allocators[index].spec
        if not self._to_host:
            tensor = tensors.empty(self._gpu, spec, shape)
            return tensor, tensor.data_ptr()
        array, _ = super()._allocate(index, shape)
        return array, self._buffer(("output", index), array.nbytes, f"output '{spec.name}'")

    def _copy_out(self, index: int) -> Any:
        if self._to_host:
            return super()._allocate(index, self._shape(index))[0]
        tensor, address = self._allocate(index, self._shape(index))
        self._transfer("copy", address, index, tensor.nbytes)
        return tensor

    def _transfer(self, how: str, target: int, output: int, size: int) -> None:
        if size:
            self._driver.call(how, target, self._outputs[output], size, self._device.stream)

    def _deliver(self, results: list[Any]) -> None:
        state = self._resident.state
        for output, n in self._artifact.signature.updates if state else ():
            if n in state:
                self._transfer("copy", state[n], output, results[output].nbytes)
        for index in self._wanted if self._to_host else ():
            array: np.ndarray = results[index]
            self._transfer("download", array.ctypes.data, index, array.nbytes)
        self._driver.call("record", self._idle, self._device.stream)
        if state or self._to_host:
            self._driver.call("wait", self._idle)

    def _submit_to(self, stream: int) -> int:
        own, self._device.stream = self._device.stream, stream
        try:
            return super()._execute()
        finally:
            self._device.stream = own

    def _execute(self) -> int:
        started, stream, graph = time.monotonic(), self._device.stream, 0
        failure = self._arguments.failure
        if self._graphs and not self._arguments.site_ns:
            failure.cause = 0
            graph = self._graphs.find((*self.inputs, *self._outputs, *self._sizes), self._submit_to)
            if failure.cause == FAILED_INTERRUPT:
                return 1
        if graph:
            self._driver.call("replay", graph, stream)
        failed = 0 if graph else super()._execute()
        if not failed and not self._waits:
            return 0
        self._driver.raw["record"](self._idle, stream)
        if failed and failure.cause in (FAILED_DEADLINE, FAILED_INTERRUPT):
            return 1
        while self._timeout is not None and self._driver.raw["query"](self._idle) == NOT_READY:
            if time.monotonic() - started > self._timeout:
                failure.site, failure.cause = -1, FAILED_DEADLINE
                return 1
            time.sleep(0)
        return self._library.settle(self._handle) or failed

    def _failure(self) -> errors.TesseraError:
        failure, (site, where) = self._arguments.failure, self._site()
        if failure.cause == FAILED_DRIVER:
            # The device reports a fault whenever the host next asks, so the place is not known.
            return self._driver.error(failure.value, f"{self._gpu}, at or before {where}")
        if failure.cause == FAILED_ALLOCATION:
            return self._gpu.out_of_memory(failure.bytes, "an intermediate value", where)
        if failure.cause not in _FAULTS:
            return super()._failure()
        code, what = _FAULTS[failure.cause]
        return errors.RuntimeError(
            f"kernel {site.kernel} {what.format(failure.value)}",
            code=code,
            where=where,
            hints="unless the kernel is your own, the fault is Tessera's: run tessera.bisect",
        )


def _close(resident: Resident, library: Library, undo: list[Any], buffers: dict[Any, Any]) -> None:
    """Taking the model's parts as arguments keeps them loaded until its last frame is closed."""
    resident.gpu.undo([*(("release", address) for address, _ in buffers.values()), *undo])
