"""One thread's context for calling a model on a GPU: its stream, buffers and graphs."""

import ctypes
import time
from collections.abc import Hashable, Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.base.shared_definitions import ERRORS
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.frame import Frame, Shape
from tessera_tvm.runtime.gpu import tensors
from tessera_tvm.runtime.gpu.device_model import DeviceModel
from tessera_tvm.runtime.gpu.driver import NOT_READY, Cleanup
from tessera_tvm.runtime.gpu.graphs import GraphCache
from tessera_tvm.runtime.library import Cause, Library, finalize
from tessera_tvm.runtime.structure import Array, leaves

_STATUS_BYTES = 64  # the size of `Status` in codegen/gpu/headers/types.h
_EVENT_DISABLE_TIMING = 2
_DRIVER_FUNCTIONS = "launch", "allocate", "release", "copy", "upload", "download", "synchronize"
# Only the emulator detects these faults.
_FAULTS = {
    Cause.ALIGNMENT: ("E_MISALIGNED_ACCESS", "made a misaligned access of {} bytes"),
    Cause.RACE: ("E_NONDETERMINISTIC", "races on, or reads unwritten, shared memory at byte {}"),
    Cause.BARRIER: ("E_NONDETERMINISTIC", "has a barrier that only a part of warp {} reaches"),
}


class Device(ctypes.Structure):
    """Mirrors `Device` in native/runtime.h."""

    _fields_ = (
        *((name, c_void_p) for name in _DRIVER_FUNCTIONS),
        *((name, c_void_p) for name in ("stream", "kernels", "status", "arena")),
        *((name, c_void_p) for name in ("spans", "read_back")),
        ("capacity", c_int64),
        ("max_threads", c_int64),
    )


class GpuFrame(Frame):
    """A frame for a GPU. A call synchronizes only if the host needs a result or a status."""

    def __init__(
        self, library: Library, artifact: Artifact, timeout: float | None, model: DeviceModel
    ) -> None:
        super().__init__(library, artifact, timeout)
        self._model, self._gpu, self._timeout = model, model.gpu, timeout
        self._driver = driver = model.gpu.driver
        self._device = device = Device(*map(driver.address_of, _DRIVER_FUNCTIONS))
        self._buffers: dict[Hashable, tuple[int, int]] = {}  # device memory, as (address, size)
        cleanup: list[Cleanup] = []
        finalize(self, _close, model, library, cleanup, self._buffers)
        with self._gpu.current():
            device.max_threads = (1 << 32 if driver.name == "HIP" else 1 << 62) - 1
            device.kernels = ctypes.addressof(model.kernels)
            device.arena = self._buffer("arena", artifact.arena_bytes, "intermediate values")
            device.status = self._buffer("status", _STATUS_BYTES, "the call's status")
            driver.call("upload", device.status, bytes(_STATUS_BYTES), _STATUS_BYTES, None)
            driver.call("synchronize", None)
            self._idle = driver.make("create_event", _EVENT_DISABLE_TIMING)  # recorded after a call
            cleanup.append(("destroy_event", self._idle))
            cleanup.append((library.close_device, ctypes.pointer(device)))
            # A graph cannot check the timeout between its kernels.
            replays = model.code.replayable and timeout is None and library.graph_launch
            self._graphs = GraphCache(driver, self._idle) if replays else None
            cleanup += [(self._graphs.close, None)] if self._graphs else []
            cleanup.append(("wait_event", self._idle))
        self._arguments.device, self._arguments.weights = ctypes.addressof(device), model.weights

        signature = artifact.signature
        trees = signature.result, *(x.contents for x in signature.assignments)
        self._downloaded = {leaf.value for tree in trees for leaf in leaves(tree)}
        self._downloaded |= {output for output, n in signature.updates if n not in model.state}
        can_fail = model.code.emulated or model.code.checks
        self._always_waits = can_fail or bool(model.state) or timeout is not None
        self._to_host = self._waits = self._unfinished = False

    def call(self, values: Sequence[Array], sizes: list[int], on_gpu: bool) -> list[Array]:
        """Runs on dense `values`, whose addresses are in `inputs`. Results go to their device."""
        driver, device, state = self._driver, self._device, self._model.state
        self._to_host, self._waits = not on_gpu, self._always_waits or not on_gpu
        stream = tensors.current_stream(self._gpu.ordinal) if on_gpu else 0
        with self._gpu.current():
            if self._unfinished:  # discard any failure that the unfinished last call recorded
                self._library.wait_for_device(self._handle)
            if stream != (device.stream or 0):  # the last call may still be using the arena
                driver.call("stream_wait", stream, self._idle, 0)
                device.stream = stream
            for n, value in enumerate(values):
                if n in state:
                    self.inputs[n] = state[n]
                elif not tensors.is_on_gpu(value):
                    self.inputs[n] = self._upload(n, self.inputs[n] or 0, value.nbytes)
            self._unfinished = True
            results = self.run(sizes)
            self._deliver(results)
            self._unfinished = False
        return results

    def _buffer(self, key: Hashable, size: int, what: str) -> int:
        """Returns the address of the frame's buffer `key`, which is replaced if it is too small."""
        address, held = self._buffers.get(key, (0, -1))
        if size > held:
            if self._buffers.pop(key, None):
                self._driver.call("wait_event", self._idle)
                self._driver.call("release", address)
            address = self._gpu.allocate(size, what)
            self._buffers[key] = address, size
        return address

    def _upload(self, number: int, source: int, size: int) -> int:
        address = self._buffer(("input", number), size, "an input")
        if size:
            self._driver.call("upload", address, source, size, self._device.stream)
        self._waits = True  # the caller's memory must outlive the asynchronous copy
        return address

    def _allocate(self, index: int, shape: Shape) -> tuple[Array, int]:
        spec = self._allocators[index].spec
        if not self._to_host:
            tensor = tensors.empty(self._gpu, spec, shape)
            return tensor, tensor.data_ptr()
        array, _ = super()._allocate(index, shape)
        return array, self._buffer(("output", index), array.nbytes, f"output '{spec.name}'")

    def _copy_out(self, index: int) -> Array:
        if self._to_host:
            return super()._allocate(index, self._shape(index))[0]
        tensor, address = self._allocate(index, self._shape(index))
        self._transfer("copy", address, index, tensor.nbytes)
        return tensor

    def _transfer(self, function: str, target: int, output: int, size: int) -> None:
        if size:
            self._driver.call(function, target, self._outputs[output], size, self._device.stream)

    def _deliver(self, results: list[Array]) -> None:
        """Updates the state on the device, and downloads the results that go to the host."""
        state = self._model.state
        for output, n in self._artifact.signature.updates if state else ():
            if n in state:
                self._transfer("copy", state[n], output, results[output].nbytes)
        for index in self._downloaded if self._to_host else ():
            array = np.asarray(results[index])
            self._transfer("download", array.ctypes.data, index, array.nbytes)
        self._driver.call("record_event", self._idle, self._device.stream)
        if state or self._to_host:
            self._driver.call("wait_event", self._idle)

    def _add_nodes(self, builder: int) -> int:
        """Runs the host's code, whose launches become the nodes of a graph."""
        device = self._device
        own = device.stream, device.launch
        try:
            device.stream, device.launch = builder, self._library.graph_launch
            return super()._execute()
        finally:
            device.stream, device.launch = own

    def _execute(self) -> int:
        """Replays the call's graph or issues its launches, and returns nonzero if it failed."""
        started, stream, graph = time.monotonic(), self._device.stream, 0
        failure = self._arguments.failure
        if self._graphs and not self._arguments.site_ns:
            failure.cause = 0
            graph = self._graphs.find((*self.inputs, *self._outputs, *self._sizes), self._add_nodes)
            if failure.cause == Cause.INTERRUPT:
                return 1
        if graph:
            self._driver.call("launch_graph", graph, stream)
        failed = 0 if graph else super()._execute()
        if not failed and not self._waits:
            return 0
        self._driver.raw["record_event"](self._idle, stream)
        if failed and failure.cause in (Cause.DEADLINE, Cause.INTERRUPT):
            return 1
        query = self._driver.raw["query_event"]
        while self._timeout is not None and query(self._idle) == NOT_READY:
            if time.monotonic() - started > self._timeout:
                failure.site, failure.cause = -1, Cause.DEADLINE
                return 1
            time.sleep(0)
        return self._library.wait_for_device(self._handle) or failed

    def _failure(self) -> errors.TesseraError:
        failure, (site, where) = self._arguments.failure, self._site()
        if failure.cause == Cause.DRIVER:
            # The device reports a fault whenever the host next asks, so the exact site is unknown.
            return self._driver.error(failure.value, f"{self._gpu}, at or before {where}")
        if failure.cause == Cause.ALLOCATION:
            return self._gpu.out_of_memory(failure.bytes, "an intermediate value", where)
        if failure.cause not in _FAULTS:
            return super()._failure()
        code, what = _FAULTS[failure.cause]
        return errors.RuntimeError(
            f"kernel {site.kernel} {what.format(failure.value)}",
            code=code,
            where=where,
            hints=ERRORS["out_of_bounds"].hint,
        )


def _close(
    model: DeviceModel,
    library: Library,
    cleanup: list[Cleanup],
    buffers: dict[Hashable, tuple[int, int]],
) -> None:
    """Frees a frame. The finalizer's references keep `model` and `library` loaded until then."""
    model.gpu.clean_up([*(("release", address) for address, _ in buffers.values()), *cleanup])
