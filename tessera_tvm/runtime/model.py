"""`CompiledModel`, which users call, and `load`, which reads one from a file."""

from __future__ import annotations

import dataclasses
import numbers
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tessera_tvm.base import config
from tessera_tvm.base.errors import NumericsError, OptionError, TesseraError
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.options import check_flag
from tessera_tvm.base.shared_definitions import CONSTANTS
from tessera_tvm.base.tensors import current_gpu, is_torch, to_numpy, to_torch
from tessera_tvm.runtime import collectives, container, host, recording
from tessera_tvm.runtime.artifact import Artifact, DeviceCode, Site
from tessera_tvm.runtime.frame import Frame
from tessera_tvm.runtime.inputs import Input, Sizes, check_modified_input
from tessera_tvm.runtime.library import Library
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import (
    Array,
    Convert,
    describe_interface,
    flatten_arguments,
    rebuilder,
)

if TYPE_CHECKING:  # these are imported when they are needed, so that a process starts sooner
    from tessera_tvm.runtime import pickling
    from tessera_tvm.runtime.assignments import Assignments
    from tessera_tvm.runtime.gpu.device_model import DeviceModel
    from tessera_tvm.runtime.gpu.frame import GpuFrame
    from tessera_tvm.runtime.listing import Listing

MAX_THREADS = CONSTANTS["max_threads"]

_models: weakref.WeakSet[CompiledModel] = weakref.WeakSet()


class CompiledModel:
    """A model as native code. Call it as you called the original, from any number of threads."""

    def __init__(
        self, artifact: Artifact, threads: int | None = None, timeout: float | None = None
    ) -> None:
        self._artifact = artifact
        self._timeout = check_timeout(timeout)
        self._asked_threads = threads
        self._threads = min(resolve_threads(threads), 1 if artifact.device else MAX_THREADS)
        self._library: Library | None = None  # loaded by the first call
        self._device_model: DeviceModel | None = None
        self._local = threading.local()
        self._captured: dict[tuple[int, int], Frame] = {}  # kept for the user's replays
        self._lock = threading.RLock()  # guards the loading of the library, and the state

        signature = artifact.signature
        self._inputs = [Input(spec, signature) for spec in signature.inputs]
        self._rebuild = rebuilder(signature.result)
        self._state = {
            index: np.array(initial, order="C")
            for (index, _), initial in zip(signature.state, artifact.state, strict=True)
        }
        self._resizable = signature.resizable  # such state stays on the host, even for a GPU
        # The usual call needs no flattening: its arguments are the flat inputs.
        is_flat = all(
            p.positional and p.tree.kind == "tensor" and p.tree.value == index
            for index, p in enumerate(signature.parameters)
        )
        self._flat_count = len(signature.parameters) if is_flat and not self._state else -1
        self._is_distributed = signature.share or any(
            x.kernel in collectives.KINDS for x in artifact.sites
        )
        _models.add(self)
        recording.trace_if_asked()

    @property
    def signature(self) -> Signature:
        """The inputs and outputs: their names, dtypes, shapes and nesting."""
        return self._artifact.signature

    @property
    def threads(self) -> int:
        """How many threads work on a call, the caller included."""
        return self._threads

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that the model has code for. Calls use the first."""
        variants = self._artifact, *self._artifact.others
        return tuple(x.device.name if x.device else f"cpu:{x.machine.name}" for x in variants)

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        count = len(inputs)
        if not named and count == self._flat_count and (count != 1 or _is_array(inputs[0])):
            return self._run(inputs)
        signature, flat = self.signature, [None] * len(self._inputs)
        given = flatten_arguments(signature.parameters, inputs, named, flat)
        assignments = None
        if signature.assignments:
            from tessera_tvm.runtime.assignments import Assignments

            assignments = Assignments(signature, given)
        if not self._state:
            return self._run(flat, assignments)
        with self._lock:
            return self._run([self._state.get(n, x) for n, x in enumerate(flat)], assignments)

    def inspect(self, level: str = "graph") -> Listing:
        """Returns the model's IR at one level: "graph", "schedule", "tile" or "target"."""
        from tessera_tvm.runtime.listing import Listing

        return Listing.of(self._artifact, level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as one file for `load`. Any state is saved with its initial values."""
        container.write(self._artifact, path)

    def __getstate__(self) -> pickling.ModelState:
        """A copy or a pickle starts from the current state, and is independent from then on."""
        from tessera_tvm.runtime import pickling

        with self._lock:
            if self._device_model:
                self._device_model.read_state(self._state)
            state = {index: value.copy() for index, value in self._state.items()}
        return pickling.ArtifactHandle(self._artifact), self._asked_threads, self._timeout, state

    def __setstate__(self, saved: pickling.ModelState) -> None:
        handle, threads, timeout, state = saved
        CompiledModel.__init__(self, handle.artifact, threads, timeout)
        self._state = {index: value.copy() for index, value in state.items()}

    def __repr__(self) -> str:
        artifact, signature = self._artifact, self.signature
        where = artifact.device or artifact.machine
        (_, inputs), (_, outputs) = describe_interface(signature)
        return (
            f"<CompiledModel {artifact.name}({inputs}) -> ({outputs}) for {where.name},"
            f" {artifact.weights.nbytes / 1e6:.1f} MB of weights, threads={self._threads}>"
        )

    def _repr_html_(self) -> str:
        from tessera_tvm.base.display import Document, fact_table, format_si

        artifact = self._artifact
        kernel_count = len({site.kernel for site in artifact.sites})
        rows = (
            *describe_interface(self.signature),
            ("target", f"{(artifact.device or artifact.machine).name}, threads={self._threads}"),
            ("kernels", f"{kernel_count}, at {len(artifact.sites)} sites"),
            ("weights", format_si(artifact.weights.nbytes, "B")),
            ("arena", format_si(artifact.arena_bytes, "B")),
        )
        return Document(f"CompiledModel {artifact.name}", fact_table(*rows))._repr_html_()

    def _run(self, values: Sequence[object], assignments: Assignments | None = None) -> object:
        if not self._is_distributed:
            return self._compute(values, assignments)
        with collectives.desync_checked(self.signature.share, values):
            return self._compute(values, assignments)

    def _compute(self, values: Sequence[object], assignments: Assignments | None) -> object:
        signature = self._artifact.signature
        began = time.perf_counter_ns() if recording.ACTIVE else None
        if (wanted := NUMERICS.get()) != "fast":
            _require_profile(self._artifact, wanted)
        ordinal = self._device_of(values) if self._artifact.device else None
        on_gpu = ordinal is not None
        frame = self._frame_for_stream() if on_gpu else self._frame()
        torch = sys.modules.get("torch")
        sizes: Sizes = {}
        dense: list[Any] = [None] * len(values)  # keeps any copies alive through the call
        convert: Convert | None = None
        for index, value in enumerate(values):
            if torch is not None and isinstance(value, torch.Tensor):
                checked = self._inputs[index].from_torch(value, sizes, on_gpu)
                dense[index], frame.inputs[index] = checked
                convert = to_torch
            else:
                dense[index], frame.inputs[index] = self._inputs[index].from_numpy(value, sizes)
        for _, index in signature.updates:
            if index not in self._state:
                check_modified_input(index, values, signature.inputs)
        for layout in signature.layouts:
            from tessera_tvm.runtime import layouts

            layouts.check(layout, values[layout.input], signature.inputs[layout.input].name)
        # A symbol that no input decides takes its lowest value.
        given = [sizes[s.name][0] if s.name in sizes else s.low for s in signature.symbols]
        try:
            if began is not None:
                with recording.record_call(self._artifact, self._threads, frame, given, began):
                    results = _execute(frame, dense, given, on_gpu)
            else:
                results = _execute(frame, dense, given, on_gpu)
        except TesseraError as error:
            if config.is_set("TESSERA_DUMP_STATE"):
                self._dump(dense, error)
            raise
        for output, index in signature.updates:
            if index in self._resizable:
                self._state[index] = to_numpy(results[output]).copy()
            elif not (self._device_model and index in self._state):
                _overwrite(values[index], results[output])
        convert = _unchanged if on_gpu else convert or self._default_conversion(values)
        if assignments:
            assignments.apply(results, convert)
        return self._rebuild(results, convert)

    def _device_of(self, values: Sequence[object]) -> int | None:
        """Returns the GPU that the inputs are on, if any, after checking that it is the model's."""
        from tessera_tvm.runtime.gpu import tensors as gpu_tensors

        ordinal = gpu_tensors.common_device(values, self.signature.inputs, self._state)
        if ordinal is None:
            return None
        if self._artifact.device and self._artifact.device.emulated:
            message = f"the inputs are on GPU:{ordinal}, but an emulated model runs on the CPU"
            raise gpu_tensors.mismatch(message, "move them with .cpu(), or leave out emulate=True")
        self._frame(ordinal)
        if self._device_model and ordinal != self._device_model.gpu.ordinal:
            message = (
                f"the inputs are on GPU:{ordinal}, but the model is on {self._device_model.gpu}"
            )
            raise gpu_tensors.mismatch(message, "move them, or load a second copy of the model")
        return ordinal

    def _dump(self, values: Sequence[object], error: TesseraError) -> None:
        """Saves the model, its state and the inputs of a failed call, for `tessera triage`."""
        from tessera_tvm.base import dumps

        artifact = dataclasses.replace(self._artifact, state=tuple(self._state.values()), others=())
        try:
            if self._device_model:  # if the GPU is lost, this raises before the inputs are read
                self._device_model.read_state(self._state)
            inputs = [to_numpy(value) for n, value in enumerate(values) if n not in self._state]
            folder = dumps.debug_folder(artifact.name)
            with dumps.new_folder(folder) as new:
                container.write(artifact, new / "model.tessera")
                options = {"threads": self._threads, "timeout": self._timeout}
                dumps.write(new, "model.tessera", inputs, options, error.as_dict())
            error.hints.append(f"replay it with: tessera triage {folder}")
        except TesseraError as problem:
            error.hints.append(f"no dump was kept: {problem.message}")

    def _default_conversion(self, values: Sequence[object]) -> Convert:
        """Chooses arrays for the results, or tensors if a PyTorch model was given neither."""
        if self.signature.framework == "torch" and sys.modules.get("torch"):
            given = (value for index, value in enumerate(values) if index not in self._state)
            if not any(isinstance(value, np.ndarray | np.generic) for value in given):
                return to_torch
        return np.asarray

    def _frame(self, ordinal: int | None = None) -> Frame:
        """Returns this thread's frame. The first call loads the code and fixes the model's GPU."""
        try:
            return self._local.frame
        except AttributeError:
            pass
        with self._lock:
            if self._library is None:
                host.check_runs_here(*(x.machine for x in (self._artifact, *self._artifact.others)))
                self._library = Library(self._artifact.library, self._threads)
        if code := self._artifact.device:
            self._local.frame = self._gpu_frame(self._library, code, ordinal)
        else:
            self._local.frame = Frame(self._library, self._artifact, self._timeout)
        return self._local.frame

    def _frame_for_stream(self) -> Frame:
        """Returns this thread's frame or, while the user captures a graph, that capture's own."""
        from tessera_tvm.runtime.gpu.capture import CapturedFrame, current_capture

        library, model = self._library, self._device_model
        if not (library and model and (capture := current_capture(model.gpu))):
            return self._frame()
        if capture not in self._captured:
            self._captured[capture] = CapturedFrame(library, self._artifact, self._timeout, model)
        return self._captured[capture]

    def _gpu_frame(self, library: Library, code: DeviceCode, ordinal: int | None) -> Frame:
        from tessera_tvm.runtime.gpu.device_model import DeviceModel
        from tessera_tvm.runtime.gpu.frame import GpuFrame

        if _needs_new_process(code):
            from tessera_tvm.runtime.gpu.spawned import SpawnedFrame

            return SpawnedFrame(library, self._artifact, self._timeout)
        with self._lock:
            if self._device_model is None:
                if ordinal is None:
                    ordinal = 0 if code.emulated else current_gpu()
                fixed = {n: x for n, x in self._state.items() if n not in self._resizable}
                self._device_model = DeviceModel(code, self._artifact.weights, fixed, ordinal)
        return GpuFrame(library, self._artifact, self._timeout, self._device_model)

    def _profile(
        self, inputs: Sequence[object], repeats: int, named: Mapping[str, object] | None = None
    ) -> list[tuple[Site, float]]:
        """Returns each site with the mean seconds that a call spends there, after a warm-up."""
        named = named or {}
        self(*inputs, **named)
        with recording.Recorder(self._artifact) as recorder:
            for _ in range(repeats):
                self(*inputs, **named)
        nanoseconds = np.sum([x.nanoseconds for x in recorder.totals()], 0)
        return list(zip(self._artifact.sites, (nanoseconds / repeats / 1e9).tolist(), strict=True))


def _require_profile(artifact: Artifact, wanted: str) -> None:
    """Raises unless the model meets the numerics profile `wanted`.

    A compiled model is deterministic unless it draws random numbers or sums across ranks.
    """
    signature, profile = artifact.signature, artifact.numerics
    draws = any(signature.inputs[n].name == "random.counter" for n, _ in signature.state)
    sums = profile == "fast" and any(
        x.kernel in ("all_reduce", "reduce_scatter") for x in artifact.sites
    )
    if draws or sums or (wanted == "strict" and profile != wanted):
        problem = "draws random numbers" if draws else f"was compiled as {profile}"
        message = f"the numerics profile is {wanted}, but {artifact.name} {problem}"
        hint = "compile it again under this profile"
        raise NumericsError(message, code="E_NONDETERMINISTIC", phase="run", hints=hint)


def _needs_new_process(code: DeviceCode) -> bool:
    from tessera_tvm.base import isolation

    return isolation.is_child() and not code.emulated


def _execute(frame: Frame, dense: list[Array], sizes: list[int], on_gpu: bool) -> list[Array]:
    if type(frame) is Frame:
        return frame.run(sizes)
    return cast("GpuFrame", frame).call(dense, sizes, on_gpu)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    timeout: float | None = None,
    mmap: bool = False,
) -> CompiledModel:
    """Reads a model that `save` wrote. It holds native code, so load only files that you trust.

    With `mmap=True` the weights are not copied, and processes that map one file share them. Nothing
    may then write into that file while the model lives.
    """
    artifact = container.read(path, shared=check_flag("mmap", mmap))
    if artifact.device and threads is not None and resolve_threads(threads) > 1:
        message = f"one thread launches a GPU's kernels, so threads={threads} would change nothing"
        raise OptionError(message, where="threads", hints="leave it out")
    return CompiledModel(artifact, threads, timeout)


def resolve_threads(threads: int | None) -> int:
    """Validates the `threads` option, and returns the count that it stands for."""
    if threads is None:
        return min(config.default_threads(), MAX_THREADS)
    is_count = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if not is_count or not 1 <= threads <= MAX_THREADS:
        raise OptionError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}",
            hints="leave it out to use every core that the process may use",
        )
    return int(threads)


def check_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise OptionError(
            f"timeout must be a positive number of seconds, not {timeout!r}",
            hints="leave it out for no limit",
        )
    return float(timeout)


def _is_array(value: object) -> bool:
    return hasattr(value, "ndim")


def _unchanged(tensor: Array) -> Array:
    return tensor


def _overwrite(target: object, result: Array) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, to_numpy(result))
    elif is_torch(target):
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(to_torch(result) if isinstance(result, np.ndarray) else result)


def _renew_locks() -> None:
    """Replaces the locks in a forked child, where the threads that held them do not exist."""
    for model in _models:
        model._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
